"""Formats a report as text, identically for the terminal, the HTML page and notebooks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from html import escape
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from markprobe_api.results.report import Estimate, ExpectationResult, Report, Scheme, TestResult, UsageCounts

Row = tuple[str, str]
"""A label and its value."""

REQUEST_DIGEST_LABEL = "request SHA-256"
UNRESTRICTED_BOUND = "any"
VERDICT_TITLES = {
    "watermarked": "Watermarked",
    "not_detected": "No watermark detected",
    "inconclusive": "Inconclusive",
    "changed": "Different from the reference",
}
OUTCOME_LABELS = {"found": "detected", "clear": "not detected", "unsure": "inconclusive", "described": "informational"}
EXPECTATION_LABELS = {"watermarked": "a watermark", "unmarked": "no watermark", "key": "the operator's key"}
ACCESS_LABELS = {
    "text": "response text only",
    "logprobs": "response text and the top log-probabilities",
    "logits": "the logits of the whole vocabulary",
}
FAMILY_LABELS = {
    "red_green": "green list",
    "gumbel": "Gumbel-max",
    "tournament": "tournament sampling",
    "fixed_sequence": "fixed key sequence",
    "unknown": "unknown family",
}
SCHEME_LABELS = {
    "gumbel": "Gumbel-max",
    "dual_key": "dual-key Gumbel-max",
    "synthid": "SynthID-Text",
    "textgrain": "textGrain",
    "green_list": "green list (KGW)",
    "min_hash_green_list": "min-hash green list",
    "unigram": "fixed green list (Unigram)",
    "fixed_sequence": "fixed key sequence",
    "dipmark": "DiPmark",
    "diluted": "watermarks on a minority of tokens or responses",
    "cross_request_masking": "watermarks that skip contexts used in earlier requests",
    "wide_context": "watermarks with a wider context than was tested",
    "per_response_nonce": "watermarks with a new key for each response",
    "post_generation": "watermarks added after generation",
}
MEASURE_LABELS = {
    "delta": "logit bias δ",
    "repeats": "probability that two responses are identical",
    "diversity loss of repeated choices": "relative decrease in the diversity of repeated choices",
    # The following measures occur in stored reports of plan version 1.
    "steering of open picks": "effect size on open-set choices",
    "steering of listed picks": "effect size on closed-set choices",
    "variety of repeated picks": "relative decrease in the diversity of repeated choices",
}


class BoundRow(NamedTuple):
    """A row of the table of schemes. Schemes with the same result and bound share a row."""

    is_ruled_out: bool
    schemes: str
    bound: str


def get_status(report: Report) -> str:
    """Return the verdict, or `no_verdict_sought` for a finished audit that ran only descriptive tests.

    An `inconclusive` verdict becomes `changed` if its cause is an unexplained difference from the reference.
    """
    if report.reason_code == "differs_from_reference":
        return "changed"
    return report.verdict if report.verdict_sought or not report.finished else "no_verdict_sought"


def get_title(report: Report) -> str:
    """Return the result as a heading."""
    descriptive_titles = {True: "Changed", False: "No change detected", None: "No verdict requested"}
    return VERDICT_TITLES.get(get_status(report), descriptive_titles[report.changed])


def describe_expectation(expectation: ExpectationResult, min_strength: float | None = None) -> str:
    """Return two sentences: `expectation.expected` with any `min_strength`, and `expectation.passed`."""
    label = EXPECTATION_LABELS.get(expectation.expected, expectation.expected)
    if min_strength is not None and expectation.expected != "unmarked":
        label += f", with at least {min_strength:g} of the baseline's strength"
    outcome = {True: "was met", False: "was NOT met", None: "could not be checked"}[expectation.passed]
    return f"Expected: {label}. The expectation {outcome}."


def explain_verdict(report: Report) -> str:
    """Return the interpretation and the limitations of `report.verdict`."""
    match get_status(report):
        case "watermarked":
            return (
                "The output carries a statistical watermark. The test is designed to give this verdict on at most 1 in "
                f"{1 / report.alpha:,.0f} audits of an unwatermarked model. It does not show who owns the key."
            )
        case "not_detected":
            return "This is not proof that there is no watermark."
        case "inconclusive":
            return "This audit neither detected a watermark nor established that there is none."
        case "changed":
            return "The two targets differ. The difference is not specific to a watermark."
    return "This report does not state whether there is a watermark."


def list_findings(report: Report) -> Iterator[Row]:
    """Yield the measurements that accompany the verdict."""
    if report.scheme:
        yield "scheme", format_scheme(report.scheme)
    if report.strength:
        yield "strength", format_estimate(report.strength)
    if report.relative_strength:
        yield "relative strength", f"{format_interval(report.relative_strength)} of the baseline's"
    if report.variety_lost:
        yield "diversity loss", format_estimate(report.variety_lost)
    if report.min_strength is not None:
        result_text = {True: "yes", False: "no", None: "undetermined"}[report.strong_enough]
        yield "minimum strength met", f"{result_text} (minimum: {report.min_strength:g} of the baseline)"
    if (test := report.test("reference")) and "change_p_value" in test.details:
        result_text = "differs" if test.details["is_changed"] else "no difference detected"
        fields_text = f" (overridden fields: {names})" if (names := report.settings.get("reference_fields")) else ""
        yield "reference", f"{report.settings.get('reference')}{fields_text}: {result_text}"
    if report.baseline:
        result_text = {True: ": changed", False: ": no change detected", None: ""}[report.changed]
        yield "baseline", report.baseline + result_text
    if not report.verified:
        yield "verified", "no: the verdict is copied from the file, not recomputed from evidence, and passes no gate"


def list_bounds(report: Report) -> list[BoundRow]:
    """Return the rows for `report.ruled_out`, followed by those for `report.not_ruled_out`.

    A scheme appears once per result. If several tests list it, their bounds are joined as alternatives.
    """
    labels: dict[tuple[bool, str], list[str]] = defaultdict(list)
    for is_ruled_out, scheme_bounds in ((True, report.ruled_out), (False, report.not_ruled_out)):
        bounds_by_scheme: dict[str, list[str]] = defaultdict(list)
        for scheme_bound in scheme_bounds:
            bounds_by_scheme[scheme_bound.scheme].append(scheme_bound.bound or UNRESTRICTED_BOUND)
        for scheme, bounds in bounds_by_scheme.items():
            bound = UNRESTRICTED_BOUND if UNRESTRICTED_BOUND in bounds else "; or ".join(bounds)
            labels[is_ruled_out, bound].append(SCHEME_LABELS.get(scheme, scheme.replace("_", " ")))
    return [BoundRow(is_ruled_out, "; ".join(names), bound) for (is_ruled_out, bound), names in labels.items()]


def list_provenance(report: Report) -> Iterator[Row]:
    """Yield the request digest, the access level, the device, and the markprobe and plan versions."""
    if report.request_sha256:
        yield REQUEST_DIGEST_LABEL, report.request_sha256
    yield "access obtained", ACCESS_LABELS[report.access]
    if device := report.settings.get("device"):
        yield "device", ", ".join(filter(None, (device, *map(report.settings.get, ("device_name", "dtype")))))
    if report.usage.requests:
        yield "evaluated by", f"markprobe {report.version}, plan version {report.plan_version}"


def format_test_result(test: TestResult) -> str:
    """Return a test's outcome, followed by its summary if it has one."""
    return ": ".join(filter(None, (OUTCOME_LABELS[test.outcome], test.summary)))


