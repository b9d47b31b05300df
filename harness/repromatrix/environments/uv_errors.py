"""Telling from uv's messages whether there is no such build, or the index or this host failed."""

import re

from repromatrix import offline
from repromatrix.credentials import without_credentials
from repromatrix.errors import BuildFailedError, HarnessError, UnavailableError

_OUR_FAILURE = re.compile(
    r"Failed to fetch|error sending request|Request failed|HTTP status|Hash mismatch"
    r"|40[13] (Unauthorized|Forbidden)|could not be queried|No space left"
    r"|network (was|connectivity)|Permission denied \(os|Failed to (extract|write)"
    r"|Git operation failed"
)
# uv names a package from a path or from git by its URL, and one with no name not at all.
_OWN_BUILD = re.compile(
    r"Failed to (download and )?build `([^`]* @ )?(file:|git\+)"
    r"|(?m:^error: (The build backend|Failed to parse metadata|.* does not appear to be a Python))"
)
_NO_SUCH_BUILD = re.compile(
    r"No solution found|Failed to (download and )?build|does not match given name"
    r"|does not appear to be a Python project|not compatible with|incompatible with"
    r"|failed to find (branch|tag|commit)|couldn't find remote ref|Requested extras? not found"
)
_NOT_AT_HAND = re.compile(
    r"(?:Because|Failed to download(?: and build)?) `?([\w.-]+)[^\n]*"
    r"(?:was not found in the (?:cache|provided)|needs to be downloaded|\n.*(?:Network|Remote Git))"
)


def failure(output: str) -> HarnessError | UnavailableError:
    text = " ".join(without_credentials(output[max(output.find("error:"), 0) :]).split())
    text = re.sub(r"^error: | when resolving dependencies", "", text).replace(" cause:", ":")
    text = text if len(text) <= 700 else f"{text[:350]} ... {text[-350:]}"
    if offline.enabled and (absent := _NOT_AT_HAND.search(output)):
        return offline.lacking(f"the package {absent[1]}")
    undated = re.findall(r"([\w.]+)-\S+ is missing an upload date", output)
    # A mirror may lack the dates of a few files only, and the failure then has another cause.
    nothing_left = re.findall(r"no versions? of ([\w.-]+)|([\w.-]+)\S* ha(?:s|ve) no publish", text)
    emptied = {one or other for one, other in nothing_left}
    if blamed := [name for name in undated if name.replace("_", "-").lower() in emptied]:
        return HarnessError(
            f"The index gives no upload times for {blamed[0]}, so 'as_of' cannot choose among its "
            "releases. Pin its version, use an index that gives them, or remove 'as_of'."
        )
    unknown_revision = re.search(r"failed to find|couldn't find remote ref", output)
    is_ours = _OUR_FAILURE.search(output) and not unknown_revision
    if _OWN_BUILD.search(output) and not (is_ours or unknown_revision):
        return _build_failure(output, text)
    if is_ours or not _NO_SUCH_BUILD.search(output):
        return HarnessError(f"uv failed: {text}")
    return UnavailableError(text)


def _build_failure(output: str, text: str) -> BuildFailedError:
    name = re.search(r"build `([^` ]+) @", output)
    # A compiler's first error says more than the exception that it leads to.
    compiling = re.findall(r"(?m)^ +(\S.* error: .*)", output)[:1]
    raised = re.findall(r"(?m)^ +([\w.]*Error: .*|error: .*)", output)[-1:]
    reason = next(iter(compiling + raised), text)
    subject = name[1] if name else "The local package"
    return BuildFailedError(f"{subject} does not build: {reason[:700]}", output)
