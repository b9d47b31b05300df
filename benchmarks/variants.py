"""New variants that differ in one small package, beside scikit-learn, pandas and matplotlib.

Both tools have every download, and have just made one such environment. Both choose the versions
and install them. uv does two variants at a time, on a Python that is there, and compiles nothing.
"""

import os
import subprocess
from pathlib import Path

from timing import REPROMATRIX, in_turns, measure, scratch

from repromatrix.disk.files import own_dir, remove_tree
from repromatrix.environments import cache

LARGE = ["scikit-learn", "pandas", "matplotlib"]
FIRST, *NEW = [f"3.{minor}" for minor in range(10, 1, -1)]  # releases of idna


def write_matrix(versions: list[str]) -> None:
    packages = ", ".join(f"{name}: any" for name in LARGE)
    Path("matrix.yaml").write_text(
        f"stacks: {{s: {{packages: {{{packages}, idna: {versions}}}}}}}\n"
        "cases: {c: {run: [-V]}}"
    )


def megabytes(folder: Path) -> float:
    """`du` counts a file once, however many hard links it has."""
    return int(subprocess.check_output(["du", "-sk", folder]).split()[0]) * 1024 / 1e6


def main() -> None:
    with scratch(f"{len(NEW)} new variants in one command") as root:
        build = f"{REPROMATRIX} build --backend local"
        write_matrix([FIRST])
        measure(build)
        kept = {*cache.prefixes(), *own_dir().glob(f"{cache.INSTALLED}/*")}
        python = cache.prefixes()[0] / "bin/python"
        os.environ["UV_CACHE_DIR"] = str(own_dir() / cache.FROM_INDEXES)

        def remove_new_variants() -> None:
            for folder in {*cache.prefixes(), *own_dir().glob(f"{cache.INSTALLED}/*")} - kept:
                remove_tree(folder)
            remove_tree(root / "venvs")
            Path("matrix.lock").unlink(missing_ok=True)

        venv = f"{root}/venvs/$0"
        install = f"uv venv -p {python} {venv} && uv pip install -p {venv} {' '.join(LARGE)}"
        for versions in (NEW, NEW[:1]):
            write_matrix(versions)
            if len(versions) == 1:
                print("One new variant, which pays for all of the command's start", flush=True)
            bare = f"echo {' '.join(versions)} | xargs -P2 -n1 sh -c '{install} idna==$0'"
            in_turns({"uv": bare, "repromatrix": build}, remove_new_variants)

        remove_new_variants()
        before = megabytes(root / "cache")
        measure(build)
        print(f"  new disk for a variant {megabytes(root / 'cache') - before:13.1f} MB")


if __name__ == "__main__":
    main()