def format_interval(estimate: Estimate) -> str:
    """Return the value and its confidence interval."""
    return f"{estimate.value:.3g} (95% CI {estimate.low:.3g} to {estimate.high:.3g})"


def format_estimate(estimate: Estimate) -> str:
    """Return the value, its confidence interval and its measure."""
    return f"{format_interval(estimate)}, as the {MEASURE_LABELS.get(estimate.measure, estimate.measure)}"


def format_scheme(scheme: Scheme) -> str:
    """Return the scheme's family and each parameter that was estimated."""
    parts = [FAMILY_LABELS.get(scheme.family, scheme.family)]
    parameter_labels = {"context_width": "context width", "delta": "δ", "gamma": "γ", "key_length": "key length"}
    for field, label in parameter_labels.items():
        value, interval = getattr(scheme, field), getattr(scheme, f"{field}_interval")
        interval_text = f" ({interval[0]:.4g} to {interval[1]:.4g})" if interval and interval[0] != interval[1] else ""
        if value is not None or interval_text:
            parts.append(f"{label}{'' if value is None else f' {value:.4g}'}{interval_text}")
    if scheme.masks_repeats is not None:
        parts.append(f"repeated contexts {'skipped' if scheme.masks_repeats else 'watermarked'}")
    return ", ".join(parts)


def format_usage(usage: UsageCounts) -> str:
    """Return the request and token counts."""
    return f"{usage.requests:,} requests, {usage.input_tokens:,} input and {usage.output_tokens:,} output tokens"


def format_counts(counts: Mapping[str, int]) -> str:
    """Return each name with its count."""
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def format_html_card(report: Report) -> str:
    """Return a short HTML summary for notebooks, which inherits the notebook's colors."""
    style = 'style="text-align: left"'
    title, *paragraphs = map(escape, _list_header_lines(report))
    rows = [
        f"<tr><th {style}>{escape(name)}</th><td {style}>{escape(text)}</td></tr>" for name, text in _list_rows(report)
    ]
    # The classes stop MathJax from parsing dollar signs in a model's text as formulas.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><h3>{title}</h3>'
        f"{''.join(f'<p>{text}</p>' for text in paragraphs)}<table>{''.join(rows)}</table></div>"
    )


def format_summary(report: Report) -> str:
    """Return the plain-text summary for `print(report)`, with control characters escaped."""
    lines = [*_list_header_lines(report), *(f"  {label}: {value}" for label, value in _list_rows(report))]
    return "\n".join(
        "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
        for line in lines
    )


def _list_header_lines(report: Report) -> list[str]:
    expectation = [describe_expectation(report.expectation, report.min_strength)] if report.expectation else []
    return [f"{report.target}: {get_status(report).replace('_', ' ')}", *expectation, report.reason]


def _list_rows(report: Report) -> list[Row]:
    return [
        *([] if report.p_value is None else [("p-value", f"{report.p_value:.2g}, against α = {report.alpha:g}")]),
        *list_findings(report),
        *(
            ("ruled out" if row.is_ruled_out else "not ruled out", f"{row.schemes} ({row.bound})")
            for row in list_bounds(report)
        ),
        *list_provenance(report),
        *((test.name, format_test_result(test)) for test in report.tests),
        ("requests", f"{report.usage.requests:,}"),
        ("audit", report.id),
    ]
