"""Where a CI job can install repromatrix from.

Never from the package index: it is not there, so anyone could publish a package of its name.
"""

import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from repromatrix.disk.files import read_toml, table
from repromatrix.environments.sources import git_output
from repromatrix.errors import UsageError
from repromatrix.util.credentials import CUT, secrets_in, without_credentials

_HOW = """\
Add --install-from with one of these:
  git+https://HOST/PATH@COMMIT   a repository of repromatrix that needs no login
  https://HOST/PATH.whl          a wheel of it that needs no login
  PATH                           a wheel or a copy of it, committed to this repository
`pip wheel --no-deps -w .github CLONE` makes such a wheel from a clone."""


def is_repromatrix(folder: Path) -> bool:
    return table(read_toml(folder / "pyproject.toml"), "project").get("name") == "repromatrix"


def source_for(repository: Path, given: str | None) -> str:
    """Return what `pip install` takes at the top of that repository, on another machine."""
    if given:
        given = re.sub(r"^repromatrix\s*@\s*", "", given)
        if "://" in given:
            return _public(given)
        return _committed(Path(given), repository)
    if is_repromatrix(repository):
        return "."

    origin = _origin()
    url, vcs = origin["url"], origin.get("vcs_info", {})
    folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if url.startswith("file:"):
        path = Path(unquote(urlsplit(url).path)).resolve()
        # A clone that merely lies in the repository's folder is no part of it. A submodule is.
        if path.is_relative_to(repository) and not (path / ".git").is_dir():
            return _committed(path, repository)
        url, commit = _upstream(path, vcs.get("commit_id"))
        return _public(f"git+{url}@{commit}{folder}")
    if vcs:
        return _public(f"{vcs['vcs']}+{url}@{vcs['commit_id']}{folder}")
    if sha256 := table(origin, "archive_info", "hashes").get("sha256"):
        return _public(f"{url}#sha256={sha256}{folder.replace('#', '&')}")
    return _public(url + folder)


def _origin() -> dict[str, Any]:
    """Return what the installer recorded."""
    try:
        origin: dict[str, Any] = json.loads(
            metadata.distribution("repromatrix").read_text("direct_url.json") or ""
        )
    except (metadata.PackageNotFoundError, ValueError):
        raise _unknown("this installation does not say where it came from") from None
    return origin


def _upstream(clone: Path, commit: str | None) -> tuple[str, str]:
    """Return the address that a local clone came from, and its commit, which must be there."""
    url = ""
    if (clone / ".git").exists():
        url = git_output(clone, "config", "remote.origin.url").strip()
    url = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", url)
    if not re.match(r"(https?|ssh)://", url):
        raise _unknown(f"this one came from {clone}, which is only on this machine")
    if not commit and git_output(clone, "status", "--porcelain", "harness", "pyproject.toml"):
        raise _unknown(f"this one came from {clone}, which has changes that are not committed")
    commit = commit or git_output(clone, "rev-parse", "HEAD").strip()
    if not git_output(clone, "for-each-ref", "--contains", commit, "refs/remotes/origin"):
        raise _unknown(f"this one came from {clone}, whose commit {commit[:9]} is not pushed")
    return url, commit


def _public(url: str) -> str:
    # A runner has no SSH key, and a forge serves the same path by HTTPS.
    url = re.sub(r"^git\+ssh://(?:[^/]*@)?([^/:]+)(?::\d+)?", r"git+https://\1", url)
    url = without_credentials(url, keep_links=True)
    is_git = url.startswith("git+")
    if CUT in url or "?" in url or (not is_git and any(secrets_in(url))):
        raise _unknown(f"the address {without_credentials(url)} may hold a token")
    if not re.fullmatch(r"(git\+)?https?://[\w.~:/@%+=&#-]+", url):
        raise _unknown(f"a runner cannot fetch {without_credentials(url)}")
    return f"repromatrix @ {url}"


def _committed(path: Path, repository: Path) -> str:
    is_wheel = path.is_file() and path.match("repromatrix-*.whl")
    if not (is_wheel or is_repromatrix(path)):
        raise _unknown(f"{path} is neither a wheel nor a copy of it, and it is on no index")
    if not path.resolve().is_relative_to(repository):
        raise _unknown(f"{path} is outside this repository")
    if git_output(repository, "check-ignore", str(path.resolve())):
        raise _unknown(f"git ignores {path}")
    # With no ./ in front, pip would take a folder's name for that of a package on the index.
    return f"./{path.resolve().relative_to(repository)}"


def _unknown(why: str) -> UsageError:
    return UsageError(f"The workflows must install repromatrix, but {why}.\n{_HOW}")
