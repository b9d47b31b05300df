"""Reading a report's prose: its markup, and what it says of the reporter's own setup.

"torch 2.1" may be what the reporter has, what used to work, or what a library asks for.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from repromatrix.tools.explain.versions import library_called

_COMMENT = re.compile(r"<!--(?:(?!<!--).){0,2000}?-->", re.DOTALL)
_DECORATION = re.compile(
    r"```\w*$|`|\*\*|\\(?=[_*])|[✅❌🤗]"
    r"|</?(?:details|summary|code|pre|b|strong|p|br|li|ul) ?/?>"
)
_LOG_PREFIX = re.compile(r"^(?:- )?(?:[\w.]+ - )?INFO - |^\[INFO[^]]*\]:? |^INFO:[\w.]+:")
_LINK = re.compile(r"\[([^][]{1,80})\]\(http[^()\s]*\)")
_EXAMPLE = re.compile(r"[(\[](?:e\.?g\b|for example|ex\b)[^()\[\]]*[)\]]", re.IGNORECASE)
_LEADER = re.compile(r" \.{4,} ")  # ds_report joins a name to its value with dots
_RULE = re.compile(r"[|: -]{3,}")
_SUBJECT = r"version|\bGPUs?\b|graphics? card|driver|python|torch|tensorflow|cuda"
_QUESTION = re.compile(rf"(?=.*(?:{_SUBJECT}))(?:#+ |[-*] )?([^\d:=]{{3,90}}?) *[:?]?", re.I)
_ANSWER = re.compile(r"(?:[-*] )?(['\"]?v?\d.{0,150})|((?:NVIDIA|Tesla|GeForce|[RG]TX)\b.*)", re.I)
_PRINTED = re.compile(r"(?:>>>|In \[\d+\]:|\$ python3? -c .*;) *(?:print\()?([\w.]+)\)?['\"]?")
_OUTPUT = re.compile(r"(?:Out\[\d+\]: *)?'?(\d[\w.+-]*)'?")


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b", re.IGNORECASE | re.ASCII | re.VERBOSE)


_FAILS = _words(r"""
    (?:n[o']t|never|no\ longer|stop(?:s|ped)|doesnt|cannot)\ (?:\w+\ )?(?:work|run)\w*
    | fail\w* | break\w* | broken? | crash\w* | bad
""")
_WORKS = _words(r"""
    work(?:s|ed) | (?<!am\ )(?<!'m\ )working(?!\ (?:on|with|in)) | fine | ok(?:ay)? | good | well
    | fix(?:es|ed) | (?:re)?solve[sd] | success\w* | correctly | perfectly | goes\ away | disappears
    | no\ (?:such\ )?(?:problem|issue|error)s? | without\ (?:any\ )?(?:problem|issue|error)s?
    | n[o']t\ (?:happen|occur|appear|reproduc)\w*
""")
_NEEDS = _words(r"requires | needs | only\ supports? | supports?\ only | expects")
_ABOUT_ANOTHER = _words(rf"""
    {_NEEDS.pattern} | requir\w+ | need(?:ed)? | must | recommend\w* | suggest\w* | expected
    | downgrad\w+ | revert\w* | (?:roll\w*|going)\ ?back
    | until | before | prior | previous\w* | earlier | older | newer | introduced | removed | added
    | deprecated | released | at\ least | minimum | or\ (?:later|higher|above|lower)
    | and\ (?:later|above|up) | (?:built|compiled)\ (?:for|against) | you | your | instead
    | such\ as | for\ example | e\.g | says | readme | paper | compared | vs | than | used\ to
    | uninstall\w* | plan\w* | buy\w*
""")
_REQUEST = _words(r"""
    should | would | could | please | if | whether | want | (?<!not\ )compatible
    | tr(?:y|ied|ying)(?!\ to\ (?!install|use|up)) | (?<!n't\ )(?<!not\ )support(?:s|ed)?
""")
# Errors, warnings, commands and code name versions that need not be installed. Each runs to the
# end of its line.
_NOT_A_STATEMENT = re.compile(
    r"^\W*[\w.]*(?:Error|Exception|Warning):|\b(?:ERROR|WARN(?:ING)?)\b|Warning: "
    r"|\b(?:pip3?|conda|mamba|uv|poetry|apt(?:-get)?) (?:-\S+ )*(?:install|create|add)\b"
    r"|^(?:File \"|Collecting |Downloading |Using cached |Found existing |Requirement already )"
    r"|^(?:assert|if|elif|raise|return|import|from) |^[-* ]*\[[ xX]\] "
    r"|^\S+ \S+ depends on |^The user requested "
)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)\s+(?![\d(:])|。")
_CONTRAST = re.compile(r";|\b(?:but|however|while|whereas|(?:al)?though)\b", re.IGNORECASE)
_LIST_ITEM = re.compile(r"[,;|]\s*|\s+and\s+")
# The label of a form's entry, such as `- PyTorch version (GPU?):`.
_LABEL = re.compile(r"[^\w(]*(?:\w[\w./'-]* ){0,6}\w[\w./'-]* ?(?:\([^()]*\))?\s*:")
_ASIDE = re.compile(r"\(([^()]*)\)")
_UPGRADE = re.compile(
    r"\bfrom (?:version )?(?:([a-z][\w-]*)[ =]+)?v?\d[\w.+]* to (?:version )?(?=v?\d)"
    r"|\bfrom (?:an? |the |my )?(?:[\w.+=-]+ ){1,3}to (?=[^,]{0,20}\d)"
    r"|v?\d[\w.+]* ?(?:-+>|→|=>) ?(?=v?\d)",
    re.IGNORECASE,
)
_SINCE_UPGRADED = re.compile(r"\d+\.[\d.]+(?=\D{1,60}\bup(?:grad|dat)\w+ (?:it )?to v?\d)")
# What may introduce a setup: a heading, or a sentence about a version.
_HEADING = re.compile(r"#+ .*|[^:]{3,80}:|[A-Z][^:]* \d+\.\d[^:]*:?")


class Statement(NamedTuple):
    """A piece of a report that describes the reporter's own setup."""

    text: str
    is_entry: bool  # of a form, as in `Python version: 3.9`, which is surer than a sentence
    # "Could you support X?" may name the reporter's GPU, but not an installed version.
    is_request: bool = False


def plain_lines(lines: Sequence[str]) -> list[str]:
    """Take out the markup, so that a form's or a table's entry reads `name: value`."""
    text = _COMMENT.sub("", unicodedata.normalize("NFKC", "\n".join(lines)))
    plain = []
    for line in text.split("\n"):
        if stripped := _without_markup(line):
            plain.append(stripped)
    return _failing_setup_first(_answers_joined(_tables_as_fields(_without_replaced(plain))))


def _without_markup(line: str) -> str:
    line = _DECORATION.sub("", _LINK.sub(r"\1", _LOG_PREFIX.sub("", line.strip())))
    return _LEADER.sub(": ", _EXAMPLE.sub("", line)).strip()


def _without_replaced(lines: list[str]) -> list[str]:
    """Drop `- torch==2.1` where `+ torch==2.2` follows, as in uv's output or a diff."""
    added = {line[1:].partition("==")[0] for line in lines if line.startswith("+")}
    return [line for line in lines if line[0] != "-" or line[1:].partition("==")[0] not in added]


def _tables_as_fields(lines: list[str]) -> Iterator[str]:
    for has_bars, run in itertools.groupby(lines, key=lambda line: "|" in line):
        block = list(run)
        if not has_bars or len(block) < 3 or not _RULE.fullmatch(block[1]):
            yield from block
            continue
        header, _, *rows = map(_cells, block)
        if not any(library_called(cell) or cell.lower() == "python" for cell in header):
            for row in rows:
                versions = {cell for cell in row[1:] if re.match(r"v?\d+\.\d", cell)}
                if len(row) > 1 and len(versions) < 2:
                    yield f"{row[0]}: {row[1]}"
        elif len(rows) == 1:  # with several, it compares setups, and none is the reporter's own
            for name, value in zip(header, rows[0], strict=False):
                yield f"{name}: {value}"


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in row.strip("|").split("|")]


def _answers_joined(lines: Iterator[str]) -> Iterator[str]:
    """Join a question to the answer below it, as an issue form or a Python prompt has them."""
    answered = False
    for line, below in itertools.pairwise([*lines, ""]):
        if answered:
            answered = False
        elif field := _field(line, below):
            answered = True
            yield field
        else:
            yield line


def _field(line: str, below: str) -> str | None:
    if (asked := _PRINTED.fullmatch(line)) and (output := _OUTPUT.fullmatch(below)):
        return f"{asked[1]}: {output[1]}"
    if library_called(line.strip("#-* :")) and _OUTPUT.fullmatch(below):
        return f"{line.rstrip(':')}: {below}"
    if (answer := _ANSWER.fullmatch(below)) and (question := _QUESTION.fullmatch(line)):
        subject = re.sub(r" (?:are|do) you .*", "", question[1])
        return f"{subject}: {answer[1] or answer[2]}"
    return None


def _failing_setup_first(lines: Iterator[str]) -> list[str]:
    """Move what stands under a heading such as "Works:" to the end, where it only fills gaps."""
    failing: list[str] = []
    working: list[str] = []
    section = failing
    for line in lines:
        if _HEADING.fullmatch(line):
            if _works(line) or re.match(r"(?i)\W*(?:working|before|old)\b", line):
                section = working
            elif line.startswith("#") or _FAILS.search(line) or re.match(r"(?i)\W*after", line):
                section = failing
        section.append(line)
    return failing + working


def statements(lines: Sequence[str]) -> list[Statement]:
    found: list[Statement] = []
    for line in lines:
        prose = _NOT_A_STATEMENT.split(line, maxsplit=1)[0]
        if not re.search(r"\d", prose):
            continue
        for sentence in _SENTENCE_END.split(_SINCE_UPGRADED.sub("", prose)):
            for clause in _CONTRAST.split(_UPGRADE.sub(_after_the_upgrade, sentence)):
                found += _own_parts(clause.strip())
    return found


def _after_the_upgrade(found: re.Match[str]) -> str:
    return f"{found[1]} " if found[1] else ""


def _own_parts(clause: str) -> Iterator[Statement]:
    clause = _ASIDE.sub(_without_other_setups, clause)
    is_entry = bool(_LABEL.match(clause))
    if not _is_about_another(clause):
        yield Statement(clause, is_entry)
        return
    # In "I have torch 2.1, and want to try 2.2", the start still counts.
    parts, start = _LIST_ITEM.split(clause), ""
    for at, part in enumerate(parts):
        if _is_about_another(part):
            start = ", ".join(parts[:at])
            break
    is_own = re.search(r"(?i)\b(?:I'?m|am|have|my|use|using)\b", start) and not _works(clause)
    if is_entry or is_own or _FAILS.search(start):
        yield Statement(start, is_entry)
    # In "my T4 needs an older build", the subject is the reporter's too.
    subject = _NEEDS.split(clause)[0]
    if not (_works(clause) or _ABOUT_ANOTHER.search(subject)):
        yield Statement(subject, is_entry=False, is_request=True)


def _without_other_setups(aside: re.Match[str]) -> str:
    is_label = aside.string[aside.end() :].lstrip().startswith(":")
    if is_label and not re.search(r"\d", aside[1]) and not _works(aside[1]):
        return ""
    # "(works)" is about what it follows, and "(2.1 works)" is not.
    return "" if re.search(r"\d", aside[1]) and _is_about_another(aside[1]) else aside[0]


def _works(text: str) -> bool:
    return bool(_WORKS.search(_FAILS.sub("", text)))


def _is_about_another(text: str) -> bool:
    return _works(text) or bool(_ABOUT_ANOTHER.search(text) or _REQUEST.search(text))
