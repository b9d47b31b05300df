"""A stored run whose results the test describes, for the commands that only read results."""

import typer
from typer.testing import CliRunner

from repromatrix.cli import accept, compare, report, share
from repromatrix.errors import ReproMatrixError
from repromatrix.model import Observed, PytestResult, Result, RunOptions, Shard, Simulation
from repromatrix.store.runs import FORMAT, Store, now
from support.matrices import load

NO_CARD = "this host has no GPU"
_STATUS = {"passed": "pass", "xpassed": "pass", "failed": "fail", "error": "fail"}


def suite(outcomes):
    """Map each test to an outcome, or to the message with which it failed."""
    tests = []
    for name, outcome in outcomes.items():
        message = None
        if " " in outcome:
            outcome, message = "failed", outcome
        status = _STATUS.get(outcome, "skip")
        why = {"cause": "unknown", "evidence": message or "OSError: in a fixture"}
        why = why if status == "fail" else {}
        tests.append(PytestResult(id=name, status=status, outcome=outcome, **why))
    first = next((test for test in tests if test.status == "fail"), None)
    if first is None:
        return {"status": "pass", "tests": tests}
    return fails(f"{first.id}: {first.evidence}") | {"tests": tests, "only_tests_failed": True}


def fails(evidence, cause="unknown"):
    return {"status": "fail", "cause": cause, "evidence": evidence}


def simulated(script=None, **fields):
    """`script` has the fields of the script's own result. Without it, it is not covered."""
    result = None if script is None else Result(**{"cell": "", "status": "pass"} | script)
    said = {"outcome": "not-covered", "evidence": "cufftPlan is not simulated."}
    if result:
        said = {"outcome": result.cause or "runs", "evidence": result.evidence or "It ran through."}
    simulation = Simulation(**said | {"hardware": "T4, driver 535", "result": result} | fields)
    return {"status": "not-run", "evidence": NO_CARD, "simulation": simulation}


class StoredRun:
    def __init__(
        self, folder, matrix, result_of, gpus=(), build_of=None, *, run=None, lacks=(), **shard
    ):
        """`result_of` takes a cell's keys, and gives its result's fields, or None if not run.

        The host `lacks` some targets. With `simulate=True`, it sets out to simulate their cells.
        """
        self.path = folder / "matrix.yaml"
        plan = load(folder, matrix, gpus).plan
        results = []
        for cell in plan.cells:
            keys = plan.axes(cell) | {"case": cell.case, "target": cell.target}
            keys["stack"] = plan.variants[cell.variant].stack
            if (fields := result_of(keys)) is not None:
                fields = {"status": "pass", "observed": Observed()} | fields
                results.append(Result(cell=cell.id, **fields))
        not_run = {cell.id: NO_CARD for cell in plan.cells if cell.target in lacks}
        shard |= {"selected": [*{r.cell for r in results} | not_run.keys()], "not_run": not_run}
        if shard.pop("simulate", False):
            shard |= {"simulated": list(not_run), "options": RunOptions(simulate=True)}
        self.store, started = Store(folder / "results"), now()
        run = run or f"run{len(list(folder.glob('*/runs/*')))}"
        self.store.add_shard(run, Shard(format=FORMAT, started=started, plan=plan, **shard))
        for result in results:
            log = b"The <b>simulated</b> log\n" if result.simulation else None
            self.store.add_result(run, result.model_copy(update={"shard": started}), log)
        if build_of:
            self.store.add_builds(run, {key: build_of(v) for key, v in plan.variants.items()})

    @property
    def text(self):
        return self.path.read_text("utf-8")

    def accept(self, *arguments, status=0):
        return self._call(accept, arguments, status)

    def compare(self, *arguments, status=0):
        return self._call(compare, arguments, status)

    def report(self, *arguments, status=0):
        return self._call(report, arguments, status)

    def share(self, *arguments, status=0):
        return self._call(share, arguments, status)

    def _call(self, module, arguments, status):
        app = typer.Typer()
        app.command()(module.command)
        done = CliRunner().invoke(app, ["-f", str(self.path), *arguments])
        if isinstance(done.exception, ReproMatrixError):
            assert done.exception.exit_status == status, done.exception
            return str(done.exception)
        if done.exception and not isinstance(done.exception, SystemExit):
            raise done.exception
        assert done.exit_code == status, done.output
        return done.output
