"""Writing and reading runs. No two writers share a file name, so folders merge by copying."""

import contextlib
import datetime
import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from repromatrix.disk.filelock import try_lock
from repromatrix.disk.files import digest, write_durably
from repromatrix.errors import UsageError, suggest
from repromatrix.model import Control, FrozenModel, Gpu, Plan, Result, VariantWheels
from repromatrix.util.credentials import without_credentials

FORMAT = 1
PAGE = "index.html"  # in the results folder
# The names that we give to files in a run's or a search's folder. Any other file is the user's.
_OWN_FILE = re.compile(
    r"plans/\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}\.json"
    r"|(locks|builds|reused)/[0-9a-f]{6,16}\.json"
    r"|(cells|logs|records|traces)/.+-[0-9a-f]{10}\.[0-9a-f]{6}\.(json|log|\d+\.(bin|jsonl\.gz))"
    r"|\w+/\.[0-9a-f]{16}\.partial"
)
_SEARCH_LOG = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}/logs/\d{2,}-.*\.log")


def files_of(page: Path) -> tuple[Path, Path, Path]:
    """Return a page, and the JSON and its schema that are written beside it."""
    return page, page.with_suffix(".json"), page.with_suffix(".schema.json")


class StoredFile(FrozenModel):
    """Is the base of every stored JSON file, which states its format."""

    format: int


class RunOptions(FrozenModel):
    """Holds the options of one `run` command, which `--resume` takes up again."""

    file: str = "matrix.yaml"
    where: tuple[str, ...] | None = ()  # None if only the cells that it selected are known
    backend: str = "auto"
    repeat: int = 1
    jobs: int | None = None
    ray: str | None = None
    changed: bool = False
    trace: bool = False
    require: tuple[str, ...] = ()
    offline: bool = False
    bundle: str | None = None
    simulate: bool = False


class ShardOrigin(StoredFile):
    """Holds the part of a shard that says which matrix file it is of, and is quick to read."""

    started: str
    command: tuple[str, ...] = ("repromatrix", "run")
    matrix: str | None = None  # its path from the results folder


class Shard(ShardOrigin):
    """Holds one `run` command's share of a run: the whole plan, and the cells it took on."""

    plan: Plan
    selected: tuple[str, ...]
    not_run: dict[str, str] = {}  # the reason, for selected cells that no GPU here matched
    cpu: str | None = None
    gpus: tuple[Gpu, ...] = ()
    # The first release stored none of the following.
    options: RunOptions | None = None
    files: dict[str, str] = {}  # a hash of each file that its cells could see
    unshared_scripts: tuple[str, ...] = ()  # those that only the cases naming them can use
    named_files: dict[str, tuple[str, ...]] = {}  # by case: those that its code mentions
    dropped: tuple[str, ...] = ()  # cells of earlier shards that the matrix no longer has
    mended: tuple[str, ...] = ()  # damaged files whose cells it has taken on again
    simulated: tuple[str, ...] = ()  # the cells of `not_run` that it set out to simulate


class StoredBuilds(StoredFile):
    """Stores what the GPU variants' wheels hold."""

    builds: dict[str, VariantWheels]  # by variant


class StoredResult(StoredFile):
    """Stores one cell's result."""

    result: Result


class ReusedResults(StoredFile):
    """Stores the results that `--changed` took over from earlier runs."""

    results: tuple[Result, ...]


@dataclass
class StoredRun:
    """Holds all that was read of one or more runs, and names the files that are damaged."""

    shards: list[Shard] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    builds: dict[str, VariantWheels] = field(default_factory=dict)
    damaged: list[str] = field(default_factory=list)  # and not made good since


S = TypeVar("S", bound=StoredFile)


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def new_run_id() -> str:
    return f"{re.sub(r'[-:]', '', now()[:19]).replace('T', '-')}-{secrets.token_hex(2)}"


