import random

import pytest

from markprobe_api.errors import UsageError
from markprobe_api.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_unicode_files_are_decoded_exactly(tmp_path, encoding):
    rng, path = random.Random(0), tmp_path / "input.txt"
    for text in [
        "",
        "€5\n£3",
        "# coding: latin-1\né",
        *("".join(rng.choices("ab 1\né€°—δ你", k=length)) for length in range(40)),
    ]:
        path.write_text(text, encoding)
        assert read_text(path) == text


def test_cp1252_file_is_decoded(tmp_path):
    (path := tmp_path / "input.txt").write_text("Où est le café ?", "cp1252")
    assert read_text(path) == "Où est le café ?"


@pytest.mark.parametrize(
    "content", ["Привет, мир. Как дела?".encode("cp1251"), "12".encode("utf-16-le"), bytes(range(256))]
)
def test_ambiguous_encoding_is_rejected(tmp_path, content):
    (path := tmp_path / "input.txt").write_bytes(content)
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read_text(path)


def test_file_above_max_bytes_is_rejected(tmp_path):
    (path := tmp_path / "input.txt").write_bytes(b"a" * (2**20 + 1))
    with pytest.raises(UsageError, match="larger than the 1 MiB"):
        read_text(path, 2**20)
