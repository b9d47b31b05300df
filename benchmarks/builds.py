"""3 NumPy versions by 8 cases, from no environment and a full download cache, two at a time.

nox and tox give a verdict for each environment, so for one on each cell they need 24. They get
uv, their fastest installer, and a Python that is already there; repromatrix also builds its own.
Its cache keeps each wheel installed and compiled, as theirs keeps each wheel unpacked.
"""

from pathlib import Path

from timing import REPROMATRIX, in_turns, scratch

from repromatrix.disk.files import remove_tree

VERSIONS, CASES = ["1.26.4", "2.1.3", "2.2.6"], range(8)
TOX = """
[tox]
env_list = np{{0,1,2}}-c{{0,1,2,3,4,5,6,7}}
no_package = true
[testenv]
pass_env = *_NUM_THREADS
deps =
{deps}
commands = python case.py
"""
NOX = f"""
import nox
@nox.session(venv_backend="uv")
@nox.parametrize("n", range({len(VERSIONS) * len(CASES)}))
def cell(session, n):
    session.install("numpy==" + {VERSIONS}[n % {len(VERSIONS)}])
    session.run("python", "case.py")
"""


def main() -> None:
    with scratch("3 NumPy versions by 8 cases, with no environments yet") as root:
        rivals = root / "rivals"
        rivals.mkdir()
        for folder in (Path(), rivals):
            (folder / "case.py").write_text("import numpy\n")
        Path("matrix.yaml").write_text(
            f"stacks: {{np: {{packages: {{numpy: {VERSIONS}}}}}}}\n"
            f"cases: {{{', '.join(f'c{n}: {{run: case.py}}' for n in CASES)}}}\n"
        )
        deps = "\n".join(f"    np{n}: numpy=={version}" for n, version in enumerate(VERSIONS))
        (rivals / "tox.ini").write_text(TOX.format(deps=deps))
        (rivals / "noxfile.py").write_text(NOX)

        def remove_environments() -> None:
            for path in (root / "cache/envs", rivals / ".tox", rivals / ".nox"):
                remove_tree(path)

        there = f"cd {rivals}; export OPENBLAS_NUM_THREADS=1 UV_CACHE_DIR={root}/uv;"
        in_turns(
            {
                "repromatrix": f"{REPROMATRIX} run --backend local -j 2",
                "nox -j 2 with uv": f"{there} nox --allow-parallel --parallel 2",
                "tox -p 2 with uv": f"{there} tox -p 2",
            },
            remove_environments,
        )


if __name__ == "__main__":
    main()
