"""`CellSpec`, which holds everything that decides a cell's outcome."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from pathlib import Path, PurePath

from more_itertools import map_reduce

from repromatrix.disk.files import cache_dir, digest, file_digest, own_output_files
from repromatrix.environments.build import EnvironmentSpec
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.scripts import is_notebook, script_position
from repromatrix.model import CASE_RULES, Case, Cell, Mount, Param, Target, Variant
from repromatrix.run.redaction import Redactor, redactor_for
from repromatrix.run.snapshot import FileSnapshot
from repromatrix.simulator.host import SimulatedHost
from repromatrix.simulator.library import source_digest
from repromatrix.store.runs import PAGE, files_of

# Which files a case mentions, directly or through the code that it mentions.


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


# Reading a case's command: whether it is pytest, and which scripts outside the folder it runs.


_SCRIPTS = (".py", ".ipynb", ".sh")


def pytest_position(command: Sequence[str]) -> int | None:
    """Return where pytest's own arguments start, if the command is pytest."""
    if os.path.basename(command[0]) in ("pytest", "py.test"):
        return 1
    position = script_position(command)
    is_module = position and list(command[position - 1 : position + 1]) == ["-m", "pytest"]
    return position + 1 if position and is_module else None


def case_command(case: Case, folder: Path) -> tuple[list[str], list[Mount]]:
    """Return the case's arguments, and the scripts outside the matrix folder that they name."""
    command, outside = list(case.command), []
    for index, name, path in _named_paths(case, folder):
        if path.is_relative_to(folder):
            spelled = os.path.join("." if index == 0 else "", path.relative_to(folder))
        else:
            spelled = str(path)
            outside.append(Mount(path=spelled))
        command[index] = spelled + command[index].removeprefix(name)
    position = script_position(command)
    if position and is_notebook(command[position]):
        command[position:position] = ["-m", "repromatrix_notebook"]
    return command, outside


def outside_scripts(case: Case, folder: Path) -> list[str]:
    """List the files outside the matrix folder that the command runs, as paths from that folder."""
    found, is_suite = [], pytest_position(case.command) is not None
    for _, name, path in _named_paths(case, folder):
        if not path.is_relative_to(folder):
            # Other arguments may name what the case writes, such as a report.
            is_script = path.is_file() and (
                path.suffix.lower() in _SCRIPTS or os.access(path, os.X_OK)
            )
            for file in [path] if is_script else path.rglob("test_*.py") if is_suite else ():
                found.append(os.path.relpath(file, folder) if name[0] == "." else str(file))
    return found


def _named_paths(case: Case, folder: Path) -> Iterator[tuple[int, str, Path]]:
    """Yield each script or test that is named by a path that may leave the matrix folder."""
    first_test = pytest_position(case.command) or len(case.command)
    for index, argument in enumerate(case.command):
        name = argument.partition("::")[0]
        is_script = index in (1, script_position(case.command)) or index >= first_test
        # A program with an absolute path may be one of an image.
        if name.startswith(("..", "~", "/") if is_script else ("..", "~") if index == 0 else ()):
            path = Path(os.path.normpath(folder / os.path.expanduser(name)))
            if os.path.exists(path):
                yield index, name, path


_PATH = re.compile(r"(?<![\w./~-])(?:\.\.(?:/|$)|~/|/(?=\w))[^\s:;,'\"()]*")


