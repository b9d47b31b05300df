"""What a matrix file expands to."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repromatrix.errors import UsageError
from repromatrix.hardware import gpus
from repromatrix.matrix.where import select
from repromatrix.util.units import parse_duration, parse_size
from repromatrix.util.versions import satisfies
from support.matrices import FULL, load


def axes(matrix, *where):
    return [matrix.plan.axes(cell) | {"on": cell.target} for cell in select(matrix, where)]


def test_axes_multiply_less_exclusions_plus_inclusions(tmp_path):
    plan = load(tmp_path, FULL).plan
    assert len(plan.variants) == 4 * 3 - 2 + 1
    # Four CPU builds on one target and seven CUDA builds on two, each with two params.
    assert len(plan.cells) == (4 * 1 + 7 * 2) * 2
    assert len({cell.id for cell in plan.cells}) == len(plan.cells)


def test_an_inclusion_is_the_first_variant_with_packages_merged_by_name(tmp_path):
    (cell,) = axes(load(tmp_path, FULL), "numpy=1.24", "hybridize=true")
    assert cell == {
        "gluonts": "0.8.1",
        "mxnet": "1.9.1",
        "setuptools": "any",
        "numpy": "1.24.4",
        "python": "3.8",
        "cuda": "none",
        "as_of": "2023-07-01",
        "hybridize": "true",
        "on": "cpu",
    }


@pytest.mark.parametrize(
    ("where", "cells"),
    [
        (["gpu=none"], 8),
        (["gpu=any"], 28),
        (["gpu=tesla t4"], 14),
        (["gpu=sm_75"], 14),
        (["driver=535"], 14),
        (["driver=>=500"], 14),
        (["mxnet=1.7"], 6),
        (["MXNet=<1.8"], 6),
        (["mxnet<1.8"], 6),
        (["mxnet=1.7,1.8", "cuda=none"], 4),
        (["mxnet=1.7", "mxnet=1.8", "cuda=none"], 4),
        (["cuda=>=11"], 16),
        (["as_of=>2023-01-01"], 2),
        (["hybridize=False", "target=here"], 7),
    ],
)
def test_where(tmp_path, where, cells):
    assert len(axes(load(tmp_path, FULL), *where)) == cells


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("mxnte=1.7", "Did you mean 'mxnet'?"),
        ("case=mqcn", "Did you mean 'mqcnn'?"),
        ("mxnet=2", "Its values are: 1.7.0, 1.8.0, 1.9.1"),
        ("mxnet", "KEY=VALUE"),
        ("id=mqcnn", "matches 36 cell ids"),
    ],
)
def test_a_where_that_picks_nothing_says_why(tmp_path, where, message):
    with pytest.raises(UsageError) as error:
        select(load(tmp_path, FULL), [where])
    assert message in str(error.value)


def test_versions_are_text_as_typed_and_params_have_types(tmp_path):
    plan = load(
        tmp_path,
        """
        stacks: {s: {python: 3.10, packages: {a: 1.10}}}
        targets: {g: {gpu: T4, driver: 535.10}}
        cases: {c: {run: c.py, params: {x: [1, 1e-5, "1", true, fp16]}, tolerance: 1e-5}}
        """,
    ).plan
    assert plan.axes(plan.cells[0]) == {"python": "3.10", "a": "1.10", "x": "1"}
    assert plan.targets["g"].driver == "535.10"
    assert repr([cell.params["x"].value for cell in plan.cells]) == "[1, 1e-05, '1', True, 'fp16']"
    assert plan.cases["c"].tolerance == 1e-5


@given(versions=st.permutations(["1", "2", "3"]), targets=st.permutations(["a: {}", "b: {}"]))
def test_ids_survive_reordering_and_additions(tmp_path_factory, versions, targets):
    def ids(packages, targets):
        text = f"stacks: {{s: {{packages: {{{packages}}}}}}}\ntargets: {{{targets}}}\n"
        plan = load(tmp_path_factory.mktemp("m"), text + "cases: {c: {run: c.py}}").plan
        return {cell.id: (plan.axes(cell), cell.target) for cell in plan.cells}

    before = ids("p: [1, 2], q: 5", "a: {}")
    after = ids(f"Q: 5, p: [{', '.join(versions)}]", ", ".join(targets))
    assert {cell: after[cell] for cell in before} == before


def test_without_targets_there_is_the_cpu_and_one_for_each_gpu_model(tmp_path):
    text = "stacks: {s: {}}\ncases: {c: {run: c.py}}"
    plan = load(tmp_path, text, gpus=["Tesla T4", "NVIDIA H100 80GB HBM3"]).plan
    assert [cell.target for cell in plan.cells] == ["cpu", "t4", "h100-80gb-hbm3"]


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ('{every: minor, in: ">=1.1"}', ["1.1.1", "2.0.1"]),
        ('{every: release, in: "<3"}', ["1.0.0", "1.1.0", "1.1.1", "==2.0", "2.0.1"]),
    ],
)
def test_an_axis_read_from_the_index(tmp_path, axis, expected):
    releases = ["1.0.0", "1.1.0", "1.1.1", "1.1.1.post1", "2.0", "2.0.1", "2.1rc1"]
    text = f"stacks: {{s: {{packages: {{p: {axis}}}}}}}\ncases: {{c: {{run: c.py}}}}"
    assert [cell["p"] for cell in axes(load(tmp_path, text, releases=releases))] == expected


def reference_of(matrix, *where):
    (cell,) = select(matrix, where)
    return axes(matrix, f"id={cell.reference}")[0] if cell.reference else None


def test_the_default_reference_is_the_first_cell_with_the_same_params(tmp_path):
    cell = ("mxnet=1.9", "cuda=11.2", "target=here", "hybridize=false")
    found = reference_of(load(tmp_path, FULL), *cell)
    assert (found["mxnet"], found["on"], found["hybridize"]) == ("1.7.0", "cpu", "false")


def test_a_cpu_reference_is_the_cpu_build_of_the_same_packages(tmp_path):
    matrix = load(tmp_path, FULL + "    reference: {target: cpu}\n")
    found = reference_of(matrix, "mxnet=1.8", "cuda=11.2", "target=here", "hybridize=false")
    assert (found["mxnet"], found["cuda"], found["on"]) == ("1.8.0", "none", "cpu")


def test_a_reference_that_the_matrix_lacks_is_not_substituted(tmp_path):
    matrix = load(tmp_path, FULL + "    reference: {mxnet: 1.7.0}\n")
    assert reference_of(matrix, "mxnet=1.8", "cuda=11.2", "target=here", "hybridize=true") is None


def test_a_reference_prefers_the_exact_version_to_a_longer_one(tmp_path):
    text = (
        "stacks: {s: {packages: {p: [2.1.3, 2.1]}}}\ncases: {c: {run: c.py, reference: {p: 2.1}}}"
    )
    longer, exact = load(tmp_path, text).plan.cells
    assert longer.reference == exact.reference == exact.id


def test_a_reference_in_another_stack_is_its_nearest_cell_with_the_same_params(tmp_path):
    text = """
        stacks: {old: {python: [3.9, 3.10]}, new: {python: 3.10, packages: {p: 2}}}
        cases:
          c:
            run: c.py
            params: {n: [1, 2, 3]}
            reference: {stack: old}
            exclude: {stack: old, n: 3}
    """
    matrix = load(tmp_path, text)
    assert reference_of(matrix, "stack=new", "n=2") == {"python": "3.10", "n": "2", "on": "cpu"}
    assert reference_of(matrix, "stack=new", "n=3") is None


def test_an_inclusion_replaces_lists_and_can_move_a_package_to_conda(tmp_path):
    text = """
        stacks:
          s: {packages: {p: 1}, groups: [b, a], include: [{conda: {p: 2}}, {groups: []}]}
        cases: {c: {run: c.py}}
    """
    variants = load(tmp_path, text).plan.variants.values()
    assert [(list(v.packages), list(v.conda), v.groups) for v in variants] == [
        (["p"], [], ("a", "b")),
        ([], ["p"], ("a", "b")),
        (["p"], [], ()),
    ]


@pytest.mark.parametrize(
    ("typed", "command"),
    [
        ("run: c.py", "python c.py"),
        ("run: [c.py, -v]", "python c.py -v"),
        ("run: [-m, c]", "python -m c"),
        ("run: [python3, c.py]", "python c.py"),
        ("run: [bash, x]", "bash x"),
        ("pytest: c.py::test_a", "python -m pytest c.py::test_a"),
        ("pytest: [-k, a]", "python -m pytest -k a"),
    ],
)
def test_the_command_of_a_case(tmp_path, typed, command):
    plan = load(tmp_path, f"stacks: {{s: {{}}}}\ncases:\n  c:\n    {typed}").plan
    assert plan.cases["c"].command == tuple(command.split())


@pytest.mark.parametrize(("wanted", "kept"), [(">=8,<16", ["8", "1e1"]), ("10", ["1e1"])])
def test_a_param_is_selected_as_a_number(tmp_path, wanted, kept):
    text = "stacks: {s: {}}\ncases: {c: {run: c.py, params: {n: [8, 1e1, 16, big, [1, {a: ~}]]}}}"
    assert [cell["n"] for cell in axes(load(tmp_path, text), f"n={wanted}")] == kept


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace(": ", ":\xa0").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, save):
    assert load(tmp_path, save(FULL)).plan == load(tmp_path, FULL).plan


@pytest.mark.parametrize(
    ("word", "encoding"), [("café", "cp1252"), ("Привет", "cp1251"), ("こんにちは", "shift_jis")]
)
def test_a_legacy_encoding_is_refused_by_name_and_never_garbled(tmp_path, word, encoding):
    text = f"stacks: {{s: {{}}}}\ncases: {{c: {{run: c.py, params: {{text: {word}}}}}}}\n"
    assert load(tmp_path, text.encode()).plan.cells[0].params["text"].value == word
    with pytest.raises(UsageError, match=r"matrix.yaml:2: this file's encoding is not UTF-8"):
        load(tmp_path, text.encode(encoding))


def test_anchors_and_merges(tmp_path):
    text = """
        stacks:
          a: &base {python: 3.9, packages: {p: 1}}
          b: {<<: *base, python: 3.12}
        cases: {c: {run: c.py}}
    """
    assert [(c["python"], c["p"]) for c in axes(load(tmp_path, text))] == [
        ("3.9", "1"),
        ("3.12", "1"),
    ]


@pytest.mark.parametrize(
    ("actual", "wanted", "expected"),
    [
        ("2.1.5", "2.1", True),
        ("2.10.0", "2.1", False),
        ("1.6.0.post0", "1.6.0", True),
        ("2.1.5", "==2.1", False),
        ("535.104.05", "535", True),
        ("535.104.05", "535.10", False),
        ("2.5.1+cpu", "2.5.1", True),
        ("none", ">=11", False),
    ],
)
def test_a_bare_version_is_a_prefix(actual, wanted, expected):
    assert satisfies(actual, wanted) is expected


@pytest.mark.parametrize(
    ("wanted", "name", "expected"),
    [
        ("t4", "Tesla T4", True),
        ("A100", "NVIDIA A100-SXM4-80GB", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("A10", "NVIDIA A10G", False),
        ("RTX 2080", "GeForce RTX 2080 Ti", False),
        ("rtx2080ti", "NVIDIA GeForce RTX 2080 Ti", True),
        ("sm_90", "NVIDIA H100 PCIe", True),
        ("any", None, False),
    ],
)
def test_gpu_names(wanted, name, expected):
    assert gpus.matches(wanted, name) is expected


def test_units():
    assert [parse_duration(t) for t in ("90", "5m", "1h30m", "0.5 s")] == [90, 300, 5400, 0.5]
    assert [parse_size(t) for t in ("4GiB", "4G", "500 MB")] == [4 << 30, 4 << 30, 500_000_000]
