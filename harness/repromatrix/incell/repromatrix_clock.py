"""The clock of a control run: set years back, and fast, so that all that follows it moves."""

import gc
import sys
import time

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .repromatrix_imports import after_import
else:  # in a cell, these modules stand at the top level
    from repromatrix_imports import after_import

_COUNTERS = ("perf_counter", "monotonic", "process_time", "thread_time", "clock")
# These only wait for things, and would give up too early.
_KEEP_REAL_TIME = {
    *("asyncio", "concurrent", "multiprocessing", "queue", "sched", "selectors", "socket"),
    *("ssl", "subprocess", "threading", "filelock", "loky", "psutil"),
}


class Clock:
    """Replaces a function of `time`. Like one, it does not become a method inside a class."""

    def __init__(self, name: str, disturb: "Callable[[Any], Any]") -> None:
        self.__name__, self.__module__ = name, "time"
        self._real, self._disturb = getattr(time, name), disturb

    def __call__(self) -> "Any":
        caller = sys._getframe(1)
        if caller.f_code.co_name == "time" and caller.f_back:  # as in asyncio's loop.time()
            is_script = caller.f_back.f_globals.get("__name__") == "__main__"
            caller = caller.f_back if is_script else caller
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        now = self._real()
        return now if package in _KEEP_REAL_TIME else type(now)(self._disturb(now))

    def __reduce__(self) -> str:
        return self.__name__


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


def _default_to(name: str, position: int, now: "Callable[[], Any]") -> None:
    """These functions read the system's clock when their last argument is left out."""
    real = getattr(time, name)

    class WithDefault:
        def __call__(self, *given: "Any") -> "Any":
            return real(*given) if len(given) > position else real(*given, now())

    setattr(time, name, WithDefault())


def _disturb_datetime(module: "Any") -> None:
    """The class is changed in place, since pandas and others crash on a replacement for it."""
    attributes = gc.get_referents(module.datetime.__dict__)[0]
    attributes["now"] = classmethod(lambda cls, tz=None: cls.fromtimestamp(time.time(), tz))
    attributes["utcnow"] = classmethod(lambda cls: cls.utcfromtimestamp(time.time()))
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()


def _disturb_gpu_events(torch: "Any", speed: float) -> None:
    if hasattr(torch, "cuda"):
        real = torch.cuda.Event.elapsed_time
        torch.cuda.Event.elapsed_time = lambda *given, **named: real(*given, **named) * speed
