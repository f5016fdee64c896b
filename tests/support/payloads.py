"""Untrusted text for tests of escaping."""

INJECTION_PAYLOAD = '<script>alert(1)</script><img src=x onerror="y">{{7*7}}\x1b[31m\u202e$\\frac$'
"""HTML, a Jinja expression, a terminal escape sequence, a bidirectional override and Matplotlib mathtext."""
