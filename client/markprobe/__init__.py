"""Detects whether a language model watermarks its output, without the key.

>>> report = markprobe.audit("openai/my-model", base_url="http://localhost:8000/v1")
>>> report.verdict, report.p_value
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from markprobe_api.errors import LimitError, MarkprobeError, NotFoundError, ServiceError, TargetError, UsageError

if TYPE_CHECKING:
    from markprobe.client import Client, audit, audit_async
    from markprobe.figures import create_figures
    from markprobe.gate import ExpectationError
    from markprobe.results import GroupQuote, Progress, Quote, Summary
    from markprobe_api.results.group import AuditGroup
    from markprobe_api.results.report import Report

# Imported on first access, so that `markprobe --help` does not load gRPC and pydantic.
_LAZY_EXPORTS = {
    "Client": "markprobe.client",
    "audit": "markprobe.client",
    "audit_async": "markprobe.client",
    "create_figures": "markprobe.figures",
    "ExpectationError": "markprobe.gate",
    "GroupQuote": "markprobe.results",
    "AuditGroup": "markprobe_api.results.group",
    "Progress": "markprobe.results",
    "Quote": "markprobe.results",
    "Summary": "markprobe.results",
    "Report": "markprobe_api.results.report",
}

__all__ = [
    "AuditGroup",
    "Client",
    "ExpectationError",
    "GroupQuote",
    "LimitError",
    "MarkprobeError",
    "NotFoundError",
    "Progress",
    "Quote",
    "Report",
    "ServiceError",
    "Summary",
    "TargetError",
    "UsageError",
    "audit",
    "audit_async",
    "create_figures",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
