"""Plots the `details` of a report's tests. No text from a user or a model is rendered into a figure."""

import base64
import io
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from markprobe_api.results.report import Report, TestResult
from markprobe_api.results.watch import EVENT_TITLES, Check

BLUE, ORANGE, GREEN, GRAY = "#0b63a8", "#c4500b", "#1b7f5a", "#6b7280"
RC_PARAMS: dict[Any, Any] = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, GRAY]),
    "legend.frameon": False,
    "svg.hashsalt": "markprobe",
}
ZERO_LINE_STYLE: dict[str, Any] = {"color": "#d5d9e0", "linewidth": 1, "zorder": 0}
VERDICT_COLORS: dict[str | None, str] = {"watermarked": ORANGE, "not_detected": BLUE}
MAX_BIN_COUNT = 100
HISTOGRAM_TITLES_AND_CAPTIONS = {
    "paired-dip": (
        "Paired logits",
        "The difference in logits between two contexts. A green list splits it into three modes, δ apart.",
    ),
    "unigram": (
        "Context-independent logits",
        "The logits after the context-dependent part is removed. A fixed green list splits them into two modes.",
    ),
    "dip": (
        "Averaged logits",
        "The paper's δ-amplification. A strong watermark adds a second mode. Some unwatermarked models are bimodal.",
    ),
}
"""The title and caption of each test's logit histogram."""

_MATPLOTLIB_LOCK = threading.Lock()  # Matplotlib's rcParams and font cache are shared between threads.


class FigureSpec(NamedTuple):
    """A figure that has not been drawn yet."""

    name: str
    title: str
    caption: str
    plot_function: Callable[[Axes], None]
    size_inches: tuple[float, float] = (4.6, 2.8)


def create_figure(spec: FigureSpec) -> Figure:
    """Return a Matplotlib figure with one `Axes`."""
    with _MATPLOTLIB_LOCK, mpl.rc_context(RC_PARAMS):
        figure = Figure(spec.size_inches, layout="constrained")
        axes = figure.subplots()
        spec.plot_function(axes)
        if len(axes.get_legend_handles_labels()[0]) > 1:
            figure.legend(loc="outside upper center", ncols=3)
    return figure


def render_data_url(spec: FigureSpec) -> str:
    """Return the figure as an SVG data URL. Equal specs give equal bytes."""
    figure, buffer = create_figure(spec), io.BytesIO()
    with _MATPLOTLIB_LOCK, mpl.rc_context(RC_PARAMS):
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def list_figure_specs(report: Report) -> Iterator[FigureSpec]:
    """Yield a spec for each figure that the report's `details` have data for."""
    if sequential_tests := [test for test in report.tests if test.details.get("trace")]:
        caption = "Each test's e-value, as a power of ten. Each dashed line is a test's detection threshold."
        yield FigureSpec("evidence", "Evidence against requests", caption, partial(_plot_traces, sequential_tests))
    for test in report.tests:
        if points := test.details.get("agreement"):
            caption = "Agreement between choices, with 95% intervals. It increases at the watermark's context width."
            title = "Agreement against shared context length"
            yield FigureSpec(f"{test.name}-agreement", title, caption, partial(_plot_agreement, points))
    for test in report.tests:
        details = test.details
        if test.name == "rng-divergence" and details.get("counts"):
            caption = "The fraction of responses that contained each integer."
            yield FigureSpec("integers", "Integers", caption, partial(_plot_integer_histograms, details))
            caption = "The Kolmogorov-Smirnov statistic is the maximum distance from a baseline's curve."
            yield FigureSpec("integers-cdf", "Integers, cumulative", caption, partial(_plot_integer_cdfs, details))
        if "lorenz" in details:
            caption = "The total probability of the tokens at or below each rank. The dashed line is a uniform model."
            yield FigureSpec("lorenz", "Lorenz curve", caption, partial(_plot_lorenz_curves, details))
        if "histogram" in details and test.name in HISTOGRAM_TITLES_AND_CAPTIONS:
            plot_function = partial(_plot_logit_histograms, details)
            yield FigureSpec(f"{test.name}-histogram", *HISTOGRAM_TITLES_AND_CAPTIONS[test.name], plot_function)


def build_timeline_spec(checks: Sequence[Check]) -> FigureSpec:
    """Return the spec of a scatter plot of each check's event against its time."""
    caption = "One point for each check: orange if watermarked, blue if not detected, and gray without a verdict."
    return FigureSpec("timeline", "Timeline", caption, partial(_plot_timeline, checks), (5.8, 2.6))


