"""Reads text files in any of the common encodings."""

from pathlib import Path

from markprobe_api.errors import UsageError

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""The candidate encodings. With more candidates, the detector misidentifies short UTF-8 files."""


def read_text(path: str | Path, max_bytes: int = 2**28) -> str:
    """Return the text of `path`, without a byte-order mark and with LF line endings."""
    from charset_normalizer import from_bytes

    try:
        with Path(path).open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > max_bytes:
        raise UsageError(f"{path} is larger than the {max_bytes // 2**20} MiB limit.")
    best_match = from_bytes(content, cp_isolation=ENCODINGS, preemptive_behaviour=False).best()
    if best_match is None or "\0" in (text := str(best_match)):
        raise UsageError(f"{path} is not text, or its encoding is ambiguous; save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
