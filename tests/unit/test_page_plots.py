"""The points that the page plots, where a record has more steps than a plot has room for."""

import numpy as np

from repromatrix.report.plots import plot_points


def test_thinning_keeps_the_first_crossing_each_spike_and_the_loudest_noise():
    fields = [("step", "i8"), ("rel_l2", "f8"), ("tolerance", "f8"), ("past", "?")]
    steps, noise = np.zeros(1000, fields), np.zeros(1000)
    steps["step"], steps["tolerance"] = np.arange(1000), 1e-4
    steps["rel_l2"][[303, 350, 777]] = 2e-4, 0.5, np.inf
    steps["past"], noise[999] = steps["rel_l2"] > 1e-4, 1e-6
    points = plot_points(steps, noise, most=10)
    assert len(points) == 11
    crossings = [(step, error) for step, error, *_, is_past in points if is_past]
    assert crossings == [(303, 2e-4), (350, 0.5), (777, None)]
    assert points[-1] == (900, 0, 1e-4, 1e-6, False)
