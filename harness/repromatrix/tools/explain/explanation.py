"""Reading anyone's log or bug report, and explaining it: cause, advice and environment."""

import io
import json
import re
import string
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TextIO

from repromatrix.causes.classify import INFERRED, QUOTED_EXCEPTION, Classification, describe
from repromatrix.causes.facts import UNKNOWN_SETUP, Setup
from repromatrix.causes.finder import Basis, Finder, Finding, error_lines
from repromatrix.causes.lines import clean_lines
from repromatrix.causes.rules import rule_book
from repromatrix.errors import ReproMatrixError, UsageError
from repromatrix.hardware import gpus
from repromatrix.model import Cause, Prediction
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.frameworks import framework_of, frameworks, plain_name
from repromatrix.predict.rules import Hardware, driver_too_old
from repromatrix.tools.check.wheels import predict_release
from repromatrix.tools.explain.environment import (
    LANDMARKS,
    ReportedBuild,
    ReportedEnvironment,
    read_environment,
)

# Reading a log of any size in bounded memory, by keeping its ends and the text near keywords.


END = 1 << 18  # characters kept at each end
BLOCK = 1 << 20
BEFORE, AFTER = 1 << 12, 1 << 15  # kept around a landmark; a traceback lies after its first line
_PUNCTUATION_TO_SPACE = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))


def excerpt_log(log: TextIO, landmarks: Iterable[str]) -> str:
    """Return the log's ends, and the lines around the last use of each lower-case landmark."""
    marks = {mark: _letters(mark).split() for mark in map(str.encode, landmarks)}
    head = tail = log.read(END)
    length = len(head)
    around: dict[bytes, tuple[int, str]] = {}
    while block := log.read(BLOCK):
        # The overlap finds a landmark near a block's end again, with all that follows it.
        text = tail[-(BEFORE + AFTER) :] + block
        length += len(block)
        for mark, at in _last_uses(marks, text):
            around[mark] = (length - len(text) + at - BEFORE, text[at - BEFORE : at + AFTER])
        tail = (tail + block)[-END:]
    return _join([(0, head), *around.values(), (length - len(tail), tail)])


def _last_uses(landmarks: dict[bytes, list[bytes]], text: str) -> list[tuple[bytes, int]]:
    plain = text.encode("ascii", "replace").lower()  # a byte for each character
    # For speed, first reduce the block to its distinct words, of which there are few once digits
    # are removed. Only landmarks whose words all occur there are searched for in the block.
    lines = set(_letters(plain).split(b"\n"))
    words = b" ".join(set(b" ".join(lines).split()))
    possible = (mark for mark, parts in landmarks.items() if all(part in words for part in parts))
    return [(mark, at) for mark in possible if (at := plain.rfind(mark, BEFORE)) >= 0]


def _letters(text: bytes) -> bytes:
    return text.translate(_PUNCTUATION_TO_SPACE, string.digits.encode())


def _join(pieces: list[tuple[int, str]]) -> str:
    """Join (offset, text) pieces in order, without overlaps. Lines cut by a gap are dropped."""
    runs, end = [""], 0
    for start, piece in sorted(pieces):
        if start > end:
            runs[-1] = runs[-1].rpartition("\n")[0] or runs[-1]
            runs.append(piece.partition("\n")[2].lstrip("\n") or piece)
        else:
            runs[-1] += piece[end - start :]
        end = max(end, start + len(piece))
    return "\n".join(runs)


# The cause in text that somebody pasted: a log, a piece of one, or a whole bug report.


MAX_EVIDENCE = 1000

_FENCE = re.compile(r"\s*(?:```|~~~(?=\w*$))[\w+-]*\s*|\s*</?pre>")
_NEW_TOPIC = re.compile(
    r"#{1,4} +\W*[A-Z]|\*\*[A-Z][^*]*\*\*:?$|</?(?:details|summary)\b"
    r"|Collecting environment information|-+Python Info-+$"
    r"|(?i:(?:steps )?to reproduce|expected behaviou?r|environment|additional context):?$"
)
_ERROR_WORD = re.compile(r"(?i)(?:error|exception)[:\]]|\b(?:error|fatal|failed)\b")


