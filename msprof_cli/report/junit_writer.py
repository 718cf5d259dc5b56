"""A report's checks as JUnit XML, which CI systems show as test results."""

from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from msprof_cli.report.model import Report
from msprof_cli.words import printable

_TAGS = {"fail": "failure", "error": "error"}


def render_junit(report: Report) -> Iterator[str]:
    name = printable(f"msprof-cli.{report.recipe}")
    statuses = Counter(check.status for check in report.checks)
    counts = {
        "tests": str(len(report.checks) or 1),
        "failures": str(statuses["fail"]),
        "errors": str(statuses["error"]),
    }
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name=name, skipped=str(int(not report.checks)))
    for check in report.checks:
        case = SubElement(suite, "testcase", classname=name, name=printable(check.name))
        message = printable(check.message)
        if check.status == "pass":
            SubElement(case, "system-out").text = message
        else:
            SubElement(case, _TAGS[check.status], message=message).text = message
    if not report.checks:
        # An empty suite would look like a pass.
        case = SubElement(suite, "testcase", classname=name, name="gate")
        SubElement(case, "skipped", message="No gate was asked for.")
    if report.warnings:
        SubElement(suite, "system-err").text = "\n".join(map(printable, report.warnings))
    indent(root)
    yield f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'
