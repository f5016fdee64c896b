"""Reports as HTML pages, terminal output and Matplotlib figures."""

import json
from html.parser import HTMLParser

from matplotlib.figure import Figure

import markprobe
from markprobe.cli import terminal
from markprobe_api.results.gate import EXPECTATIONS, evaluate_gate
from markprobe_api.results.summary import list_bounds
from markprobe_probe.targets.base import Response
from tests.support import fakes
from tests.support.audit import run_audit
from tests.support.cli import run_cli
from tests.support.payloads import INJECTION_PAYLOAD
from tests.support.simulation import SimulatedModel, build_synthetic_recording


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.figure_titles, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert not attributes.keys() & {"href", "onerror"}
        if "src" in attributes:
            assert attributes["src"].startswith("data:image/svg+xml;base64,")
            self.figure_titles.append(attributes["alt"])

    def handle_data(self, data):
        self.text += data


def test_report_page_orders_its_sections(module_client, watermarked_report):
    page = ParsedPage(module_client.html(watermarked_report))
    assert page.figure_titles[0] == "Evidence against requests"
    positions = [
        page.text.index(text)
        for text in (
            watermarked_report.reason,
            watermarked_report.method,
            watermarked_report.evidence_sha256,
            "Limitations",
        )
    ]
    assert positions == sorted(positions)
    assert watermarked_report.replies.examples[0] in page.text


def test_model_text_is_escaped_on_the_page_and_in_notebooks(monkeypatch, tmp_path):
    fakes.install_target(
        monkeypatch,
        inject_fault=lambda call_number: (
            Response(INJECTION_PAYLOAD, model=INJECTION_PAYLOAD) if call_number == 1 else None
        ),
    )
    path, test_options = tmp_path / "page.html", ["--tests", "rng-divergence,mean-adjacent,dip", "--samples", 9]
    report = json.loads(
        run_cli(
            "audit", "openai/m", *test_options, "--label", f"a={INJECTION_PAYLOAD}", "--html", path, "--json"
        ).stdout
    )
    page = ParsedPage(html := path.read_text())
    assert page.figure_titles == ["Integers", "Integers, cumulative", "Lorenz curve", "Averaged logits"]
    assert page.text.count('<script>alert(1)</script><img src=x onerror="y">{{7*7}}\\x1b[31m\\u202e') == 3
    run_cli("show", report["id"], "--html", path)
    assert path.read_text() == html
    notebook_page = ParsedPage(
        markprobe.Report(**report | {"reason": INJECTION_PAYLOAD, "target": INJECTION_PAYLOAD})._repr_html_()
    )
    assert INJECTION_PAYLOAD in notebook_page.text
    assert "script" not in page.tags | notebook_page.tags


def test_unwritable_html_path_is_rejected_before_any_request(monkeypatch, tmp_path):
    target = fakes.install_target(monkeypatch)
    assert run_cli("audit", "openai/m", "--html", tmp_path / "absent" / "page.html").exit_code == 2
    assert not target.call_times


def test_coverage_page_lists_every_variant(module_client):
    coverage = module_client.coverage(
        SimulatedModel(build_synthetic_recording(), "gumbel"), variants="stream", seed=1, concurrency=1
    )
    page = ParsedPage(module_client.html(coverage))
    assert coverage.reason in page.text
    assert all(variant.reason in page.text for variant in coverage.variants)
    assert page.figure_titles


def test_sdk_returns_each_figure_of_the_page(module_client, monkeypatch):
    fakes.install_target(monkeypatch, max_integer=4)
    report = module_client.audit("fake/model", tests="rng-divergence,mean-adjacent", samples=9)
    figures = markprobe.create_figures(report)
    assert list(figures) == ["integers", "integers-cdf", "lorenz"]
    assert len(figures) == len(ParsedPage(module_client.html(report)).figure_titles)
    assert all(isinstance(figure, Figure) for figure in figures.values())
    lorenz_curve = report.test("mean-adjacent").details["lorenz"]
    assert list(figures["lorenz"].axes[0].lines[-1].get_ydata()) == lorenz_curve["mass"]