def classify_pasted(lines: Sequence[str], setup: Setup = UNKNOWN_SETUP) -> Classification:
    """Classify each section separately, so prose after a traceback is not read as log."""
    finder = Finder(rule_book().rules, report="\n".join(lines))
    sections = [(finder.find(part), fenced) for part, fenced in _sections(lines)]
    if any(fenced and found.basis == Basis.ERROR_LINE for found, fenced in sections):
        sections = [(found, fenced) for found, fenced in sections if fenced or not _is_bare(found)]
    best = max(found.basis for found, _ in sections)
    candidates = [(found, fenced) for found, fenced in sections if found.basis == best]
    if best == Basis.NOTHING:
        chosen = Finding(_sign_of_failure(lines))
    elif best == Basis.EXCEPTION and not all(fenced for _, fenced in candidates):
        chosen = candidates[-1][0]  # one log, whose last exception ended it
    else:
        # A report shows the main error first, and then the errors of attempted fixes.
        chosen = min(candidates, key=lambda pair: (*_doubt(pair[0]), not pair[1]))[0]
    return describe(chosen, lines, setup, MAX_EVIDENCE)


def _is_bare(found: Finding) -> bool:
    """Whether it is an exception with no stack and no rule, as a title may be. A log says more."""
    return found.rule is None and not any(exception.stack for exception in found.fatal)


def _doubt(found: Finding) -> tuple[bool, bool]:
    is_described = found.rule is not None and found.rule.kind == "clue"
    return found.cause == "unknown", found.is_inferred or is_described


def _sign_of_failure(lines: Sequence[str]) -> str | None:
    """Return the last exception that is quoted, or else error, or else word of any trouble."""
    book = rule_book()
    candidates = [line for line in reversed(lines) if not book.harmless.search(line)]
    signs = chain(
        filter(QUOTED_EXCEPTION.search, candidates),
        filter(_ERROR_WORD.search, error_lines(candidates)),
        filter(book.trouble.search, candidates),
    )
    return next(signs, None)


def _sections(lines: Sequence[str]) -> Iterator[tuple[list[str], bool]]:
    """Split a report at code fences and headings. Yield each part, and whether it is fenced."""
    section: list[str] = []
    fenced = False
    for line in lines:
        fence = _FENCE.fullmatch(line)
        if fence or (not fenced and _NEW_TOPIC.match(line)):
            yield section, fenced
            section, fenced = [], bool(fence) and not fenced
        if not fence:
            section.append(line)
    yield section, fenced


_NO_ERROR = (
    "No error was recognised in this text. If the program failed, ask for its whole output, "
    "standard error included, and its exit status."
)
_NO_LOG = (
    "This line tells of trouble, but is no exception. The program's whole output may say more."
)
_NOT_FATAL = "No fatal error names a cause, so this is based on a line that was not fatal."
_NOT_TEXT = {
    b"\x1f\x8b": "compressed. Unpack it, as in `zcat FILE | repromatrix explain`",
    b"\xfd7zXZ": "compressed. Unpack it, as in `xzcat FILE | repromatrix explain`",
    b"PK\x03\x04": "a zip archive. Unpack it, and name the log inside",
    b"\x89PNG": "an image. Ask for the log as text",
    b"\xff\xd8\xff": "an image. Ask for the log as text",
}


@dataclass(frozen=True)
class Explanation:
    """Holds all that `explain` found in a log or a report."""

    cause: Cause
    evidence: str | None
    exception: str | None
    advice: str
    environment: ReportedEnvironment
    notes: tuple[str, ...]


