"""Seeding each generator as the case imports it. A seed that the script sets later wins."""

import os
import sys

from . import OUTPUT, after_import, module_of, process_rank, wrap

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_SEEDS = 1 << 32  # NumPy takes no larger one
_STRIDE = 1000003  # keeps the processes of one repeat apart from those of the next


def start(seed: int) -> None:
    seeder = Seeder((seed - _process_number() * _STRIDE) % _SEEDS)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=seeder.count_fork, after_in_child=seeder.after_fork)
    after_import("random", seeder.seed_random)
    after_import("numpy.random", seeder.seed_numpy)
    after_import("torch", seeder.seed_torch)


def _process_number() -> int:
    """Number the Pythons of a cell in the order in which they start, from 0.

    The ranks of a distributed job start in no fixed order, so each has numbers of its own.
    """
    rank = process_rank()
    number, step = (0, 1) if rank is None else (1000 + rank, 1000)
    while OUTPUT:
        try:
            os.close(os.open(f"{OUTPUT}/seed-{number}", os.O_CREAT | os.O_EXCL, 0o644))
            break
        except FileExistsError:
            number += step
        except OSError:  # a child of another user, or in a sandbox
            break
    return number


class Seeder:
    """Each process has another seed, or workers would draw alike."""

    def __init__(self, seed: int) -> None:
        self._seed, self._forks = seed, 0
        self._generators: dict[str, int] = {}  # how many each package has made

    def count_fork(self) -> None:
        self._forks += 1

    def after_fork(self) -> None:
        self._seed = (self._seed * 31 + self._forks * _STRIDE) % _SEEDS
        self._forks, self._generators = 0, {}

    def seed_random(self, random: "Any") -> None:
        def seed(real: "Any", generator: "Any", a: "Any" = None, *rest: "Any", **kw: "Any") -> None:
            caller = sys._getframe()
            while caller.f_back and module_of(caller) in ("random", __package__, __name__):
                caller = caller.f_back
            if a is None and module_of(caller) != "tempfile":  # whose names must stay unique
                a = self._entropy(caller)
            real(generator, a, *rest, **kw)

        shared = random.seed.__self__
        wrap(random.Random, "seed", seed)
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

    def _entropy(self, caller: "Any") -> int:
        """Stand in for the system's entropy, for a generator that is made without a seed.

        Each package has its own count, so that the script's generators stay the same when a new
        release of a library makes one more.
        """
        package = module_of(caller).partition(".")[0]
        count = self._generators[package] = self._generators.get(package, 0) + 1
        return int.from_bytes(f"{self._seed} {package} {count}".encode(), "big")
