"""Prints, as JSON, the Python that runs it and what is installed there. Imports no package."""

import glob
import json
import os
import re
import sys


def read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def distributions(folder: str) -> "dict[str, str]":
    found = {}
    for entry in sorted(os.listdir(folder)):
        if entry.endswith((".dist-info", ".egg-info")):
            path = os.path.join(folder, entry)
            text = read(path + "/METADATA") or read(path + "/PKG-INFO") or read(path)
            name = re.search(r"^Name: *(\S+)", text, re.MULTILINE)
            version = re.search(r"^Version: *(\S+)", text, re.MULTILINE)
            if name and version:
                found[re.sub(r"[-_.]+", "-", name[1]).lower()] = version[1]
    return found


def editable_projects(folder: str) -> "list[str]":
    found = []
    for entry in sorted(os.listdir(folder)):
        text = read(f"{folder}/{entry}/direct_url.json") if entry.endswith(".dist-info") else ""
        if re.search(r'"editable": ?true', text):
            from urllib.parse import unquote

            found.append(unquote(json.loads(text)["url"][len("file://") :]))
    return found


def is_on_path(program: str) -> bool:
    folders = os.environ.get("PATH", "").split(":")
    return any(os.path.exists(f"{folder}/{program}") for folder in folders)


def glibc() -> str:
    try:
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").partition(" ")[2]
    except (ValueError, OSError):  # musl
        return ""


def main() -> None:
    packages = {}
    modules = set()
    paths = []
    cuda = None
    for folder in reversed(sys.path):  # so that the earlier folders win
        if not os.path.isdir(folder):
            continue
        found = distributions(folder)
        packages.update(found)
        if found:
            for entry in os.listdir(folder):
                module = re.fullmatch(r"(\w+)(\.py|\..*so)?", entry)
                if module:
                    modules.add(module[1])
        if not os.path.dirname(os.__file__).startswith(folder) and "lib-dynload" not in folder:
            paths += [folder, *editable_projects(folder)]
        # The arguments name the files in which frameworks state their CUDA.
        text = "".join(read(os.path.join(folder, name)) for name in sys.argv[1:])
        stated = re.search(r"^cuda\b[^=]*= *['\"]?(None|\d+\.\d+)", text, re.MULTILINE)
        if stated:
            cuda = stated[1].lower()
    compat = sorted(glob.glob("/usr/local/cuda/compat/libcuda.so.*.*"))
    description = {
        "python": ".".join(map(str, sys.version_info[:3])),
        "packages": packages,
        "cuda": cuda,
        "modules": sorted(modules - {"__pycache__"}),
        "paths": paths,
        "glibc": glibc() or None,
        "has_compiler": is_on_path("gcc") and is_on_path("g++"),
        "compat_driver": compat[-1].partition(".so.")[2] if compat else None,
    }
    print(json.dumps(description))


if __name__ == "__main__":
    main()