@dataclass(frozen=True)
class CellSpec:
    """Holds all that a worker on any host needs to run one cell."""

    cell_id: str
    label: str  # how progress messages name it
    case: Case
    params: dict[str, Param]
    variant: Variant
    target: Target
    environment: EnvironmentSpec | None  # None for an existing interpreter or image
    files: FileSnapshot
    passed_variables: dict[str, str]  # the values of `pass_env`, which are never stored
    backend: str
    repeat: int = 1
    clock_speed: int = 1  # in a control run, the clock may be fast and show another date
    interactive: bool = False  # open a shell in place of the case's command
    simulated: SimulatedHost | None = None  # stands in for the target's hardware

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the spec. A stored result is valid for this fingerprint alone."""
        simulator = [astuple(self.simulated), source_digest()] if self.simulated else []
        return digest(
            (
                self.case.model_dump(
                    exclude={*CASE_RULES, *([] if self.case.trace else ["trace"])}
                ),
                {name: param.value for name, param in self.params.items()},
                self.variant.model_dump(exclude_defaults=True),
                [self.target.gpu, self.target.driver, *simulator],
                self.environment and self.environment.key,
                self.files.version,
                {name: _slow_hash(value) for name, value in self.passed_variables.items()},
                [self.backend, self.repeat],
            ),
            32,
        )

    @property
    def real_target(self) -> Target:
        """The hardware that the cell occupies, which for a simulation is a CPU."""
        return Target(name=self.target.name) if self.simulated else self.target

    def simulated_on(self, host: SimulatedHost) -> "CellSpec":
        """Repeats and traces serve to compare numbers, and a simulation has none."""
        case = self.case.model_copy(update={"trace": False, "outputs": self.case.outputs or ()})
        return replace(self, simulated=host, case=case, repeat=1)

    def for_repeat(self, number: int) -> "CellSpec":
        """Each repeat has its own seed, so that a failure that depends on chance still shows."""
        if self.case.seed is None:
            return self
        seed = (self.case.seed + number) % (1 << 32)
        return replace(self, case=self.case.model_copy(update={"seed": seed}))

    def as_control(self, speed: int, seconds: float) -> "CellSpec":
        """`seconds` is what the cell took. A script that sleeps by a fast clock may never end."""
        timeout = min(self.case.timeout, 10 * seconds + 30)
        case = self.case.model_copy(update={"trace": False, "timeout": timeout})
        label = f"a control run of {self.label}"
        return replace(self, label=label, case=case, repeat=1, clock_speed=speed)

    @property
    def runs_pytest(self) -> bool:
        return pytest_position(self.case.command) is not None

    @property
    def redact(self) -> Redactor:
        request = self.environment.request if self.environment else None
        tolerances = self.case.tolerance if isinstance(self.case.tolerance, dict) else ()
        names = [*tolerances, *(test for entry in self.case.expect for test in entry.tests)]
        names += [name for entry in self.case.expect for name, _ in entry.up_to]
        public = [part for name in names for part in name.split("*") if part]
        return redactor_for(self.passed_variables, request.addresses() if request else (), public)

    @property
    def reaches_outside(self) -> bool:
        """Whether the case can read something that its fingerprint does not cover."""
        texts = [*self.case.command, *self.variant.env.values(), *self.passed_variables.values()]
        texts += [param.text for param in self.params.values()]
        named = (path for text in texts for path in _PATH.findall(text))
        paths = (os.path.join(self.files.folder, os.path.expanduser(path)) for path in named)
        ways_out = (self.case.mounts, self.case.network, self.files.upward_links())
        return any(ways_out) or any(map(os.path.exists, paths))

    def moved_to(self, folder: Path) -> "CellSpec":
        """Return the spec for a host that has the matrix folder at another path."""
        environment = self.environment
        if environment:
            request = environment.request.moved_to(folder)
            environment = environment.model_copy(update={"request": request})
        return replace(self, files=self.files.moved_to(folder), environment=environment)


class SpecFactory:
    """Makes the specs of a matrix's cells, all from the files as they were when it was created."""

    def __init__(
        self,
        matrix: Matrix,
        cells: Iterable[Cell],
        results: Path,
        repeat: int = 1,
        trace: bool = False,
    ) -> None:
        self._plan, self._repeat, self._trace = matrix.plan, repeat, trace
        # A spec hashes only its own part of these files, so another cell's part may change.
        path = matrix.folder / matrix.path.name
        unhashed = {path, path.with_suffix(".lock")}
        by_mounts: dict[tuple[Mount, ...], FileSnapshot] = {}
        self._files: dict[str, FileSnapshot] = {}
        self.hashes: dict[str, str] = {}  # of every file that one of the cells can see
        for name in {cell.case for cell in cells}:
            case = matrix.plan.cases[name]
            if case.mounts not in by_mounts:
                mounted = {Path(mount.path) for mount in resolve_mounts(case, matrix.folder)}
                hidden = harness_files(results) | mounted
                by_mounts[case.mounts] = FileSnapshot.take(matrix.folder, hidden, unhashed)
            scripts = outside_scripts(case, matrix.folder)
            self._files[name] = by_mounts[case.mounts].watching(scripts)
            self.hashes |= by_mounts[case.mounts].hashes
            self.hashes |= {script: file_digest(matrix.folder / script)[:12] for script in scripts}
        for files in by_mounts.values():
            self.hashes |= whole_hashes(matrix.plan.cases.values(), files)

    def unshared_scripts(self) -> tuple[str, ...]:
        """List the scripts that no other file mentions, which only their own cases can use."""
        named = {word for case in self._plan.cases.values() for word in case.command}
        contents = {n: c[0] for files in self._files.values() for n, c in files.contents.items()}
        code = {
            name: data for name, data in contents.items() if name.lower().endswith((".py", ".sh"))
        }
        return tuple(
            script
            for script in sorted(named & code.keys())
            if not any(os.fsencode(Path(script).stem) in code[n] for n in code if n != script)
        )

    def named_files(self) -> dict[str, tuple[str, ...]]:
        """List, for each case, the files that its command and its code mention."""
        return {
            name: mentioned_files(self._plan.cases[name], files)
            for name, files in self._files.items()
        }

    def make(self, cell: Cell, environment: EnvironmentSpec | None, backend: str) -> CellSpec:
        case = self._plan.cases[cell.case]
        return CellSpec(
            cell_id=cell.id,
            label=self._plan.label(cell),
            case=case.model_copy(update={"trace": True}) if self._trace else case,
            params=cell.params,
            variant=self._plan.variants[cell.variant],
            target=self._plan.targets[cell.target],
            environment=environment,
            files=self._files[cell.case],
            passed_variables=passed_variables(case),
            backend=backend,
            repeat=self._repeat,
        )


def harness_files(results: Path) -> set[Path]:
    """Return what repromatrix itself writes, which no case sees."""
    return {
        results.resolve() / "runs",
        *files_of(results.resolve() / PAGE),
        cache_dir(),
        *own_output_files(),
    }


@cache
def _slow_hash(secret: str) -> str:
    """The fingerprint is stored, and must not make a weak password quick to guess."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"repromatrix", 100_000).hex()


def passed_variables(case: Case) -> dict[str, str]:
    return {name: os.environ[name] for name in case.pass_env if name in os.environ}


def resolve_mounts(case: Case, folder: Path) -> list[Mount]:
    return [
        Mount(path=os.path.normpath(folder / os.path.expanduser(m.path)), writable=m.writable)
        for m in case.mounts
    ]
