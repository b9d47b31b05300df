"""A notebook's shell lines: one that fails stops it, and none is dropped without a word."""

import json

import pytest

from support.project import Project

TRAIN = "`python train.py` raised RuntimeError: CUDA out of memory"
FAILING = {
    "bang": ("!python train.py", TRAIN),
    "after_pip": ("!pip install -q 'a>1; b' 2>&1 && python train.py", TRAIN),
    "captured": ("%%capture\nname = 'train'\nout = !python {name}.py | cat", TRAIN),
    "redirected": ("!python train.py &> log", TRAIN.replace(".py", ".py &> log")),
    "system": ("%system exit 3", "`exit 3` exited with status 3"),
    "skips_work": (
        "!mkdir . 2> /dev/null && python train.py",
        "`mkdir . 2> /dev/null && python train.py` exited with status 1",
    ),
    "early_in_a_script": ("%%bash\ngrep x /dev/null\npython train.py\necho done", TRAIN),
    "early_and": ("%%sh\npython train.py && echo trained\necho done", TRAIN),
}
PASSING = [
    "%matplotlib inline\n!nvidia-smi\ngpu = !nvidia-smi -L\n!ls | grep nothing\n!which nothing",
    "!yes | head -1\n!python train.py || true\n![ -d nothing ] && cd nothing",
    "%%bash -s one\nif false; then exit 1; fi\nfalse |\n  cat || true\npip install a\necho ran $1",
    "%%bash\npython train.py\necho $?",
    "out = !echo 'a; pip install b'\nassert out == ['a; pip install b']",
    "!python -c 'while True: print()' | head -1",
    "%%bash --no-raise-error\nfalse",
    "try:\n    !false\nexcept Exception:\n    pass",
    "def f(word):\n    out = !conda install -y b; echo {word}\n    return out",
    "assert f('x') == ['x']",
    "!python train.py",
    "assert _exit_code == 1",
]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("notebooks"))
    project.scripts(train="raise RuntimeError('CUDA out of memory')")
    notebooks = {name: [source, "print('late')"] for name, (source, _) in FAILING.items()}
    notebooks["fine"] = PASSING
    for name, sources in notebooks.items():
        cells = [{"cell_type": "code", "source": source} for source in sources]
        project.write(f"{name}.ipynb", json.dumps({"cells": cells, "nbformat": 4}))
    cases = ", ".join(f"{name}: {{run: {name}.ipynb}}" for name in notebooks)
    project.matrix(f"stacks: {{s: {{packages: {{ipython: any}}}}}}\ncases: {{{cases}}}")
    return project, project.by_case(status=1)


@pytest.mark.parametrize("name", FAILING)
def test_a_shell_line_that_fails_stops_the_notebook(ran, name):
    project, cells = ran
    evidence = FAILING[name][1]
    assert cells[name]["evidence"] == f"cell 1: {evidence}"
    assert cells[name]["cause"] == ("gpu-oom" if "CUDA" in evidence else "unknown")
    assert "late" not in project.log(cells[name]).split()


def test_questions_and_handled_failures_pass_and_each_skipped_command_is_named(ran):
    project, cells = ran
    assert cells["fine"]["status"] == "pass", cells["fine"]["evidence"]
    log = project.log(cells["fine"])
    assert "ran one" in log
    for command in ("%matplotlib inline", "pip install a", "conda install -y b"):
        assert f"skipped `{command}`" in log
