"""Telling what a report says of its own setup from what it says of any other.

"torch 2.1" may be what the reporter has, what used to work, or what a library asks for.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple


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
_WISH = _words(r"""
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
    """Holds a piece of a report that describes the reporter's own setup."""

    text: str
    is_entry: bool  # of a form, as in `Python version: 3.9`, which is surer than a sentence
    # Who asks "Could you support X?" has the card X, and lacks the release X.
    is_wish: bool = False


def failing_setup_first(lines: Sequence[str]) -> list[str]:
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
    return [*failing, *working]


def statements(lines: Sequence[str]) -> Iterator[Statement]:
    for line in lines:
        prose = _NOT_A_STATEMENT.split(line, maxsplit=1)[0]
        if not re.search(r"\d", prose):
            continue
        for sentence in _SENTENCE_END.split(_SINCE_UPGRADED.sub("", prose)):
            for clause in _CONTRAST.split(_UPGRADE.sub(_after_the_upgrade, sentence)):
                yield from _own_parts(clause.strip())


def _after_the_upgrade(found: re.Match[str]) -> str:
    return f"{found[1]} " if found[1] else ""


def _own_parts(clause: str) -> Iterator[Statement]:
    clause = _ASIDE.sub(_without_other_setups, clause)
    is_entry = bool(_LABEL.match(clause))
    if not _is_about_another(clause):
        yield Statement(clause, is_entry)
        return
    # In "I have torch 2.1, and want to try 2.2", the start still counts.
    parts = _LIST_ITEM.split(clause)
    own = next((at for at, part in enumerate(parts) if _is_about_another(part)), 0)
    start = ", ".join(parts[:own])
    is_own = re.search(r"(?i)\b(?:I'?m|am|have|my|use|using)\b", start) and not _works(clause)
    if is_entry or is_own or _FAILS.search(start):
        yield Statement(start, is_entry)
    # In "my T4 needs an older build", the subject is the reporter's too.
    subject = _NEEDS.split(clause)[0]
    if not (_works(clause) or _ABOUT_ANOTHER.search(subject)):
        yield Statement(subject, is_entry=False, is_wish=True)


def _without_other_setups(aside: re.Match[str]) -> str:
    is_label = aside.string[aside.end() :].lstrip().startswith(":")
    if is_label and not re.search(r"\d", aside[1]) and not _works(aside[1]):
        return ""
    # "(works)" is about what it follows, and "(2.1 works)" is not.
    return "" if re.search(r"\d", aside[1]) and _is_about_another(aside[1]) else aside[0]


def _works(text: str) -> bool:
    return bool(_WORKS.search(_FAILS.sub("", text)))


def _is_about_another(text: str) -> bool:
    return _works(text) or bool(_ABOUT_ANOTHER.search(text) or _WISH.search(text))
