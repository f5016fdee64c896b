"""Power, estimates and false alarms of `paired-dip` on one model: `python -m benchmarks.paired_dip --help`."""

import random
import statistics
from collections.abc import Callable
from itertools import combinations, product

import click
import numpy as np
import torch
from scipy.special import log_softmax

from benchmarks.cached_model import MODELS, CachedModel, LogitVector
from markprobe_analysis.methods.amplify import amplify_pair, run_three_mode_test
from markprobe_analysis.methods.green_list import fit_paired_lists
from markprobe_analysis.methods.precision import restore_banned_logits
from markprobe_probe.experiments.logits import get_prefix
from markprobe_probe.targets.base import LogitsPrompt

TEST_ALPHA = 0.0001
"""The portion of a default audit's α that is allocated to `paired-dip`."""

PHRASES = (" and then there was the", " she said it was", " 1, 2, 3,", " x = foo(", " Now write me a story:", " de la")
LAST_WORDS = (" Tuesday", " Wednesday", " red", " 7", ".", "ing")


NOISE_RNG = np.random.default_rng(0)


def add_noise(logits: LogitVector, sigma: float) -> LogitVector:
    """Add Gaussian noise with standard deviation `sigma` that is independent between requests."""
    return logits + sigma * NOISE_RNG.standard_normal(len(logits), np.float32)


def round_to_bfloat16(logits: LogitVector) -> LogitVector:
    return torch.tensor(logits).bfloat16().float().numpy()


def pad_vocabulary(logits: LogitVector) -> LogitVector:
    """Append untrained tokens: one block of zeros, and two blocks at a fixed offset from a real token's logit."""
    padding_blocks = np.zeros(300), np.full(1500, logits[11] - 9), np.full(1500, logits[13] - 9)
    return np.concatenate([logits, *padding_blocks]).astype(np.float32)


LOGIT_TRANSFORMS: dict[str, Callable[[LogitVector], LogitVector]] = {
    "raw": np.asarray,
    "log-probabilities": log_softmax,
    "scaled": lambda logits: logits / np.float32(0.7),
    "rounded twice": lambda logits: round_to_bfloat16(log_softmax(round_to_bfloat16(logits) / np.float32(0.7))),
    "padded": pad_vocabulary,
    "top 5,000": lambda logits: np.where(logits >= np.sort(logits)[-5000], logits, np.float32(-np.inf)),
    "floored": lambda logits: np.maximum(logits, np.median(logits)),
    "2% banned": lambda logits: np.where(np.arange(len(logits)) % 50, logits, np.float32(-np.inf)),
    "soft cap": lambda logits: 30 * np.tanh((logits - logits.mean()) / 30),
    "noise 0.03": lambda logits: add_noise(logits, 0.03),
    "noise 0.3": lambda logits: add_noise(logits, 0.3),
}
"""The postprocessing that servers apply to logits."""


def measure_watermark(
    model: CachedModel,
    seed: int,
    key_count: int,
    delta: float,
    gamma: float,
    extra_options: str = "",
    context_width: int | None = None,
) -> str:
    """Audit one watermark with `key_count` keys, and return a Markdown row.

    If the true `context_width` is given, the audits also estimate it. A width of 0 selects the unigram scheme.
    """
    rng = random.Random(f"{seed}/{delta}/{gamma}/{extra_options}")
    scheme_name, test_name = ("unigram", "unigram") if context_width == 0 else ("kgw", "paired-dip")
    specs = [
        f"{scheme_name}:delta={delta},gamma={gamma},key={rng.getrandbits(31)}{extra_options}" for _ in range(key_count)
    ]
    reports = [
        model.run_audit(spec, tests=[test_name], alpha=TEST_ALPHA, seed=seed, verdict_only=context_width is None)
        for spec in specs
    ]
    estimates = [report.scheme for report in reports if report.scheme]
    label = f"{scheme_name}, δ = {delta}, γ = {gamma}{extra_options.replace(',', ', ')}"
    cells = [label, f"{len(estimates)}/{key_count}"]
    if estimates:
        cells += [
            f"{statistics.median(report.usage.to_verdict.requests for report in reports if report.scheme):g}",
            f"{max(abs(estimate.delta / delta - 1) for estimate in estimates):.1%}",
            f"{max(abs(estimate.gamma - gamma) for estimate in estimates):.3f}",
            f"{sum(estimate.delta_interval[0] <= delta <= estimate.delta_interval[1] for estimate in estimates)}, "
            f"{sum(estimate.gamma_interval[0] <= gamma <= estimate.gamma_interval[1] for estimate in estimates)}",
        ]
        exact_width_count = sum(estimate.context_width == context_width for estimate in estimates)
        cells.append("" if context_width is None else str(exact_width_count))
    return f"| {' | '.join(cells)} |"


