"""What `find` reads from a failure."""

import pytest

from repromatrix.causes.classify import classify
from repromatrix.environments.lock import IndexPackage, LockedEnvironment
from repromatrix.model import Result
from repromatrix.tools.bisect.trials import Trial
from repromatrix.tools.find.failures import read_clues

LIBRARY = '  File "/env/lib/python3.8/site-packages/keras/io.py", line 9, in load\n    go()\n'
INSTALLED = ("keras", "python", "scikit-learn")


def diagnosis(folder, error, code="run()", deeper="", line=3):
    frame = f'  File "/copy/old.py", line {line}, in <module>\n    {code}\n'
    log = f"Traceback (most recent call last):\n{frame}{deeper}{error}\n"
    cause = classify(log)
    result = Result(
        cell="c", status="fail", cause=cause.cause, evidence=error, exception=cause.exception
    )
    packages = tuple(IndexPackage(name=name, version="1") for name in INSTALLED)
    lock = LockedEnvironment(conda=(), packages=packages)
    return read_clues(Trial("t", result, lock, log=log), folder)


@pytest.mark.parametrize(
    ("error", "code", "deeper", "dead_end"),
    [
        ("FileNotFoundError: No such file or directory: 'a.csv'", "load()", LIBRARY, "needs-data"),
        ("OSError: libGL.so.1: No such file or directory", "load()", LIBRARY, None),
        ("urllib.error.URLError: <urlopen error>", "load()", LIBRARY, "needs-network"),
        ("IndexError: list index out of range", "sys.argv[1]", "", "needs-arguments"),
        ("IndexError: list index out of range", "rows[1]", "", None),
        ("NameError: name 'xrange' is not defined", "xrange(3)", "", "needs-python-2"),
        ("NameError: name 'xrange' is not defined", "load()", LIBRARY, None),
        ("ModuleNotFoundError: No module named 'mine'", "import mine", "", "unknown-module"),
        (
            "ModuleNotFoundError: No module named 'google'",
            "import google.colab",
            "",
            "unknown-module",
        ),
        ("ModuleNotFoundError: No module named 'imp'", "import imp", "", None),
        ("ModuleNotFoundError: No module named 'keras.old'", "import keras.old", "", None),
    ],
)
def test_a_search_ends_only_at_what_no_version_mends(tmp_path, error, code, deeper, dead_end):
    assert diagnosis(tmp_path, error, code, deeper).dead_end == dead_end


@pytest.mark.parametrize(
    ("error", "code", "deeper", "suspects"),
    [
        ("ModuleNotFoundError: No module named 'sklearn.old'", "import x", "", ("scikit-learn",)),
        ("ValueError: bad", "load()", LIBRARY, ("keras",)),
        ("TypeError: unexpected keyword argument 'n'", "Model(n=1)", "", ("scikit-learn",)),
        ("AttributeError: module 'time' has no attribute 'clock'", "clock()", "", ("python",)),
        ("TypeError: unexpected keyword argument 'random'", "Model()", "", ("scikit-learn",)),
    ],
)
def test_the_suspects_are_those_that_a_failure_names(tmp_path, error, code, deeper, suspects):
    (tmp_path / "old.py").write_text("from sklearn.svm import SVC as Model")
    assert diagnosis(tmp_path, error, code, deeper).suspects == suspects


def test_a_later_line_is_further(tmp_path):
    early, late = (diagnosis(tmp_path, "KeyError: 1", line=line) for line in (9, 10))
    assert early.progress < late.progress
    assert early.signature != late.signature
