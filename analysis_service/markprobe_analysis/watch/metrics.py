"""Prometheus gauges for the latest check of each watched target."""

from collections.abc import Iterable
from typing import get_args

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from markprobe_analysis.store import Store
from markprobe_analysis.store.history import list_latest_checks
from markprobe_api.results.report import Verdict
from markprobe_api.results.watch import AlertEvent, Check


class WatchCollector(Collector):
    """Reads the store on every scrape, so gauges persist across restarts and include other processes' checks."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def describe(self) -> Iterable[GaugeMetricFamily]:
        """Return no metrics. Without this method, registration would call `collect` and read the store."""
        return ()

    def collect(self) -> Iterable[GaugeMetricFamily]:
        """Return the gauges. The label `target` is the name of the check history."""

        def create_gauge(name: str, documentation: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"markprobe_watch_{name}", documentation, labels=["target", *labels])

        timestamp_gauge = create_gauge("last_check_timestamp_seconds", "Unix time of the latest check.")
        success_gauge = create_gauge("last_check_success", "0 if the latest check was could_not_check, else 1.")
        verdict_gauge = create_gauge("verdict", "1 for the verdict of the latest check, 0 for the others.", "verdict")
        strength_gauge = create_gauge("strength", "The watermark strength that the latest check measured.", "measure")
        alert_gauge = create_gauge("alert", "1 from a watermark's removal or weakening until it is restored.", "event")
        expectation_gauge = create_gauge(
            "expectation_met", "1 if --expect was met, 0 if not; absent if unknown.", "expected"
        )
        for name, check_json in list_latest_checks(self._store):
            check = Check.model_validate_json(check_json)
            timestamp_gauge.add_metric([name], check.time.timestamp())
            success_gauge.add_metric([name], int(check.event != "could_not_check"))
            for verdict in get_args(Verdict):
                verdict_gauge.add_metric([name, verdict], int(check.verdict == verdict))
            # Checks that predate the field `alert` have only their event.
            open_event = check.alert.event if check.alert else check.event
            for event in get_args(AlertEvent):
                alert_gauge.add_metric([name, event], int(open_event == event))
            if check.strength:
                strength_gauge.add_metric([name, check.strength.measure], check.strength.value)
            if check.expectation and check.expectation.passed is not None:
                expectation_gauge.add_metric([name, check.expectation.expected], int(check.expectation.passed))
        return timestamp_gauge, success_gauge, verdict_gauge, strength_gauge, alert_gauge, expectation_gauge
