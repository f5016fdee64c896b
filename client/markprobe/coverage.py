"""Runs the audits that the analysis service requests for one coverage run."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from markprobe.auditor import Auditor
from markprobe.calls import Deadline, ProbeCalls, ProgressCallback
from markprobe.options import Options, Target, split_names
from markprobe.results import Progress, Quote, convert_quote
from markprobe.variants import PLAIN_VARIANT, apply_variant, select_variants
from markprobe_api.errors import RejectedError, ServiceError, TargetError, UsageError
from markprobe_api.results.coverage import Coverage
from markprobe_api.settings import Variant
from markprobe_api.v1 import analysis_pb2 as pb


def run_coverage(
    auditor: Auditor,
    target: Target,
    *,
    variants: str | Sequence[str] | None = None,
    dry_run: bool = False,
    on_progress: ProgressCallback | None = None,
    **keywords: Any,
) -> Coverage | Quote:
    """See `Client.coverage`."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    options, calls = Options.from_keywords(keywords), ProbeCalls()
    requested_names = split_names(variants or ())
    selected_variants = {PLAIN_VARIANT: Variant()} | select_variants(requested_names, auditor.settings.variants)
    request = pb.AdvanceCoverageRequest(
        options=options.build_audit_options(auditor.analyze_files)[0],
        expect=options.expect or "",
        validate_only=dry_run,
    )
    services = auditor.select_services(options.build_target_spec(target).name)

    specs_by_variant = {}
    for name, variant in selected_variants.items():
        variant_state = request.variants.add(
            name=name, expect=variant.expect, rejection_passes=variant.rejection_passes
        )
        variant_state.required = name in requested_names or name in auditor.settings.variants
        try:
            specs_by_variant[name] = Options.from_keywords(apply_variant(variant, keywords)).build_target_spec(target)
            variant_state.target.CopyFrom(auditor.describe_new_target(calls, services, specs_by_variant[name]))
        except (UsageError, TargetError) as error:
            if name == PLAIN_VARIANT:
                raise
            variant_state.error_message = str(error)

    deadline = Deadline(options.deadline)
    while (response := services.analysis.call_unary("AdvanceCoverage", request)).HasField("next"):
        variant_state = request.variants[response.next.variant_index]
        spec = specs_by_variant[variant_state.name]
        variant_state.audit_id = auditor.create_audit(services, spec, response.next.request).audit.id
        on_variant_progress = partial(_forward_progress, on_progress, variant_state.name) if on_progress else None
        try:
            calls.run_audit(
                services.probe, variant_state.audit_id, spec, deadline.remaining_seconds, on_variant_progress
            )
        except TargetError as error:
            if variant_state.name == PLAIN_VARIANT:
                raise
            variant_state.error_message, variant_state.rejected = str(error), isinstance(error, RejectedError)
        except ServiceError:
            # Like an exhausted budget, the deadline ends the run with partial results.
            if not deadline.is_exceeded:
                raise
        request.deadline_exceeded = deadline.is_exceeded
    if dry_run:
        return convert_quote(response.plan.quote, request.variants[0].target.name, list(response.plan.variant_names))
    return Coverage.model_validate_json(response.coverage_json)


def _forward_progress(on_progress: ProgressCallback, variant_name: str, progress: Progress) -> None:
    on_progress(progress._replace(experiment=f"{variant_name} {progress.experiment}"))
