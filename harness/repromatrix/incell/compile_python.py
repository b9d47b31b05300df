"""Compiles the files that standard input names, to bytes that do not depend on this host.

Its arguments are the folder that the names start from, and the one that the bytecode will name.
"""

import contextlib
import importlib.util
import marshal
import os
import struct
import sys
from types import CodeType


def sets_in(code: CodeType) -> "list[frozenset[object]]":
    found = []
    for constant in code.co_consts:
        if isinstance(constant, frozenset):
            found.append(constant)
        elif isinstance(constant, CodeType):
            found += sets_in(constant)
    return found


def dump(code: CodeType) -> bytes:
    """Before 3.11, the order of a set that holds None follows an address, which is random."""
    if sys.version_info >= (3, 11) or "None" not in repr(sets_in(code)):
        return marshal.dumps(code)
    data = marshal.dumps(code, 2)  # which has no back references, so parts of it can be replaced
    for items in sets_in(code):
        as_tuple = marshal.dumps(tuple(sorted(items, key=repr)), 2)
        as_set = marshal.dumps(items, 2)
        data = data.replace(as_set, as_set[:1] + as_tuple[1:])
    return data


def compile_file(path: str, shown_path: str) -> None:
    with open(path, "rb") as file:
        source = file.read()
    code = compile(source, shown_path, "exec", dont_inherit=True)
    flags = bytes(4 if sys.version_info >= (3, 7) else 0)
    stamp = struct.pack("<II", int(os.stat(path).st_mtime) & 0xFFFFFFFF, len(source))
    target = importlib.util.cache_from_source(path)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(target + ".partial", "wb") as file:
        file.write(importlib.util.MAGIC_NUMBER + flags + stamp + dump(code))
    os.replace(target + ".partial", target)  # since other environments may have the old file


def main(folder: str, shown_folder: str) -> None:
    for name in sys.stdin.read().split("\0"):
        with contextlib.suppress(Exception):  # it fails again, or is compiled, when it is imported
            compile_file(folder + name, shown_folder + name)


if __name__ == "__main__":
    main(*sys.argv[1:])
