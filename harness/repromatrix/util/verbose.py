"""`--verbose`: printing every command that is started, and how long it took."""

import contextlib
import itertools
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from repromatrix.util.credentials import without_credentials

enabled = False
_numbers = itertools.count(1)


@contextlib.contextmanager
def announced(command: Sequence[str | os.PathLike[str]]) -> Iterator[None]:
    """Print the command as the block starts, and its duration as the block ends."""
    number, started = next(_numbers), time.monotonic()
    # A script that is passed as an argument is cut to its first line.
    words = [re.sub(r"(?s)\n.*", " ...", str(word)) for word in command]
    _print(f"#{number} $ {without_credentials(shlex.join(words))}")
    try:
        yield
    finally:
        _print(f"#{number} ended after {time.monotonic() - started:.2f}s")


def run_command(command: Sequence[str], **options: Any) -> "subprocess.CompletedProcess[str]":
    """Run a helper program to its end, and capture what it prints."""
    with announced(command):
        options = {"input": "", "encoding": "utf-8", "errors": "replace"} | options
        return subprocess.run(command, capture_output=True, **options)


def _print(line: str) -> None:
    if enabled:
        sys.stderr.write(f"{time.strftime('%H:%M:%S')} {line}\n")
