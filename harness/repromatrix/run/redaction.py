"""Taking secrets out of all that a cell leaves. docs/faults.md says what this cannot catch."""

import base64
import html
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from urllib.parse import quote, quote_plus

import numpy as np
from numpy.typing import NDArray

from repromatrix.packages.index_settings import chosen_indexes
from repromatrix.util.credentials import secrets_in

# Finding access tokens by their form, as when a traceback quotes one from the case's code.


# Each starts with plain text, which makes the search of a long log fast.
_TOKENS = [
    re.compile(pattern)
    for pattern in (
        rb"hf_[A-Za-z]{34}\b",  # Hugging Face
        rb"gh[pousr]_[A-Za-z0-9]{36}\b",  # GitHub
        rb"github_pat_\w{60,}",
        rb"glpat-[\w-]{20,}",  # GitLab
        rb"sk-(?:(?:proj|ant|svcacct)-[\w-]{40,}|[A-Za-z0-9]{48}\b)",  # OpenAI, Anthropic
        rb"AKIA[A-Z0-9]{16}\b",  # AWS
        rb"AIza[\w-]{35}",  # Google
        rb"xox[bp]-[\w-]{24,}",  # Slack
        rb"://[^/\s:@]{0,100}:([^/\s@]{1,500})@",  # a password in a URL
    )
]


def token_spans(data: bytes) -> Iterator[tuple[int, int]]:
    for pattern in _TOKENS:
        for found in pattern.finditer(data):
            yield found.span(pattern.groups)


SHORTEST_SECRET = 4  # redacting a value like "1" would destroy a log and hide nothing
_INDEX_VARIABLE = re.compile(r"(?i)(UV|PIP|REPROMATRIX)_\w*(INDEX|LINKS|CHANNEL)\w*|\w+_PROXY")
_ORIGIN = re.compile(r"\w[\w+.-]*://(?:[^/\s]*@)?[\w.-]*(?::\d+)?/?")
_INDEX_LABEL = "index credential"


class Redactor:
    """Replaces secrets, their usual encodings and their fragments in a text."""

    def __init__(self, secrets: Iterable[tuple[str, str]], public: Iterable[str] = ()) -> None:
        """`public` has names that stay whole, since the matrix file spells them out anyway."""
        self._public = [re.escape(name.encode(errors="backslashreplace")) for name in public]
        self._whole: dict[bytes, bytes] = {}
        self._in_parts: dict[bytes, list[bytes]] = {}
        for name, value in secrets:
            label = f"[redacted {name}]".encode()
            # Of a folder or a host, fragments such as `site-packages` stand in every log.
            is_path = all(map(os.path.exists, filter(None, value.split(":")))) and "/" in value
            credentials = list(secrets_in(value))
            parts = [] if is_path else [*credentials, *_ORIGIN.split(value)]
            for text in (value, *value.splitlines(), *credentials):
                self._whole |= dict.fromkeys(_spellings(text), label)
            for part in parts:
                self._in_parts.setdefault(label, []).extend(_spellings(part))
        # pytest cuts a value short with dots, and may leave less than a fragment beside them.
        for spelling, label in list(self._whole.items()):
            for length in range(SHORTEST_SECRET, min(2 * SHORTEST_SECRET, len(spelling))):
                self._whole[spelling[:length] + b"..."] = label
                self._whole[b"..." + spelling[-length:]] = label

    @property
    def has_secrets(self) -> bool:
        return bool(self._whole)

    @cached_property
    def _fragments(self) -> dict[bytes, "Fragments"]:
        if not self._in_parts:
            return {}
        # NumPy is slow to import

        return {label: Fragments(secrets) for label, secrets in self._in_parts.items()}

    def __call__(self, text: str) -> str:
        """Also escapes lone surrogates, as from a file's name, which JSON cannot hold."""
        data = text.encode(errors="backslashreplace")
        spans = [
            (found.start(), found.end(), label)
            for spelling, label in self._whole.items()
            if spelling in data
            for found in re.finditer(re.escape(spelling), data)
        ]
        for label, fragments in self._fragments.items() if data else ():
            spans += [(start, end, label) for start, end in fragments.spans(data)]
        spans += [(start, end, b"[redacted token]") for start, end in token_spans(data)]
        public = [m.span() for name in self._public if spans for m in re.finditer(name, data)]
        kept, position = [], 0
        for start, end, label in sorted(spans):
            if any(first <= start and end <= last for first, last in public):
                continue
            if start >= position:
                kept += [data[position:start], label]
            position = max(position, end)
        return b"".join([*kept, data[position:]]).decode(errors="replace")


def redactor_for(
    passed: Mapping[str, str], index_settings: Iterable[str] = (), public: Iterable[str] = ()
) -> Redactor:
    """Redact the values of `pass_env`, and the credentials of the indexes in use."""
    return _cached_redactor(tuple(passed.items()), tuple(index_settings), tuple(public))


@lru_cache(maxsize=64)
def _cached_redactor(
    passed: tuple[tuple[str, str], ...], settings: tuple[str, ...], public: tuple[str, ...]
) -> Redactor:
    variables = {name: v for name, v in os.environ.items() if _INDEX_VARIABLE.fullmatch(name)}
    found = [value for name, value in variables.items() if name.endswith("_PASSWORD")]
    for text in (*settings, *variables.values(), *chosen_indexes().all()):
        found += secrets_in(text)
    others = [value for value in found if value not in dict(passed).values()]
    return Redactor([*((_INDEX_LABEL, value) for value in others), *passed], public)


def _spellings(text: str) -> set[bytes]:
    if len(text.strip()) < SHORTEST_SECRET:
        return set()
    raw = text.encode(errors="surrogateescape")
    encoded = [quote(raw), quote(raw, safe=""), quote_plus(raw)]
    texts = [text, repr(text)[1:-1], json.dumps(text)[1:-1], repr(raw)[2:-1], html.escape(text)]
    texts += [*encoded, *(re.sub("%..", lambda found: found[0].lower(), e) for e in encoded)]
    spellings = {spelling.encode(errors="backslashreplace") for spelling in (*texts, raw.hex())}
    for shift in range(3):  # base64 spells a value in three ways, by what stands before it
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            spellings.add(
                encode(bytes(shift) + raw)[(0, 2, 3)[shift] : (shift + len(raw)) * 4 // 3]
            )
    return spellings


# Finding any short piece of a secret in a log, in time that does not grow with the secret.


FRAGMENT = 8  # bytes, which are compared as one uint64
_BLOCK = 1 << 20


class Fragments:
    """Knows every run of FRAGMENT bytes in some secrets."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._known = np.unique(np.concatenate([_windows(secret) for secret in (b"", *secrets)]))

    def spans(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each stretch of `data` that is made of such runs."""
        known = self._known
        for start in range(0, len(data) if len(known) else 0, _BLOCK):
            windows = _windows(data[start : start + _BLOCK + FRAGMENT - 1])
            nearest = np.minimum(np.searchsorted(known, windows), len(known) - 1)
            hits = np.flatnonzero(known[nearest] == windows) + start
            for run in np.split(hits, np.flatnonzero(np.diff(hits) >= FRAGMENT) + 1):
                if len(run):
                    yield int(run[0]), int(run[-1]) + FRAGMENT


def _windows(data: bytes) -> NDArray[np.uint64]:
    """View every run of FRAGMENT bytes as one number."""
    return np.ndarray(max(len(data) - FRAGMENT + 1, 0), np.uint64, data, strides=(1,))
