"""Cost estimates of a dry run."""

import pytest


@pytest.mark.parametrize("api", ["chat", "anthropic"])
def test_dry_run_includes_reasoning_tokens(vendor_server, embedded_client, api):
    options = vendor_server.get_audit_arguments(api) | {"dry_run": True, "max_total_tokens": 200_000}
    baseline_quote = embedded_client.audit(**options)
    reasoning_quote = embedded_client.audit(**options, thinking_tokens=2048)
    assert reasoning_quote.usual_tokens == baseline_quote.usual_tokens + 2048 * baseline_quote.usual_requests
    assert not baseline_quote.warnings
    assert "--max-total-tokens 200,000 is too low" in reasoning_quote.warnings[0]
