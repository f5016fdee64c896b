"""Creates and updates audit groups, whose audits share one budget."""

import secrets

from markprobe_analysis.budget import validate_limits
from markprobe_analysis.store import Store
from markprobe_analysis.validation import validate_expectation
from markprobe_api import limits
from markprobe_api.errors import UsageError
from markprobe_api.results.group import GROUP_ID_PREFIX
from markprobe_api.v1 import analysis_pb2 as pb


def create_group(store: Store, request: pb.CreateAuditGroupRequest) -> pb.AuditGroup:
    """Return the new group, which is stored unless `request.validate_only` is set.

    `CreateAudit` validates the options that depend on the target.
    """
    group, target_count = request.group, len(request.group.targets)
    if not 1 <= target_count <= limits.MAX_GROUP_TARGETS:
        raise UsageError(f"The number of targets must be in [1, {limits.MAX_GROUP_TARGETS}], got {target_count}.")
    if (distinct_count := len(set(group.targets))) < target_count:
        raise UsageError(f"The targets of a group must be distinct, got {distinct_count} distinct of {target_count}.")
    for name in group.targets:
        if not 0 < len(name) <= limits.MAX_LABEL_CHARACTERS:
            raise UsageError(
                f"A target's name must have 1 to {limits.MAX_LABEL_CHARACTERS:,} characters, got {len(name):,}."
            )
    if group.options.baseline or group.options.save_baseline or group.options.HasField("min_strength"):
        raise UsageError("--baseline, --save-baseline and --min-strength apply to one target only.")
    validate_limits(group.options.budget)
    validate_expectation(group.expect)
    group.id = GROUP_ID_PREFIX + secrets.token_hex(6)
    if not request.validate_only:
        store.create_group(group)
    return group


def update_group(store: Store, request: pb.UpdateAuditGroupRequest) -> pb.AuditGroup:
    """Return the group with the limits and the expectation of `request` applied."""
    validate_limits(request.budget)
    validate_expectation(request.expect)
    group = store.get_group(request.id).group
    group.options.budget.MergeFrom(request.budget)
    group.expect = request.expect or group.expect
    store.update_group(group)
    return group


def set_group_error(store: Store, request: pb.SetAuditGroupErrorRequest) -> None:
    """Store the first `MAX_LABEL_CHARACTERS` of `request.error_message` for `request.target`."""
    if request.target not in store.get_group(request.id).group.targets:
        raise UsageError(f"target must be one of the targets of {request.id}, got {request.target[:100]!r}.")
    store.set_group_error(request.id, request.target, request.error_message[: limits.MAX_LABEL_CHARACTERS])
