"""An in-process audit driver that calls the experiments, plan and evaluator directly, without the gRPC services."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from markprobe_analysis import plan
from markprobe_analysis.evaluator import AuditEvaluator
from markprobe_api.results.report import Report
from markprobe_api.v1.analysis_pb2 import Audit
from markprobe_api.v1.audit_pb2 import Access, AuditOptions, TargetInfo
from markprobe_api.v1.evidence_pb2 import OUTCOME_FAILED, Observation
from markprobe_probe import experiments
from markprobe_probe.experiments.base import ExperimentContext
from markprobe_probe.targets.base import LogitsPrompt, Prompt, Response, get_public_fields

ResponseGenerator = Callable[[Sequence[Prompt | LogitsPrompt]], Sequence[Response | None]]
"""Returns the responses to one round of requests, with None for a failed request."""


def run_audit(
    generate_responses: ResponseGenerator,
    access: str = "text",
    baseline: Report | None = None,
    request_fields: dict | None = None,
    *,
    is_chat: bool = True,
    reference: ResponseGenerator | None = None,
    is_switch: bool = False,
    **options,
) -> Report:
    """Run an audit to completion. `request_fields` configure the target, and `options` are `AuditOptions` fields."""
    target = TargetInfo(name="simulated", access=Access.Value(f"ACCESS_{access.upper()}"), chat=is_chat, local=True)
    target.settings.update(get_public_fields(request_fields or {}))
    if reference:
        target.reference.name, target.reference.is_watermark_switch = "reference", is_switch
    audit = Audit(options=plan.resolve_options(AuditOptions(**options), target), target=target)
    audit.plan_version, audit.baseline_json = plan.VERSION, baseline.model_dump_json() if baseline else ""
    evaluator, context = AuditEvaluator(audit), ExperimentContext(audit.options, is_chat)
    while samples := evaluator.get_pending_samples():
        if evaluator.observed_sample_count + len(samples) > audit.options.budget.max_requests > 0:
            audit.budget_exhausted = True
            break
        probe_requests = [experiments.build_probe_request(sample, context) for sample in samples]
        requests_by_arm = defaultdict(list)
        for sample, probe_request in zip(samples, probe_requests, strict=True):
            requests_by_arm[sample.reference].append(probe_request.request)
        responses_by_arm = {
            is_reference: iter((generate_responses, reference)[is_reference](requests))
            for is_reference, requests in requests_by_arm.items()
        }
        for sample, probe_request in zip(samples, probe_requests, strict=True):
            response = next(responses_by_arm[sample.reference])
            failed_observation = Observation(number=sample.number, outcome=OUTCOME_FAILED, usage={"requests": 1})
            observation = (
                experiments.build_observation(sample, probe_request, response) if response else failed_observation
            )
            evaluator.add_observation(observation)
        evaluator.advance_round()
    return evaluator.build_report()
