"""The SDK's default progress bar."""

import io
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support import fakes


def run_audit(client, **options):
    return client.audit(fakes.generate_integer, samples=3, **fakes.INTEGER_AUDIT_OPTIONS, **options)


@pytest.mark.parametrize(
    ("is_tty", "options", "is_bar_expected"),
    [(True, {}, True), (False, {}, False), (True, {"on_progress": None}, False)],
)
def test_progress_bar_is_shown_by_default_only_on_a_tty(embedded_client, monkeypatch, is_tty, options, is_bar_expected):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_tty
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    report = run_audit(embedded_client, **options)
    assert f"{report.id} integers" in stderr.getvalue() if is_bar_expected else stderr.getvalue() == ""


def test_notebook_display_is_updated_and_then_cleared(embedded_client, monkeypatch):
    display = Mock()
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    run_audit(embedded_client)
    *_, last_table, final_output = (call.args[0] for call in display.return_value.update.call_args_list)
    assert "3/3" in last_table._repr_mimebundle_([], [])["text/plain"]
    assert final_output == {"text/plain": ""}
