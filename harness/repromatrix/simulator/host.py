"""The files that the simulator's library reads (a simulated host) and writes (what it saw)."""

import shutil
import struct
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from repromatrix.disk.files import load_data
from repromatrix.hardware import drivers, gpus
from repromatrix.model import Case, Target
from repromatrix.util.versions import satisfies

LIBRARY = "libcuda.so.1"
MOST_CARDS = 16
COUNTERS = struct.Struct(f"=QQ{MOST_CARDS}Q")  # launches, the time of the last, each card's peak


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str
    capability: int
    memory: int  # bytes
    multiprocessors: int
    reserved: int = 0  # NVML counts it, and CUDA cannot have it


@dataclass(frozen=True)
class Context:
    """The size of a CUDA context, and where it was measured."""

    capability: int
    mib: int
    seen: str
    source: str


@dataclass(frozen=True)
class SimulatedHost:
    """Simulated cards and their driver."""

    cards: tuple[Card, ...]
    driver: str
    held_back: int = 0  # bytes of each card, for a case's `gpu_memory`
    cuda: str | None = None  # of the build, which the real runtime tells only to a real driver
    context_bytes: int = 0
    has_other_values: bool = False  # computed values read as zeros, or else see `c/memory.c`
    nvml_error: int = 0

    def install(self, folder: Path, library: Path) -> None:
        """Make `folder` this host's driver. `c/host.c` describes its files."""
        folder.mkdir(exist_ok=True)
        shutil.copy(library, folder / LIBRARY)
        for name in ("libcuda.so", "libnvidia-ml.so.1"):
            (folder / name).symlink_to(LIBRARY)
        (folder / "counters").write_bytes(bytes(COUNTERS.size))
        cuda, ptx = drivers.newest_toolkit(self.driver)
        settings = (
            self.driver,
            self.nvml_error,
            _cuda_number(cuda),
            _cuda_number(drivers.newest_runtime(self.driver)),
            Version(ptx).major * 100 + Version(ptx).minor,
            _cuda_number(self.cuda or "0"),
            self.context_bytes,
            self.held_back,
            int(self.has_other_values),
        )
        with open(folder / "host", "w") as file:
            print(*settings, file=file)
            for card in self.cards:
                print(*_card_fields(card), file=file)

    def describe(self) -> str:
        card = self.cards[0]
        number = f"{len(self.cards)} x " if len(self.cards) > 1 else ""
        mib = (card.memory - self.held_back) >> 20
        return f"{number}{card.name} ({mib:,} MiB), driver {self.driver}"


def _cuda_number(version: str) -> int:
    return Version(version).major * 1000 + Version(version).minor * 10


def _card_fields(card: Card) -> tuple[object, ...]:
    limits = load_data("simulator.yaml")["multiprocessors"]
    threads, blocks, shared, block_shared = limits[max(c for c in limits if c <= card.capability)]
    sizes = (card.multiprocessors, threads, blocks, shared << 10, block_shared << 10)
    return (card.uuid, card.capability, card.memory, card.reserved, *sizes, card.name)


def host_for(target: Target, case: Case) -> SimulatedHost | None:
    """Return None if the target names no card that is known, as `gpu: any` does."""
    model = _model_for(target.gpu or "any")
    if model is None or case.gpus > MOST_CARDS:
        return None
    _, capability, memory, _ = model
    driver = drivers.known_driver(target.driver, capability)
    if driver is None:
        return None
    cards = []
    for number in range(1, case.gpus + 1):
        cards.append(Card(f"GPU-{uuid.UUID(int=number)}", *model))
    held_back = max(memory - case.gpu_memory, 0) if case.gpu_memory else 0
    return SimulatedHost(tuple(cards), driver, held_back)


def _model_for(wanted: str) -> tuple[str, int, int, int] | None:
    """Return the name, capability, memory and multiprocessors of a card that fits."""
    capability, data = gpus.capability_of(wanted), load_data("simulator.yaml")
    if capability is None:
        return None
    for name, (mib, multiprocessors) in data["cards"].items():
        if gpus.matches(wanted, name, memory=mib << 20):
            return name, capability, mib << 20, multiprocessors
    usual = data["other_cards"]
    for name in (wanted, *gpus.known_models()):
        if gpus.matches(wanted, name) and (sizes := gpus.memory_sizes(name)):
            mib = int(sizes[0] * usual["memory_share"]) >> 20
            return name, capability, mib << 20, usual["multiprocessors"]
    return wanted, capability, usual["mib_if_unknown"] << 20, usual["multiprocessors"]


def context_for(cuda: str | None, capability: int) -> Context:
    """Return the measurement that is nearest to this build and card."""
    groups = load_data("simulator.yaml")["contexts"]
    rows = next(rows for versions, rows in groups.items() if satisfies(cuda or "0", versions))
    return Context(**min(rows, key=lambda row: abs(row["capability"] - capability)))


@dataclass(frozen=True)
class Activity:
    """What one run of a command did on simulated cards.

    An event has a kind and a detail. The kinds are:
      started, driver-api, allocated   CUDA was started; through cuInit; and gave out memory
      read                             a value that a kernel computed was copied to the host
      made-up                          an answer was given that few scripts act on, such as a time
      library, jit                     a math library's kernel ran; a kernel had only PTX
      estimate                         a size was given that is only an upper estimate
      not-covered                      the simulator had no answer, and ended the process
      gpu-oom, kernel-mismatch, driver-mismatch, no-gpu, refused
                                       a call failed, as it would on the real card
    """

    events: tuple[tuple[str, str], ...]
    launches: int
    idle_seconds: float  # since the last launch
    peaks: tuple[int, ...]  # bytes, by card

    def detail(self, kind: str) -> str | None:
        """Return the detail of the first event of this kind, if there was one."""
        return next((detail for its_kind, detail in self.events if its_kind == kind), None)

    def saw(self, *kinds: str) -> bool:
        return any(kind in kinds for kind, _ in self.events)

    def read_before(self, kind: str) -> bool:
        """Whether a computed value was read before the last event of this kind, or else at all."""
        kinds = [its_kind for its_kind, _ in self.events]
        while kind in kinds and kinds[-1] != kind:
            kinds.pop()
        return "read" in kinds


def read_activity(folder: Path, cards: int) -> Activity:
    launches, last_launch, *peaks = COUNTERS.unpack((folder / "counters").read_bytes())
    path = folder / "events"
    events = []
    if path.exists():
        for line in path.read_text(errors="replace").splitlines():
            kind, _, detail = line.partition(" ")
            events.append((kind, detail))
    return Activity(tuple(events), launches, time.time() - last_launch, tuple(peaks[:cards]))