def draw_histogram(axes: Axes, histogram: dict[str, Any], **style: Any) -> None:
    """Draw a logit histogram, given as `counts` of equal bins from `low` to `high`."""
    bin_edges = np.linspace(histogram["low"], histogram["high"], len(histogram["counts"]) + 1)
    axes.stairs(histogram["counts"], bin_edges, **style)
    axes.set(xlabel="centered logit", ylabel="tokens")


def draw_lorenz_curve(axes: Axes, curve: dict[str, Any], **style: Any) -> None:
    """Draw a Lorenz curve. The rank axis is logarithmic, since a few tokens have nearly all the probability mass."""
    axes.plot(curve["ranks"], curve["mass"], **style)
    axes.set(xscale="log", xlabel="token rank (1 is the most probable)", ylabel="cumulative probability")
    axes.xaxis.set_inverted(True)


def _plot_timeline(checks: Sequence[Check], axes: Axes) -> None:
    events = list(reversed(EVENT_TITLES))
    date_numbers = dates.date2num([check.time for check in checks])
    colors = [VERDICT_COLORS.get(check.verdict, GRAY) for check in checks]
    axes.scatter(date_numbers, [events.index(check.event) for check in checks], c=colors, s=28, zorder=2)
    axes.set_yticks(range(len(events)), [EVENT_TITLES[event] for event in events])
    axes.set(ylim=(-0.6, len(events) - 0.4), xlabel="UTC")
    if len(checks) == 1:
        axes.set_xlim(date_numbers[0] - 1, date_numbers[0] + 1)
    axes.grid(axis="y", color="#e5e7eb")
    axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=6))
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _plot_traces(tests: Sequence[TestResult], axes: Axes) -> None:
    for test in tests:
        request_counts, log_evalues = zip(*test.details["trace"], strict=True)
        (line,) = axes.plot(request_counts, log_evalues, label=test.name.replace("$", ""), marker=".", ms=3)
        axes.axhline(test.details["threshold"], color=line.get_color(), linestyle="--", linewidth=1)
    axes.axhline(0, **ZERO_LINE_STYLE)
    axes.set(xlabel="requests", ylabel="log₁₀ e-value", xlim=(0, None))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(7, integer=True))


def _plot_agreement(points: Sequence[dict[str, float]], axes: Axes) -> None:
    context_lengths, agreements, lower_bounds, upper_bounds = (
        [point[key] for point in points] for key in ("shared", "value", "low", "high")
    )
    axes.vlines(context_lengths, lower_bounds, upper_bounds, color=BLUE, alpha=0.5)
    axes.plot(context_lengths, agreements, "o")
    axes.axhline(0, **ZERO_LINE_STYLE)
    axes.set(
        xlabel="shared context tokens",
        ylabel="agreement",
        xlim=(min(context_lengths) - 0.5, max(context_lengths) + 0.5),
    )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


def _iterate_series(details: dict[str, Any], key: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the data and style of the baseline's series, if present, and then of the audit's series."""
    if baseline_series := details.get(f"baseline_{key}"):
        yield baseline_series, {"label": "baseline", "color": ORANGE}
    yield details[key], {"label": "this audit", "color": BLUE}


def _plot_integer_histograms(details: dict[str, Any], axes: Axes) -> None:
    all_values = [value for value_counts, _ in _iterate_series(details, "counts") for value, _ in value_counts]
    min_value, max_value = min(all_values), max(all_values)
    bin_edges = np.linspace(min_value - 0.5, max_value + 0.5, min(max_value - min_value + 1, MAX_BIN_COUNT) + 1)
    for value_counts, style in _iterate_series(details, "counts"):
        values, counts = np.array(value_counts).T
        axes.hist(values, bin_edges.tolist(), weights=counts / counts.sum(), histtype="stepfilled", alpha=0.6, **style)
    axes.set(xlabel="integer", ylabel="fraction of responses")


def _plot_integer_cdfs(details: dict[str, Any], axes: Axes) -> None:
    for value_counts, style in _iterate_series(details, "counts"):
        values, counts = np.array(value_counts).T
        axes.ecdf(values, counts, **style)
    axes.set(xlabel="integer", ylabel="cumulative fraction")


def _plot_lorenz_curves(details: dict[str, Any], axes: Axes) -> None:
    ranks = np.array(details["lorenz"]["ranks"])
    axes.plot(ranks, (ranks[-1] + 1 - ranks) / ranks[-1], "--", color=GRAY, linewidth=1)
    for curve, style in _iterate_series(details, "lorenz"):
        draw_lorenz_curve(axes, curve, **style)


def _plot_logit_histograms(details: dict[str, Any], axes: Axes) -> None:
    if "single" in details:
        draw_histogram(axes, details["single"], label="one prompt", color=GRAY, linestyle=":")
    for histogram, style in _iterate_series(details, "histogram"):
        draw_histogram(axes, histogram, fill=True, alpha=0.6, **style)
