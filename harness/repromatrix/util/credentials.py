"""Credentials in URLs: `without_credentials` takes them out of all that is shown or stored."""

import re
from collections.abc import Iterator
from urllib.parse import parse_qsl, unquote

CUT = "..."  # stands in an address for what was taken out
# The login may hold a `/` or an `@` that was never escaped. HTTP clients also name a bare path.
_URL = re.compile(
    r"(?:(?<![\w+])(?P<scheme>[\w+]+://)"
    r"(?:(?P<login>[^/\s\"]*|[^/\s\":\[]*:\d*[^\d/\s\"][^\s\"@]*)@)?(?P<host>[^/?#\s'\"`<>\\]*)"
    r"|(?P<bare>with url: )(?=/))"
    r"(?P<rest>[/?#](?:[^\s'\"`<>\\]*[^\s'\"`<>\\).,:])?(?:(?<=/)\.\.\.)?)?"
)
_TOKEN_LIKE = re.compile(r"(?=.*[\dA-Z])(?=.*[A-Za-z])[\w%=+-]{16,}|[a-z]{20,}")
# A token can look like any name, so an index's path is kept only if it has no other words.
_USUAL_WORD = re.compile(
    r"(?i)simple|pypi|python|pip|index|html|packages|wheels?|whl|dist|releases|links|files|api|web"
    r"|root|repo|repository|artifactory|proxy|mirrors?|remote|virtual|public|main|stable|nightly"
    r"|test|(ana)?conda|forge|cloud|(py)?torch|jax|cpu|cuda|(cu|cuda|rocm|torch|v)?\d{0,3}"
)
_FORGES = ("github.com", "gitlab.com", "bitbucket.org", "codeberg.org", "huggingface.co")


def without_credentials(text: str, *, keep_links: bool = False) -> str:
    """Take the login, the query and any path that may hold a token out of each URL in the text.

    With `keep_links`, URLs other than git's lose only their login. That is for the user's own
    links to reports and data, whose paths say which is meant.
    """

    def public(url: re.Match[str]) -> str:
        scheme, host, rest = url["scheme"] or url["bare"], url["host"] or "", url["rest"] or ""
        if scheme.endswith("ssh://") and url["login"] == "git":
            scheme += "git@"  # no secret, and the server takes no other user
        if scheme.endswith("file://") or (keep_links and not scheme.startswith("git+")):
            return scheme + host + rest
        host = re.sub(r"^(?=[a-z]*\d)[a-z\d]{20,}(?=\.)", CUT, host, flags=re.IGNORECASE)
        if scheme.startswith("git+"):
            return scheme + host + _repository_path(host, rest)
        return scheme + host + _index_path(rest)

    return _URL.sub(public, text)


def _index_path(rest: str) -> str:
    words = re.split(r"[/_.+-]", re.sub(r"\$\{\w+\}", "", rest))
    return rest if all(map(_USUAL_WORD.fullmatch, words)) else f"/{CUT}"


def _repository_path(host: str, rest: str) -> str:
    """A repository is known by its path, so only the parts that look like tokens go."""
    rest, _, fragment = rest.partition("#")
    path, _, query = rest.partition("?")
    path, at, revision = path.partition("@")
    if "@" in query and not at:  # a commit is put at the very end
        _, at, revision = query.rpartition("@")
    if host not in _FORGES:
        *folders, name = re.sub(r"/t/[^/]+/", f"/{CUT}/", path).split("/")
        path = "/".join([*(CUT if _TOKEN_LIKE.fullmatch(f) else f for f in folders), name])
    options = [part for part in fragment.split("&") if part.startswith(("egg=", "subdirectory="))]
    return path + at + revision + (f"#{'&'.join(options)}" if options else "")


def secrets_in(text: str) -> Iterator[str]:
    """Yield the parts of the text's URLs that may be credentials, to be looked for elsewhere."""
    for url in _URL.finditer(text):
        user, _, password = (url["login"] or "").partition(":")
        path, _, query = (url["rest"] or "").partition("#")[0].partition("?")
        parts = [password or user, *(value for _, value in parse_qsl(query) if len(value) > 5)]
        parts += re.findall(r"/t/([^/]+)", path)
        parts += filter(_TOKEN_LIKE.fullmatch, [user, *path.split("/")])
        for part in parts:
            if part:
                yield unquote(part)


def identity_of(text: str) -> str:
    """Drop only the logins, so that two users' addresses of one thing compare equal.

    Locks are keyed by a hash of this, so a change here orphans them. Never show the result.
    """
    return re.sub(r'(?<=://)[^/\s"]+@', "", text)
