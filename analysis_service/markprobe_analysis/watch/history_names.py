"""Resolves the name of a deployment's history. Several deployments may share a target's name and host."""

from collections.abc import Mapping

from markprobe_analysis.store import Store
from markprobe_analysis.store.history import CheckHistory
from markprobe_api.identity import filter_routing_fields
from markprobe_api.results.report import Report
from markprobe_api.results.watch import Check
from markprobe_api.v1 import analysis_pb2 as pb


def resolve_history_name(store: Store, request: pb.AdvanceCheckRequest) -> str:
    """Return `request.name` unless another deployment's checks are stored under that name."""
    if not request.deployment:
        return request.name
    qualified_name = f"{request.name} ({request.deployment})"
    if CheckHistory(store, qualified_name).count_checks():
        return qualified_name
    history = CheckHistory(store, request.name)
    deployments = (Check.model_validate_json(check_json).deployment for check_json in reversed(history.list_checks()))
    if stored_deployment := next(filter(None, deployments), None):
        return request.name if stored_deployment == request.deployment else qualified_name
    # No check records a deployment (an explicit name or an older version), so the baseline's settings are compared.
    # A name from the settings file retains its history even if its settings change.
    baseline_json = history.get_baseline_json()
    if not baseline_json or not request.HasField("target") or ("/" not in request.name and " at " not in request.name):
        return request.name
    stored_settings = Report.model_validate_json(baseline_json).settings
    has_same_routing = _get_public_routing(stored_settings) == _get_public_routing(request.target.settings)
    return request.name if has_same_routing else qualified_name


def _get_public_routing(settings: Mapping[str, str]) -> tuple[object, ...]:
    field_names = filter_routing_fields(settings.get("request_fields", "").split(", "))
    return settings.get("base_url"), settings.get("api"), field_names
