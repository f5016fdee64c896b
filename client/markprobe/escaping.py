"""Escapes untrusted text, so that a terminal does not interpret it."""


def escape_control_characters(text: object) -> str:
    """Return `text` on one line, with each non-printable character replaced by its escape sequence."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))
