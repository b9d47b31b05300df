"""uv's settings. The user's say where the indexes are, and never which versions to take."""

import os
import re
from collections.abc import Sequence
from typing import Any

from repromatrix import offline
from repromatrix.environments.cache import FROM_INDEXES
from repromatrix.files import own_dir
from repromatrix.index.settings import chosen_indexes, uv_settings

_KEPT_SETTINGS = re.compile(
    r"find-links|no-index|index-strategy|native-tls|system-certs|keyring-provider"
    r"|allow-insecure-host|(https?|no)-proxy|concurrent-.*"
)
_KEPT_VARIABLES = re.compile(
    r"UV_(CACHE_DIR|FIND_LINKS|INDEX_STRATEGY|NATIVE_TLS|SYSTEM_CERTS|KEYRING_PROVIDER"
    r"|INSECURE_HOST|CREDENTIALS_DIR|GIT_LFS|OFFLINE|CONCURRENT_\w+|HTTP_\w+|\w+_TIMEOUT"
    r"|INDEX_\w+_(USERNAME|PASSWORD))"
)
_DROPPED_VARIABLES = re.compile(r"UV_\w+|VIRTUAL_ENV|CONDA_PREFIX|PYTHON(PATH|HOME)")


def index_settings(options: Sequence[str]) -> dict[str, Any]:
    """Return a `uv.toml` for the user's indexes, and those in a requirements file's `options`."""
    theirs, indexes = uv_settings(), chosen_indexes(options)
    settings = {key: value for key, value in theirs.items() if _KEPT_SETTINGS.fullmatch(key)}
    urls = [*indexes.first, *filter(None, [indexes.default])]
    if indexes.extra:
        from repromatrix.index.releases import endpoint

        # pip takes the best version from all its indexes. uv's own kind still hides later ones.
        strategy = "unsafe-first-match" if indexes.first else "unsafe-best-match"
        settings.setdefault("index-strategy", strategy)
        urls = [*indexes.first, endpoint(options), *indexes.extra]
    entries: list[dict[str, Any]] = [{"url": url} for url in dict.fromkeys(urls)]
    if indexes.default or indexes.extra:
        entries[-1]["default"] = True  # so that the public index is not added
    flat = [index for index in theirs.get("index", []) if "format" in index]
    return settings | {"index": flat + entries}


def variables() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if _KEPT_VARIABLES.fullmatch(name) or not _DROPPED_VARIABLES.fullmatch(name)
    }
    # Keep uv's cache beside the environments, so that files are hard-linked and not copied.
    kept.setdefault("UV_CACHE_DIR", str(own_dir() / FROM_INDEXES))
    if offline.enabled:
        kept["UV_OFFLINE"] = "1"
    return kept | {"UV_PYTHON_DOWNLOADS": "never", "GIT_TERMINAL_PROMPT": "0"}
