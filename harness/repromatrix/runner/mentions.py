"""Which files a case mentions, directly or through the code that it mentions."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import PurePath

from more_itertools import map_reduce

from repromatrix.files import file_digest
from repromatrix.model import Case
from repromatrix.runner.snapshot import FileSnapshot

_MOST_HASHED = 1 << 30
_CODE = (".py", ".sh", ".ipynb")
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|conftest\.py")
_FILE_NAME = re.compile(r"[\w.-]+")
_IMPORT = re.compile(r"(?m)\b(?:from|import) +([\w., ]+)")


def mentioned_files(case: Case, files: FileSnapshot) -> tuple[str, ...]:
    """A guess from names alone. It only ever makes a changed file count for more."""
    by_name = map_reduce(files.hashes, lambda path: PurePath(path).name)
    words = _names_in(" ".join(case.command))
    words |= set(filter(_TEST_FILE.fullmatch, by_name)) if case.is_pytest else set()
    found: set[str] = set()
    while words:
        for path in set(by_name.get(words.pop(), ())) - found:
            found.add(path)
            if path.lower().endswith(_CODE) and path in files.contents:
                words |= _names_in(os.fsdecode(files.contents[path][0]))
    return tuple(sorted(found))


def whole_hashes(cases: Iterable[Case], files: FileSnapshot) -> dict[str, str]:
    """Hash all of each linked file that a case mentions. A sample would miss most edits."""
    mentioned = {name for case in cases for name in mentioned_files(case, files)}
    hashes = {}
    for name in mentioned - files.contents.keys():
        with contextlib.suppress(OSError):
            if (path := files.folder / name).is_file() and path.stat().st_size <= _MOST_HASHED:
                hashes[name] = file_digest(path)[:12]
    return hashes


def _names_in(code: str) -> set[str]:
    modules = re.findall(r"\w+", " ".join(_IMPORT.findall(code)))
    return {*_FILE_NAME.findall(code), *(f"{module}.py" for module in modules)}