class Store:
    """Reads and writes a results folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.searches = root / "runs" / "bisect"  # where `report` and `--resume` do not look

    def folder(self, run: str) -> Path:
        if not re.fullmatch(r"\w[\w.+-]{0,99}", run):
            raise UsageError(f"'{run}' cannot be a run id. Use letters, digits and . _ + -")
        return self.root / "runs" / run

    def writing(self, run: str) -> contextlib.AbstractContextManager[bool]:
        """Keep `clean` away from the run's folder until the block ends."""
        self.folder(run).mkdir(parents=True, exist_ok=True)
        return try_lock(self.folder(run), shared=True, seconds=60)

    def add_shard(self, run: str, shard: Shard) -> None:
        name = f"{re.sub(r'[-:]', '', shard.started)}-{secrets.token_hex(4)}.json"
        text = without_credentials(shard.model_dump_json(), keep_links=True)
        write_durably(self.folder(run) / "plans" / name, text.encode())

    def add_lock(self, run: str, lock: FrozenModel) -> None:
        self._add(run, "locks", lock)

    def add_builds(self, run: str, builds: dict[str, VariantWheels]) -> None:
        self._add(run, "builds", StoredBuilds(format=FORMAT, builds=builds))

    def _add(self, run: str, kind: str, content: FrozenModel) -> None:
        text = content.model_dump_json()
        write_durably(self.folder(run) / kind / f"{digest(text)}.json", text.encode())

    def add_result(
        self,
        run: str,
        result: Result,
        log: bytes | None = None,
        records: tuple[Path, ...] = (),
        traces: tuple[Path, ...] = (),
    ) -> Result:
        """Store a result after its log and records, so that it never names a missing file."""
        folder, stem = self.folder(run), f"{result.cell}.{secrets.token_hex(3)}"
        log_path = folder / "logs" / f"{stem}.log"
        kept = [folder / "records" / f"{stem}.{index}.bin" for index in range(len(records))]
        traced = [folder / "traces" / f"{stem}.{index}.jsonl.gz" for index in range(len(traces))]
        changes = {
            "log": None if log is None else log_path.relative_to(self.root).as_posix(),
            "records": tuple(path.relative_to(self.root).as_posix() for path in kept),
            "record_bytes": tuple(path.stat().st_size for path in records),
            "traces": tuple(path.relative_to(self.root).as_posix() for path in traced),
            "trace_bytes": tuple(path.stat().st_size for path in traces),
            "finished": now(),
        }
        result = result.model_copy(update=changes)
        try:
            if log is not None:
                log_path.parent.mkdir(exist_ok=True)
                with log_path.open("wb") as written:
                    if written.write(log):
                        written.flush()
                        os.fsync(written.fileno())
            for source, destination in zip((*records, *traces), (*kept, *traced), strict=True):
                _move_durably(source, destination)
            stored = StoredResult(format=FORMAT, result=result)
            write_durably(folder / "cells" / f"{stem}.json", stored.model_dump_json().encode())
        except OSError:
            for path in (
                log_path,
                *kept,
                *traced,
            ):  # on a full disk, the next result needs the room
                path.unlink(missing_ok=True)
            raise
        return result

    def add_control(self, run: str, result: Result, speed: int, records: Path | None) -> Result:
        """Store a result again, with one more control run. The newer file counts."""
        folder, stem = self.folder(run), f"{result.cell}.{secrets.token_hex(3)}"
        control = Control(speed=speed)
        if records:
            kept = folder / "records" / f"{stem}.0.bin"
            name, size = kept.relative_to(self.root).as_posix(), records.stat().st_size
            control = Control(speed=speed, records=name, record_bytes=size)
            _move_durably(records, kept)
        changes = {"controls": (*result.controls, control), "finished": now()}
        stored = StoredResult(format=FORMAT, result=result.model_copy(update=changes))
        write_durably(folder / "cells" / f"{stem}.json", stored.model_dump_json().encode())
        return stored.result

    def add_reused(self, run: str, results: list[Result]) -> None:
        """Store earlier results, with hard links to their files, so their run can be removed."""
        folder = self.folder(run)

        def linked(old: str) -> str:
            kind, name = old.split("/")[-2:]
            (folder / kind).mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError, shutil.SameFileError):
                try:
                    os.link(self.root / old, folder / kind / name)
                except OSError:
                    shutil.copy(self.root / old, folder / kind / name)
            return f"runs/{run}/{kind}/{name}"

        def with_link(control: Control) -> Control:
            return control.model_copy(
                update={"records": control.records and linked(control.records)}
            )

        moved = tuple(
            result.model_copy(
                update={
                    "log": result.log and linked(result.log),
                    "records": tuple(map(linked, result.records)),
                    "controls": tuple(map(with_link, result.controls)),
                    "traces": tuple(map(linked, result.traces)),
                }
            )
            for result in results
        )
        self._add(run, "reused", ReusedResults(format=FORMAT, results=moved))

    def run_ids(self) -> list[str]:
        """Oldest first, by the last time that each was started. No file is opened."""
        started: dict[str, str] = {}
        for path in self.root.glob("runs/*/plans/[0-9]*.json"):
            run = path.parent.parent.name
            started[run] = max(started.get(run, ""), path.name)
        return sorted(started, key=started.__getitem__)

    def recent_runs(self) -> Iterator[str]:
        """Newest first."""
        return reversed(self.run_ids())

    def shards(self, run: str) -> list[Shard]:
        return self._read_all(self.folder(run) / "plans", Shard, [])

    def matrix_paths(self, run: str) -> list[Path]:
        """Say where the matrix file of each of the run's commands would be now."""
        origins = self._read_all(self.root / "runs" / run / "plans", ShardOrigin, [])
        return [self.matrix_path_of(origin) for origin in origins]

    def matrix_path_of(self, shard: ShardOrigin) -> Path:
        if shard.matrix:
            return Path(os.path.normpath(self.root.resolve() / shard.matrix))
        # Its command names the file from a folder that is not known, most likely this one.
        folder = self.root.absolute().parent.resolve()
        following = dict(itertools.pairwise(shard.command))
        named = Path(os.path.normpath(folder / following.get("-f", RunOptions().file)))
        return named if named.exists() else folder / named.name

    def latest(self) -> str:
        if not (runs := self.run_ids()):
            raise UsageError(
                f"{self.root}: no run is stored here. "
                "Start one with `repromatrix run`, or name the folder with --results."
            )
        return runs[-1]

    def read(self, run: str) -> StoredRun:
        folder, found, torn = self.folder(run), StoredRun(), list[str]()
        if not (folder / "plans").is_dir():
            raise UsageError(f"{self.root}: no run '{run}'. {suggest(run, self.run_ids())}")
        found.shards = self._read_all(folder / "plans", Shard, torn)
        found.shards.sort(key=lambda shard: shard.started)
        found.results = [e.result for e in self._read_all(folder / "cells", StoredResult, torn)]
        for reused in self._read_all(folder / "reused", ReusedResults, torn):
            found.results += reused.results
        for entry in self._read_all(folder / "builds", StoredBuilds, torn):
            found.builds = merge_builds(found.builds, entry.builds)
        mended = {name for shard in found.shards for name in shard.mended}
        # The first release did not note what it mended, but gave the cell another result.
        rerun = {r.cell for r in found.results if r.status != "error" and not r.shard}
        found.damaged = [
            name
            for name in torn
            if name.split("/", 2)[2] not in mended
            and Path(name).name.rsplit(".", 2)[0] not in rerun
        ]
        return found

    def _read_all(self, folder: Path, model: type[S], damaged: list[str]) -> list[S]:
        entries = []
        # Copies made on a Mac bring `._` twins of every file.
        for path in sorted(folder.glob("[!.]*.json")):
            try:
                entries.append(parse_stored(path, path.read_bytes(), model))
            except (OSError, ValueError):
                damaged.append(path.relative_to(self.root).as_posix())
        return entries


