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
_PROMPT = re.compile(r"\s*(?:>>>|In \[\d+\]:|\.\.\.:?)(?: |$)")
_SHELL_LINE = re.compile(r"(?m)^(?=[!%]\s?\w|%%\w|pip3? install )")
_HERE_DOCUMENT = re.compile(r"(?ms)^.{0,80}?<<-? ?['\"]?(\w+)['\"]?[^\n]*\n(.*?)^\1$")
_COMMAND = re.compile(r"\bpython[\d.]* -c (['\"])((?:import|from) .*?)\1")
_ASKS_FOR_IT = re.compile(r"(?i)repro|minimal|\bM(?:R|W|CV)E\b")
_ANOTHER_PURPOSE = re.compile(r"(?i)work-?around|\bfix|solution|\bworks\b|\bpatch")
_LONGEST = 2000  # lines


@dataclass(frozen=True)
class ReportedScript:
    """Holds the Python that a report gives as its reproducer."""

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
            if isinstance(node, ast.Name):
                (used if isinstance(node.ctx, ast.Load) else defined).add(node.id)
            elif isinstance(node, ast.alias):
                defined.add(node.asname or node.name.partition(".")[0])
            else:  # a function, a class, a parameter or an exception's name
                defined.add(getattr(node, "name", None) or getattr(node, "arg", None) or "")
        return [] if "*" in defined else sorted(used - defined)


def find_script(report: str) -> ReportedScript | None:
    """Return the block that is most likely the reproducer, or None if no block imports anything."""
    text = "\n".join(map(_visible, report.splitlines()))
    found = [
        (script, introduction)
        for introduction, block in _blocks(text)
        if (script := _script_in(block))
    ]
    best = max(found, key=lambda pair: _likelihood(*pair), default=None)
    return best[0] if best else None


def _visible(line: str) -> str:
    """Drop what a terminal would obey or hide, so that what is shown is what is saved."""
    spaced = printable(line).replace("\xa0", " ")
    return "".join(letter for letter in spaced if letter.isprintable() or letter == "\t").rstrip()


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield each stretch that may be code, after the words that introduce it."""
    parts = _FENCE.split(text)
    for at, part in enumerate(parts):
        if at % 2:
            document = _HERE_DOCUMENT.search(part)
            yield parts[at - 1][-200:], document[2] if document else part
            continue
        # People also paste code with no fence, or between single backticks.
        lines = [line.strip("`") for line in part.split("\n")]
        first = next((n for n, line in enumerate(lines) if _IMPORT.match(line)), None)
        if first is not None and not (first and lines[first - 1].lstrip().startswith("File ")):
            yield "\n".join(lines[:first])[-200:], "\n".join(lines[first:])
    # Forms show such commands for printing a version.
    yield from (("", code) for _, code in _COMMAND.findall(text) if "version" not in code.lower())


def _script_in(block: str) -> ReportedScript | None:
    lines = block.strip("\n").split("\n")[:_LONGEST]
    if any(re.match(r"\s*(?:>>> |In \[\d+\]: )", line) for line in lines):
        lines = [line[found.end() :] for line in lines if (found := _PROMPT.match(line))]
    lines = _SHELL_LINE.sub("# ", textwrap.dedent("\n".join(lines))).split("\n")
    script = _parsed_start(lines)
    nodes = list(ast.walk(script.tree)) if script else []
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    # A relative import shows an excerpt of a library's own source.
    is_excerpt = any(getattr(node, "level", 0) for node in imports)
    return script if imports and not is_excerpt else None


def _parsed_start(lines: list[str]) -> ReportedScript | None:
    """Parse the lines up to any output or prose after them. Broken code is not cut short."""
    for end in (len(lines), _end_of_code(lines)):
        code = "\n".join(lines[:end]).strip("\n")
        if tree := _parse(code):
            return ReportedScript(code, tree)
    return None


def _end_of_code(lines: list[str]) -> int:
    starts_text = re.compile(
        r"Traceback \(|-{10,}|#{2,} [A-Z]|\*\*[A-Z]|</\w+>|[\w.]*(?:Error|Exception): |\$ |>>> "
        r"|(?!class |else|try|finally|except)[A-Za-z][\w ]*:$|[A-Z][\w']*,? [A-Za-z]\w*\b"
    )
    texts = (at for at, line in enumerate(lines) if starts_text.match(line))
    return next((at for at in texts if _parse("\n".join(lines[:at]))), 0)


def _parse(code: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as for "\d", which is the author's business
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _likelihood(script: ReportedScript, introduction: str) -> tuple[bool, ...]:
    last_words = introduction.strip().rpartition("\n")[2]
    only_prints_versions = "__version__" in script.code and len(script.tree.body) < 6
    return (
        not _ANOTHER_PURPOSE.search(last_words),
        not only_prints_versions,
        bool(_ASKS_FOR_IT.search(introduction)),
        any(isinstance(node, ast.Call) for node in ast.walk(script.tree)),
    )
