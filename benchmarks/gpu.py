"""The lab's speed on a GPU, with randomly initialized bfloat16 models: `python -m benchmarks.gpu`.

Each duration is the median of the repeats after one warm-up. Every repeat has new prompts. A random model rejects all
draft tokens and never ends a response early, so this is the lab's worst case.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import click
import torch
from torch.nn.attention import sdpa_kernel

import markprobe
from benchmarks.lab import ModelPair, print_speedup_row, print_watermark_overheads
from deploy.processes import Stack, Triton
from markprobe_probe.experiments.logits import STORY_SUFFIX, get_prefix
from markprobe_probe.lab import devices
from markprobe_probe.lab.loading import ATTENTION_BACKENDS
from markprobe_probe.lab.model import LabModel
from markprobe_probe.lab.requests import LogitsRequest, TextRequest
from markprobe_probe.lab.watermarks import SCHEMES
from tests.support.random_models import MODEL_SHAPES, save_random_model

VECTOR_COUNT = 140
TEXT_ROUND_SHAPES = {"cuda": [(2, 1), (16, 1), (64, 1), (8, 8)], "cpu": [(2, 1)]}
"""(requests, lines per response) by device type."""
WATERMARK_ROUND_SHAPES = {"cuda": (16, 32), "cpu": (1, 3)}
"""(requests, tokens per response) by device type."""


def measure_median_seconds(
    function: Callable[[Any], object], make_input: Callable[[], Any], repeat_count: int
) -> float:
    """Return the median duration of `function(make_input())`. `function` must synchronize the device."""
    durations_seconds = []
    for _ in range(1 + repeat_count):
        function_input = make_input()
        start_time = time.perf_counter()
        function(function_input)
        durations_seconds.append(time.perf_counter() - start_time)
    return statistics.median(durations_seconds[1:])


def benchmark_logit_vectors(model_pair: ModelPair, client: markprobe.Client, repeat_count: int) -> None:
    corpus_numbers = count()

    def make_prefixes() -> list[str]:
        """Return prefixes with a new first token, so that every prefix misses the prefix cache."""
        corpus_number = next(corpus_numbers)
        return [f"{chr(ord('A') + corpus_number)} {get_prefix(index)}" for index in range(VECTOR_COUNT)]

    @torch.inference_mode()
    def run_reference_passes(batch_size: int, prefixes: Sequence[str]) -> None:
        token_rows = sorted(
            (model_pair.lab_model.codec.encode_context(text, STORY_SUFFIX).tokens for text in prefixes), key=len
        )
        for start_index in range(0, len(token_rows), batch_size):
            batch = model_pair.pad_inputs(token_rows[start_index : start_index + batch_size])
            model_pair.reference_model(**batch, use_cache=False, logits_to_keep=1).logits.cpu()

    def run_engine(prefixes: Sequence[str]) -> None:
        model_pair.lab_model.compute_logits([LogitsRequest(prefix=text, ending=STORY_SUFFIX) for text in prefixes])

    def run_audit(prefixes: Sequence[str]) -> None:
        report = client.audit("lab", tests=["dip"], samples=VECTOR_COUNT, prefixes=prefixes)
        assert report.usage.requests == VECTOR_COUNT

    measure_workload = partial(measure_median_seconds, make_input=make_prefixes, repeat_count=repeat_count)
    reference_seconds = min(
        measure_workload(partial(run_reference_passes, batch_size)) for batch_size in (VECTOR_COUNT // 4, VECTOR_COUNT)
    )
    print(f"\n| {VECTOR_COUNT} logit vectors | Time | Relative to transformers |\n|---|---|---|")
    for workload, duration_seconds in (
        ("Forward passes in transformers, in one batch or four, whichever is faster", reference_seconds),
        ("The lab's engine", measure_workload(run_engine)),
        ("A `dip` audit through Triton and both services", measure_workload(run_audit)),
    ):
        duration_ratio = duration_seconds / reference_seconds
        print(f"| {workload} | {duration_seconds * 1000:.0f} ms | {duration_ratio:.2f} |", flush=True)


def benchmark_text_rounds(model_pair: ModelPair, repeat_count: int) -> None:
    print("\n| Text audit round | Lab | Batched `generate` | Speedup |\n|---|---|---|---|")
    for request_count, line_count in TEXT_ROUND_SHAPES[model_pair.lab_model.device.type]:
        make_round = partial(model_pair.make_text_round, request_count, line_count)
        print_speedup_row(
            f"{request_count} requests of {make_round()[0].max_tokens} tokens",
            measure_median_seconds(model_pair.lab_model.generate_responses, make_round, repeat_count),
            measure_median_seconds(model_pair.generate_with_transformers, make_round, repeat_count),
        )


def benchmark_watermarks(model_pair: ModelPair, repeat_count: int) -> None:
    request_count, max_tokens = WATERMARK_ROUND_SHAPES[model_pair.lab_model.device.type]

    def make_round(scheme: str | None) -> list[TextRequest]:
        fields = {"watermark": scheme, "max_tokens": max_tokens}
        return [request.model_copy(update=fields) for request in model_pair.make_text_round(request_count, 1)]

    print_watermark_overheads(
        {
            scheme: measure_median_seconds(
                model_pair.lab_model.generate_responses, partial(make_round, scheme), repeat_count
            )
            for scheme in (None, *SCHEMES)
        }
    )


@click.command(help=__doc__)
@click.option("--shape", type=click.Choice(list(MODEL_SHAPES)), help="Default: 8b on CUDA, and tiny on the CPU.")
@click.option("--repeats", "repeat_count", default=3, show_default=True, type=click.IntRange(1, 10))
def main(shape: str | None, repeat_count: int) -> None:
    device = devices.resolve_device()
    shape = shape or ("8b" if device.type == "cuda" else "tiny")
    print(f"Shape {shape}, bfloat16, {devices.get_device_name(device) or 'CPU'}, torch {torch.__version__}", flush=True)
    # transformers uses the lab's attention backends, so that its times exclude building cuDNN execution plans.
    with tempfile.TemporaryDirectory() as home_directory, sdpa_kernel(ATTENTION_BACKENDS):
        model_directory = str(Path(home_directory, "model"))
        reference_model = save_random_model(model_directory, shape, device)
        model_pair = ModelPair(LabModel(model_directory, "bfloat16"), reference_model)
        triton = Triton(
            Path(home_directory), env={"MARKPROBE_LAB_MODEL": model_directory, "MARKPROBE_LAB_DTYPE": "bfloat16"}
        )
        with (
            Stack(Path(home_directory), [triton]) as stack,
            markprobe.Client(**stack.client_arguments, home=home_directory) as client,
        ):
            benchmark_logit_vectors(model_pair, client, repeat_count)
        benchmark_text_rounds(model_pair, repeat_count)
        benchmark_watermarks(model_pair, repeat_count)


if __name__ == "__main__":
    main()
