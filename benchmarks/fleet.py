"""How often `--min-strength` passes a partly unwatermarked replica pool: `python -m benchmarks.fleet`.

Each pool has its own key and baseline. Its replicas replay a real model's logits through the lab's watermarks, and
each request is routed to a random replica.
"""

import random
import statistics
from collections import Counter, defaultdict
from functools import partial

import click

from markprobe.gate import ExitCode, get_exit_code
from markprobe_api.results.report import Report
from tests.support.audit import run_audit
from tests.support.simulation import Recording, Router, SimulatedModel, load_recording

SPEC_PREFIXES = ("gumbel:", "synthid:", "kgw:delta=4,")
MIN_STRENGTH = 0.8
REPORTED_EXIT_CODES = (ExitCode.SUCCESS, ExitCode.EXPECTATION_NOT_MET, ExitCode.INCONCLUSIVE)


def audit_pools(recording: Recording, spec_prefix: str, rng: random.Random) -> dict[str, Report]:
    """Audit a fully and a half watermarked pool against a baseline from the fully watermarked pool.

    The reports are keyed by the fraction of unwatermarked replicas: `none` or `half`.
    """
    watermarked_pool = SimulatedModel(recording, f"{spec_prefix}key={rng.getrandbits(40)}", seed=rng.getrandbits(32))
    mixed_pool = Router([watermarked_pool, SimulatedModel(recording, seed=rng.getrandbits(32))], rng.getrandbits(32))
    baseline = run_audit(
        watermarked_pool.generate_responses, seed=rng.getrandbits(48), verdict_only=True, save_baseline="main"
    )
    audit_pool = partial(run_audit, baseline=baseline, verdict_only=True, min_strength=MIN_STRENGTH)
    return {
        "none": audit_pool(watermarked_pool.generate_responses, seed=rng.getrandbits(48)),
        "half": audit_pool(mixed_pool.generate_responses, seed=rng.getrandbits(48)),
    }


def format_summary(reports: list[Report]) -> str:
    """Return the Markdown cells for the exit code counts, the median relative strength and the median requests."""
    exit_code_counts = Counter(get_exit_code(report, "watermarked") for report in reports)
    strengths = [report.relative_strength.value for report in reports if report.relative_strength]
    cells = [str(exit_code_counts[exit_code]) for exit_code in REPORTED_EXIT_CODES]
    cells.append(f"{statistics.median(strengths):.2f}" if strengths else "–")
    cells.append(f"{statistics.median(report.usage.requests for report in reports):.0f}")
    return " | ".join(cells)


@click.command()
@click.argument("model_name", metavar="[MODEL]", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--pools", "pool_count", default=40, help="Replica pools per scheme.")
@click.option("--seed", default=3)
def main(model_name: str, pool_count: int, seed: int) -> None:
    rng = random.Random(seed)
    print(
        "| Watermark | Unwatermarked replicas | Passed | Failed | Inconclusive | Median relative strength "
        "| Median requests |\n|---|---|---|---|---|---|---|"
    )
    for spec_prefix in SPEC_PREFIXES:
        reports_by_fraction = defaultdict(list)
        for _ in range(pool_count):
            for unwatermarked_fraction, report in audit_pools(load_recording(model_name), spec_prefix, rng).items():
                reports_by_fraction[unwatermarked_fraction].append(report)
        for unwatermarked_fraction, reports in reports_by_fraction.items():
            print(f"| `{spec_prefix[:-1]}` | {unwatermarked_fraction} | {format_summary(reports)} |", flush=True)


if __name__ == "__main__":
    main()
