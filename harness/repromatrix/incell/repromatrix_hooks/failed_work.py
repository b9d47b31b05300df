"""Work that failed beside the main thread, and whose result the script never looked at.

Each failure is kept until the script looks at it. The first that is left at exit fails the cell.
Threads, futures, tasks and test runners are here, and child processes are in `processes`.
"""

import _thread
import atexit
import os
import sys

from . import OUTPUT, append, at_the_end, module_of, wrap

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

WORK = "_repromatrix_work"  # the attribute that ties a future, a process or a result to its Work
TRACEBACKS = f"{OUTPUT}/tracebacks"  # has a file for each process that an exception ended
_OURS = os.path.dirname(os.path.dirname(__file__)) + "/"
_STANDARD = (_OURS, os.path.dirname(os.__file__) + "/", "<frozen ")
_UNITTEST = ("unittest.result", "unittest.runner", "unittest.case", "unittest.suite")
_FUTURE, _TASK = "a future that nobody read", "a task that nobody awaited"
_unseen: "dict[Work, tuple[int, str]]" = {}  # each with its exit status and its traceback


class Work:
    """Something that can fail without ending the script."""

    def __init__(self, what: str, is_silent: bool = False) -> None:
        self.what, self.pid = what, os.getpid()
        self.is_silent = is_silent  # its error is printed nowhere
        self.is_seen = _is_in_a_test()

    def fail(self, status: int = 0, traceback: str = "") -> None:
        _unseen.setdefault(self, (status, traceback))
        if self.is_seen:  # checked last, since another thread may be looking right now
            self.see()

    def raised(self, error: BaseException) -> None:
        if not self.is_seen and self not in _unseen:
            self.fail(traceback=_traceback_of(error))

    def see(self) -> None:
        self.is_seen = True
        _unseen.pop(self, None)

    def __reduce__(self) -> "Any":
        """A result that is sent to another process may be read there."""
        self.see()
        return bool, ()


def work_of(thing: "Any") -> "Any":
    return vars(thing).get(WORK)


def see(thing: "Any") -> None:
    if work_of(thing):
        work_of(thing).see()


def watch_reads(kind: type, name: str, unless_by: "tuple[str, ...]") -> None:
    """Take a read of this attribute as a look at the work, unless one of these modules reads it."""
    is_finalizing = sys.is_finalizing  # by then, this module's own names may be gone

    def read(thing: "Any") -> "Any":
        fields = thing.__dict__
        if name not in fields:
            raise AttributeError(name)
        if not is_finalizing() and WORK in fields and fields[name]:
            frame = caller()
            # These read it for their own caller.
            if frame and frame.f_code.co_name in ("wasSuccessful", "check_returncode"):
                frame = frame.f_back
            if module_of(frame) not in unless_by:
                see(thing)
        return fields[name]

    def write(thing: "Any", value: "Any") -> None:
        thing.__dict__[name] = value

    setattr(kind, name, property(read, write))


def report(what: str, status: int, traceback: str, file: str = "failed-work") -> None:
    """Fail the cell. The harness reads this file when the cell has ended."""
    append(file, f"{status}\n{what}\n{traceback}".replace("\0", "") + "\0")


def _report_error(what: str, error: BaseException) -> None:
    if not (sys.is_finalizing() or _is_in_a_test()):
        report(what, 0, _traceback_of(error))


def _report_the_first_unseen() -> None:
    for work, (status, traceback) in list(_unseen.items()):
        if work.pid == os.getpid():  # a forked child has its parent's too
            report(work.what, status, traceback)
            if work.is_silent:
                print(f"[repromatrix: {work.what} failed]\n{traceback}", file=sys.stderr)
            break
    _unseen.clear()


at_the_end.append(_report_the_first_unseen)


def _is_in_a_test() -> bool:
    """A pytest test may make things fail on purpose, and it gives its own verdict."""
    return "PYTEST_CURRENT_TEST" in os.environ


def _traceback_of(error: BaseException) -> str:
    try:
        lines = __import__("traceback").format_exception(type(error), error, error.__traceback__)
    except Exception:  # Python is shutting down, or the case has a module of that name
        return f"{type(error).__name__}: {error}"
    return "".join(lines)[-100_000:]


def leave_traceback(error: BaseException) -> None:
    """Say why this process ends. Whether that is a failure depends on what its parent does."""
    try:
        os.makedirs(TRACEBACKS, exist_ok=True)
    except OSError:
        return
    # Find the Python that started this one, perhaps through shells. Each has a stack file.
    starter = os.getppid()
    while starter > 1 and not os.path.exists(f"{OUTPUT}/stack-{starter}"):
        _, starter = state_and_parent(starter)
    append(f"tracebacks/{os.getpid()}", f"{starter}\n{_traceback_of(error)}")


