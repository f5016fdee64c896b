"""Plots the detection rate of a `LogitsProcessor`'s watermark against its strength, over multiple keys.

Select a processor with `--processor MODULE:NAME`, where `NAME(strength, key)` returns a new `LogitsProcessor`:

    python examples/detectability.py --processor my_module:MyProcessor --strength 0.5 --strength 2 --keys 10
"""

import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from matplotlib.figure import Figure
from scipy.stats import binomtest
from transformers import LogitsProcessor

import markprobe

ProcessorFactory = Callable[[float, int], LogitsProcessor]
"""Returns a new processor, given a strength and a key."""

ReportsByStrength = dict[float, list[markprobe.Report]]


class GreenListProcessor(LogitsProcessor):
    """Adds `strength` to the logits of a third of the tokens, selected by a hash of `key` and the last two tokens."""

    def __init__(self, strength: float, key: int) -> None:
        self.strength, self.key = strength, key

    def __call__(self, input_ids: torch.LongTensor, scores: torch.FloatTensor) -> torch.FloatTensor:
        seed = hash((self.key, *input_ids[0, -2:].tolist())) % 2**63
        green_mask = torch.rand(scores.shape[1], generator=torch.Generator().manual_seed(seed)) < 1 / 3
        return scores + self.strength * green_mask.to(scores.device)


class DetectionRate(NamedTuple):
    """The fraction of audits with the verdict `watermarked`, and its 95% Clopper-Pearson interval."""

    value: float
    lower_bound: float
    upper_bound: float


def run_sweep(
    target: str, factory: ProcessorFactory, strengths: Sequence[float], key_count: int, seed: int = 0, **options: Any
) -> ReportsByStrength:
    """Run one blind audit for each strength and key. `options` are keywords of `Client.audit`.

    Each key has its own audit seed, so the audits of one strength are independent trials.
    """
    reports: ReportsByStrength = {}
    with markprobe.Client() as client:
        for strength in strengths:
            reports[strength] = [
                client.audit(target, watermark=partial(factory, strength, key), seed=key, verdict_only=True, **options)
                for key in range(seed + 1, seed + 1 + key_count)
            ]
    return reports


def estimate_detection_rate(reports: Sequence[markprobe.Report]) -> DetectionRate:
    """Return the detection rate of `reports`. An inconclusive audit counts as no detection."""
    result = binomtest(sum(report.verdict == "watermarked" for report in reports), len(reports))
    return DetectionRate(result.statistic, *result.proportion_ci())


def plot_sweep(reports_by_strength: ReportsByStrength) -> Figure:
    """Return a figure of the detection rate and of each audit's request count, against the strength."""
    figure = Figure((9, 3.4), layout="constrained")
    rate_axes, request_axes = figure.subplots(1, 2, sharex=True)
    strengths = sorted(reports_by_strength)
    rates = [estimate_detection_rate(reports_by_strength[strength]) for strength in strengths]
    error_bars = [[rate.value - rate.lower_bound for rate in rates], [rate.upper_bound - rate.value for rate in rates]]
    rate_axes.errorbar(strengths, [rate.value for rate in rates], error_bars, marker="o", capsize=3)
    rate_axes.set(xlabel="strength", ylabel="detection rate, with 95% interval", ylim=(-0.05, 1.05))
    for verdict, marker in (("watermarked", "o"), ("not_detected", "x"), ("inconclusive", "s")):
        points = [
            (strength, (report.usage.to_verdict or report.usage).requests)
            for strength, reports in reports_by_strength.items()
            for report in reports
            if report.verdict == verdict
        ]
        if points:
            request_axes.plot(*zip(*points, strict=True), marker, alpha=0.6, label=verdict.replace("_", " "))
    request_axes.set(xlabel="strength", ylabel="requests until the verdict", yscale="log")
    request_axes.legend()
    return figure


def load_factory(name: str | None) -> ProcessorFactory:
    """Import `name` (`MODULE:NAME`), searching the working directory too. The default is `GreenListProcessor`."""
    sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(name) if name else GreenListProcessor
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="--processor") from None


@click.command(context_settings={"show_default": True})
@click.option(
    "--model", "model_name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Hugging Face model ID or directory."
)
@click.option(
    "--processor",
    "processor_name",
    metavar="MODULE:NAME",
    help="NAME(strength, key) must return a new LogitsProcessor.",
)
@click.option("--strength", "strengths", type=float, multiple=True, default=[0, 0.1, 0.25, 0.5, 1, 2])
@click.option("--keys", "key_count", type=click.IntRange(1), default=5, help="Audits per strength, one for each key.")
@click.option("--access", type=click.Choice(["text", "logprobs", "logits"]), default="logits")
@click.option("--tests", help="Test names, separated by commas.  [default: all that the access level allows]")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--out", "output_path", type=click.Path(dir_okay=False, writable=True), default="detectability.png")
def main(model_name: str, processor_name: str | None, output_path: str, **options: Any) -> None:
    """Audit a watermarked model at several strengths and keys, and plot the detection rate."""
    reports_by_strength = run_sweep(f"hf/{model_name}", load_factory(processor_name), **options)
    for strength, reports in reports_by_strength.items():
        rate = estimate_detection_rate(reports)
        interval_text = f"95% CI {rate.lower_bound:.0%} to {rate.upper_bound:.0%}"
        print(f"strength {strength:g}: detected in {rate.value:.0%} ({interval_text})")
    plot_sweep(reports_by_strength).savefig(output_path, dpi=120)


if __name__ == "__main__":
    main()
