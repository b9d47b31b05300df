"""Which wheels a Python can install: the one answer that `check`, `bisect` and `init` share."""

import pytest
from packaging.version import Version
from pypi_simple import DistributionPackage

from repromatrix.packages.releases import WheelLink


@pytest.mark.parametrize(
    ("tag", "requires", "pythons"),
    [
        ("py3-none-any", None, "3.7 3.10 3.13"),
        ("py3-none-any", ">=3.10.2", "3.10 3.13"),
        ("py2.py3-none-any", "nonsense", "3.7 3.10 3.13"),
        ("py2-none-any", None, ""),
        ("py38-none-manylinux1_x86_64", None, "3.10 3.13"),
        ("cp37-cp37m-manylinux1_x86_64", None, "3.7"),
        ("cp310-none-manylinux1_x86_64", None, "3.10"),
        ("cp39-abi3-manylinux_2_17_x86_64", None, "3.10 3.13"),
        ("cp313-cp313t-manylinux_2_28_x86_64", None, ""),
        ("pp310-pypy310_pp73-manylinux_2_17_x86_64", None, ""),
    ],
)
def test_fits(tag, requires, pythons):
    file = DistributionPackage(f"lib-1.0-{tag}.whl", "", "lib", "1.0", "wheel", {}, requires, None)
    link = WheelLink(file, Version("1.0"), "")
    assert " ".join(filter(link.fits, ["3.7", "3.10", "3.13"])) == pythons
