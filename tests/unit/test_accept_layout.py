"""`accept` keeps a matrix file's comments, layout, anchors and encoding."""

import json
import re
import textwrap

import pytest
import yaml

from repromatrix.model import Expectation, Term
from repromatrix.tools.accept.yaml_edit import ListChange, MatrixText, change_lists
from support.matrices import load
from support.stored_runs import StoredRun, fails

HEAD = "# mine\nstacks: {s: {env: {V: [a, b]}}}  # two\ncases:\n"
NEW = "{when: {V: b}, cause: crash, match: killed by SIGSEGV}"
BLOCK = "- when: {V: b}\n{0}  cause: crash\n{0}  match: killed by SIGSEGV"


def block(indent):
    return indent * " " + BLOCK.replace("{0}", indent * " ")


def crashes_in_b(cell):
    return fails("killed by SIGSEGV", "crash") if cell["V"] == "b" else fails("NaN", "nan")


def only_b_fails(cell):
    return crashes_in_b(cell) if cell["V"] == "b" and cell["case"] == "c" else {}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("  c: {run: c.py}  # end\n", f"  c: {{run: c.py, expect: [{NEW}]}}  # end\n"),
        ("  c:\n    run: c.py # it", f"  c:\n    run: c.py # it\n    expect:\n{block(6)}"),
        (
            "  c:\n    run: c.py\n    title: >\n      long # text\n\n  # next\n  d: {run: c.py}\n",
            f"  c:\n    run: c.py\n    title: >\n      long # text\n    expect:\n{block(6)}\n"
            "\n  # next\n  d: {run: c.py}\n",
        ),
        (
            "  c:\n    expect:  # none yet\n    run: c.py\n",
            f"  c:\n    expect:  # none yet\n{block(6)}\n    run: c.py\n",
        ),
        (
            "  d: &base {run: c.py}\n  c: {<<: *base}\n",
            f"  d: &base {{run: c.py}}\n  c: {{<<: *base, expect: [{NEW}]}}\n",
        ),
        (
            "  c: &base {run: c.py}\n  d: *base\n",
            "  c: &base {run: c.py, expect: [{when: {V: b, case: c}, cause: crash, "
            "match: killed by SIGSEGV}]}\n  d: *base\n",
        ),
        (
            "  d: {run: c.py, expect: &known []}\n  c: {run: c.py, expect: *known}\n",
            "  d: {run: c.py, expect: &known [{when: {V: b, case: c}, cause: crash, "
            "match: killed by SIGSEGV}]}\n  c: {run: c.py, expect: *known}\n",
        ),
    ],
)
def test_a_first_entry_is_written_in_the_cases_own_style(tmp_path, before, after):
    run = StoredRun(tmp_path, (HEAD + before).encode(), only_b_fails)
    run.accept()
    assert run.text == HEAD + after


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_the_encoding_and_the_line_ends_stay(tmp_path, mark, encoding, newline):
    def saved(entries):
        text = f"{mark}{HEAD}  c:\n    run: c.py  # café\n    expect:\n{entries}"
        return text.replace("\n", newline).encode(encoding)

    run = StoredRun(tmp_path, saved("    # why\n    - cause: nan  # old"), crashes_in_b)
    run.accept()
    wanted = f"    # why\n    - when: {{V: a}}\n      cause: nan  # old\n{block(4)}"
    assert run.path.read_bytes() == saved(wanted)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_in_an_encoding_that_yaml_lacks_is_left_alone(tmp_path, encoding):
    saved = f"{HEAD}  c: {{run: c.py}}".encode(encoding)
    run = StoredRun(tmp_path, saved, crashes_in_b)
    assert "UTF-8" in run.accept(status=2)
    assert run.path.read_bytes() == saved


def test_json_stays_json(tmp_path):
    matrix = {"stacks": {"s": {"env": {"V": ["a", "b"]}}}, "cases": {"c": {"run": "c.py"}}}
    run = StoredRun(tmp_path, json.dumps(matrix, indent=2), crashes_in_b)
    run.accept()
    assert [e["cause"] for e in json.loads(run.text)["cases"]["c"]["expect"]] == ["nan", "crash"]


