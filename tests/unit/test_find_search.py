"""`find`'s search over the days, with an index and a script that are held in memory."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from repromatrix.environments.lock import IndexPackage, LockedEnvironment
from repromatrix.model import Result
from repromatrix.packages.releases import Release
from repromatrix.tools.bisect.trials import Trial
from repromatrix.tools.find.days import DayTrial
from repromatrix.tools.find.failures import FailureClues
from repromatrix.tools.find.search import MOST_RUNS, USUAL_RUNS, FindResult, VersionSearch


class Runner:
    """Packages a and b have release n.0 in the year 2017 + n. `script` gets their numbers."""

    today = "2030-01-01"

    def __init__(self, script):
        self._script, self.releases, self.runs = script, self, 0
        self.asked, self.added, self.pinned = ["a", "b"], [], set()

    def up_to(self, name, day):
        month = {"a": "03", "b": "09"}[name]
        every = [Release(Version(f"{n}.0"), f"{2017 + n}-{month}-10") for n in range(1, 13)]
        return [release for release in every if release.day <= day]

    def first_day(self, name):
        return self.up_to(name, self.today)[0].day

    def run(self, day, bounds):
        self.runs += 1
        packages = []
        for name in self.asked:
            versions = [release.version for release in self.up_to(name, day)]
            newest = max(SpecifierSet(bounds.get(name, "")).filter(versions))
            packages.append(IndexPackage(name=name, version=str(newest)))
        clues = self._script(*(Version(package.version).major for package in packages))
        result = Result(cell="c", status="fail" if clues else "pass")
        trial = Trial(day, result, LockedEnvironment(conda=(), packages=packages))
        return DayTrial(day, bounds, trial, clues or FailureClues((99,), "passed"))


def fails_at(line, *suspects, **more):
    return FailureClues((line,), line, suspects, **more)


def search(script):
    runner = Runner(script)
    best, blockers = VersionSearch(runner).run()
    versions = best.versions() if best.trial.passed else None
    return versions, [(b.reason, b.package, b.fails) for b in blockers], runner.runs


def test_what_passes_today_costs_one_run():
    assert search(lambda a, b: None) == ({"a": "12.0", "b": "12.0"}, [], 1)


def test_only_the_package_that_breaks_it_is_held_back():
    versions, blockers, runs = search(lambda a, b: fails_at(1, "a") if a >= 7 else None)
    assert (versions, blockers) == ({"a": "6.0", "b": "12.0"}, [("newer-fails", "a", "7.0")])
    assert runs <= USUAL_RUNS


def test_two_packages_are_held_back_one_after_the_other():
    def script(a, b):
        if a >= 7:
            return fails_at(1, "a")
        return fails_at(2, "b") if b >= 10 else None

    versions, blockers, _ = search(script)
    assert versions == {"a": "6.0", "b": "9.0"}
    assert blockers == [("newer-fails", "a", "7.0"), ("newer-fails", "b", "10.0")]


def test_a_window_between_too_old_and_too_new_is_found():
    def script(a, b):
        return None if a == 7 else fails_at(1 if a < 7 else 2, "a")

    assert search(script)[0] == {"a": "7.0", "b": "12.0"}


def test_one_package_may_have_to_be_much_older_than_the_other():
    def script(a, b):
        if a > 7:
            return fails_at(1, "a")
        return fails_at(2, "a") if b < 8 else None

    assert search(script)[0] == {"a": "7.0", "b": "12.0"}


def test_a_suspect_that_is_not_at_fault_is_let_go():
    versions, blockers, _ = search(lambda a, b: fails_at(1, "a") if b >= 7 else None)
    assert (versions, blockers) == ({"a": "12.0", "b": "6.0"}, [("newer-fails", "b", "7.0")])


def test_a_plain_bug_costs_four_runs_and_a_dead_end_one():
    bug = fails_at(1, may_be_a_bug=True)
    assert search(lambda a, b: bug) == (None, [("fails-everywhere", None, None)], 4)
    no_data = fails_at(1, dead_end="needs-data")
    assert search(lambda a, b: no_data) == (None, [("needs-data", None, None)], 1)


def test_with_no_answer_the_requirements_file_has_only_comments():
    runner = Runner(lambda a, b: fails_at(1, dead_end="needs-data"))
    result = FindResult(runner, *VersionSearch(runner).run())
    assert result.render("old.py", ["A remark."], "Tried 1 environment.").splitlines() == [
        "# No versions were found on which old.py passes.",
        "# It needs a file that is not there. Provide that, and search again.",
        "#     fail unknown",
        "# A remark.",
        "# Tried 1 environment.",
    ]


def test_a_script_that_fails_in_ever_new_ways_is_given_up():
    found = search(lambda a, b: fails_at(100 * a + b))
    assert found == (None, [("gave-up", None, None)], MOST_RUNS)
