"""Taking the reproducer out of a bug report. It is a stranger's code, so it is only ever parsed."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from repromatrix.matrix.scripts import REPORT_MARK
from repromatrix.util.text import printable

# Python obeys a `coding:` comment only in the first two lines. Below these, none can make the
# file run as something other than what was shown.
_HEADER = f"""\
{REPORT_MARK}
# Read it first. With the line above, it runs only in a container, or with --backend local.
"""
_FENCE = re.compile(r"(?:`{3,}|~{3,}(?=\w*\s*$))(?:[ \t]*[\w+-]+[ \t]*$)?", re.MULTILINE)
_IMPORT = re.compile(r"[ \t]*(?:>>> |In \[\d+\]: )?(?:import \w|from \w[\w.]* import )")
_PROMPT = re.compile(r"^\s*(?:>>>|In \[\d+\]:|\.\.\.:?)(?: |$)")
_SHELL_LINE = re.compile(r"(?m)^(?=[!%]\s?\w|%%\w|pip3? install )")
_HERE_DOCUMENT = re.compile(r"(?ms)^.{0,80}?<<-? ?['\"]?(\w+)['\"]?[^\n]*\n(.*?)^\1$")
_COMMAND = re.compile(r"\bpython[\d.]* -c (['\"])((?:import|from) .*?)\1")
_ASKS_FOR_IT = re.compile(r"(?i)repro|minimal|\bM(?:R|W|CV)E\b")
_ANOTHER_PURPOSE = re.compile(r"(?i)work-?around|\bfix|solution|\bworks\b|\bpatch")
# A line of output or of prose, and not of Python.
_TEXT = re.compile(
    r"Traceback \(|-{10,}|#{2,} [A-Z]|\*\*[A-Z]|</\w+>|[\w.]*(?:Error|Exception): |\$ |>>> "
    r"|(?!class |else|try|finally|except)[A-Za-z][\w ]*:$|[A-Z][\w']*,? [A-Za-z]\w*\b"
)
_LONGEST = 2000  # lines


@dataclass(frozen=True)
class ReportedScript:
    code: str
    tree: ast.Module

    @property
    def file_text(self) -> str:
        return f"{_HEADER}{self.code}\n"

    def undefined_names(self) -> list[str]:
        """List the names that it uses and never defines, which show that it is only an excerpt."""
        used: set[str] = set()
        defined = {*dir(builtins), "__file__"}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                used.add(node.id)
            elif isinstance(node, ast.alias):
                defined.add(node.asname or node.name.partition(".")[0])
            else:  # a variable, a function, a class, an exception's name or a parameter
                defined.update(getattr(node, key, "") for key in ("id", "name", "arg"))
        return [] if "*" in defined else sorted(used - defined)


def find_script(report: str) -> ReportedScript | None:
    """Return the block that is most likely the reproducer, or None if no block imports anything."""
    text = "\n".join(map(_visible, report.splitlines()))
    scores = {}
    for introduction, block in _blocks(text):
        if script := _script_in(block):
            scores[script] = _likelihood(script, introduction)
    return max(scores, key=scores.__getitem__, default=None)


def _visible(line: str) -> str:
    """Drop what a terminal would obey or hide, so that what is shown is what is saved."""
    spaced = printable(line).replace("\xa0", " ")
    return "".join(letter for letter in spaced if letter.isprintable() or letter == "\t").rstrip()


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield each stretch that may be code, after the words that introduce it."""
    parts = _FENCE.split(text)
    for index, part in enumerate(parts):
        if index % 2:  # between two fences
            document = _HERE_DOCUMENT.search(part)
            yield parts[index - 1], document[2] if document else part
            continue
        # People also paste code with no fence, or between single backticks.
        lines = [line.strip("`") for line in part.split("\n")]
        first = next((n for n, line in enumerate(lines) if _IMPORT.match(line)), None)
        is_in_traceback = first and lines[first - 1].lstrip().startswith("File ")
        if first is not None and not is_in_traceback:
            yield "\n".join(lines[:first]), "\n".join(lines[first:])
    for _, code in _COMMAND.findall(text):
        if "version" not in code.lower():  # forms show such commands for printing a version
            yield "", code


def _script_in(block: str) -> ReportedScript | None:
    lines = block.strip("\n").split("\n")[:_LONGEST]
    if any(re.match(r"\s*(?:>>> |In \[\d+\]: )", line) for line in lines):
        lines = [_PROMPT.sub("", line) for line in lines if _PROMPT.match(line)]
    lines = _SHELL_LINE.sub("# ", textwrap.dedent("\n".join(lines))).split("\n")
    script = _parse_up_to_text(lines)
    if script is None:
        return None
    imports = [n for n in ast.walk(script.tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    # A relative import shows an excerpt of a library's own source.
    is_excerpt = any(getattr(node, "level", 0) for node in imports)
    return script if imports and not is_excerpt else None


def _parse_up_to_text(lines: list[str]) -> ReportedScript | None:
    """Parse all the lines, or those before any output or prose. Broken code is not cut short."""
    text_starts = [index for index, line in enumerate(lines) if _TEXT.match(line)]
    for end in (len(lines), *text_starts):
        code = "\n".join(lines[:end]).strip("\n")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # such as for "\d", which is the author's business
                return ReportedScript(code, ast.parse(code))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return None


def _likelihood(script: ReportedScript, introduction: str) -> tuple[bool, ...]:
    introduction = introduction[-200:]
    last_words = introduction.strip().rpartition("\n")[2]
    only_prints_versions = "__version__" in script.code and len(script.tree.body) < 6
    return (
        not _ANOTHER_PURPOSE.search(last_words),
        not only_prints_versions,
        bool(_ASKS_FOR_IT.search(introduction)),
        any(isinstance(node, ast.Call) for node in ast.walk(script.tree)),
    )
