"""Causes, predictions and selectors in plain words."""

import re
from collections.abc import Sequence

from repromatrix.causes.rules import cause_descriptions
from repromatrix.model import PredictedOutcome, Selector, Term
from repromatrix.results.patterns import GPU, is_version

# A prediction is about loading kernels, and "compatible" would promise that the case works.
PREDICTIONS: dict[PredictedOutcome, str] = {
    "compatible": "kernels load",
    "jit": "kernels compile first",
    "kernel-mismatch": "kernel-mismatch",
    "driver-mismatch": "driver-mismatch",
    "gpu-oom": "gpu-oom",
    "cpu-only": "cpu-only",
    "unknown": "unknown",
}
_NOT_CAUSES = {"diverged": "Other numbers than the reference", "flaky": "Its repeats disagree"}
_SUBJECTS = {
    "python": "Python",
    "cuda": "CUDA",
    "gpu": "the GPU",
    "driver": "the driver",
    "stack": "the stack",
    "target": "the target",
    "image": "the image",
    "interpreter": "the interpreter",
}
_DEVICES = {("any",): "it runs on a GPU", ("none",): "it runs on a CPU"}
_OF_VERSIONS = {">=": "{} or newer", "<": "older than {}", "==": "{}"}
_OF_DAYS = {">=": "{} or later", "<=": "{} or earlier"}
_OF_NUMBERS = {">=": "{} or more", "<=": "{} or less"}


def title_of(failure: str) -> str | None:
    """Describe a cause, `diverged` or `flaky`. An exception's class has no title."""
    described = cause_descriptions().get(failure)
    return described.title if described else _NOT_CAUSES.get(failure)


def expected_word(cause: str) -> str:
    """`accept` mostly writes `cause: unknown`, and "expected unknown" would not read as failing."""
    return "failure" if cause == "unknown" else cause


def series(words: Sequence[str], conjunction: str) -> str:
    """Join words as in `a, b or c`."""
    return f" {conjunction} ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def selector_text(selector: Selector) -> str:
    return series([_term_text(term) for term in selector], "and")


def _term_text(term: Term) -> str:
    if (term.kind, term.name) == GPU and term.values in _DEVICES:
        return _DEVICES[term.values]
    subject = _SUBJECTS.get(term.name, term.name) if term.kind == "builtin" else term.name
    return f"{subject} is {series([_value_text(term, value) for value in term.values], 'or')}"


def _value_text(term: Term, value: str) -> str:
    wordings = _OF_DAYS if term.kind == "builtin" else _OF_NUMBERS
    if is_version((term.kind, term.name)):
        wordings = _OF_VERSIONS
    bounds = [re.fullmatch(r"([<>=]=|<)(\d\S*)", bound) for bound in value.split(",")]
    words = [wordings[b[1]].format(b[2]) for b in bounds if b and b[1] in wordings]
    return " but ".join(words) if len(words) == len(bounds) else value or "empty"
