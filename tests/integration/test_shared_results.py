"""Matrix files that share a results folder each see their own runs alone."""

import json
import shutil

import pytest

from repromatrix.cli.options import open_store
from repromatrix.errors import UsageError
from repromatrix.model import Shard
from repromatrix.store.runs import FORMAT, Store, now
from support.matrices import load
from support.project import HERE
from support.stored_runs import StoredRun

ONE = "stacks: {s: {env: {V: [a, b]}}}\ncases: {c: {run: [-V]}}\n"
FEWER = ONE.replace("[a, b]", "[a]")
MORE = ONE.replace("[a, b]", "[a, b, c]")
OTHER = ONE.replace("-V", "-h")


@pytest.fixture
def start(tmp_path):
    """Write a matrix file, and store a run of it. An `old` run does not say where its file is."""

    def store_run(run, name, text, results="results", old=False):
        (tmp_path / "draft").mkdir(exist_ok=True)
        plan, path = load(tmp_path / "draft", text).plan, tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        store = Store(tmp_path / results) if old else open_store(path, tmp_path / results)
        command = ("repromatrix", "run", "-f", name)
        shard = Shard(format=FORMAT, started=now(), plan=plan, selected=(), command=command)
        store.add_shard(run, shard)
        return path

    return store_run


def runs_of(path, results=None):
    return list(open_store(path, results).recent_runs())


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("name", ["other.yaml", "sub/matrix.yaml"])
def test_the_same_cells_in_another_file_are_another_matrix(tmp_path, start, name, old):
    ours = start("ours", "matrix.yaml", ONE, old=old)
    theirs = start("theirs", name, ONE, old=old)
    assert (runs_of(ours), runs_of(theirs, tmp_path / "results")) == (["ours"], ["theirs"])


def test_a_file_that_never_ran_is_told_whose_run_is_there(tmp_path, start):
    start("theirs", "other.yaml", FEWER)
    (tmp_path / "matrix.yaml").write_text(ONE)
    with pytest.raises(UsageError, match=r"no run of \S*matrix.yaml .* is of \S*other.yaml"):
        open_store(tmp_path / "matrix.yaml", None).latest()


def test_the_run_of_a_file_that_was_removed_is_not_taken_over(start):
    start("unrelated", "first.yaml", OTHER).unlink()
    ours = start("ours", "matrix.yaml", ONE)
    start("quick", "quick.yaml", FEWER).unlink()
    assert runs_of(ours) == ["ours"]


def test_a_file_keeps_its_runs_when_it_is_edited_renamed_or_moved(tmp_path, start):
    start("first", "a/matrix.yaml", ONE, "a/results").write_text(OTHER)
    assert runs_of(tmp_path / "a/matrix.yaml") == ["first"]
    (tmp_path / "a/matrix.yaml").unlink()
    start("second", "a/new.yaml", MORE, "a/results")
    (tmp_path / "a").rename(tmp_path / "b")
    assert runs_of(tmp_path / "b/new.yaml") == ["second", "first"]


def test_results_from_a_host_with_other_paths_are_its_own(tmp_path, start):
    ours = start("here", "matrix.yaml", MORE)
    start("there", "host/matrix.yaml", ONE, "scratch")
    shutil.rmtree(tmp_path / "host")
    shutil.copytree(tmp_path / "scratch", tmp_path / "results", dirs_exist_ok=True)
    assert runs_of(ours) == ["there", "here"]


def test_each_command_reads_its_own_matrixs_latest_run(project, throwaway_cache):
    project.matrix(HERE, "cases: {c: {run: [-c, 'exit(1)']}}")
    project.write("other.yaml", HERE, "cases: {c: {run: [-V]}}")
    project.run("--run-id", "ours", status=1)
    (theirs,) = project.run("-f", "other.yaml", "--run-id", "theirs")
    assert theirs["change"] is None
    assert "exit status 1" in project.cli("report", status=1).stdout
    assert "(run ours)" in project.cli("compare", theirs["id"], theirs["id"]).stdout
    assert "of run ours" in project.cli("accept").stdout
    assert project.json("report", "--run", "theirs")["cells"][0]["expected"]
    resumed = project.cli("run", "--resume", "-f", "matrix.yaml", "--json").stdout
    assert json.loads(resumed)["run"] == "ours"
    assert "Nothing to remove" in project.cli("clean", "--keep", 1).stdout


def test_the_page_does_not_replace_the_index_of_a_users_site(tmp_path):
    run = StoredRun(tmp_path, ONE, lambda _: {})
    (tmp_path / "index.html").write_text("<p>mine")
    assert "did not write" in run.report("--format", "html", "-o", str(tmp_path), status=2)
    assert (tmp_path / "index.html").read_text() == "<p>mine"