def test_json_gets_no_escape_that_only_yaml_has(tmp_path):
    matrix = {"stacks": {"s": {}}, "cases": {"c": {"run": "c.py"}}}
    message = 'ValueError: caf\xe9 \U0001f525\xa0is \x1b not "known"'
    run = StoredRun(tmp_path, json.dumps(matrix), lambda _: fails(message))
    run.accept()
    assert json.loads(run.text)["cases"]["c"]["expect"][0]["match"] == message


def test_an_entry_that_another_case_refers_to_is_left_alone(tmp_path):
    cases = "  c: {run: c.py, expect: [&e {cause: nan}]}\n  d: {run: c.py, expect: [*e]}\n"
    run = StoredRun(tmp_path, HEAD + cases, crashes_in_b)
    assert "has an anchor that others use" in run.accept(status=1)
    assert "expect: [&e {cause: nan}]" in run.text
    assert "Not as expected: 1 of the 4" in run.report(status=1)


LISTS = [
    "expect: [{cause: nan}, {when: {V: a}, cause: hang}]  # 1",
    "expect: [ {cause: nan} , {when: {V: a}, cause: hang}, ]",
    "expect: [  # 1\n  {cause: nan},  # 2\n  # 3\n  {when: {V: a},  # 4\n   cause: hang}  # 5\n]",
    "expect: [{cause: nan},  # 1\n  {when: {V: a}, cause: hang}]",
    "expect: [cause: nan, {cause: hang}]",
    "expect: &k  # 1\n- {cause: nan}  # 2\n\n# 3\n- {cause: hang, when: {V: a}}\n# 4",
    "expect:\n  -\n    cause: nan\n    note: |\n      a #b\n\n  - when:  # 1\n      V:  # 2\n"
    "        - a  # 3\n    # 4\n    cause: hang",
    "expect:\n  - <<: {when: {V: a}}\n    cause: nan\n  - {cause: hang, note: 'two\n      lines'}",
    "expect: {cause: nan}  # 1",
    "expect:\n  cause: nan  # 1\n  # 2\n  note: >\n    a\n\n    b",
    "expect: ~  # 1",
    "<<: {expect: [{cause: nan}]}",
    "<<: {expect: }",
]


@pytest.mark.parametrize("ending", ["", "\n    title: after\n"])
@pytest.mark.parametrize("entries", LISTS)
def test_any_change_to_any_list_reads_back_and_keeps_the_comments(tmp_path, entries, ending):
    text = f"{HEAD}  c:\n    pytest: c.py\n{textwrap.indent(entries, '    ')}{ending}"
    old = load(tmp_path, text.encode()).plan.cases["c"].expect
    when = (Term(kind="variable", name="V", values=("b",)),)
    new = Expectation(cause="crash", tests=tuple(f"c.py::test_{n}[x, y]" for n in range(9)))
    narrowed = [entry.model_copy(update={"when": when, "tests": new.tests}) for entry in old]
    last = max(len(old) - 1, 0)
    changes = [ListChange({}, {0: [new], len(old): [new, new]})]
    if old:
        changes += [
            ListChange({position: [] for position in range(len(old))}),
            ListChange({0: []}, {1: [new]}),
            ListChange({last: []}),
            ListChange({last: []}, {last: [new]}),
            ListChange({position: [entry, entry] for position, entry in enumerate(narrowed)}),
        ]
    for change in changes:
        edited = change_lists(MatrixText(text), {"c": change}).text
        assert load(tmp_path, edited.encode()).plan.cases["c"].expect == change.applied_to(old)
        assert sorted(re.findall("# .*", edited)) == sorted(re.findall("# .*", text))
        assert edited.endswith("\n") == text.endswith("\n")
        assert yaml.safe_load(edited)["cases"]["c"].get("title") == (
            "after" if ending[1:] else None
        )


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text.replace("crash", "hang"),
        lambda text: text.replace("run: c.py", "run: c.py, timeout: 1"),
        lambda text: text.replace("[a, b]", "[a, b, c]"),
        lambda text: text.replace("cases:", "case:"),
    ],
)
def test_an_edit_that_does_not_read_back_as_planned_is_not_saved(tmp_path, monkeypatch, spoil):
    def spoilt(source, changes):
        return MatrixText(spoil(change_lists(source, changes).text))

    monkeypatch.setattr("repromatrix.cli.accept.change_lists", spoilt)
    run = StoredRun(tmp_path, before := HEAD + "  c: {run: c.py}\n", only_b_fails)
    assert NEW in run.accept(status=2)
    assert run.text == before
