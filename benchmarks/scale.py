"""`plan` and `report` on large matrices, and `report` after a year of nights.

The results are made up, since only reading them is timed: 30 packages a cell, one in 50 failing.
"""

from pathlib import Path

from timing import REPROMATRIX, in_turns, measure, scratch

from repromatrix.environments.provider import open_matrix
from repromatrix.model import Observed, Result, Shard
from repromatrix.store.runs import FORMAT, Store, StoredResult, now

SEEN = Observed(python="3.11.9", packages={f"package-{n}": "1.2.3" for n in range(30)})


def write_matrix(name: str, cells: int) -> Path:
    """Ten targets, ten values of a param, and as many variants as it takes."""
    path = Path(name, "matrix.yaml")
    path.parent.mkdir()
    path.write_text(
        f"stacks: {{s: {{packages: {{lib: {[f'1.{n}' for n in range(cells // 100)]}}}}}}}\n"
        f"targets: {{{', '.join(f't{n}: {{}}' for n in range(10))}}}\n"
        f"cases: {{c: {{run: [-V], params: {{n: {list(range(10))}}},"
        " expect: {when: {n: 0, target: [t0, t1]}, cause: nan}}}\n"
    )
    return path


def store_runs(path: Path, runs: int) -> None:
    plan, store = open_matrix(path)[0].plan, Store(path.parent / "results")
    for run in (f"night-{number}" for number in range(runs)):
        selected = tuple(cell.id for cell in plan.cells)
        shard = Shard(format=FORMAT, started=now(), plan=plan, selected=selected)
        store.add_shard(run, shard)
        (store.folder(run) / "cells").mkdir()
        for cell in plan.cells:
            result = Result(
                cell=cell.id, status="pass", observed=SEEN, seconds=1, shard=shard.started
            )
            if cell.params["n"].text == "0" and cell.target in ("t0", "t1"):
                result = result.model_copy(update={"status": "fail", "cause": "nan"})
            text = StoredResult(format=FORMAT, result=result).model_dump_json()
            (store.folder(run) / "cells" / f"{cell.id}.0.json").write_text(text)


def main() -> None:
    with scratch("Large matrices"):
        paths = [write_matrix(str(cells), cells) for cells in (10_000, 100_000)]
        for path in paths:
            store_runs(path, 1)
        print(f"  {'':<24}{'10,000 cells':>18}{'100,000 cells':>20}")
        for command in ("plan", "report", "report --json", "report --format html -o site"):
            large, small = (measure(f"{REPROMATRIX} {command} -f {path}") for path in paths[::-1])
            figures = "".join(f"{s:9.1f} s{size / 1e6:6.0f} MB" for s, size in (small, large))
            ratios = f"{large[0] / small[0]:.1f} x the time, {large[1] / small[1]:.1f} x the memory"
            print(f"  {command[:20]:<22}{figures}   {ratios}", flush=True)
    with scratch("`report` on 100 cells, after so many nights"):
        nights = {f"{number} nights": write_matrix(f"n{number}", 100) for number in (1, 15, 365)}
        for name, path in nights.items():
            store_runs(path, int(name.split()[0]))
        in_turns({name: f"{REPROMATRIX} report -f {path}" for name, path in nights.items()})


if __name__ == "__main__":
    main()