def explain(lines: Sequence[str]) -> Explanation:
    environment = read_environment(lines)
    setup = Setup(
        python=environment.python,
        packages=environment.packages,
        cuda=environment.cuda,
        gpu=environment.gpu,
        driver=environment.driver,
    )
    found = classify_pasted(lines, setup)
    notes = list(_conflicting_builds(environment))
    if found.is_inferred:
        notes.insert(0, INFERRED)
    elif found.basis == Basis.CLUE and found.cause != "unknown":
        notes.insert(0, _NOT_FATAL)
    elif found.basis == Basis.NOTHING and found.evidence and not found.exception:
        notes.insert(0, _NO_LOG)
    return Explanation(
        cause=found.cause,
        evidence=found.evidence,
        exception=found.exception,
        advice=found.advice if found.evidence else _NO_ERROR,
        environment=environment,
        notes=tuple(notes),
    )


def _conflicting_builds(environment: ReportedEnvironment) -> Iterator[str]:
    names = [build.distribution for build in environment.builds]
    for framework in frameworks():
        builds = [name for name in names if plain_name(name) == framework.name]
        if len(builds) > 1:
            yield (
                f"Several builds of {framework.name} are installed together: {', '.join(builds)}. "
                "They own the same files, and one silently wins. Uninstall all, then install one."
            )


def read_pasted(path: Path | None) -> list[str]:
    return clean_lines(read_pasted_text(path))


def read_pasted_text(path: Path | None) -> str:
    """Read a file, or standard input for None or `-`. A long log is cut to an excerpt."""
    from_stdin = path is None or str(path) == "-"
    name = "standard input" if from_stdin else str(path)
    try:
        with open(sys.stdin.fileno() if from_stdin else name, "rb", closefd=not from_stdin) as file:
            head = file.peek(400)[:400]
            for magic, problem in _NOT_TEXT.items():
                if head.startswith(magic):
                    raise UsageError(f"{name}: this is {problem}.")
            # A byte from another encoding is shown as its code, so it is neither lost nor misread.
            with io.TextIOWrapper(file, json.detect_encoding(head), "backslashreplace") as text:
                return excerpt_log(text, [*rule_book().landmarks, *LANDMARKS])
    except OSError as error:
        raise UsageError(f"{name}: cannot be read: {error.strerror}.") from None


# Running `check` on the framework build and the GPU that a bug report names.


def predict_reported_build(environment: ReportedEnvironment) -> Prediction | None:
    found = ((build, framework_of(build.distribution)) for build in environment.builds)
    builds = [build for build, framework in found if framework and framework.checked_in_reports]
    if not (builds and environment.gpu):
        return None
    # Of several builds, a CUDA one is what the reporter meant to use.
    build = max(builds, key=lambda build: build.cuda not in (None, "none"))
    name = f"{build.distribution} {build.version}"
    if build.cuda == "none":
        return Prediction(outcome="cpu-only", reason=f"{name}: This is a CPU build.")
    hardware = Hardware(environment.gpu, gpus.capability_of(environment.gpu), environment.driver)
    try:
        checked = predict_release(_requirement(build, environment.gpu), hardware)
    except (ReproMatrixError, OSError) as error:
        if too_old := driver_too_old(build.cuda, hardware):
            return Prediction(outcome="driver-mismatch", reason=f"{name}: {too_old}.")
        return Prediction(outcome="unknown", reason=f"{name} could not be read: {error}")
    reason = f"{name}: {checked.prediction.reason}"
    framework = framework_of(build.distribution)
    if framework and framework.own_index and not build.cuda:
        reason += " The report does not say which build it has, so this is the default one."
    return Prediction(outcome=checked.prediction.outcome, reason=reason)


def _requirement(build: ReportedBuild, gpu: str) -> str:
    pin, framework = f"{build.distribution}=={build.version}", framework_of(build.distribution)
    usual = framework and framework.default_cuda_of(build.version)
    # The default build is known only for x86-64.
    is_default = build.cuda == usual and gpus.usual_host(gpu) == "x86_64"
    if usual and build.cuda and not is_default:
        return f"{pin}+{BuildIndex.for_cuda(build.cuda).label}"
    return pin
