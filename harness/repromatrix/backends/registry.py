"""Loading backends, and choosing the one for a variant."""

import pkgutil
import threading
from collections.abc import Callable, Iterator

from repromatrix.backends import AUTO, BACKENDS, Reaper
from repromatrix.backends.base import Backend
from repromatrix.environments import sources
from repromatrix.errors import HarnessError
from repromatrix.model import Variant


class Backends:
    """Holds one instance of each backend that a command uses. Any thread may call it."""

    def __init__(self, reaper: Reaper, say: Callable[[str], None] = lambda _: None) -> None:
        self._reaper, self._say = reaper, say
        self._loaded: dict[str, Backend] = {}
        self._automatic: dict[bool, str] = {}  # what `auto` chose, by whether it needed a GPU
        self._announced: set[str] = set()
        self._guard = threading.RLock()

    def __getitem__(self, name: str) -> Backend:
        with self._guard:
            if name not in self._loaded:
                self._loaded[name] = pkgutil.resolve_name(BACKENDS[name].implementation)(
                    self._reaper
                )
            return self._loaded[name]

    def __iter__(self) -> Iterator[Backend]:
        return (self[name] for name in BACKENDS)

    def choose(self, asked: str, variant: Variant, needs_gpu: bool = False) -> str:
        """Return the name of the backend that runs this variant, given `--backend`."""
        for name, entry in BACKENDS.items():
            if existing := getattr(variant, entry.stack_key, None):
                if asked in (AUTO, name):
                    return name
                if variant.image:
                    raise HarnessError(f"An image needs the {name} backend. Leave out --backend.")
                self._say(f"{existing} is a Python of this host, so its backend is {name}")
                return name
        with self._guard:
            if asked == AUTO:
                if needs_gpu not in self._automatic:
                    self._automatic[needs_gpu] = self.first_that_works(needs_gpu)
                asked = self._automatic[needs_gpu]
            elif asked not in self._announced:
                self._say(f"backend: {asked}, as asked")
            self._announced.add(asked)
            # So that an engine which stops answering cannot move a build to this host.
            sources.backend_name = asked
            return asked

    def first_that_works(self, needs_gpu: bool = False) -> str:
        why = "it is ready"
        for name, entry in BACKENDS.items():
            try:
                self[name].require_ready()
                if needs_gpu:
                    self[name].require_gpus()
            except HarnessError as error:
                why = str(error)
            else:
                self._say(f"backend: {name}{entry.caveat}, because {why}")
                return name
        raise HarnessError(why)
