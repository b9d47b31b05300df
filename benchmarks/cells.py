"""What a warm cell costs: 200 that import NumPy, two at a time, all in the same environment."""

from pathlib import Path

from timing import REPROMATRIX, in_turns, measure, scratch

CELLS = 200
MATRIX = f"""
stacks: {{np: {{python: 3.11, packages: {{numpy: 2.2.6}}}}}}
cases: {{c: {{run: case.py, params: {{n: {list(range(CELLS))}}}}}}}
"""
TOX = """
[tox]
env_list = {names}
no_package = true
[testenv]
allowlist_externals = *
pass_env = *_NUM_THREADS
commands = {python} case.py
"""
NOX = """
import nox
@nox.session(python=False)
@nox.parametrize("n", range({cells}))
def cell(session, n):
    session.run("{python}", "case.py")
"""
REFRAME = """
import reframe as rfm, reframe.utility.sanity as sn
@rfm.simple_test
class Cell(rfm.RunOnlyRegressionTest):
    n = parameter(range({cells}))
    valid_systems = valid_prog_environs = ["*"]
    executable, executable_opts = "{python}", ["{case}"]
    @sanity_function
    def passed(self):
        return sn.assert_eq(self.job.exitcode, 0)
"""
TWO_JOBS = "site_configuration = {'systems': [{'name': 'two', 'hostnames': ['.*'], 'partitions': [{'name': 'p', 'scheduler': 'local', 'launcher': 'local', 'environs': ['builtin'], 'max_jobs': 2}]}]}"  # noqa: E501


def main() -> None:
    with scratch(f"{CELLS} warm cells that import NumPy, two at a time") as root:
        Path("case.py").write_text("import numpy\n")
        Path("matrix.yaml").write_text(MATRIX)
        run = f"{REPROMATRIX} run --backend local -j 2"
        measure(f"{run} --where n=0")
        (numpy,) = root.glob("cache/envs/*/lib/python3.11/site-packages/numpy")
        python, rivals = numpy.parents[3] / "bin" / "python", root / "rivals"
        names = ",".join(f"c{n}" for n in range(CELLS))
        rivals.mkdir()
        for name, text in {
            "case.py": "import numpy\n",
            "tox.ini": TOX.format(names=names, python=python),
            "noxfile.py": NOX.format(cells=CELLS, python=python),
            "cell.py": REFRAME.format(cells=CELLS, python=python, case=rivals / "case.py"),
            "two.py": TWO_JOBS,
        }.items():
            (rivals / name).write_text(text)
        # One thread each, as in a cell: starting more takes NumPy a while.
        there = f"cd {rivals}; export OPENBLAS_NUM_THREADS=1 HOME={rivals};"
        medians = in_turns(
            {
                "xargs -P2": f"{there} seq {CELLS} | xargs -P2 -n1 {python} case.py",
                "repromatrix": run,
                "repromatrix --changed": f"{run} --changed",
                "nox -j 2": f"{there} nox --allow-parallel --parallel 2",
                "tox -p 2": f"{there} tox -p 2",
                "ReFrame": f"{there} reframe -C two.py -c cell.py -r",
            }
        )
    share = medians["repromatrix --changed"] / medians["repromatrix"]
    print(f"  --changed takes {share:.1%} of the full run")


if __name__ == "__main__":
    main()
