"""Fail unless the tests take 90% of the branches outside the side tools. Reads coverage's data.

coverage's own `--fail-under` counts lines and branches together, which gives a higher figure.
"""

import sys
from pathlib import Path

from coverage import Coverage

LEAST = 0.9
SOURCE = Path(__file__).resolve().parents[1] / "harness" / "repromatrix"
# These run in cells, whose Pythons have no coverage.py.
IN_CELLS = ("incell", "probe.py")

measured = Coverage()
measured.load()
taken = total = 0
for path in SOURCE.rglob("*.py"):
    if path.relative_to(SOURCE).parts[0] not in ("tools", *IN_CELLS):
        for exits, exits_taken in measured.branch_stats(str(path)).values():
            total += exits
            taken += exits_taken
print(f"{taken} of {total} branches are taken: {taken / total:.1%}")
sys.exit(taken < LEAST * total)
