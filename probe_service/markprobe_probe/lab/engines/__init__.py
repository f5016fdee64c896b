"""Inference engines. `paged` (GPU) and `prefix_sharing` (CPU) run common architectures, and `generic` all others."""
