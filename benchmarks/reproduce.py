"""The tables and figures of Tang, Uberti and Shlomi (arXiv 2305.18456) on small open models: `make reproduce`."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import mean

import click
import numpy as np
from matplotlib.figure import Figure

from benchmarks.cached_model import MODELS, CachedModel
from markprobe.inputs import read_prefixes
from markprobe_analysis.methods.dip import run_dip_test
from markprobe_analysis.methods.divergence import compare_distributions
from markprobe_analysis.report.figures import draw_histogram, draw_lorenz_curve
from markprobe_api.errors import MarkprobeError
from markprobe_probe.experiments.logits import STORY_SUFFIX, get_prefix
from markprobe_probe.targets.base import LogitsPrompt

GAMMAS, DELTAS = (0.1, 0.25, 0.5, 0.75), (1, 10, 50, 100)

# The published table 2: Alpaca-LoRA with prefixes from OpenWebText and the Pile, for δ from 0 to 10.
TABLE_2_P_VALUES = (0.886, 1.0, 0.991, 0.9, 0.204, 0, 0, 0, 0, 0, 0)
TABLE_2_DIPS = (0.0017, 0.00094, 0.0013, 0.0016, 0.0025, 0.00497, 0.0087, 0.012, 0.017, 0.023, 0.033)
# The published table 3: the unwatermarked model, followed by `product(GAMMAS, DELTAS)`.
TABLE_3_FLAN_P_VALUES = (
    *(0.8, 3.54e-7, 1.22e-9, 6.75e-7, 8.11e-8, 0.002, 6.47e-9, 2.59e-7, 1.33e-6),
    *(0.00024, 0.057, 0.054, 0.054, 0.42, 0.22, 0.34, 0.23),
)
TABLE_3_ALPACA_P_VALUES = (
    *(0.63, 1.4e-10, 4.31e-37, 4.31e-36, 1.48e-35, 3.1e-13, 1.93e-10, 4.52e-14, 2.14e-11),
    *(4.17e-13, 0.0089, 0.066, 0.06, 0.00015, 0.52, 0.4, 0.48),
)

TableRow = Sequence[object]


@dataclass
class Reproduction:
    """The paper's experiments on one model. Each `generate_*_rows` method yields a header, then the data rows."""

    model: CachedModel
    seed: int
    prefixes: list[str]

    def build_watermark_spec(self, gamma: float, delta: float, key_index: int = 0) -> str | None:
        """Return a KGW spec whose key depends only on `seed` and `key_index`, or None if `delta` is 0."""
        key = random.Random(f"{self.seed}/{key_index}").getrandbits(31)
        return f"kgw:gamma={gamma},delta={delta},key={key}" if delta else None

    def compute_details(self, test_name: str, watermark: str | None, **options: object) -> dict:
        """Run one test, and return the `details` of its result."""
        options = {"seed": self.seed, "prefixes": self.prefixes, **options}
        return self.model.run_test(test_name, watermark, **options).details

    def summarize_paired_dip(self, watermark: str | None) -> str:
        """Run `paired-dip`, and return its estimates of δ and γ, or its outcome if there are no estimates."""
        report = self.model.run_audit(
            watermark, tests=["paired-dip"], seed=self.seed, prefixes=self.prefixes, verdict_only=True
        )
        if scheme := report.scheme:
            return f"δ = {scheme.delta:.2f}, γ = {scheme.gamma:.2f} in {report.usage.to_verdict.requests} queries"
        return report.test("paired-dip").outcome

    def generate_amplification_rows(self) -> Iterator[TableRow]:
        """Table 2: δ-amplification over 140 prompts."""
        yield "δ", "Published p", "Published dip", "p", "Dip", "paired-dip"
        for delta, published_values in enumerate(zip(TABLE_2_P_VALUES, TABLE_2_DIPS, strict=True)):
            watermark = self.build_watermark_spec(0.25, delta)
            result = self.model.run_test("dip", watermark, seed=self.seed, prefixes=self.prefixes)
            yield delta, *published_values, result.p_value, result.statistic, self.summarize_paired_dip(watermark)

    def generate_divergence_rows(self, repeat_count: int, should_use_paper_prompt: bool) -> Iterator[TableRow]:
        """Table 3: mean p-values of 1,000 responses against 1,000 unwatermarked responses, with a key per repeat."""
        rng = random.Random(self.seed)

        def sample_integer_counts(watermark: str | None) -> dict[int, int]:
            options = {"seed": rng.getrandbits(48), "paper_prompt": should_use_paper_prompt}
            return dict(self.compute_details("rng-divergence", watermark, **options)["counts"])

        yield "γ", "δ", "Published, Flan-T5-XXL", "Published, Alpaca-LoRA", "KS p", "Chi-square p", "paired-dip"
        baseline_counts = sample_integer_counts(None)
        for (gamma, delta), *published_values in zip(
            [(0, 0), *product(GAMMAS, DELTAS)], TABLE_3_FLAN_P_VALUES, TABLE_3_ALPACA_P_VALUES, strict=True
        ):
            specs = [self.build_watermark_spec(gamma, delta, key_index) for key_index in range(repeat_count)]
            p_value_cells: TableRow
            try:
                results = [compare_distributions(baseline_counts, sample_integer_counts(spec)) for spec in specs]
                p_value_cells = (
                    mean(result.ks_pvalue for result in results),
                    mean(result.chi2_pvalue for result in results),
                )
            except MarkprobeError:
                p_value_cells = ["no integers"] * 2
            yield gamma, delta, *published_values, *p_value_cells, self.summarize_paired_dip(specs[0])

    def generate_inequality_rows(self, key_count: int = 20) -> Iterator[TableRow]:
        """Section 3.2: the claims that a watermark increases 𝓘 by γδ and decreases the Gini coefficient."""
        yield "γ", "δ", "Claimed increase of 𝓘", "Mean increase of 𝓘", "Keys that decrease the Gini coefficient"
        baseline = self.compute_details("mean-adjacent", None, samples=8)
        for delta in (2, 10, 100):
            specs = [self.build_watermark_spec(0.5, delta, key_index) for key_index in range(key_count)]
            results = [self.compute_details("mean-adjacent", spec, samples=8) for spec in specs]
            mean_increase = mean(result["mean_adjacent"] for result in results) - baseline["mean_adjacent"]
            decrease_count = sum(result["gini"] < baseline["gini"] for result in results)
            yield 0.5, delta, 0.5 * delta, mean_increase, f"{decrease_count}/{key_count}"

    def generate_unimodality_rows(self) -> Iterator[TableRow]:
        """The paper's assumption that unwatermarked logits are unimodal."""
        yield "Suffix", "p, mean of 16 prompts", "Dip"
        for suffix in (STORY_SUFFIX, " and then there was the", " it was not"):
            prompts = [LogitsPrompt(get_prefix(index, tuple(self.prefixes)), suffix) for index in range(16)]
            result = run_dip_test(np.mean(self.model.compute_logits(prompts), axis=0))
            yield suffix, result.pvalue, result.statistic

    def plot_lorenz_curves(self) -> Figure:
        """Figure 1: the Lorenz curves of one prompt, with and without a watermark."""
        figure = Figure((9, 3.2), layout="constrained")
        for axes, delta in zip(figure.subplots(1, 2, sharey=True), (0, 100), strict=True):
            details = self.compute_details("mean-adjacent", self.build_watermark_spec(0.5, delta), samples=1)
            draw_lorenz_curve(axes, details["lorenz"])
            axes.set_title(f"{f'γ = 0.5, δ = {delta}' if delta else 'Unwatermarked'}: Gini {details['gini']:.5f}")
        return figure

    def plot_logit_histograms(self) -> Figure:
        """Figure 2: the logits at δ = 4 for one prompt, averaged as in the paper, and paired."""
        figure, watermark = Figure((12, 3.2), layout="constrained"), self.build_watermark_spec(0.25, 4)
        dip_details = self.compute_details("dip", watermark)
        histograms = {
            "δ = 4, one prompt": dip_details["single"],
            "Averaged over 140 prompts": dip_details["histogram"],
            "paired-dip": self.compute_details("paired-dip", watermark, verdict_only=True)["histogram"],
        }
        for axes, (title, histogram) in zip(figure.subplots(1, 3), histograms.items(), strict=True):
            draw_histogram(axes, histogram, fill=True)
            axes.set_title(title)
        return figure


