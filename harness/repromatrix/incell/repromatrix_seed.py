"""Seeding each generator as the case imports it. A seed that the script sets later wins."""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

    from .repromatrix_imports import after_import
else:  # in a cell, these modules stand at the top level
    from repromatrix_imports import after_import

_SEEDS = 1 << 32  # NumPy takes no larger one
_STRIDE = 1000003  # keeps the processes of one repeat apart from those of the next


class Seeder:
    """Holds this process's seed. Each process has another, or workers would draw alike."""

    def __init__(self, seed: int) -> None:
        self._seed, self._forks = seed, 0
        self._handed_out: dict[str, int] = {}

    def count_fork(self) -> None:
        self._forks += 1

    def after_fork(self) -> None:
        self._seed, self._forks = (self._seed * 31 + self._forks * _STRIDE) % _SEEDS, 0
        self._handed_out = {}

    def _entropy(self, frame: "Any") -> int:
        """Stand in for the system's entropy, for a generator that is made without a seed.

        Each package has its own count, so that the script's generators stay the same when a new
        release of a library makes one more.
        """
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        count = self._handed_out[package] = self._handed_out.get(package, 0) + 1
        return int.from_bytes(f"{self._seed} {package} {count}".encode(), "big")

    def seed_random(self, random: "Any") -> None:
        real = random.Random.seed

        def seed(generator: "Any", a: "Any" = None, *rest: "Any", **options: "Any") -> None:
            caller: Any = sys._getframe(1)
            while caller.f_back and caller.f_globals.get("__name__") == "random":
                caller = caller.f_back
            # Temporary names must stay unique.
            if a is None and caller.f_globals.get("__name__") != "tempfile":
                a = self._entropy(caller)
            real(generator, a, *rest, **options)

        shared = random.seed.__self__
        random.Random.seed = seed
        random.seed = shared.seed
        random.seed(self._seed)
        if hasattr(os, "register_at_fork"):  # Python has just seeded the child from the system
            os.register_at_fork(after_in_child=lambda: random.seed(self._seed))

    def seed_numpy(self, numpy_random: "Any") -> None:
        numpy_random.seed(self._seed)
        # default_rng() asks this module for entropy. NumPy 1.18 gave it another name.
        for name in ("numpy.random.bit_generator", "numpy.random._bit_generator"):
            module: Any = sys.modules.get(name)
            if module:
                module.randbits = lambda bits: self._entropy(sys._getframe(1))

    def seed_torch(self, torch: "Any") -> None:
        if hasattr(torch, "manual_seed"):  # a script's own torch.py has none
            torch.manual_seed(self._seed)


def _process_number(output: str) -> int:
    """Number the Pythons of a cell in the order in which they start, from 0."""
    rank = os.environ.get("RANK", "")
    if "WORLD_SIZE" in os.environ and rank.isdigit():  # ranks start in no fixed order
        return 1000 + int(rank)
    number = 0
    while output:
        try:
            os.close(os.open(f"{output}/seed-{number}", os.O_CREAT | os.O_EXCL, 0o644))
            break
        except FileExistsError:
            number += 1
        except OSError:  # a child of another user, or in a sandbox
            break
    return number


def start(seed: int, output: str) -> None:
    seeder = Seeder((seed - _process_number(output) * _STRIDE) % _SEEDS)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=seeder.count_fork, after_in_child=seeder.after_fork)
    after_import("random", seeder.seed_random)
    after_import("numpy.random", seeder.seed_numpy)
    after_import("torch", seeder.seed_torch)
