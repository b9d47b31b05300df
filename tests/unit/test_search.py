"""The searches behind `bisect`, on made-up histories."""

import math

from hypothesis import given
from hypothesis import strategies as st

from repromatrix.tools.bisect.algorithms import halfway, narrow, outward, smallest_set


class History:
    """Answers by a rule, and remembers what it was asked."""

    def __init__(self, rule):
        self.rule, self.asked = rule, set()

    def __call__(self, question):
        self.asked.add(question)
        return self.rule(question)


def changing_at(change, skipped=()):
    return History(lambda n: "skip" if n in skipped else "changed" if n >= change else "same")


@st.composite
def lines(draw, longest=3000):
    size = draw(st.integers(2, longest))
    return size, draw(st.integers(1, size - 1))


@given(lines())
def test_a_change_is_found_in_log2_n_plus_3_environments_with_both_ends(line):
    size, change = line
    history = changing_at(change)
    assert narrow(0, size - 1, history, halfway) == (change - 1, change)
    assert len(history.asked | {0, size - 1}) <= math.log2(size) + 3


@given(lines(80), st.sets(st.integers(1, 80)))
def test_only_skipped_releases_are_left_between_the_answers_from_either_end(line, skipped):
    size, change = line
    skipped -= {size - 1}
    usable = set(range(size)) - skipped
    expected = max(n for n in usable if n < change), min(n for n in usable if n >= change)
    history = changing_at(change, skipped)
    assert narrow(0, size - 1, history, halfway) == expected
    assert history.asked >= set(range(expected[0] + 1, expected[1]))
    mirror = {"same": "changed", "changed": "same", "skip": "skip"}
    assert narrow(size - 1, 0, lambda n: mirror[history(n)], halfway) == expected[::-1]


def test_a_long_run_of_skips_away_from_the_change_is_stepped_over():
    history = changing_at(900, skipped=range(300, 700))
    assert narrow(0, 1000, history, halfway) == (899, 900)
    assert len(history.asked) < 20


@given(st.lists(st.sampled_from(["same", "changed", "skip"]), max_size=60))
def test_any_history_gives_a_real_change(middle):
    sides = ["same", *middle, "changed"]
    same, changed = narrow(0, len(sides) - 1, sides.__getitem__, halfway)
    assert sides[same : changed + 1] == ["same", *["skip"] * (changed - same - 1), "changed"]


@given(st.integers(1, 500), st.integers(1, 500), st.integers(0, 200))
def test_outward_finds_the_nearer_of_two_changes_at_a_cost_set_by_its_distance(down, up, spare):
    start, size = down + spare, down + up + 2 * spare + 1
    history = History(lambda n: "same" if start - down < n < start + up else "changed")
    assert outward(start, size, [1], history) == (start + up - 1, start + up)
    assert len(history.asked) <= 2 * math.log2(up) + 2
    assert outward(start, size, [-1], history) == (start - down + 1, start - down)
    assert abs(outward(start, size, [1, -1], history)[1] - start) == min(down, up)


@given(st.integers(1, 60), st.integers(1, 70), st.sets(st.integers(1, 60)))
def test_outward_finds_a_change_that_hides_among_skips_and_invents_none(size, change, skipped):
    history = changing_at(change, skipped)
    found = outward(0, size, [1, -1], history)
    assert (found and found[1]) == min(set(range(change, size)) - skipped, default=None)
    assert history.asked <= set(range(size))


@given(st.integers(1, 200), st.data())
def test_the_packages_that_are_needed_together_are_found_exactly(size, data):
    needed = data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=4))
    history = History(lambda taken: needed <= taken)
    assert smallest_set(range(size), history) == sorted(needed)
    if len(needed) == 1:  # none and all of them are the two cells
        ends = {frozenset(), frozenset(range(size))}
        assert len(history.asked | ends) <= math.ceil(math.log2(size)) + 3


@given(st.sets(st.frozensets(st.integers(0, 4), min_size=1)))
def test_whatever_mixtures_do_the_set_changes_and_has_no_spare_member(changing):
    changing.add(frozenset(range(5)))
    found = frozenset(smallest_set(range(5), changing.__contains__))
    assert found in changing
    assert not any(found - {member} in changing for member in found)
