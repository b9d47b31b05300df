"""The table as JUnit XML: a suite for each case. Only an expected pass is a passed test."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree as xml

from repromatrix.model import PytestResult
from repromatrix.report import wording
from repromatrix.report.grid import spell
from repromatrix.report.suites import outcome_of, tally_text
from repromatrix.results.table import Row, Table
from repromatrix.util.text import one_line

_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(table: Table, strict: bool = False) -> str:
    """`strict` leaves out what most readers use, but the xUnit plugin's junit-10.xsd forbids."""
    root = xml.Element("testsuites", name=f"repromatrix {table.run}")
    suites: dict[str, xml.Element] = {}
    for row in table.rows:
        if row.cell.case not in suites:
            suites[row.cell.case] = xml.SubElement(root, "testsuite", name=row.cell.case)
        _add(suites[row.cell.case], table, row)
    if table.gaps:  # otherwise a run in which nothing ran would look like a success
        suite = xml.SubElement(root, "testsuite", name="repromatrix")
        test = xml.SubElement(suite, "testcase", classname="repromatrix", name="is complete")
        xml.SubElement(test, "error", message=_text("; ".join(table.gaps)))
    for element in (root, *root):
        tags = Counter(inner.tag for inner in element.iter())
        element.set("tests", str(tags["testcase"]))
        element.attrib |= {total: str(tags[tag]) for total, tag in _TOTALS.items()}
    if strict:
        del root.attrib["skipped"]
        for test in root.iter("testcase"):
            for properties in test.findall("properties"):
                test.remove(properties)
    xml.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml.tostring(root, "unicode")}\n'


def render_strict(table: Table) -> str:
    return render(table, strict=True)


def _add(suite: xml.Element, table: Table, row: Row) -> None:
    result = row.result
    name = f"{row.cell.id} [{spell([(f'{row.stack} on', row.cell.target), *row.axes.items()])}]"
    test = xml.SubElement(suite, "testcase", classname=row.cell.case, name=_text(name))
    test.set("time", str(result.seconds or 0))
    how = {"reused_from": result.reused_from, "emulated": result.emulated and "true"}
    how["simulated"] = row.simulation.outcome if row.simulation else None
    if any(how.values()):
        properties = xml.SubElement(test, "properties")
        for key in filter(how.get, how):
            xml.SubElement(properties, "property", name=key, value=str(how[key]))
    shown = wording.cell_text(row).removeprefix("! ")
    _add_outcome(test, table, row, shown)
    output = [shown] if any(how.values()) else []  # or it would look like a fresh measurement
    output += _about_tests(result.tests)
    if output:
        xml.SubElement(test, "system-out").text = "\n".join(map(_text, output))


def _about_tests(tests: Sequence[PytestResult]) -> list[str]:
    """Count a suite's outcomes, and list each test that did not simply pass."""
    lines = [tally_text(tests)] if tests else []
    for test in tests:
        if outcome_of(test) != "passed":
            lines.append(": ".join(filter(None, (f"{outcome_of(test)} {test.id}", test.evidence))))
    return lines


def _add_outcome(test: xml.Element, table: Table, row: Row, shown: str) -> None:
    result = row.result
    if row.check.expected is False:
        tag, message = "failure", f"{shown}, {row.check.surprise}"
    elif result.status == "error":
        tag, message = "error", shown
    elif row.simulation:
        tag, message = "skipped", shown
    elif result.status != "pass":
        tag, message = ("skipped", f"{shown}, as expected" if row.check.expected else result.status)
    else:
        return
    detail = wording.detail(table, row, message)
    outcome = xml.SubElement(test, tag, type=result.cause or result.status)
    evidence = row.simulation.evidence if row.simulation else result.evidence
    outcome.set("message", _text(": ".join(filter(None, (message, evidence)))))
    outcome.text = "\n".join(_text(f"{label}: {text}") for label, text in detail.facts)


def _text(text: str) -> str:
    """Replace the characters that XML does not allow."""
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", one_line(text))