def _move_durably(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, destination)
    with destination.open("rb") as file:
        os.fsync(file.fileno())


def own_files(folder: Path) -> list[Path]:
    """List the files that we wrote in a run's or a search's folder, with the plans first."""
    found = []
    for path in folder.glob("*/*"):
        if folder.is_symlink() or path.parent.is_symlink() or path.is_symlink():
            continue  # we make no links
        name = path.relative_to(folder).as_posix()
        if _OWN_FILE.fullmatch(name) or _SEARCH_LOG.fullmatch(f"{folder.name}/{name}"):
            found.append(path)
    return sorted(found, key=lambda path: path.parent.name != "plans")


def remove_run(folder: Path) -> None:
    """Remove a run or a search, but for the files that the user has put in its folder."""
    files = own_files(folder)
    for path in files:  # the plans go first, so that a half-removed run is no longer listed
        path.unlink(missing_ok=True)
    for emptied in (*{path.parent for path in files}, folder):
        with contextlib.suppress(OSError):
            emptied.rmdir()


def merge_builds(
    old: dict[str, VariantWheels], new: dict[str, VariantWheels]
) -> dict[str, VariantWheels]:
    return old | {key: build for key, build in new.items() if key not in old or not build.problem}


def parse_stored(path: Path, data: bytes | str, model: type[S]) -> S:
    """Raises ValueError for a damaged file, and UsageError for one from a newer release."""
    try:
        stored = model.model_validate_json(data)
        _require_known_format(path, stored.format)
    except ValidationError:
        if isinstance(loose := json.loads(data), dict) and isinstance(loose.get("format"), int):
            _require_known_format(path, loose["format"])
        raise
    return stored


def _require_known_format(path: Path, version: int) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path}: has format {version}, and this release reads {FORMAT}. Upgrade repromatrix."
        )