def test_page_and_terminal_have_the_same_order(module_client, watermarked_report, capsys, monkeypatch):
    fields = {
        "verdict": "not_detected",
        "reason": "No test detected a watermark.",
        "expectation": {"expected": "watermarked", "passed": False},
        "ruled_out": [{"scheme": scheme, "bound": "context width 2 to 8"} for scheme in ("gumbel", "synthid")],
        "not_ruled_out": [{"scheme": "post_generation"}],
        "example": {"prompt": "Name a fruit.", "response": "Quince"},
        "request_sha256": "ab" * 32,
        "settings": {"device": "cuda", "device_name": "H100", "dtype": "bfloat16"},
    }
    report = markprobe.Report(**watermarked_report.model_dump() | fields)
    expected_texts = [
        "Expected: a watermark. The expectation was NOT met.",
        report.reason,
        "Gumbel-max; SynthID-Text",
        "context width 2 to 8",
        "watermarks added after generation",
        "A watermark uses a secret key",
        "Name a fruit.",
        "Quince",
        report.request_sha256,
        "response text",
        "cuda, H100, bfloat16",
    ]
    monkeypatch.setenv("COLUMNS", "200")
    terminal.print_report(report)
    for output in (ParsedPage(module_client.html(report)).text, capsys.readouterr().out):
        positions = [output.index(text) for text in expected_texts]
        assert positions == sorted(positions)


def test_group_page_lists_every_target_and_escapes_errors(monkeypatch, tmp_path):
    async def open_target(settings):
        if settings.model == "fake/failing":
            raise markprobe.TargetError(INJECTION_PAYLOAD)
        return fakes.FakeTarget()

    monkeypatch.setattr("markprobe_probe.arms.open_target", open_target)
    options = (
        "--tests",
        "rng-divergence",
        "--samples",
        3,
        "--expect",
        "unmarked",
        "--html",
        (path := tmp_path / "group.html"),
    )
    assert run_cli("audit", "fake/healthy", "fake/failing", *options).exit_code == 1
    page = ParsedPage(path.read_text())
    assert all(
        text in page.text for text in ("fake/healthy: no verdict sought", "fake/failing: error", "<script>alert(1)")
    )
    assert "Expected: no watermark. The expectation could not be checked." in page.text
    assert "script" not in page.tags


def test_page_shows_min_strength_with_the_expectation(module_client, watermarked_report):
    fields = {"expectation": {"expected": "watermarked", "passed": False}, "min_strength": 0.8, "strong_enough": False}
    page = ParsedPage(module_client.html(markprobe.Report(**watermarked_report.model_dump() | fields)))
    assert "Expected: a watermark, with at least 0.8 of the baseline's strength. The expectation was NOT" in page.text


def test_request_digest_fits_one_line_of_80_columns(watermarked_report, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    terminal.print_report(watermarked_report.model_copy(update={"request_sha256": "ab" * 32}))
    (digest_line,) = (line for line in capsys.readouterr().out.splitlines() if "abab" in line)
    assert (digest_line, len(digest_line)) == (f"request SHA-256 {'ab' * 32}", 80)


def test_scheme_that_two_tests_rule_out_is_shown_once(module_client, capsys, monkeypatch):
    report = run_audit(
        SimulatedModel(build_synthetic_recording()).generate_responses, "logprobs", seed=0, verdict_only=True
    )
    bounds = [scheme_bound.bound for scheme_bound in report.ruled_out if scheme_bound.scheme == "synthid"]
    assert len(bounds) == 2
    monkeypatch.setenv("COLUMNS", "400")
    terminal.print_report(report)
    for output in (ParsedPage(module_client.html(report)).text, capsys.readouterr().out):
        assert "; or ".join(bounds) in output
    ruled_out_labels = [label for row in list_bounds(report) if row.is_ruled_out for label in row.schemes.split("; ")]
    assert len(ruled_out_labels) == len({scheme_bound.scheme for scheme_bound in report.ruled_out})


def test_audit_with_exhausted_budget_shows_ruled_out_schemes_and_does_not_pass_a_gate(
    module_client, capsys, monkeypatch
):
    model = SimulatedModel(build_synthetic_recording())
    request_count = run_audit(model.generate_responses, seed=0, verdict_only=True).usage.requests
    model = SimulatedModel(build_synthetic_recording())
    report = run_audit(model.generate_responses, seed=0, verdict_only=True, budget={"max_requests": request_count - 1})
    assert report.reason_code == "budget_exhausted"
    ruled_out_row = list_bounds(report)[0]
    assert (ruled_out_row.is_ruled_out, "SynthID-Text" in ruled_out_row.schemes) == (True, True)
    monkeypatch.setenv("COLUMNS", "400")
    terminal.print_report(report)
    for output in (ParsedPage(module_client.html(report)).text, capsys.readouterr().out):
        assert all(text in output for text in (ruled_out_row.schemes, ruled_out_row.bound, "audit is unfinished"))
    assert {evaluate_gate(report, expectation) for expectation in (None, *EXPECTATIONS)} == {"inconclusive"}
