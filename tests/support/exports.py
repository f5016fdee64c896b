"""Reads and edits the header, which is the first line, of an export."""

import json

from tests.fixtures import read_fixture


def read_fixture_header(export_name):
    """Return the header of the stored export `export_name`, a key of `tests.fixtures.AUDIT_IDS`."""
    return json.loads(read_fixture(f"exports/{export_name}.jsonl").partition("\n")[0])


def edit_header(path, mutate_header):
    """Rewrite the export at `path` after `mutate_header` has modified its parsed header in place."""
    header_line, _, evidence_lines = path.read_text().partition("\n")
    mutate_header(header := json.loads(header_line))
    path.write_text(f"{json.dumps(header)}\n{evidence_lines}")
