"""`clean`: remove old runs, and environments and downloads that nobody uses."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from repromatrix.cli.options import DEFAULT_MATRIX, MatrixOption, ResultsOption, open_store
from repromatrix.disk.filelock import try_lock
from repromatrix.disk.files import own_dir
from repromatrix.environments import cache
from repromatrix.store.runs import Store, own_files, remove_run
from repromatrix.util.text import count
from repromatrix.util.units import format_size

DAY = 86_400
# The folders in `own_dir()` whose files can be made again, and so are removed by their age.
_CACHED = ("history", "page", "bisect", "checked", cache.SOLVED)


@dataclass(frozen=True)
class _Removable:
    runs: list[Path]
    environments: list[Path]
    downloads: list[Path]
    cached: list[Path]  # what history and bisect keep in the cache, and can work out again


def command(
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    keep: Annotated[int, typer.Option(min=0, metavar="N", help="Keep the newest N runs.")] = 30,
    days: Annotated[
        float, typer.Option(min=0, metavar="N", help="Keep environments used in the last N days.")
    ] = 14,
    yes: Annotated[bool, typer.Option("--yes", help="Remove them without asking.")] = False,
) -> None:
    """List old runs and unused environments, and ask before removing them."""
    found = _find(open_store(file, results), keep, time.time() - days * DAY)
    if not (found.runs or found.environments or found.downloads):
        print(f"Nothing to remove, beyond the newest {count(keep, 'run')} and {days:g} days' use.")
        return
    _list(found)
    if not (yes or _confirm()):
        print("Nothing was removed. Add --yes to remove these.")
        return
    for spared in _remove(found):
        print(f"Kept, because a run has started using it: {spared}")
    print("Removed.")


def _find(store: Store, keep: int, cutoff: float) -> _Removable:
    old_runs = _old_runs(store, keep)
    for search in store.searches.glob("2*"):
        if own_files(search) and search.stat().st_mtime < cutoff:
            old_runs.append(search)
    found = _Removable([run for run in old_runs if _is_free(try_lock(run))], [], [], [])
    for prefix in cache.prefixes():
        if cache.last_used(prefix) < cutoff and _is_free(cache.if_unused(prefix.name)):
            found.environments.append(prefix)
    if _is_free(cache.if_unused(cache.DOWNLOADS)):  # no build is running
        found.downloads.extend(cache.unneeded_downloads(found.environments))
    for kind in _CACHED:
        for path in own_dir().glob(f"{kind}/*"):
            if path.stat().st_mtime < cutoff:
                found.cached.append(path)
    return found


def _old_runs(store: Store, keep: int) -> list[Path]:
    """Each matrix file keeps its own newest runs. Files that are gone share one allowance."""
    old, newer = [], Counter[Path | None]()
    for run in reversed(store.run_ids()):
        folder = store.root / "runs" / run
        if own_files(folder):
            matrix = next(filter(Path.exists, store.matrix_paths(run)), None)
            if newer[matrix] >= keep:
                old.append(folder)
            newer[matrix] += 1
    return old[::-1]


def _is_free(lock: contextlib.AbstractContextManager[bool]) -> bool:
    with lock as taken:
        return taken


def _remove(found: _Removable) -> Iterator[Path]:
    """Yield what is left in place, because a run has begun to use it meanwhile."""
    for run in found.runs:
        with try_lock(run) as taken:
            if taken:
                remove_run(run)
            else:
                yield run
    for prefix in found.environments:
        if not cache.remove_if_unused(prefix):
            yield prefix
    if found.downloads:
        cache.remove_downloads()
    for path in found.cached:
        path.unlink(missing_ok=True)


def _list(found: _Removable) -> None:
    print("To remove:")
    for run in found.runs:
        print(f"  run          {run}")
    for prefix in found.environments:
        when = cache.last_used(prefix)
        used = f"last used on {date.fromtimestamp(when)}" if when else "half built"
        print(f"  environment  {prefix}, {used}")
    if found.downloads:
        print(f"  downloads    {count(len(found.downloads), 'package')} that no environment needs")
    freed = cache.bytes_freed([*found.runs, *found.environments, *found.downloads])
    print(f"That frees {format_size(freed)}.", flush=True)


def _confirm() -> bool:
    try:
        return sys.stdin.isatty() and input("Remove them? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