def state_and_parent(pid: int) -> "tuple[bytes, int]":
    """A process that is gone counts as a zombie with no parent."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, parent = file.read().rpartition(b") ")[2].split()[:2]
    except (OSError, ValueError):
        return b"Z", 0
    return state, int(parent)


# Telling the script's own code from a library's, and what a caller does with a result.


def caller() -> "Any":
    """Return the frame that called the function which we have wrapped, if Python code did."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def origin(code: "Any") -> str:
    """Say whose code this is: a `library`'s, the `standard` library's, or the `script`'s."""
    if "/site-packages/" in code.co_filename or "/dist-packages/" in code.co_filename:
        return "library"
    return "standard" if code.co_filename.startswith(_STANDARD) else "script"


def is_called_by_script() -> bool:
    frame = caller()
    return bool(frame) and origin(frame.f_code) == "script"


def is_called_for_library() -> bool:
    """Whether an installed package asked for the current call, through the standard library."""
    frame = caller()
    while frame and origin(frame.f_code) == "standard":
        frame = frame.f_back
    return bool(frame) and origin(frame.f_code) == "library"


def is_result_dropped() -> bool:
    """Whether the caller ignores the value of the current call, as its bytecode shows.

    `while process.poll() is None` counts as ignoring it, since it never looks at the status.
    """
    frame = caller()
    while frame:
        names = __import__("opcode").opname
        code = frame.f_code.co_code[frame.f_lasti + 2 :].lstrip(b"\0")  # caches, from Python 3.11
        step = names[code[0]]
        if step == "LOAD_CONST" and len(code) > 2 and names[code[2]] in ("IS_OP", "COMPARE_OP"):
            return frame.f_code.co_consts[code[1]] is None
        if step != "RETURN_VALUE":
            return bool(step == "POP_TOP" or step.endswith("_NONE"))
        if frame.f_code.co_name == "<module>":  # a notebook only shows a cell's last value
            return ".ipynb, cell " in frame.f_code.co_filename
        frame = frame.f_back
    return False


# An exception that ends a thread.


def start_thread(real: "Any", thread: "Any") -> None:
    def on_error(error: BaseException) -> None:
        threading = sys.modules["threading"]
        # A daemon may trip over what the exit of the program takes away.
        if thread.daemon and not threading.main_thread().is_alive():
            return
        if isinstance(error, SystemExit) and not error.code:
            return
        # A script's own hook deals with the exception. A library's only shows it in another way.
        hook = getattr(threading, "excepthook", None)  # new in Python 3.8
        code = getattr(hook, "__code__", None)
        if hook is getattr(_thread, "_excepthook", None) or (code and origin(code) != "script"):
            _report_error("a thread", error)

    watch_run(thread, on_error)
    real(thread)


def watch_run(worker: "Any", on_error: "Any") -> None:
    """A thread or a process only prints what its `run` method raises."""
    real, had_its_own = worker.run, "run" in vars(worker)

    def run() -> None:
        if had_its_own:
            worker.run = real
        else:
            del worker.run
        try:
            real()
        except BaseException as error:
            on_error(error)
            raise

    worker.run = run


def start_bare(real: "Any", function: "Any", *args: "Any") -> "Any":
    """Stands in for `_thread.start_new_thread`."""

    def run(*args: "Any", **kwargs: "Any") -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            _report_error("a thread", error)
            raise

    return real(run if is_called_by_script() else function, *args)


# A task of an executor or of a pool whose exception the script never asks for.

# A broken executor fails all of its futures, and to read one of them is to know that.
_broken_executor = Work(_FUTURE, is_silent=True)
# A script can tell only that some worker of a pool has died, so they all share this.
pool_workers = Work("a pool's worker")