def measure_gaussian_bias(model: CachedModel, seed: int, key_count: int, sigma: float) -> str:
    """Audit a Gaussian logit bias with `key_count` keys, and return a Markdown row."""
    rng = random.Random(f"{seed}/gaussian/{sigma}")
    specs = [f"gaussian:sigma={sigma},key={rng.getrandbits(31)}" for _ in range(key_count)]
    reports = [model.run_audit(spec, tests=["paired-dip"], alpha=TEST_ALPHA, seed=seed) for spec in specs]
    strengths = [report.strength for report in reports if report.strength]
    max_error = max((abs(strength.value / sigma - 1) for strength in strengths), default=float("nan"))
    covered_count = sum(strength.low <= sigma <= strength.high for strength in strengths)
    return f"| gaussian, σ = {sigma} | {len(strengths)}/{key_count} | {max_error:.1%} | {covered_count} |"


def measure_false_alarms(model: CachedModel, seed: int, transform_name: str) -> str:
    """Return a Markdown row for unwatermarked logits: one audit, and two-query tests on other suffixes."""
    transform_logits = LOGIT_TRANSFORMS[transform_name]
    report = model.run_audit(None, transform_logits, tests=["paired-dip", "unigram"], alpha=2 * TEST_ALPHA, seed=seed)
    cells = [f"{result.outcome}, {result.details.get('least_delta')}" for result in report.tests]
    rejection_flags = []
    for index, phrase in enumerate(PHRASES):
        prompts = [LogitsPrompt(get_prefix((seed + index) % 140), phrase + word) for word in LAST_WORDS]
        logit_vectors = [restore_banned_logits(transform_logits(logits)) for logits in model.compute_logits(prompts)]
        for first_logits, second_logits in combinations(logit_vectors, 2):
            if residuals := amplify_pair([first_logits], [second_logits], seed):
                is_multimodal = run_three_mode_test(residuals.values).pvalue <= 0.05
                rejection_flags.append(is_multimodal and fit_paired_lists(residuals) is not None)
    return f"| {transform_name} | {' | '.join(cells)} | {sum(rejection_flags)}/{len(rejection_flags)} |"


@click.command()
@click.option("--model", "model_name", default=MODELS[0], show_default=True)
@click.option("--dtype", default="float32", type=click.Choice(["float32", "float16", "bfloat16"]))
@click.option("--keys", "key_count", default=20, show_default=True, help="Keys per watermark.")
@click.option("--seed", default=0, show_default=True)
@click.option(
    "--widths", "should_estimate_widths", is_flag=True, help="Estimate the width of wide and min-hash contexts."
)
def main(model_name: str, dtype: str, key_count: int, seed: int, should_estimate_widths: bool) -> None:
    """Audit a model with and without watermarks that bias its logits."""
    model = CachedModel(model_name, dtype)
    print("| Watermark | Detected | Median queries | Max δ error | Max γ error | δ, γ covered | Width exact |")
    print("|---" * 7 + "|")
    if should_estimate_widths:
        for context_width, hashing in [(1, "ordered"), (3, "sum"), (8, "ordered"), (4, "min"), (8, "min")]:
            extra_options = f",window={context_width},hashing={hashing}"
            print(measure_watermark(model, seed, key_count, 2, 0.25, extra_options, context_width))
        return
    for delta, gamma in product((0.5, 2), (0.25, 0.5, 0.75)):
        print(measure_watermark(model, seed, key_count, delta, gamma))
    for delta in (2, 4):
        print(measure_watermark(model, seed, key_count, delta, 0.5, context_width=0))
    print("\n| Watermark | Detected | Max σ error | σ covered |")
    print("|---" * 4 + "|")
    for sigma in (0.3, 2):
        print(measure_gaussian_bias(model, seed, key_count, sigma))
    print("\n| Unwatermarked logits | paired-dip, min δ | unigram, min δ | Other suffixes rejected at 0.05 |")
    print("|---" * 4 + "|")
    for transform_name in LOGIT_TRANSFORMS:
        print(measure_false_alarms(model, seed, transform_name))


if __name__ == "__main__":
    main()
