"""Scripts in which work fails beside the main thread, and scripts that deal with such failures."""

START = """
import asyncio, ctypes, multiprocessing, os, signal, subprocess, sys, threading, time, unittest
from concurrent import futures

def boom(*_): raise ValueError("boom")
def oom(): raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
def segfault(*_): ctypes.string_at(0)
def killed(): os.kill(os.getpid(), signal.SIGKILL)
async def later(): boom()
def run(coroutine): asyncio.new_event_loop().run_until_complete(coroutine)
def python(code): return [sys.executable, "-c", code]
def thread(target): t = threading.Thread(target=target); t.start(); t.join()
def process(method, target, *args):
    p = multiprocessing.get_context(method).Process(target=target, args=args)
    p.start()
    return p
def false(): return subprocess.run(["false"])
def drops_a_future():
    with futures.ThreadPoolExecutor() as executor: executor.submit(boom)
class Fails(unittest.TestCase):
    def test(self): self.assertEqual(1, 2)

if __name__ == "__main__":
    exec(compile(open(sys.argv[1]).read(), sys.argv[1], "exec"))
"""
# It lies in a folder that is named like those of installed packages.
LIBRARY = """
import multiprocessing, subprocess, sys
from concurrent import futures

def probe():
    subprocess.run([sys.executable, "-c", "import no_such_module"])
    subprocess.call(["false"])
    with futures.ThreadPoolExecutor() as executor:
        executor.submit(int, "x")

def work(target):
    worker = multiprocessing.get_context("fork").Process(target=target)
    worker.start()
    worker.join()
"""
BOOM = "raised ValueError: boom"
# Each script, with the cause and the end of the evidence.
FAILING = {
    "thread": (
        "thread(oom)",
        "gpu-oom",
        "a thread raised RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB",
    ),
    "late_thread": ("threading.Timer(0.1, boom).start()", "unknown", f"a thread {BOOM}"),
    "thread_exits": ("thread(lambda: sys.exit(2))", "unknown", "a thread raised SystemExit: 2"),
    "bare_thread": (
        "import _thread; started = threading.Event()\n"
        "_thread.start_new_thread(lambda: boom(started.set()), ()); started.wait()\n"
        "while _thread._count(): time.sleep(0.01)",
        "unknown",
        f"a thread {BOOM}",
    ),
    "fork": ("process('fork', boom).join()", "unknown", f"a worker process {BOOM}"),
    "spawn": ("process('spawn', segfault)", "crash", "a worker process was killed by SIGSEGV"),
    "forkserver": ("process('forkserver', boom).join()", "unknown", f"a worker process {BOOM}"),
    "worker_exits": ("process('fork', sys.exit, 3).join()", "unknown", "exited with status 3"),
    "dead_before_terminate": (
        "p = process('fork', killed); os.waitid(os.P_PID, p.pid, os.WEXITED | os.WNOWAIT)\n"
        "p.terminate()",
        "crash",
        "killed by SIGKILL",
    ),
    "workers_future": ("process('fork', drops_a_future).join()", "unknown", f"nobody read {BOOM}"),
    "librarys_worker": ("import lib; lib.work(boom)", "unknown", f"a worker process {BOOM}"),
    "os_fork": ("if not os.fork(): boom()\nos.wait()", "unknown", f"a forked process {BOOM}"),
    "pool": ("with multiprocessing.Pool(1) as p: p.apply_async(boom).wait()", "unknown", BOOM),
    "pools_worker": (
        "p = multiprocessing.Pool(1); p.apply_async(killed); p.apply(int)",
        "crash",
        "a pool's worker was killed by SIGKILL",
    ),
    "imap": (
        "p = multiprocessing.Pool(1); p.imap(boom, [1]); p.close(); p.join()",
        "unknown",
        BOOM,
    ),
    "future": (
        "futures.wait([futures.ThreadPoolExecutor().submit(boom)], None, 'FIRST_EXCEPTION')",
        "unknown",
        f"a future that nobody read {BOOM}",
    ),
    "unread_map": ("with futures.ProcessPoolExecutor(1) as e: e.map(boom, [1])", "unknown", BOOM),
    "broken_pool": (
        "with futures.ProcessPoolExecutor(1) as e: e.submit(killed)",
        None,
        "running or pending.",
    ),
    "task": (
        "async def main(): asyncio.ensure_future(later()); await asyncio.sleep(0.01)\nrun(main())",
        "unknown",
        f"a task that nobody awaited {BOOM}",
    ),
    "held_task": (
        "loop = asyncio.new_event_loop(); task = loop.create_task(later())\n"
        "loop.run_until_complete(asyncio.wait([task]))",
        "unknown",
        f"a task that nobody awaited {BOOM}",
    ),
    "unittest": (
        "unittest.main(argv=['x'], exit=False)",
        "unknown",
        "Fails.test raised AssertionError: 1 != 2",
    ),
    "runner": ("print(unittest.TextTestRunner().run(Fails('test')))", "unknown", "1 != 2"),
    "doctest": (
        "import doctest; __doc__ = '>>> 1\\n2'; doctest.testmod()",
        "unknown",
        "1 of 1 examples failed",
    ),
    "child_aborts": (
        "subprocess.run(python('import os; os.abort()'))",
        "crash",
        "killed by SIGABRT",
    ),
    "child_raises": (
        "print(subprocess.run(python('import nothing'), stdout=-1, stderr=-1).stdout)",
        "missing-package",
        "No module named 'nothing'",
    ),
    "popen": ("subprocess.Popen(python('exit(4)')).wait()", "unknown", "exited with status 4"),
    "system": ("os.system(sys.executable + ' -c 1/0 | cat')", "unknown", "division by zero"),
    "polled": (
        "child = subprocess.Popen(['false'])\nwhile child.poll() is None: time.sleep(0.01)",
        "unknown",
        "exited with status 1",
    ),
    "program": ("subprocess.call(['false'])", "unknown", "`false` exited with status 1"),
}
PASSING = {
    "own_hook": "threading.excepthook = [].append\nif sys.version_info >= (3, 8): thread(boom)",
    "thread_ends": "thread(sys.exit)",
    "exitcode": """
        for method in ("fork", "spawn", "forkserver"):
            p = process(method, segfault); p.join(); assert p.exitcode
    """,
    "terminated": """
        process("fork", time.sleep, 99).terminate()
        for number in (signal.SIGKILL, signal.SIGINT):
            p = process("fork", time.sleep, 99); time.sleep(0.1); os.kill(p.pid, number); p.join()
        with subprocess.Popen(python("input()"), stdin=-1) as child: child.kill()
        with multiprocessing.Pool(2) as pool: pool.apply_async(time.sleep, [99])
        multiprocessing.Process(target=time.sleep, args=[99], daemon=True).start()
    """,
    "waited": "if not os.fork(): boom()\nassert os.wait()[1]",
    "pool": """
        with multiprocessing.Pool(1) as pool:
            pool.apply_async(boom, error_callback=print).wait()
            for ask in (lambda: pool.map(boom, [1, 2]), lambda: list(pool.imap(boom, [1, 2])),
                        lambda: pool.apply_async(killed).get(0.5)):
                try: ask()
                except (ValueError, multiprocessing.TimeoutError): pass
            assert pool.map(os.system, ["true"]) == [0]
            assert pool.apply(false).returncode
    """,
    "futures": """
        with futures.ThreadPoolExecutor() as executor:
            assert executor.submit(boom).exception()
            executor.submit(boom).add_done_callback(lambda future: future.exception())
            try: list(executor.map(boom, range(5)))
            except ValueError: pass
        with futures.ProcessPoolExecutor(1) as executor:
            executor.submit(time.sleep, 0.5)
            several = [executor.submit(killed), executor.submit(int)]
            try: several[1].result()
            except RuntimeError: pass
    """,
    "tasks": """
        async def main():
            await asyncio.gather(later(), later(), return_exceptions=True)
            asyncio.ensure_future(asyncio.sleep(9)).cancel()
            try: await asyncio.get_event_loop().run_in_executor(None, boom)
            except ValueError: pass
            asyncio.get_event_loop().set_exception_handler(lambda *_: None)
            asyncio.ensure_future(later())
            await asyncio.sleep(0.01)
        run(main())
    """,
    "tests": """
        assert not unittest.main(argv=["x"], exit=False).result.wasSuccessful()
        assert len(unittest.TextTestRunner().run(Fails("test")).failures) == 1
    """,
    "statuses": """
        assert subprocess.run(python("1/0")).returncode and subprocess.call(["false"])
        assert subprocess.Popen(["false"]).wait() and os.system("false")
        child = subprocess.Popen(["false"]); child.communicate(); assert child.returncode
        try: subprocess.run(["false"]).check_returncode()
        except subprocess.CalledProcessError: pass
        try: subprocess.run(["sleep", "99"], timeout=0.01)
        except subprocess.TimeoutExpired: pass
    """,
    "handled_below": """
        code = "import subprocess, sys; assert subprocess.call([sys.executable, '-c', '1/0'])"
        os.system('{} -c "{}" | cat'.format(sys.executable, code))
    """,
    "questions": """
        os.system("nvidia-smi -L"); os.system("ls | grep nothing"); os.system("rm nothing")
        subprocess.run(["ls", "nothing"], stdout=subprocess.PIPE).stdout
    """,
    "library": "import lib; lib.probe(); lib.work(killed)",
}
