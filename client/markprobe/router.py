"""Routes calls to the configured services or to the local stack that `make up` started."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, SecretStr, ValidationError

from markprobe.results import Summary, convert_summary
from markprobe.services import Services
from markprobe_api import limits
from markprobe_api.errors import NotFoundError, ServiceError, UsageError
from markprobe_api.settings import Settings
from markprobe_api.v1 import analysis_pb2 as pb

STACK_FILE_NAME = "stack.json"


class _StackFile(BaseModel):
    probe: str
    analysis: str
    token: SecretStr


class ServiceRouter:
    """Selects the services for a target name or an audit id."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.default_services = Services(settings)
        self._stack_services = load_stack_services(settings)

    def close(self) -> None:
        """Close all connections and stop the embedded services."""
        for services in filter(None, (self.default_services, self._stack_services)):
            services.close()

    def select_services(self, target_name: str) -> Services:
        """Return the stack's services if `target_name` has no provider and is undefined, else the default services."""
        is_resolvable = "/" in target_name or target_name in self.settings.targets
        return self.default_services if is_resolvable or not self._stack_services else self._stack_services

    def call_owning_service(self, method_name: str, request: Any) -> tuple[Services, Any]:
        """Call `method_name` on the analysis service that stores `request.id`. Returns its services and response."""
        try:
            return self.default_services, self.default_services.analysis.call_unary(method_name, request)
        except NotFoundError:
            if not self._stack_services:
                raise
        return self._stack_services, self._stack_services.analysis.call_unary(method_name, request)

    def find_audit(self, audit_id: str, *, verify_evidence: bool = False) -> tuple[Services, pb.GetAuditResponse]:
        """Return the services that store an audit, and its record."""
        request = pb.GetAuditRequest(id=audit_id, as_text=True, verify_evidence=verify_evidence)
        return self.call_owning_service("GetAudit", request)

    def find_audit_to_resume(self, audit_id: str) -> tuple[Services, pb.GetAuditResponse]:
        """Like `find_audit`. The stack of `make up-local` shares the default store, so the target selects the probe."""
        services, record = self.find_audit(audit_id)
        target_services = self.select_services(record.audit.target.name)
        if services is self.default_services and target_services is not services:
            request = pb.GetAuditRequest(id=audit_id, as_text=True)
            with suppress(NotFoundError, ServiceError):
                return target_services, target_services.analysis.call_unary("GetAudit", request)
        return services, record

    def list_audits(self, limit: int | None, target_name: str) -> list[Summary]:
        """Return at most `limit` audits from all stores, newest first. An empty `target_name` matches every target."""
        summaries = list(_read_summaries(self.default_services, limit, target_name))
        if self._stack_services:
            try:
                summaries += _read_summaries(self._stack_services, limit, target_name)
            except ServiceError as error:
                warnings.warn(f"The audits of the local stack are omitted. {error}", stacklevel=3)
            summaries = list({summary.id: summary for summary in summaries}.values())
            summaries.sort(key=lambda summary: summary.created, reverse=True)
        return summaries[:limit]


def load_stack_services(settings: Settings) -> Services | None:
    """Return the services in `STACK_FILE_NAME`, or None if the file is absent or `settings` has service addresses."""
    path = settings.home / STACK_FILE_NAME
    if settings.probe or settings.analysis or not path.exists():
        return None
    try:
        stack = _StackFile.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        raise UsageError(f"{path} cannot be read; run `make down`, or remove it.") from None
    return Services(settings.model_copy(update={**dict(stack), "tls_ca": None}))


def _read_summaries(services: Services, limit: int | None, target_name: str) -> Iterator[Summary]:
    page_size = min(limit or limits.MAX_PAGE_SIZE, limits.MAX_PAGE_SIZE)
    request, row_count = pb.ListAuditsRequest(page_size=page_size, target=target_name), 0
    while True:
        page = services.analysis.call_unary("ListAudits", request)
        yield from map(convert_summary, page.audits)
        row_count += len(page.audits)
        if not page.next_page_token or (limit and row_count >= limit):
            return
        request.page_token = page.next_page_token
