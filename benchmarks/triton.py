"""The overhead of Triton and the two services relative to in-process inference: `python -m benchmarks.triton`."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click
import psutil
import torch
from transformers import AutoModelForCausalLM
from tritonclient.grpc import InferenceServerClient

import markprobe
from deploy.processes import Stack, Triton
from markprobe_probe.experiments.logits import STORY_SUFFIX, get_prefix
from markprobe_probe.lab.model import LabModel
from markprobe_probe.lab.requests import LogitsRequest

VECTOR_COUNT, BATCH_SIZE = 140, 35
AUDIT_COUNT = 8


class Timing(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    """Summed over this process and its descendants."""


def measure_call(function: Callable[[], object]) -> Timing:
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def get_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    start_cpu_seconds, start_time = get_cpu_seconds(), time.perf_counter()
    function()
    return Timing(time.perf_counter() - start_time, get_cpu_seconds() - start_cpu_seconds)


def measure_min_timings(*functions: Callable[[], object], repeat_count: int) -> list[Timing]:
    """Return each function's minimum timing. Calls are interleaved, so that system load affects all equally."""
    timings_by_repeat = [list(map(measure_call, functions)) for _ in range(repeat_count)]
    return [Timing(*map(min, zip(*timings, strict=True))) for timings in zip(*timings_by_repeat, strict=True)]


def print_timing_row(workload: str, timing: Timing, reference_timing: Timing) -> None:
    column_values = (
        timing.wall_seconds,
        timing.wall_seconds / reference_timing.wall_seconds,
        timing.cpu_seconds,
        timing.cpu_seconds / reference_timing.cpu_seconds,
    )
    print(f"| {workload} | {' | '.join(f'{column_value:.2f}' for column_value in column_values)} |")


def benchmark_logits(client: markprobe.Client, model_name: str, repeat_count: int) -> None:
    lab_model = LabModel(model_name)
    lab_model.load_weights()
    reference_model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to(lab_model.device)
    requests = [LogitsRequest(prefix=get_prefix(index), ending=STORY_SUFFIX) for index in range(VECTOR_COUNT)]

    @torch.inference_mode()
    def run_transformers() -> None:
        """Use the fastest configuration: batches sorted by length, no KV cache, and only the last position's logits."""
        token_rows = [lab_model.codec.encode_context(request.prefix, request.ending).tokens for request in requests]
        token_rows.sort(key=len)
        for start_index in range(0, VECTOR_COUNT, BATCH_SIZE):
            batch = [
                torch.tensor(token_ids, device=lab_model.device)
                for token_ids in token_rows[start_index : start_index + BATCH_SIZE]
            ]
            padded_ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1, padding_side="left")
            reference_model(
                padded_ids.clamp(min=0), attention_mask=padded_ids >= 0, use_cache=False, logits_to_keep=1
            ).logits.cpu()

    def run_served_audit() -> None:
        assert client.audit("lab", tests=["dip"], samples=VECTOR_COUNT).usage.requests == VECTOR_COUNT

    reference_timing, lab_timing, served_timing = measure_min_timings(
        run_transformers, lambda: lab_model.compute_logits(requests), run_served_audit, repeat_count=repeat_count
    )
    print_timing_row(f"{VECTOR_COUNT} logit vectors: batched forward passes in transformers", *[reference_timing] * 2)
    print_timing_row("The same in the lab's engine", lab_timing, reference_timing)
    print_timing_row(
        "The same through Triton, probe and analysis, with the `dip` test", served_timing, reference_timing
    )


def benchmark_concurrent_audits(client: markprobe.Client, triton: Triton) -> None:
    batch_counts = []

    def run_audit(seed: int) -> None:
        assert client.audit("lab", tests=["paired-dip"], watermark=f"kgw:key={seed}", seed=seed).finished

    def get_execution_count() -> int:
        with InferenceServerClient(triton.address) as triton_client:
            return int(triton_client.get_inference_statistics("lab").model_stats[0].execution_count)

    def run_audits(thread_count: int) -> None:
        initial_count = get_execution_count()
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(run_audit, range(AUDIT_COUNT)))
        batch_counts.append(get_execution_count() - initial_count)

    sequential_timing, concurrent_timing = (
        measure_call(lambda: run_audits(1)),
        measure_call(lambda: run_audits(AUDIT_COUNT)),
    )
    label = f"{AUDIT_COUNT} sequential `paired-dip` audits: {batch_counts[0]} batches"
    print_timing_row(label, sequential_timing, sequential_timing)
    print_timing_row(f"The same concurrently: {batch_counts[1]} batches", concurrent_timing, sequential_timing)


@click.command(help=__doc__)
@click.option(
    "--model", "model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True, help="A causal model."
)
@click.option("--repeats", "repeat_count", default=3, show_default=True, type=click.IntRange(1))
def main(model_name: str, repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        home_directory = Path(temporary_directory)
        triton = Triton(home_directory, env={"MARKPROBE_LAB_MODEL": model_name, "MARKPROBE_LAB_DTYPE": "float32"})
        with (
            Stack(home_directory, [triton]) as stack,
            markprobe.Client(**stack.client_arguments, home=home_directory) as client,
        ):
            print("| Workload | Seconds | Ratio | CPU seconds | Ratio |\n|---|---|---|---|---|")
            benchmark_logits(client, model_name, repeat_count)
            benchmark_concurrent_audits(client, triton)


if __name__ == "__main__":
    main()
