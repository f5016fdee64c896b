"""The store: audits, their evidence and their latest reports, in one SQLite file."""

from markprobe_analysis.store.store import AuditWriter, Store, parse_stored_report

__all__ = ["AuditWriter", "Store", "parse_stored_report"]
