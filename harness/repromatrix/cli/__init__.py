"""The command line. Each command has one module here, with its options and its text."""

import contextlib
import gc
import io
import os
import signal
import sys
from typing import NoReturn

from repromatrix.errors import ReproMatrixError

INTERRUPTED = 130


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # looking for them is slow
    # Imports and tables make many objects and no garbage, so collecting often only costs time.
    gc.set_threshold(300_000)
    # SIGINT too: a script's background job starts with it ignored, and so would every cell.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    status = _run()
    if status == INTERRUPTED and "run" in sys.argv[1:3]:
        print(
            "Interrupted. Finished cells are stored; `run --resume` does the rest.", file=sys.stderr
        )
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # A normal exit would wait for builds in progress, and tear down rattler's threads unsafely.
    os._exit(status)


def _run() -> int:
    try:
        from repromatrix.cli.app import build_app

        build_app(sys.argv[1:])(prog_name="repromatrix")
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except ReproMatrixError as error:
        from repromatrix.util.text import printable

        print(printable(str(error)), file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(f"{error.filename or 'repromatrix'}: {error.strerror or error}", file=sys.stderr)
        return 3
    return 0
