"""`markprobe watch --variants` and `--junit`, against an endpoint that can omit the watermark at one temperature."""

import json
from xml.etree import ElementTree

import pytest

from markprobe_analysis.watch.events import CheckThresholds
from markprobe_api.v1.audit_pb2 import ACCESS_TEXT
from tests.support import fakes
from tests.support.cli import run_cli
from tests.support.drifting import DriftingModel

VARIANT_ARGUMENTS = ["--tests", "window", "--verdict-only", "--seed", 1, "--variants", "low-temperature"]


@pytest.fixture
def models_by_temperature(monkeypatch):
    """The simulated model for each temperature. The key None selects requests without a `temperature` field."""
    models_by_temperature = {None: DriftingModel("gumbel"), 0.7: DriftingModel("gumbel", seed=1)}

    async def open_target(settings):
        async def generate_responses(prompts):
            return models_by_temperature[settings.request_fields.get("temperature")].generate_responses(prompts)

        target = fakes.FakeTarget(access=ACCESS_TEXT, batch_size=250)
        target.generate_responses = generate_responses
        return target

    monkeypatch.setattr("markprobe_probe.arms.open_target", open_target)
    return models_by_temperature


def test_watermark_removed_from_one_variant_fails_only_that_variant(models_by_temperature, tmp_path):
    junit_path = tmp_path / "watch.xml"

    def run_watch():
        result = run_cli(
            "watch", "fake/model", *VARIANT_ARGUMENTS, "--expect", "watermarked", "--json", "--junit", junit_path
        )
        checks = json.loads(result.stdout)["checks"]
        assert [check["name"] for check in checks] == ["fake/model", "fake/model [low-temperature]"]
        return result.exit_code, [(check["event"], check["expectation"]["passed"]) for check in checks]

    assert run_watch() == (0, [("first", True), ("first", True)])
    models_by_temperature[0.7] = DriftingModel(seed=2)
    assert run_watch() == (6, [("unchanged", True), ("mark_gone", False)])
    plain_case, variant_case = ElementTree.parse(junit_path).iter("testcase")
    assert (plain_case.find("failure"), variant_case.get("name")) == (None, "fake/model [low-temperature]")
    assert variant_case.find("failure").get("message").startswith("The watermark is gone. Expected: a watermark.")


@pytest.mark.parametrize(("options", "exit_code"), [(["--max-requests", 1], 4), (["--alpha", 0.5], 2)])
def test_check_without_a_result_is_a_junit_error(models_by_temperature, tmp_path, options, exit_code):
    result = run_cli("watch", "fake/model", *options, "--junit", junit_path := tmp_path / "watch.xml")
    assert (result.exit_code, ElementTree.parse(junit_path).getroot().get("errors")) == (exit_code, "1")


def test_variants_share_the_annual_alpha(models_by_temperature, embedded_client):
    options = {"tests": "window", "verdict_only": True, "max_requests": 1, "checks_per_year": 100_000}
    checks = embedded_client.watch("fake/model", variants=["low-temperature"], **options).checks
    alphas = [embedded_client.report(check.audits[0]).alpha for check in checks]
    assert alphas == pytest.approx([CheckThresholds(checks_per_year=200_000).audit_alpha] * 2)


def test_dry_run_estimates_the_cost_of_every_variant(models_by_temperature, embedded_client):
    plain_quote, quote = (
        embedded_client.watch("fake/model", tests="window", variants=variants, dry_run=True)
        for variants in (None, "stream,json")
    )
    assert (quote.max_requests, quote.usual_requests) == (3 * plain_quote.max_requests, 3 * plain_quote.usual_requests)
    assert embedded_client.list() == []


def test_list_shows_the_variant_label_of_each_audit(models_by_temperature):
    run_cli("watch", "fake/model", *VARIANT_ARGUMENTS, "--max-requests", 1, "--label", "team=search")
    variant_row, plain_row = run_cli("list").stdout.splitlines()[1:]
    assert variant_row.endswith("team=search, variant=low-temperature")
    assert plain_row.endswith("team=search, variant=plain")


def test_page_and_reason_use_the_term_baseline(models_by_temperature, tmp_path):
    options = "--tests", "window", "--verdict-only", "--seed", 1, "--html", (page_path := tmp_path / "watch.html")
    run_cli("watch", "fake/model", *options)
    models_by_temperature[None] = DriftingModel(seed=2)
    assert "of the baseline's" in run_cli("watch", "fake/model", *options).stdout
    page_html = page_path.read_text()
    assert "baseline audit" in page_html
    assert "reference" not in page_html
