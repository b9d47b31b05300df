"""The clock of a control run: set years back, and fast, so that all that follows it moves."""

import gc
import sys
import time

from . import after_import, module_of, wrap

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_COUNTERS = ("perf_counter", "monotonic", "process_time", "thread_time", "clock")
# These only wait for things, and would give up too early.
_KEEP_REAL_TIME = {
    *("asyncio", "concurrent", "multiprocessing", "queue", "sched", "selectors", "socket"),
    *("ssl", "subprocess", "threading", "filelock", "loky", "psutil"),
}


def start(setting: str) -> None:
    """`setting` has the speed, the real time at the start, and the time to show for it."""
    speed, started, shown = map(float, setting.split())

    def wall(now: float) -> float:
        return shown + (now - started) * speed

    clocks = {"time": wall, "time_ns": lambda now: wall(now / 1e9) * 1e9}
    for name in _COUNTERS:
        clocks[name] = clocks[f"{name}_ns"] = lambda now: now * speed
    for name, disturb in clocks.items():
        if hasattr(time, name):
            setattr(time, name, Clock(name, disturb))
    for name in ("localtime", "gmtime", "ctime"):
        _default_to(name, 0, time.time)
    _default_to("asctime", 0, time.localtime)
    _default_to("strftime", 1, time.localtime)
    after_import("datetime", _disturb_datetime)
    after_import("torch", lambda torch: _disturb_gpu_events(torch, speed))


class Clock:
    """Replaces a function of `time`. Like one, it does not become a method inside a class."""

    def __init__(self, name: str, disturb: "Any") -> None:
        self.__name__, self.__module__ = name, "time"
        self._real, self._disturb = getattr(time, name), disturb

    def __call__(self) -> "Any":
        caller = sys._getframe(1)
        # The script may read the clock through a library, as with asyncio's loop.time().
        if caller.f_code.co_name == "time" and module_of(caller.f_back) == "__main__":
            package = "__main__"
        else:
            package = module_of(caller).partition(".")[0]
        now = self._real()
        return now if package in _KEEP_REAL_TIME else type(now)(self._disturb(now))

    def __reduce__(self) -> str:
        return self.__name__


def _default_to(name: str, position: int, now: "Any") -> None:
    """These functions read the system's clock when their last argument is left out."""
    real = getattr(time, name)

    class WithDefault:
        def __call__(self, *args: "Any") -> "Any":
            return real(*args) if len(args) > position else real(*args, now())

    setattr(time, name, WithDefault())


def _disturb_datetime(module: "Any") -> None:
    """The class is changed in place, since pandas and others crash on a replacement for it."""
    attributes = gc.get_referents(module.datetime.__dict__)[0]
    attributes["now"] = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
    attributes["utcnow"] = classmethod(lambda cls: cls.utcfromtimestamp(time.time()))
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()


def _disturb_gpu_events(torch: "Any", speed: float) -> None:
    if hasattr(torch, "cuda"):
        wrap(torch.cuda.Event, "elapsed_time", lambda real, *args, **kw: real(*args, **kw) * speed)
