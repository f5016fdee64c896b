"""Published black-box watermark tests, implemented from their papers, with one module per test.

Each module defines `record_logits(model)`, `SAMPLE_SIZES`, and `run_test(sampler, recording, sample_size)`.
"""

from benchmarks.peers import cache, fixed_sampling, red_green, water_probe

PEERS = {"red-green": red_green, "fixed-sampling": fixed_sampling, "cache": cache, "Water-Probe": water_probe}
