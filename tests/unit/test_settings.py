"""Saying which settings differ between two cells that diverge."""

import pytest

from repromatrix.compare.judge import with_settings
from repromatrix.model import Divergence, Observed

DEFAULTS = {"cudnn_tf32": True, "matmul_tf32": False, "cudnn_benchmark": False, "threads": 1}
CPU = Observed(settings=DEFAULTS)
A100 = Observed(gpu="A100", capability=80, settings=DEFAULTS)
T4 = Observed(gpu="T4", capability=75, settings=DEFAULTS)
SWITCH = "torch.backends.cudnn.allow_tf32 = False"


def diverged(error):
    return Divergence(verdict="diverged", rel_l2=error, detail="'y' is off")


def test_a_setting_that_differs_is_named():
    found = with_settings(diverged(1e-3), Observed(settings=DEFAULTS | {"threads": 8}), CPU)
    assert found.settings == {"threads": (1, 8)}
    assert "threads 1 → 8" in found.detail


def test_cells_that_agree_need_no_explanation():
    assert with_settings(Divergence(verdict="within"), A100, CPU).settings == {}


def test_tf32_counts_only_on_hardware_that_has_it():
    assert with_settings(diverged(3e-4), T4, CPU).settings == {}
    assert with_settings(diverged(3e-4), A100, CPU).settings == {"cudnn_tf32": (False, True)}


@pytest.mark.parametrize(
    ("error", "is_tf32", "offers_the_switch"),
    [(3e-4, True, True), (3e-4, None, True), (3e-4, False, False), (0.5, None, False)],
)
def test_the_switch_is_offered_where_tf32_can_explain_the_error(error, is_tf32, offers_the_switch):
    detail = with_settings(diverged(error), A100, CPU, is_tf32).detail
    assert (SWITCH in detail) == offers_the_switch
    assert detail.startswith("this is TF32's rounding") == bool(is_tf32)
