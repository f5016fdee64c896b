"""Validation and defaults of an audit's options, and the split of α between its detectors."""

import secrets
from difflib import get_close_matches

from markprobe_analysis.plan.parameters import AUDIT
from markprobe_analysis.plan.registry import TESTS
from markprobe_analysis.plan.spec import TestSpec
from markprobe_api.errors import UsageError
from markprobe_api.v1.audit_pb2 import ACCESS_LOGITS, AuditOptions, TargetInfo


def resolve_options(options: AuditOptions, target: TargetInfo) -> AuditOptions:
    """Validate `options` against `target`, and return a copy with every default set."""
    resolved_options = AuditOptions(
        alpha=AUDIT.default_alpha, seed=secrets.randbits(48), max_window=AUDIT.default_context_width
    )
    resolved_options.MergeFrom(options)
    if not 0 < resolved_options.alpha <= AUDIT.max_alpha:
        raise UsageError(f"alpha must be in (0, {AUDIT.max_alpha}], got {resolved_options.alpha:g}.")
    if not 1 <= resolved_options.max_window <= AUDIT.max_context_width:
        raise UsageError(f"max_window must be in [1, {AUDIT.max_context_width}], got {resolved_options.max_window}.")
    for name in options.tests:
        if name not in TESTS:
            raise UsageError(
                f"There is no test named {name!r}; try {', '.join(get_close_matches(name, TESTS) or TESTS)}."
            )
        if error_message := _find_unmet_requirement(TESTS[name], target):
            raise UsageError(error_message)
    requested_names = options.tests or [
        name
        for name, spec in TESTS.items()
        if (spec.alpha_weight or spec.requires_key) and not _find_unmet_requirement(spec, target)
    ]
    if not requested_names:
        raise UsageError(f"{target.name} returns only logits, which the audit's --access excludes.")
    resolved_options.tests[:] = [name for name in TESTS if name in requested_names]
    return resolved_options


def split_alpha(options: AuditOptions) -> dict[str, float]:
    """Return each detector's fraction of `options.alpha`, in proportion to its `alpha_weight`."""
    weights = {name: TESTS[name].alpha_weight for name in options.tests if TESTS[name].alpha_weight}
    return {name: options.alpha * weight / sum(weights.values()) for name, weight in weights.items()}


def _find_unmet_requirement(spec: TestSpec, target: TargetInfo) -> str | None:
    if spec.access > target.access:
        required_output = "full logits" if spec.access == ACCESS_LOGITS else "log-probabilities"
        return f"The test {spec.name} requires {required_output}, which this audit of {target.name} cannot access."
    if target.logits_only and spec.access < ACCESS_LOGITS:
        return f"The test {spec.name} requires text access, and {target.name} returns only logits."
    if spec.requires_key and not target.has_key:
        return f"The test {spec.name} requires the watermark's key; pass --key-file."
    if spec.requires_reference and not target.HasField("reference"):
        return f"The test {spec.name} requires a reference; pass --reference or --reference-field."
    return None
