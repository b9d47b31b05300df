"""A warm container cell beside a bare `docker run` of the same image and script."""

import json
import subprocess
from pathlib import Path

from timing import REPROMATRIX, in_turns, scratch

CELLS = 40
MATRIX = f"""
stacks: {{np: {{python: 3.11, packages: {{numpy: 2.2.6}}}}}}
cases: {{c: {{run: case.py, params: {{n: {list(range(CELLS))}}}}}}}
"""


def main() -> None:
    with scratch(f"{CELLS} warm container cells, one at a time"):
        Path("case.py").write_text("import numpy\n")
        Path("matrix.yaml").write_text(MATRIX)
        run = f"{REPROMATRIX} run --backend docker -j 1"
        first = subprocess.run(f"{run} --where n=0 --json", shell=True, capture_output=True)
        (cell,) = json.loads(first.stdout)["cells"]
        if cell["status"] != "pass":
            print(f"  not measured: {cell['evidence']}")
            return
        image = cell["observed"]["image"]
        bare = (
            f"docker run --rm --network none -e OPENBLAS_NUM_THREADS=1 -v {Path.cwd()}:/w {image}"
        )
        each = f"seq {CELLS} | xargs -n1 {bare} python /w/case.py"
        in_turns({"docker run": each, "repromatrix": run})


if __name__ == "__main__":
    main()
