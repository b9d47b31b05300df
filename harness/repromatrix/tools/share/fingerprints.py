"""The fingerprint of a shared cell, which is the same for everyone who has the same commit.

That of a `CellSpec` cannot be used: it covers the backend, the values of `pass_env`, the default
Python and every file of the folder, so that adding a shared file would make that file stale.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from repromatrix.disk.files import digest, file_digest, is_test_file
from repromatrix.disk.project_files import source_files
from repromatrix.environments.lock import LockFile
from repromatrix.environments.request import requests_of
from repromatrix.matrix.load import Matrix
from repromatrix.model import CASE_INPUTS, Observed
from repromatrix.results.table import Row
from repromatrix.run.snapshot import sampled_hash
from repromatrix.run.spec import MOST_HASHED
from repromatrix.util.versions import major_minor, parse_version

_SCRIPTS = (".py", ".ipynb", ".sh")
_CODE = (*_SCRIPTS, ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs", ".toml")
_PATH = re.compile(r"[\w./-]+\.\w+")
_IMPORT = re.compile(r"\b(?:from|import) +\.*(\w[\w., ]*)")


class Fingerprints:
    """Reads the matrix's folder and its lock, as they are now."""

    def __init__(self, matrix: Matrix) -> None:
        self._folder, self._lock = matrix.folder, LockFile(matrix.path).contents
        self._files = {file.as_posix() for file in source_files(matrix.folder)}
        self._request = cache(lambda key: requests_of(matrix.plan, matrix.folder, {key}).get(key))
        self._hash = cache(self._hash_of)
        self._used = cache(self._used_by)

    def of(self, row: Row, as_run: Mapping[str, str] = {}) -> str:
        """`as_run` has the hashes that files had in a run. The id covers the variant and params."""
        case = row.case
        named = [*case.command, *(param.text for param in row.cell.params.values())]
        used = self._used(
            tuple(named), case.is_pytest, row.cell.variant, row.axes.get("requirements")
        )
        hashes = {name: self._hash(name, as_run.get(name)) for name in used}
        # The last two decided the verdict on its numbers, which cannot be judged again.
        fields = {*CASE_INPUTS, "tolerance", "ignore"}
        settings = case.model_dump(include=fields, exclude_defaults=True)
        return digest([row.cell.matrix_id, row.target.gpu, row.target.driver, settings, hashes])

    def _hash_of(self, name: str, in_run: str | None) -> str:
        path = self._folder / name
        sample = sampled_hash(str(path), ())  # a run has either this hash of a file, or a whole one
        if in_run and in_run != sample and in_run != file_digest(path)[:12]:
            return in_run  # it was edited after the run
        if path.stat().st_size > MOST_HASHED:
            return sample
        sha = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                sha.update(block.replace(b"\r", b""))  # which git adds to text on Windows
        return sha.hexdigest()

    def why_stale(self, row: Row, fingerprint: str) -> str | None:
        if fingerprint != self.of(row):
            return "the case's files or settings have changed since"
        return self._other_version(row.cell.variant, row.result.observed)

    def _other_version(self, variant: str, seen: Observed) -> str | None:
        request = self._request(variant)
        locked = self._lock.environments.get(request.key) if request else None
        # A stack that names no Python gets that of repromatrix, and a lock for each.
        if locked and major_minor(locked.python) == major_minor(seen.python or ""):
            for package in locked.packages:
                theirs = seen.packages.get(package.name, package.version)
                if parse_version(theirs) != parse_version(package.version):
                    return (
                        f"it ran with {package.name} {theirs}, and the lock has {package.version}"
                    )
        return None

    def _used_by(
        self, words: tuple[str, ...], is_pytest: bool, variant: str, requirements: str | None
    ) -> set[str]:
        """Find the files that a command names, those that their code names, and local packages."""
        paths = [word.partition("::")[0] for word in words]
        if "-m" in words[:-1]:
            paths += _module_paths(words[words.index("-m") + 1])
        if requirements:
            paths.append(requirements)
        if request := self._request(variant):
            paths += [source.location for source in request.sources if not source.is_git]
        pending = set(self._under(paths))
        if is_pytest:
            names_no_test = not any(is_test_file(os.path.basename(name)) for name in pending)
            for name in self._files:
                base = os.path.basename(name)
                if base == "conftest.py" or (names_no_test and is_test_file(base)):
                    pending.add(name)
        found: set[str] = set()
        while pending:
            found.add(name := pending.pop())
            if name.lower().endswith(_SCRIPTS) or os.path.normpath(requirements or "") == name:
                pending |= set(self._under(self._named_in(name))) - found
        return found

    def _named_in(self, name: str) -> Iterator[str]:
        code = (self._folder / name).read_text("utf-8", "replace")
        paths = _PATH.findall(code)
        for module in re.findall(r"\w[\w.]*", " ".join(_IMPORT.findall(code))):
            paths += _module_paths(module)
        for path in set(paths):
            yield from (path, os.path.join(os.path.dirname(name), path))

    def _under(self, paths: Iterable[str]) -> Iterator[str]:
        """Yield each path that is a file of the project, and the code in each that is a folder."""
        for path in map(os.path.normpath, filter(None, paths)):
            if path in self._files:
                yield path
            elif os.path.isdir(self._folder / path):
                start = "" if path == "." else f"{path}/"
                yield from (f for f in self._files if f.startswith(start) and f.endswith(_CODE))


def _module_paths(module: str) -> list[str]:
    top = module.partition(".")[0]
    return [top, f"{top}.py"]
