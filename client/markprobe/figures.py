"""Returns a report's figures as Matplotlib objects, which cannot be sent over gRPC."""

from typing import TYPE_CHECKING

from markprobe_api.results.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def create_figures(report: Report) -> dict[str, "Figure"]:
    """Return each figure of the report's HTML page, by name. No service is called."""
    from markprobe_analysis.report import figures

    return {spec.name: figures.create_figure(spec) for spec in figures.list_figure_specs(report)}
