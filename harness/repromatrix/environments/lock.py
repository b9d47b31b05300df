"""`matrix.lock`: names, versions and hashes, and no URL, so that it works behind any mirror."""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from repromatrix.errors import HarnessError, UsageError
from repromatrix.files import digest, read_text, write_durably
from repromatrix.index.build_index import BuildIndex
from repromatrix.locks import wait_for_lock
from repromatrix.model import FrozenModel
from repromatrix.store.runs import FORMAT, StoredFile, parse_stored


class CondaPackage(FrozenModel):
    """Pins one file from conda-forge."""

    name: str
    version: str
    build: str
    subdir: str
    file: str
    sha256: str
    noarch: str | None = None
    site_packages: str | None = None
    for_cuda: bool = False


class IndexPackage(FrozenModel):
    """Pins one release from the package index, with the hashes of its files."""

    name: str
    version: str
    files: dict[str, str] = {}  # file name to SHA-256

    @property
    def has_wheel(self) -> bool:
        return any(file.endswith(".whl") for file in self.files)

    @property
    def is_compiled(self) -> bool:
        return self.has_wheel and not any(file.endswith("-any.whl") for file in self.files)

    @property
    def line(self) -> str:
        """The line of a requirements file that installs these very files."""
        hashes = (f"--hash=sha256:{sha}" for sha in self.files.values())
        return " ".join([f"{self.name}=={self.version}", *hashes])


class LockedEnvironment(FrozenModel):
    """Pins every package of one environment."""

    title: str = ""
    conda: tuple[CondaPackage, ...]
    packages: tuple[IndexPackage, ...] = ()
    commits: dict[str, str] = {}  # by a hash of the git URL
    torch_build: str | None = None  # the label of `build_index`, under its name in format 1
    compilers: tuple[CondaPackage, ...] = ()  # installed apart, where a cell would have none
    notes: tuple[str, ...] = ()  # what readers of its cells should know about these versions

    @property
    def build_index(self) -> BuildIndex | None:
        return BuildIndex(self.torch_build) if self.torch_build else None

    @property
    def python(self) -> str:
        return next((package.version for package in self.conda if package.name == "python"), "")

    def with_packages(
        self, packages: Iterable[IndexPackage], commits: dict[str, str], index: BuildIndex | None
    ) -> "LockedEnvironment":
        changes = {"packages": tuple(packages), "commits": commits}
        return self.model_copy(update=changes | {"torch_build": index and index.label})

    @property
    def key(self) -> str:
        return digest(self.model_dump(exclude={"title", "compilers", "notes"}))

    def versions(self) -> dict[str, str]:
        return {p.name: p.version for p in self.conda} | {p.name: p.version for p in self.packages}


class LockContents(StoredFile):
    """Holds a whole lock file. Environments are keyed by the request that they answer."""

    releases: dict[str, tuple[str, ...]] = {}
    environments: dict[str, LockedEnvironment] = {}


class LockFile:
    """Reads and updates the lock file beside a matrix file."""

    def __init__(self, matrix_path: Path) -> None:
        self.path = matrix_path.with_suffix(".lock")
        self.contents = self._read()

    def _read(self) -> LockContents:
        if not self.path.exists():
            return LockContents(format=FORMAT)
        try:
            return parse_stored(self.path, read_text(self.path, 1 << 28), LockContents)
        except ValueError:
            raise UsageError(
                f"{self.path}: is not a whole lock file. Restore it from version control, "
                "or delete it to resolve afresh."
            ) from None

    def update(
        self,
        environments: Mapping[str, LockedEnvironment] | None = None,
        releases: Mapping[str, tuple[str, ...]] | None = None,
        keep_only: Collection[str] | None = None,
    ) -> None:
        """Merge entries into the file as it is now, since another run may have added its own."""
        try:
            with wait_for_lock(f"{digest(str(self.path.resolve()))}.lock"):
                before = self._read()
                kept = {
                    section: {
                        key: entry
                        for key, entry in {**getattr(before, section), **(added or {})}.items()
                        if keep_only is None or key in keep_only
                    }
                    for section, added in (("environments", environments), ("releases", releases))
                }
                self.contents = LockContents(format=FORMAT, **kept)
                if self.contents != before:
                    write_durably(self.path, _layout(self.contents).encode())
        except OSError as error:
            raise HarnessError(f"{self.path} could not be written: {error}") from None


def _layout(contents: LockContents) -> str:
    """JSON with a line for each package, so that a diff shows which ones changed."""
    data = contents.model_dump(mode="json", exclude_defaults=True)
    by_title = sorted(data.pop("environments", {}).items(), key=lambda e: (e[1].get("title"), e[0]))
    return _indent(data | {"environments": dict(by_title)}, 0) + "\n"


def _indent(value: object, depth: int) -> str:
    if isinstance(value, dict) and value and depth < 3:
        items = [f"{json.dumps(key)}: {_indent(item, depth + 1)}" for key, item in value.items()]
        brackets = "{}"
    elif isinstance(value, list) and value and depth == 3:
        items, brackets = [json.dumps(item) for item in value], "[]"
    else:
        return json.dumps(value)
    inside = ",\n".join(f"{' ' * (depth + 1)}{item}" for item in items)
    return f"{brackets[0]}\n{inside}\n{' ' * depth}{brackets[1]}"
