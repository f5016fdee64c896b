"""Reading a file of integers uses at most a fixed multiple of its size in memory."""

import json
import tracemalloc

import pytest

from markprobe_analysis.uploads.integers import read_integers

SAMPLE_INTEGERS = [index * 37 % 100 + 1 for index in range(20_000)]
TEXT_BY_FORMAT = {
    "lines": "\n".join(map(str, SAMPLE_INTEGERS)),
    "one row": " ".join(map(str, SAMPLE_INTEGERS)),
    "table": "id,value\n" + "".join(f"{index},{value}\n" for index, value in enumerate(SAMPLE_INTEGERS)),
    "json": json.dumps(SAMPLE_INTEGERS),
    "json columns": json.dumps({"id": list(range(len(SAMPLE_INTEGERS))), "value": SAMPLE_INTEGERS}),
}


@pytest.mark.parametrize("file_format", TEXT_BY_FORMAT)
def test_peak_memory_is_below_35_times_the_file_size(file_format):
    tracemalloc.start()
    try:
        counts = read_integers(TEXT_BY_FORMAT[file_format], "sample")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert counts == dict.fromkeys(range(1, 101), 200)
    assert peak_bytes < 35 * len(TEXT_BY_FORMAT[file_format])
