"""Uploaded integer samples and logit arrays, through the CLI and the embedded services."""

import json
import pickle
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import markprobe
from tests.support.cli import run_cli
from tests.support.low_rank import LowRankModel

SAMPLE_INTEGERS = [3, 7, 7, 42, 100, 7, 3, 58]


def format_rows(template, header=""):
    return header + "".join(template.format(row_number, value) for row_number, value in enumerate(SAMPLE_INTEGERS, 1))


TEXT_BY_FORMAT = {
    "lines": format_rows("{1}\n"),
    "one row": ", ".join(map(str, SAMPLE_INTEGERS)),
    "spaces": " ".join(map(str, SAMPLE_INTEGERS)),
    "header": format_rows("{1}\n", "value\n"),
    "title and empty rows": format_rows("{0};{1}\n;\n\n", "Run 3, Tuesday\n\nid;value\n"),
    "decimal commas": format_rows("{0};{1},0\n", "sep=;\nid;value\n"),
    "pandas": format_rows('{0},"m, v2",{1}.0\n', ",model,answer\n"),
    "tabs": format_rows("gpt\t{1}\t\n", "model\tnumber\t\n"),
    "savetxt": format_rows("{1:.18e}\n", "# sample\n"),
    "json": json.dumps(SAMPLE_INTEGERS, indent=2),
    "json texts": json.dumps({"model": "m", "values": list(map(str, SAMPLE_INTEGERS))}),
    "json records": json.dumps([{"index": index, "value": value} for index, value in enumerate(SAMPLE_INTEGERS)]),
    "json lines": format_rows('{{"model": "m", "integer": {1}}}\n\n'),
}


@pytest.mark.parametrize("file_format", TEXT_BY_FORMAT)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_integers_are_read_in_each_format_and_encoding(module_client, tmp_path, file_format, encoding, newline):
    (path := tmp_path / "sample").write_text(TEXT_BY_FORMAT[file_format], encoding, newline=newline)
    assert module_client.analyze(path).tests[0].details["counts"] == [[3, 2], [7, 3], [42, 1], [58, 1], [100, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "contains no integers"),
        (b"value\n4\nseven\n9\n", "line 3 contains 'seven'"),
        (b"4\n4.5\n", "line 2 contains '4.5'"),
        (b"4\n1.000\n", "decimal or thousands"),
        (b"value,count\n1,20\n2,31\n3,9\n", "choose one of 'value', 'count' with --column"),
        (b"model,n\na,4\nb,5\nTotal,9\n", "line 4 is a summary"),
        (b"id,reply\n1,four\n2,five\n", "row numbers"),
        (b"id,value\n1,\n2,\n", "row numbers"),
        (b"model,value\nm,n/a\nm,4\nm,5\n", "line 2 contains 'n/a'"),
        (b"value\nNaN\n4\n5\n", "line 2 contains 'NaN'"),
        (b"4\n#DIV/0!\n5\n", "line 2 contains '#DIV/0!'"),
        ("value\n\uff13\n4\n5\n".encode(), "line 2 contains"),
        (b"// saved\n[1, 2]", "not valid JSON"),
        (b"[1, 2, true]", "item 3 contains 'True'"),
        (b"[1, 2,", "not valid JSON"),
        (b'{"a": 1}\n{"a": \n', "line 2 is not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (bytes(range(256)), "is not text"),
        (pickle.dumps([1, 2]), "is a pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_or_ambiguous_file_raises_a_specific_error(module_client, tmp_path, content, message):
    (path := tmp_path / "sample").write_bytes(content)
    with pytest.raises(markprobe.UsageError, match=re.escape(message)):
        module_client.analyze(path)


def test_comparing_two_samples_sets_changed_and_no_verdict(tmp_path):
    rng = np.random.default_rng(0)
    for file_name, max_value in (("a", 100), ("b", 100), ("c", 80)):
        np.savetxt(tmp_path / file_name, rng.integers(1, max_value + 1, (500, 2)), "%d", ",", header="x,y", comments="")
    results = [
        run_cli("analyze", tmp_path / "a", tmp_path / file_name, "--column", "y", "--json") for file_name in "bc"
    ]
    reports = [json.loads(result.stdout) for result in results]
    assert [(report["changed"], report["verdict"]) for report in reports] == [
        (False, "inconclusive"),
        (True, "inconclusive"),
    ]
    assert [result.exit_code for result in results] == [0, 0]
    missing_file_result = run_cli("analyze", tmp_path / "a", tmp_path / "absent")
    assert (missing_file_result.exit_code, "Cannot read" in missing_file_result.stderr) == (2, True)


def test_logits_are_read_from_npy_and_safetensors(module_client, tmp_path):
    unwatermarked_logits, watermarked_logits = (
        np.array([LowRankModel(delta)(f"{row_index} end") for row_index in range(12)]) for delta in (0, 16)
    )
    np.save(tmp_path / "unwatermarked.npy", unwatermarked_logits)
    np.save(tmp_path / "watermarked.npy", np.asfortranarray(watermarked_logits.reshape(3, 4, -1), ">f8"))
    save_file(
        {"logits": watermarked_logits.astype(ml_dtypes.bfloat16), "ids": np.arange(3)},
        tmp_path / "watermarked.safetensors",
    )
    for file_name in ("watermarked.npy", "watermarked.safetensors"):
        report = module_client.analyze(tmp_path / "unwatermarked.npy", tmp_path / file_name)
        assert report.test("dip").details["delta"] == pytest.approx(16, rel=0.1)
        assert (report.changed, report.verdict) == (True, "inconclusive")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([{"a": 1}]), "pickled objects"),
        (np.float32([[1, 2, 3], [1, np.nan, 3]]), "Row 2"),
        (np.full(100, 0.01), "contains probabilities"),
        (np.zeros((5000, 3)), "last axis"),
        (np.zeros((0, 3)), "floating-point logits"),
        (np.array(["a"]), "floating-point logits"),
    ],
)
def test_invalid_array_is_rejected(module_client, tmp_path, array, message):
    np.save(path := tmp_path / "logits.npy", array)
    with pytest.raises(markprobe.UsageError, match=message):
        module_client.analyze(path)
