"""What keeps packages from going together, read from their libraries."""

import io
import zipfile

import pytest

from repromatrix.predict.wheels import WheelContents, named
from repromatrix.tools.check.conflicts import binary_conflicts, declared_conflicts, member_in
from repromatrix.tools.check.package_set import SetJudge
from support.binaries import LINUX, container, elf, extension, library, torch_exporting
from support.index import wheel

OLD_ABI = "_ZN3c104warnERKSs"
NEW_ABI = "_ZN3c104warnERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
EMPTY, ZEROS = "_ZN2at5emptyEv", "_ZN2at5zerosEv"


def member(name, version, files=None, requires=()):
    filename, data = wheel(name, version, requires, files, LINUX)
    contents = WheelContents(zipfile.ZipFile(io.BytesIO(data)))
    return member_in(contents, named(filename), contents.requirements())


def conflicts(*members):
    return list(binary_conflicts({each.name: each for each in members}))


TORCH = member("torch", "2.5.1", torch_exporting("12.4", [OLD_ABI, EMPTY]))


def test_an_extension_for_another_torch_is_named_with_a_symbol():
    (found,) = conflicts(TORCH, member("attn", "1.0", {"attn.so": extension([EMPTY, ZEROS])}))
    assert (found.culprit, found.other) == ("attn", "torch")
    assert "another torch" in found.reason
    assert ZEROS in found.reason


def test_an_extension_for_the_other_cxx_abi():
    (found,) = conflicts(TORCH, member("attn", "1.0", {"attn.so": extension([NEW_ABI])}))
    assert "other C++ ABI" in found.reason
    assert "_GLIBCXX_USE_CXX11_ABI=0" in found.advice


def test_weak_symbols_its_own_and_those_of_other_libraries_are_not_missing():
    files = {
        "a.so": elf({}, imports=[EMPTY, ZEROS, "PyList_New"], weak=["_ZN2at4onesEv"]),
        "b.so": elf({}, defines=[ZEROS]),
    }
    assert conflicts(TORCH, member("attn", "1.0", files)) == []


def test_only_a_package_that_it_requires_can_stand_in_for_torch():
    other = member("other", "1.0", {"other.so": elf({}, defines=[ZEROS])})
    files = {"attn.so": extension([ZEROS])}
    assert conflicts(TORCH, other, member("attn", "1.0", files, ["other"])) == []
    assert conflicts(TORCH, other, member("attn", "1.0", files))


@pytest.mark.parametrize(
    ("name", "label", "disagrees"),
    [
        ("torchvision", "cu118", True),
        ("torchvision", "cu121", False),
        ("torchaudio", "cu121", True),
        ("torchaudio", "cu124", False),
    ],
)
def test_a_companion_for_another_cuda(name, label, disagrees):
    files = {f"{name}/version.py": f"__version__ = '2.0+{label}'", "k.so": extension([EMPTY])}
    found = conflicts(TORCH, member(name, "2.0", files))
    assert ["and torch 2.5.1 for CUDA 12.4" in each.reason for each in found] == [True] * disagrees


def test_a_cuda_extension_beside_a_cpu_build():
    torch = member("torch", "2.5.1+cpu", torch_exporting(None, [EMPTY]))
    files = {"k.so": extension(["_ZN3c104cuda6streamEv"], needed=["libcudart.so.12"])}
    (found,) = conflicts(torch, member("attn", "1.0", files))
    assert found.reason == "attn 1.0 is built for CUDA 12, and torch 2.5.1+cpu for the CPU."


def test_no_library_for_torchs_cuda():
    files = {f"q/libq_cuda{tag}.so": library("sm_80") for tag in (118, 121)}
    (found,) = conflicts(TORCH, member("quant", "1.0", files))
    assert "libraries for CUDA 11.8, 12.1" in found.reason


def test_a_library_for_another_cuda_needs_its_runtime_from_somewhere():
    files = {"cupy/k.so": library("sm_80", needed=["libcudart.so.11.0"])}
    cupy = member("cupy-cuda11x", "13.0", files)
    (found,) = conflicts(TORCH, cupy)
    assert found.advice == "Install cupy-cuda12x in place of cupy-cuda11x."
    assert conflicts(TORCH, cupy, member("nvidia-cuda-runtime-cu11", "11.8.89")) == []
    assert conflicts(TORCH, member("own", "1.0", {**files, "libcudart.so.11.0": elf({})})) == []


def test_a_cudnn_that_is_opened_at_run_time():
    opens = elf({".nv_fatbin": container("sm_80"), ".rodata": b"\0libcudnn.so.8\0"})
    speech = member("speech", "1.0", {"k.so": opens})
    (found,) = conflicts(speech, member("nvidia-cudnn-cu12", "9.1.0"))
    assert found.advice == "Install a build of speech for cuDNN 9."
    assert conflicts(speech, member("nvidia-cudnn-cu12", "8.9.2")) == []


@pytest.mark.parametrize(
    ("also", "numpy", "culprits"),
    [
        (b"", "2.1.0", ["numpy"]),
        (b"", "1.26.4", []),
        (b"numpy._core._multiarray_umath\0", "2.1.0", []),
    ],
)
def test_a_module_for_numpy_1(also, numpy, culprits):
    files = {"k.so": elf({".rodata": b"numpy.core._multiarray_umath\0" + also})}
    found = conflicts(member("ext", "1.0", files), member("numpy", numpy))
    assert [each.culprit for each in found] == culprits


def test_two_builds_of_one_framework():
    (found,) = conflicts(member("cupy-cuda11x", "13.0"), member("cupy-cuda12x", "13.0"))
    assert "overwrite" in found.reason


def test_declared_requirements_follow_markers_and_ignore_a_builds_label():
    requires = [
        "Torch==2.5.1",
        "absent",
        "old; python_version<'3.9'",
        "dev; extra=='dev'",
        "not valid",
    ]
    members = {"app": member("app", "1.0", None, requires), "torch": member("torch", "2.5.1+cu118")}
    found = declared_conflicts(members, {"python_version": "3.11"})
    assert [each.advice for each in found] == ["Install 'absent'."]


@pytest.mark.parametrize(
    ("name", "outcome"), [("nvidia-ml-py", "cpu-only"), ("nvidia-cublas-cu12", "unknown")]
)
def test_a_package_that_only_watches_gpus_is_no_sign_of_cuda(name, outcome):
    members = {name: member(name, "12.0")}
    assert SetJudge([], True, print).verdict(members, [], resolver=None).outcome == outcome
