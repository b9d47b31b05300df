"""A mistake in a matrix file names the file, the line and the fix."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repromatrix.errors import UsageError
from support.matrices import FULL, load

MISTAKES = [
    ("version: 1", "version: 2", 1, "Upgrade repromatrix"),
    ("targets:", "target:", 11, "Did you mean 'targets'?"),
    ("python: 3.7", "pyton: 3.7", 4, "Did you mean 'python'?"),
    ("python: 3.7", "python: 3.1", 4, "Did you mean 3.10?"),
    ("python: 3.7", "timeout: 3", 4, "belongs in a case"),
    ("python: 3.7", "image: ubuntu", 3, "used as it is"),
    ("    python: 3.7", "\tpython: 3.7", 4, "has a tab"),
    ("python: 3.7", "cuda: none", 5, "already on line 4"),
    ("python: 3.7", "override: [mxnte]", 4, "Did you mean 'mxnet'?"),
    ("10.2, 11.0", "10.2, cu110", 5, "Did you mean '11.0'?"),
    ("10.2, 11.0", "cu92", 5, "Did you mean '9.2'?"),
    ("10.2, 11.0", "cpu", 5, "Did you mean 'none'?"),
    ("python: 3.7", "python: three", 4, "Write it as 3.11"),
    ("python: 3.7", "python: 3.12t", 4, "3.13t is the first"),
    ("python: 3.7", "python:", 4, "has no value"),
    ("python: 3.7", "python: ''", 4, "is empty"),
    ("python: 3.7", "python: {a: b}", 4, "this is a mapping"),
    ("python: 3.7", "python: !x 3", 4, "reads as a YAML tag"),
    ("python: 3.7", "python: \x07", 4, "control character"),
    ("python: 3.7", "python: " + "[" * 40 + "]" * 40, 4, "deeper than 32 levels"),
    ("python: 3.7", "<<: 1", 4, "merges mappings only"),
    ("python: 3.7", "[a]: 1", 4, "must be a name"),
    ("python: 3.7", "without: [gluonts]", 4, "also in 'packages'"),
    ("python: 3.7", "conda: {a: ./a}", 4, "belongs under 'packages'"),
    ("python: 3.7", "requirements: gone/r.txt", 4, "relative to the matrix file"),
    ("python: 3.7", "env: {1x: a}", 4, "not a variable's name"),
    ("python: 3.7", "env: [a]", 4, "needs keys and values"),
    ("python: 3.7", "prereleases: maybe", 4, "neither true nor false"),
    ("python: 3.7", "resolution: low", 4, "Did you mean 'lowest'?"),
    ("targets:", "---\ntargets:", 11, "Remove the '---'"),
    ("setuptools: any", "setuptools: ", 7, "write 'any'"),
    ("setuptools: any", "setuptools>1: any", 7, "after a colon"),
    ("setuptools: any", "a: 'https://example.org/a.whl'", 7, "must start with git+"),
    ("setuptools: any", "a: {every: minor}", 7, "Widen it"),
    ('cuda: ">=11"', 'as_of: ">June"', 8, "not a day"),
    ('cuda: ">=11"', "stack: other", 8, "no stack 'other'"),
    ("cpu: {}", "cpu: {gpu:T4}", 12, "space after the colon"),
    ("cpu: {}", "cpu: 1", 12, "Its keys are"),
    ("cpu: {}", "c/pu: {}", 12, "cannot be a name"),
    ("run: c.py", "run: [gone.py, -v]", 17, "does not exist"),
    ("run: c.py", "pytest: gone.py::test_a", 17, "'gone.py' does not exist"),
    ("timeout: 5m", "pytest: c.py", 20, "two cases"),
    ("timeout: 5m", "exclude: [{case: mqcnn}]", 16, "has no cell"),
    ("timeout: 5m", "outputs: [../a]", 20, "outside the case's folder"),
    ("timeout: 5m", "outputs: [a**]", 20, "Write ** alone"),
    ("timeout: 5m", "ignore: ['(']", 20, "not a regular expression"),
    ("timeout: 5m", "ignore: ['.*']", 20, "matches every line"),
    ("timeout: 5m", "seed: -1", 20, "not a seed"),
    ("timeout: 5m", "gpus: 0", 20, "1 or more"),
    ("cause: dependency-conflict", "cause: nan, up_to: {a: 1}", 22, "Remove 'up_to'"),
    ("cause: dependency-conflict", "note: x", 22, "lacks 'cause'"),
    ("2022-06-01", "June", 6, "Write it as 2022-06-01"),
    ("setuptools: any", "setuptools: latest", 7, "nor 'any'"),
    ("setuptools: any", "setuptools: []", 7, "empty list"),
    ("setuptools: any", "MXNet: any", 7, "listed twice"),
    ("setuptools: any", "mine: ./nowhere", 7, "does not exist"),
    ('mxnet: "<1.8"', 'mxnte: "<1.8"', 8, "Did you mean 'mxnet'?"),
    ('mxnet: "<1.8"', "gpu: T4", 8, "a case's 'exclude'"),
    ('cuda: ">=11"', "cuda: >=11", 8, "in quotes"),
    ("cpu: {}", "cpu: {driver: 535}", 12, "Add 'gpu: any'"),
    ("run: c.py", "run: cc.py", 17, "Did you mean 'c.py'?"),
    ("run: c.py", "run: c.py --fast", 17, "[c.py, --fast]"),
    ("run: c.py", "title: x", 16, "Add 'run: SCRIPT'"),
    ("{hybridize:", "{mxnet: 1, numpy:", 8, "both a package and a param"),
    ("loss: 1e-4", "loss: small", 19, "not a tolerance"),
    ("timeout: 5m", "timeout: soon", 20, "30s, 5m"),
    ("timeout: 5m", "memory: 4", 20, "512MiB"),
    ("timeout: 5m", "stacks: [gluon]", 20, "Did you mean 'gluonts'?"),
    ("timeout: 5m", "reference: {mxnet: 2}", 20, "no cell of this case"),
    ("cause: dependency-conflict", "cause: gpu_oom", 22, "Did you mean 'gpu-oom'?"),
    ("cause: dependency-conflict", "cause: unknown", 22, "Add 'match"),
    ('numpy: ">=1.24"', "test: test_x", 22, "only a 'pytest' case"),
]


@pytest.mark.parametrize(("right", "wrong", "line", "fix"), MISTAKES)
def test_mistake(tmp_path, right, wrong, line, fix):
    assert right in FULL
    with pytest.raises(UsageError) as error:
        load(tmp_path, FULL.replace(right, wrong, 1))
    assert str(error.value).startswith(f"{tmp_path / 'matrix.yaml'}:{line}: ")
    assert fix in str(error.value)


@settings(max_examples=300)
@given(
    at=st.integers(0, len(FULL)),
    dropped=st.integers(0, 25),
    added=st.sampled_from([*"[]{}:,-&*!#'\"\n \0é", "", "null", "[[1]]", "{a: b}", "<<: "]),
)
def test_no_edit_gives_a_traceback(tmp_path_factory, at, dropped, added):
    folder = tmp_path_factory.getbasetemp() / "edits"
    folder.mkdir(exist_ok=True)
    with contextlib.suppress(UsageError):
        assert load(folder, FULL[:at] + added + FULL[at + dropped :]).plan.cases


def test_the_command_line_exits_2_with_the_message_alone(project):
    project.matrix("stacks: {s: {pyton: 3.9}}\ncases: {c: {run: [true]}}")
    done = project.cli("run", "--json", status=2)
    assert done.stdout == ""
    assert done.stderr == "matrix.yaml:1: stacks.s.pyton: unknown key. Did you mean 'python'?\n"
    assert not (project.folder / "results").exists()


ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))
AXES = ", ".join(f"p{n}: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]" for n in range(12))
OVER_A_LIMIT = {
    "limit of 2 MiB": "#" * (2 << 20) + "\n",
    "deeper than 32 levels": "[" * 100_000,
    "over 200,000 values": f"a0: &a0 1\n{ALIASES}",
    "1,000,000,000,000 cells, over the limit of 100,000": (
        f"stacks: {{s: {{packages: {{{AXES}}}}}}}\ncases: {{c: {{run: [-V]}}}}"
    ),
}


@pytest.mark.parametrize("message", OVER_A_LIMIT)
def test_a_limit_is_met_under_caps_on_memory_and_processor_time(project, message):
    project.command = ["prlimit", f"--data={400 << 20}", "--cpu=30", *project.command]
    project.env["OPENBLAS_NUM_THREADS"] = "1"  # each thread reserves memory
    project.matrix(OVER_A_LIMIT[message])
    assert message in project.cli("plan", status=2).stderr
