"""`--junit`: results as JUnit XML, which CI systems display."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import click

from markprobe.cli.files import OUTPUT_PATH_TYPE, validate_output_path
from markprobe.escaping import escape_control_characters
from markprobe_api.errors import MarkprobeError

ELEMENT_BY_STATUS = {"failed": "failure", "inconclusive": "error", "error": "error", "skipped": "skipped"}
"""The status `inconclusive` maps to `error`, since its exit code also fails a CI job."""

junit_option = click.option(
    "--junit", "junit_path", type=OUTPUT_PATH_TYPE, callback=validate_output_path, help="Also write JUnit XML."
)


class JUnitCase(NamedTuple):
    """One `testcase` element."""

    name: str
    status: str
    """`passed`, or a key of `ELEMENT_BY_STATUS`."""
    message: str


def write_junit(path: Path | None, command_name: str, cases: Sequence[JUnitCase]) -> None:
    """Write `cases` as one test suite, unless `path` is None."""
    from markprobe.files import write_file

    if path:
        write_file(path, [format_junit(f"markprobe.{command_name}", cases)])


@contextmanager
def write_junit_on_error(path: Path | None, command_name: str, case_name: str) -> Iterator[None]:
    """Write a `MarkprobeError` as the only case and re-raise it, so that CI does not read an earlier run's file."""
    try:
        yield
    except MarkprobeError as error:
        write_junit(path, command_name, [JUnitCase(case_name, "error", str(error))])
        raise


def format_junit(suite_name: str, cases: Sequence[JUnitCase]) -> str:
    """Return the XML document. Control characters are escaped, since XML 1.0 cannot represent them."""
    tags = [ELEMENT_BY_STATUS.get(case.status) for case in cases]
    count_attributes = {
        "tests": str(len(cases)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
    }
    root = ElementTree.Element("testsuites", count_attributes)
    suite = ElementTree.SubElement(
        root, "testsuite", count_attributes, name=suite_name, skipped=str(tags.count("skipped"))
    )
    for case, tag in zip(cases, tags, strict=True):
        name, message = escape_control_characters(case.name), escape_control_characters(case.message)
        element = ElementTree.SubElement(suite, "testcase", classname=suite_name, name=name)
        if tag == "skipped":
            ElementTree.SubElement(element, tag, message=message)
        elif tag:
            ElementTree.SubElement(element, tag, type=case.status, message=message).text = message
        else:
            ElementTree.SubElement(element, "system-out").text = message
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"
