"""Finding access tokens by their form, as when a traceback quotes one from the case's code."""

import re
from collections.abc import Iterator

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
