"""Cleaning a log's lines of colour codes, and of the prefixes that launchers and loggers add."""

import re
from collections.abc import Iterator, Sequence

from repromatrix.util.text import printable

MAX_LINE = 3000
MAX_WRAPS = 8

# Colour codes whose escape character was mangled by a browser, a pager or syslog.
_SPELLED_COLOURS = re.compile(r"(?:\^\[|\ufffd|\u241b|#033|\\x1b|\\033|\\u001b)\[[\d;]*[mK]")
# A progress bar redraws with a bare carriage return, which syslog spells in octal.
_LINE_END = re.compile(r"\r\n|[\r\n]|#01[25](?!\d{2,}\b)")
_QUOTED_TRACEBACK = re.compile(r"(?m)^.*\(most recent call last\):\\n.*$")
_TIME = r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|\ ?[+-]\d\d:?\d\d|\ UTC|\ [AP]M)?"
_STAMP = rf"(?:\d{{4}}[-/]\d\d[-/]\d\d[T\ ]|\d\d?/\d\d?/\d{{2,4}},?\ )?{_TIME}"
_PREFIXES = re.compile(
    rf"""^(?:
        \[(?:rank|default)\ ?\d+\]:\ ?                      # torchrun
      | \[\d+,(?:\w+:)?[\w-]+\]<std(?:out|err)>:            # mpirun
      | \([\w.\ -]+\ pid=\d+[^)]*\)\ ?                      # Ray, vLLM
      | \[{_STAMP}\]:?\ ? | {_STAMP}(?::?[\ \t]|$)          # loggers, CI, Docker
      | std(?:out|err)\ [FP]\                               # Kubernetes
      | [A-Z][a-z]{{2}}\ +\d+\ {_TIME}\ \S+\ [^\s:]+:\ ?    # syslog
      | [\w.-]+[-_]\d+\ +\|\ ?                              # Compose
      | ERROR\ \d\d-\d\d\ [\d:]+\ \[?[\w./]+:\d+\]\ ?       # vLLM's logger
      | E\ {{3,}}(?=\S)                                     # pytest
      | >(?:\ |$)                                           # a Markdown quote
    )+""",
    re.VERBOSE,
)
_BEFORE_TRACEBACK = re.compile(r"(.{1,200}?) ?Traceback \(most recent call last\):$")
_NOT_A_PREFIX = re.compile(r"WARN|DEBUG|Error: *$|^\s*$")
_ERROR_START = re.compile(r"Error|Exception|[Ff]ailed")
_REST_OF_A_SENTENCE = re.compile(r"\s*[a-z]")


def clean_lines(text: str) -> list[str]:
    if r"last):\n" in text:
        text = _QUOTED_TRACEBACK.sub(_unquote, text)
    lines = []
    prefix = None  # of an unknown launcher, learnt from the text before `Traceback`
    for raw in _LINE_END.split(text):
        line = _clean(raw)
        prefix = _prefix_before_traceback(line) or prefix
        if prefix:
            line = prefix.sub("", line)
        if line:
            lines.append(line)
    return lines


def rejoin_wrapped(lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Rejoin error messages that a terminal wrapped. Yield each with its first line."""
    for at, line in enumerate(lines):
        if not _ERROR_START.search(line):
            continue
        parts = [line]
        for following in lines[at + 1 : at + 1 + MAX_WRAPS]:
            if not _REST_OF_A_SENTENCE.match(following) or _ERROR_START.search(following):
                break
            parts.append(following.strip())
        if len(parts) > 1:
            yield " ".join(parts), line
            yield "".join(parts), line


def _unquote(found: re.Match[str]) -> str:
    """Unescape a traceback that is inside a JSON string or a repr."""
    return found[0].replace(r"\n", "\n").replace(r"\"", '"')


def _clean(line: str) -> str:
    if len(line) > MAX_LINE:  # an error may follow a long row of dots, so the end is kept too
        line = f"{line[: MAX_LINE // 2]} ... {line[-MAX_LINE // 2 :]}"
    line = _SPELLED_COLOURS.sub("", printable(line)).replace("\xa0", " ")
    return _PREFIXES.sub("", line).rstrip()


def _prefix_before_traceback(line: str) -> re.Pattern[str] | None:
    """Return a pattern for the text before `Traceback`, in which any number may vary."""
    found = _BEFORE_TRACEBACK.match(line) if line.endswith("last):") else None
    if not found or _NOT_A_PREFIX.search(found[1]):
        return None
    parts = re.split(r"\d+", found[1].strip())
    return re.compile(r"^\s*" + r"\d+".join(map(re.escape, parts)) + " ?")
