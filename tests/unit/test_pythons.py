"""The one answer to "which Python was usual on that day"."""

import pytest

from repromatrix.packages.pythons import python_of, pythons_of, wheels_day


@pytest.mark.parametrize(
    ("day", "python"),
    [("2012-01-01", "3.6"), ("2022-05-31", "3.9"), ("2022-06-01", "3.10"), ("2022-12-01", "3.10")],
)
def test_a_python_is_usual_eight_months_after_its_release(day, python):
    assert python_of(day) == python


def test_the_pythons_of_a_day_are_listed_newest_first():
    assert pythons_of("2021-01-01") == ["3.8", "3.7", "3.6"]


def test_a_python_newer_than_the_table_has_no_wheels_yet():
    assert wheels_day("3.99") > "3000"