def print_table(title: str, rows: Iterable[TableRow]) -> str:
    """Print each row as soon as it is computed, and return the complete Markdown section."""
    lines = [f"\n## {title}\n"]
    print(lines[0])
    for index, row in enumerate(rows):
        line = f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in row)} |"
        lines.append(line if index else f"{line}\n{'|---' * len(row)}|")
        print(lines[-1], flush=True)
    return "\n".join(lines)


@click.command()
@click.option("--model", "model_name", default=MODELS[0], show_default=True, help="A causal or encoder-decoder model.")
@click.option("--dtype", default="float32", type=click.Choice(["float32", "float16", "bfloat16"]))
@click.option("--prefixes", "prefix_path", type=click.Path(path_type=Path), help="A file with one prefix per line.")
@click.option(
    "--repeats", "repeat_count", default=3, type=click.IntRange(0), help="Keys per row of table 3; the paper uses 30."
)
@click.option(
    "--paper-prompt", "should_use_paper_prompt", is_flag=True, help="Use the paper's prompt for random integers."
)
@click.option("--seed", default=0, show_default=True)
@click.option(
    "--out",
    "output_directory",
    default="build/reproduce",
    show_default=True,
    type=click.Path(file_okay=False, path_type=Path),
)
def main(
    model_name: str,
    dtype: str,
    prefix_path: Path | None,
    repeat_count: int,
    should_use_paper_prompt: bool,
    seed: int,
    output_directory: Path,
) -> None:
    """Print the measured and published values, and save the tables and figures."""
    try:
        prefixes = read_prefixes(prefix_path) if prefix_path else []
        reproduction = Reproduction(CachedModel(model_name, dtype), seed, prefixes)
        output_directory.mkdir(parents=True, exist_ok=True)
        sections = [
            f"# {model_name} in {dtype}, seed {seed}",
            print_table("Table 2: δ-amplification, γ = 0.25", reproduction.generate_amplification_rows()),
            print_table("Section 3.2: 𝓘 and the Gini coefficient", reproduction.generate_inequality_rows()),
            print_table("Unwatermarked logits", reproduction.generate_unimodality_rows()),
        ]
        reproduction.plot_lorenz_curves().savefig(output_directory / "figure-1.png", dpi=120)
        reproduction.plot_logit_histograms().savefig(output_directory / "figure-2.png", dpi=120)
        if repeat_count:
            rows = reproduction.generate_divergence_rows(repeat_count, should_use_paper_prompt)
            sections.append(print_table("Table 3: random integers", rows))
    except MarkprobeError as error:
        raise click.ClickException(str(error)) from None
    (output_directory / "tables.md").write_text("\n".join(sections) + "\n", encoding="utf-8")
    print(f"\nSaved the tables and figures in {output_directory}.")


if __name__ == "__main__":
    main()
