"""The Prometheus gauges of watched targets."""

from datetime import UTC, datetime, timedelta

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from markprobe_analysis.service import STORE_FILE_NAME
from markprobe_analysis.store import Store
from markprobe_analysis.store.history import CheckHistory
from markprobe_analysis.watch.metrics import WatchCollector
from markprobe_api.results.watch import Check
from tests.fixtures import restore_store

START_TIME = datetime(2027, 1, 1, tzinfo=UTC)
STRENGTH = {"value": 2.0, "low": 1.9, "high": 2.1, "measure": "delta"}


def add_check(home_directory, target_name, day_offset, **fields):
    store = Store(home_directory / STORE_FILE_NAME)
    check = Check(time=START_TIME + timedelta(day_offset), reason="", **fields)
    CheckHistory(store, target_name).add_check(check.model_dump_json(), None)
    store.close()


def scrape_gauges(home_directory, target_name):
    """Reopen the store and return the gauges of `target_name`, keyed by metric name and label values."""
    store, registry = Store(home_directory / STORE_FILE_NAME), CollectorRegistry()
    registry.register(WatchCollector(store))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    store.close()
    return {
        " ".join([sample.name.removeprefix("markprobe_watch_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
        if target_name in sample.labels.pop("target")
    }


def test_gauges_report_the_latest_stored_check_of_each_target(home_directory):
    target_name = 'support "eu"\n} 1'
    add_check(home_directory, target_name, 0, event="first", verdict="watermarked", strength=STRENGTH)
    add_check(home_directory, "other", 0, event="first", verdict="watermarked", strength=STRENGTH)
    alert, expectation = {"event": "mark_gone", "since": START_TIME}, {"expected": "watermarked", "passed": False}
    add_check(
        home_directory, target_name, 2, event="unchanged", verdict="not_detected", alert=alert, expectation=expectation
    )
    gauges = scrape_gauges(home_directory, target_name)
    assert {key: value for key, value in gauges.items() if value} == {
        "last_check_timestamp_seconds": START_TIME.timestamp() + 2 * 86_400,
        "last_check_success": 1,
        "verdict not_detected": 1,
        "alert mark_gone": 1,
    }
    assert gauges["expectation_met watermarked"] == gauges["verdict watermarked"] == 0
    assert scrape_gauges(home_directory, "other")["strength delta"] == 2


def test_failed_check_exports_no_verdict_strength_or_expectation(home_directory):
    add_check(home_directory, "bot", 0, event="first", verdict="watermarked", strength=STRENGTH)
    add_check(
        home_directory, "bot", 1, event="could_not_check", expectation={"expected": "watermarked", "passed": None}
    )
    gauges = scrape_gauges(home_directory, "bot")
    assert [key for key, value in gauges.items() if value] == ["last_check_timestamp_seconds"]
    assert "expectation_met watermarked" not in gauges


def test_checks_of_plan_version_1_are_exported(home_directory):
    restore_store(home_directory)
    assert scrape_gauges(home_directory, "openai/m")["last_check_success"] == 1
