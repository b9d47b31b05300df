"""Naming the cause of a program's fatal error, with its evidence and what to try."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from repromatrix.causes.facts import UNKNOWN_SETUP, Setup, facts_about
from repromatrix.causes.finder import Basis, Finder, Finding
from repromatrix.causes.lines import clean_lines
from repromatrix.causes.rules import Advice, general_advice, rule_book
from repromatrix.model import Cause, Failure
from repromatrix.util.versions import satisfies

# Choosing among a rule's advice, and filling in the facts of this failure.


_MESSAGE_LINES = 30  # of an exception's message, or after an error that is no exception


def advise(finding: Finding, lines: Sequence[str], setup: Setup) -> str:
    """Return the first advice whose conditions hold, and all of whose facts are known."""
    error, log = _error_text(finding, lines), "\n".join(lines)
    facts = facts_about(finding, error, log, setup)
    rule = finding.rule
    options, about = (rule.advice, rule.about) if rule else (rule_book().unexplained, ())
    said = (_fill(option, facts, error, log) for option in options)
    advice = next(filter(None, said), general_advice()[finding.cause])
    advice = re.sub("^the ", "The ", advice)  # a fact may open it, and only names keep their case
    installed = ", ".join(f"{name} {facts[name]}" for name in about if name in facts)
    return f"{advice} Installed: {installed}." if installed else advice


def _error_text(finding: Finding, lines: Sequence[str]) -> str:
    """Return the matched line, the rest of its message, and the stack from its innermost frame."""
    parts = [finding.line or ""]
    for exception in finding.fatal:
        parts += [*exception.lines[:_MESSAGE_LINES], *reversed(exception.stack)]
    if not finding.fatal and finding.line in lines:
        parts += lines[lines.index(finding.line) :][:_MESSAGE_LINES]
    return "\n".join(parts)


def _fill(option: Advice, facts: dict[str, str], error: str, log: str) -> str | None:
    for pattern, text in ((option.error, error), (option.log, log)):
        found = re.search(pattern or "", text)
        if found is None:
            return None
        facts = facts | {name: value for name, value in found.groupdict().items() if value}
    for name, wanted in option.given.items():
        if name not in facts or (wanted != "any" and not satisfies(facts[name], wanted)):
            return None
    try:
        return option.say.format_map(facts)
    except KeyError:
        return None


TAIL_CHARACTERS = 1 << 20
MAX_EVIDENCE = 400
INFERRED = "This error has several causes, and the log does not say which. This is the usual one."
# An exception inside a sentence, or behind a logger's prefix.
QUOTED_EXCEPTION = re.compile(r"\b([A-Z]\w+(?:Error|Exception)): ")

_EXIT_HANDLER = re.compile(
    r"Error in atexit\._run_exitfuncs|Exception ignored in:? atexit callback"
)


@dataclass(frozen=True)
class Classification:
    """Holds the cause that was found in a log, with the line that shows it."""

    cause: Cause
    evidence: str | None
    advice: str
    basis: Basis
    exception: str | None = None
    is_inferred: bool = False  # the cause is only the usual one of an error that has several

    def failure(self, fallback_evidence: str = "") -> Failure:
        return Failure(
            cause=self.cause,
            evidence=self.evidence or fallback_evidence,
            exception=self.exception,
            advice=f"{self.advice} {INFERRED}" if self.is_inferred else self.advice,
        )


def classify(log: str, setup: Setup = UNKNOWN_SETUP) -> Classification:
    """Return the cause of a program's fatal error, or `unknown` if no rule knows it."""
    lines = clean_lines(log[-TAIL_CHARACTERS:])
    finding = Finder(rule_book().rules).find(lines)
    return describe(finding, lines, setup, MAX_EVIDENCE)


def exit_handler_failure(log: str, setup: Setup) -> Classification | None:
    """Classify an exception in an atexit handler, after which Python still exits 0."""
    tail = log[-TAIL_CHARACTERS:]
    found = _EXIT_HANDLER.search(tail)
    return classify(tail[found.start() :], setup) if found else None


def describe(
    finding: Finding, lines: Sequence[str], setup: Setup, max_evidence: int
) -> Classification:
    return Classification(
        cause=finding.cause,
        evidence=_evidence(finding, max_evidence),
        advice=advise(finding, lines, setup),
        basis=finding.basis,
        exception=_exception(finding),
        is_inferred=finding.is_inferred,
    )


def _exception(finding: Finding) -> str | None:
    if finding.fatal:
        return finding.fatal[0].class_name
    survived = finding.basis == Basis.CLUE and not finding.is_inferred
    quoted = not survived and QUOTED_EXCEPTION.search(finding.line or "")
    return quoted[1] if quoted else None


def _evidence(finding: Finding, length: int) -> str | None:
    """Cut the line to `length` characters, keeping the part that the rule matched."""
    line = finding.line and finding.line.strip()
    if line is None or len(line) <= length:
        return line
    matched = finding.rule and finding.rule.match.search(line)
    keep = matched.start() if matched else 0
    start = keep - 100 if keep > length - 100 else 0
    end = start + length
    return ("..." if start else "") + line[start:end].strip() + ("..." if len(line) > end else "")