def watch_futures(base: "Any") -> None:
    def set_exception(real: "Any", future: "Any", exception: "Any") -> "Any":
        work = work_of(future)
        if work and isinstance(exception, BaseException):
            if type(exception).__name__ in ("BrokenProcessPool", "BrokenThreadPool"):
                setattr(future, WORK, _broken_executor)
                if work.is_seen:
                    _broken_executor.see()
            work_of(future).raised(exception)
        return real(future, exception)

    def look(real: "Any", future: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        # `wait` asks too, to know when to return.
        if not (real.__name__ == "exception" and module_of(caller()) == base.__name__):
            see(future)
        return real(future, *args, **kwargs)

    _watch_new(base.Future, _FUTURE)
    wrap(base.Future, "set_exception", set_exception)
    # To cancel it, as `map` does with the rest after an error, is to say that it does not matter.
    for name in ("result", "exception", "cancel"):
        wrap(base.Future, name, look)


def watch_pools(pool: "Any") -> None:
    def set_result(real: "Any", result: "Any", index: int, outcome: "Any") -> None:
        succeeded, value = outcome
        if work_of(result) and not succeeded and not getattr(result, "_error_callback", None):
            work_of(result).raised(value)
        real(result, index, outcome)

    def look(real: "Any", result: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        see(result)
        try:
            return real(result, *args, **kwargs)
        except Exception as error:
            # A task whose worker died never ends, so a timeout is how a script finds that out.
            if type(error).__module__ == "multiprocessing.context":
                pool_workers.see()
            raise

    for kind in (pool.ApplyResult, pool.IMapIterator):
        _watch_new(kind, "a pool's task that nobody read")
    for kind in (pool.ApplyResult, pool.MapResult, pool.IMapIterator, pool.IMapUnorderedIterator):
        wrap(kind, "_set", set_result)
    for name in ("get", "successful"):
        wrap(pool.ApplyResult, name, look)
    for name in ("next", "__next__"):
        wrap(pool.IMapIterator, name, look)


def _watch_new(kind: type, what: str) -> None:
    def create(real: "Any", thing: "Any", *args: "Any", **kwargs: "Any") -> None:
        if not is_called_for_library():
            setattr(thing, WORK, Work(what, is_silent=True))
        real(thing, *args, **kwargs)

    wrap(kind, "__init__", create)


# A task or a callback of asyncio, or an operation of MXNet, that nothing waited for.


def watch_asyncio(base_events: "Any") -> None:
    is_finalizing = sys.is_finalizing  # by then, this module's own names may be gone

    def on_unhandled(real: "Any", loop: "Any", context: "dict[str, Any]") -> None:
        # The loop also tells of connections that were lost, which is no work of the script's.
        if not is_finalizing() and ("future" in context or "handle" in context):
            what = _TASK if "future" in context else "a callback"
            _report_task(what, loop, context.get("exception"))
        real(loop, context)

    def run(real: "Any", loop: "Any") -> None:
        if _find_tasks_still_held not in at_the_end:
            at_the_end.append(_find_tasks_still_held)
        real(loop)

    wrap(base_events.BaseEventLoop, "default_exception_handler", on_unhandled)
    wrap(base_events.BaseEventLoop, "run_forever", run)


def _report_task(what: str, loop: "Any", error: "Any") -> None:
    is_cancelled = type(error).__name__ == "CancelledError"  # an Exception up to Python 3.7
    is_handled = getattr(loop, "_exception_handler", None) is not None
    if isinstance(error, Exception) and not (is_cancelled or is_handled):
        _report_error(what, error)


def _find_tasks_still_held() -> None:
    """A task tells of its exception only as it is freed, which may be too late, or never."""
    kind = sys.modules["asyncio"].Future
    for thing in __import__("gc").get_objects():
        if issubclass(type(thing), kind) and getattr(thing, "_log_traceback", False):
            _report_task(_TASK, thing._loop, thing._exception)


def watch_mxnet(mxnet: "Any") -> None:
    @atexit.register  # after MXNet's own handler, and so it runs before its engine stops
    def wait_for_all() -> None:
        if hasattr(mxnet, "nd") and hasattr(mxnet, "base"):  # or it is another module of that name
            try:
                mxnet.nd.waitall()  # which raises only what the script has not been told of
            except mxnet.base.MXNetError as error:
                Work("an operation that nobody waited for", is_silent=True).raised(error)


# Tests that a script runs by itself, and whose result it drops.


def watch_unittest(module: "Any") -> None:
    def add(real: "Any", result: "Any", test: "Any", *args: "Any", **kwargs: "Any") -> None:
        real(result, test, *args, **kwargs)
        error = kwargs["err"] if "err" in kwargs else args[-1]
        if isinstance(error, tuple) and error[1] and hasattr(test, "id"):  # or a subtest passed
            _fail_test(result, test, error[1])

    def add_unexpected_success(real: "Any", result: "Any", test: "Any") -> None:
        real(result, test)
        _fail_test(result, test, AssertionError("it was expected to fail, and passed"))

    for name in ("addError", "addFailure", "addSubTest"):
        wrap(module.TestResult, name, add)
    wrap(module.TestResult, "addUnexpectedSuccess", add_unexpected_success)
    for name in ("failures", "errors", "unexpectedSuccesses"):
        watch_reads(module.TestResult, name, unless_by=_UNITTEST)


def _fail_test(result: "Any", test: "Any", error: BaseException) -> None:
    if not work_of(result) or work_of(result).is_seen:
        setattr(result, WORK, Work(f"the test {test.id()}"))
    work_of(result).raised(error)


def watch_doctest(doctest: "Any") -> None:
    def run(real: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        result = real(*args, **kwargs)
        if result.failed and is_called_by_script() and is_result_dropped():
            failed = f"{result.failed} of {result.attempted} examples failed"
            Work("a doctest").raised(AssertionError(failed))
        return result

    for name in ("testmod", "testfile"):
        wrap(doctest, name, run)


def watch_pytest(pytest: "Any") -> None:
    def run(real: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        status = real(*args, **kwargs)
        if status and is_called_by_script() and is_result_dropped():
            Work("pytest.main()").fail(int(status))
        return status

    if hasattr(pytest, "main"):
        wrap(pytest, "main", run)
