"""The rules for machine code, PTX and drivers, and the `check` command."""

import io

import pytest

from repromatrix.hardware import gpus
from repromatrix.predict.rules import Hardware, predict_wheel
from repromatrix.predict.wheels import scan
from support.binaries import LINUX, elf, library, torch_files, write_wheel
from support.gpu_host import T4
from support.index import wheel


def verdict(files, gpu, driver=None, name="ext", version="1.0"):
    filename, data = wheel(name, version, (), files, LINUX)
    return predict_wheel(
        scan(io.BytesIO(data), filename), Hardware(gpu, gpus.capability_of(gpu), driver)
    )


@pytest.mark.parametrize(
    ("listing", "cuda", "gpu", "driver", "outcome"),
    [
        ("sm_70", "110", "T4", None, "compatible"),
        ("sm_75", "110", "V100", None, "kernel-mismatch"),
        ("sm_80", "118", "H100", None, "kernel-mismatch"),
        ("sm_100a", "129", "B200", None, "compatible"),
        ("sm_100a", "129", "B300", None, "kernel-mismatch"),
        ("sm_100f", "129", "B300", None, "compatible"),
        ("compute_100f:8.8", "129", "RTX 5090", None, "kernel-mismatch"),
        ("compute_90a:8.0", "120", "B200", None, "kernel-mismatch"),
        ("sm_87", "118", "L4", None, "kernel-mismatch"),
        ("sm_80", "118", "sm_87", None, "unknown"),
        ("sm_70 lto_80", "118", "A100", None, "unknown"),
        ("sm_70 compute_70:6.4", "101", "A100", "450", "jit"),
        ("sm_70 compute_70:6.4", "101", "P100", None, "kernel-mismatch"),
        ("sm_70 compute_70:8.4", "124", "A100", "535", "driver-mismatch"),
        ("sm_80 compute_70:8.4", "124", "A100", "535", "compatible"),
        ("compute_70:8.4", "124", "A100", "550", "jit"),
        ("compute_70:12.0", "124", "A100", "550", "unknown"),
        ("sm_60", "102", "P100", "440.33", "compatible"),
        ("sm_60", "102", "P100", "418", "driver-mismatch"),
        ("sm_60", "118", "P100", "450.80.02", "compatible"),
        ("sm_60", "118", "P100", "450.51.05", "driver-mismatch"),
        ("sm_60", "121", "P100", "525", "compatible"),
        ("sm_60", "121", "P100", "<500", "driver-mismatch"),
        ("sm_60", "121", "P100", ">=470", "compatible"),
        ("sm_37", "121", "K80", None, "driver-mismatch"),
        ("sm_90", "118", "H100", "470", "driver-mismatch"),
        ("sm_90", "190", "H100", "580", "unknown"),
    ],
)
def test_rules(listing, cuda, gpu, driver, outcome):
    found = verdict({"k.so": library(listing)}, gpu, driver, version=f"1.0+cu{cuda}")
    assert found.outcome == outcome, found.reason


def test_libraries_that_are_linked_in_do_not_decide_the_prediction():
    files = {"k.so": library(*["sm_80 sm_90"] * 10, "sm_80 compute_90:8.4")}
    assert verdict(files, "RTX 5090").outcome == "kernel-mismatch"


def test_nvidias_own_wheels_have_a_container_for_each_architecture():
    files = {"k.so": library("sm_70", "sm_70", "sm_70", "sm_80")}
    assert verdict(files, "A100", name="nvidia-cublas-cu12").outcome == "compatible"


def test_two_close_sets_that_disagree_are_both_named():
    files = {"k.so": library(*["sm_70"] * 5, *["sm_70 sm_80"] * 4)}
    assert verdict(files, "V100").outcome == "compatible"
    split = verdict(files, "A100")
    assert split.outcome == "unknown"
    assert all(words in split.reason for words in ("disagree", "in 5", "in 4"))


def test_a_library_with_nothing_for_the_gpu_is_named():
    found = verdict({"a/main.so": library(*["sm_75"] * 9), "a/linalg.so": library("sm_80")}, "T4")
    assert found.outcome == "compatible"
    assert "nothing in linalg.so" in found.reason


@pytest.mark.parametrize(
    ("name", "files", "outcome"),
    [
        ("ext", {"k.so": elf({}, ["libm.so.6"])}, "cpu-only"),
        ("ext", {"k.so": elf({}, ["libcudart.so.12"])}, "unknown"),
        ("ext", {"k.cubin": b"x"}, "unknown"),
        ("ext", {"k.pyd": b"MZ"}, "unknown"),
        ("triton", {"k.so": elf({})}, "unknown"),
        ("torch", {"torch/version.py": "cuda = None"}, "cpu-only"),
    ],
)
def test_finding_no_code_is_not_always_a_cpu_build(name, files, outcome):
    assert verdict(files, "T4", name=name).outcome == outcome


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("NVIDIA A100-SXM4-80GB", 80),
        ("NVIDIA A10", 86),
        ("Tesla P100-PCIE-16GB", 60),
        ("NVIDIA GeForce RTX 5060 Ti", 120),
        ("NVIDIA GeForce RTX 3050 Ti Laptop GPU", 86),
        ("NVIDIA RTX 4000 Ada Generation", 89),
        ("Quadro RTX 4000", 75),
        ("NVIDIA RTX A4500", 86),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120),
        ("gtx1660", 75),
        ("8.6", 86),
        ("Radeon RX 7900", None),
    ],
)
def test_gpu_names(name, capability):
    assert gpus.capability_of(name) == capability


@pytest.fixture
def check(project, tmp_path):
    project.env["REPROMATRIX_CACHE"] = str(tmp_path)
    return lambda *arguments, status=0: project.json("check", *arguments, status=status)


def test_a_wheel_file_against_models_capabilities_and_instances(project, check):
    files = {"mxnet/libmxnet.so": library("sm_50 sm_70 sm_80")}
    path = write_wheel(project.folder, "mxnet-cu110", "1.8.0", files)
    asked = ["--gpu", "Tesla K80", "--gpu", "sm_75", "--gpu", "ml.p4d.24xlarge", "--driver", "460"]
    first, *others = check(path.name, *asked)["results"]
    assert first | {"reason": ""} == {
        "wheel": path.name,
        "version": "1.8.0",
        "cuda": "11.0",
        "sass": ["50", "70", "80"],
        "ptx": [],
        "gpu": "Tesla K80",
        "driver": "460",
        "arch": "x86_64",
        "outcome": "kernel-mismatch",
        "reason": "",
    }
    assert "sm_37" in first["reason"]
    assert [result["outcome"] for result in others] == ["compatible", "compatible"]
    assert "kernel-mismatch" in project.cli("check", path, "--gpu", "h100", status=1).stdout


def test_the_default_is_this_host_and_else_a_grid(project, check, gpu_host):
    path = write_wheel(project.folder, "ext", "1.0", {"k.so": library("sm_70")})
    assert [result["gpu"] for result in check(path)["results"]] == gpus.common_models()
    assert "H100" not in [result["gpu"] for result in check(path, "--driver", "470")["results"]]
    gpu_host(T4)
    assert [(r["gpu"], r["driver"]) for r in check(path)["results"]] == [("Tesla T4", "535.104.05")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["torn-1.0-py3-none-any.whl"], "torn-1.0-py3-none-any.whl is damaged"),
        (["gone.whl"], "gone.whl: No such file"),
        (["pip 1.0"], "Write it as torch==2.5.1"),
        (["nothing"], "no project 'nothing'"),
        (["pip==7"], "The newest there are: 1.0"),
        (["pip", "--gpu", "H1000"], "Did you mean 'H100'?"),
        (["pip", "--driver", "12.2"], "Driver Version"),
        (["pip", "--python", "311"], "write it as 3.11"),
    ],
)
def test_mistakes(project, index, arguments, message):
    (project.folder / "torn-1.0-py3-none-any.whl").write_bytes(wheel("torn", "1.0")[1][:-30])
    assert message in project.cli("check", *arguments, status=2).stderr


def test_an_index_that_is_down_is_no_verdict(project, index):
    index.status = 503
    assert "index failed" in project.cli("check", "torch", status=3).stderr


@pytest.fixture
def large_torch(index):
    files = torch_files("12.4", "sm_70 sm_80 compute_80", "sm_70", ballast=4 << 20)
    index.add("torch", "2.5.1", files=files, tag=LINUX)
    return max(map(len, index.files.values()))


def test_torch_is_read_by_ranges_and_only_once(index, check, large_torch):
    (result,) = check("torch==2.5.1", "--gpu", "T4")["results"]
    assert (result["cuda"], result["sass"], result["ptx"]) == ("12.4", ["70", "80"], ["80"])
    assert index.bytes_served < large_torch / 20
    index.files.clear()
    assert check("torch==2.5.1", "--gpu", "T4")["results"] == [result]


@pytest.mark.parametrize("how", ["deep", "no ranges"])
def test_torch_is_scanned_whole(index, check, large_torch, how):
    index.ranges = how != "no ranges"
    options = ["--deep"] if how == "deep" else []
    assert check("torch==2.5.1", "--gpu", "T4", *options)["results"][0]["sass"] == ["70"]
    assert index.bytes_served >= large_torch


def test_a_download_with_another_hash_is_refused(project, index, check):
    index.add("ext", "1.0", files={"k.so": library("sm_70")}, tag=LINUX)
    index.files[f"ext-1.0-{LINUX}.whl"] = wheel("ext", "1.0", tag=LINUX)[1]
    assert "another hash" in project.cli("check", "ext==1.0", status=3).stderr


def test_a_build_on_pytorchs_own_index(project, index, check):
    files = torch_files("11.8", "sm_37 sm_60")
    index.add("torch", "2.5.1+cu118", files=files, tag=LINUX, section="whl/cu118")
    project.env["REPROMATRIX_TORCH_INDEX"] = f"{index.root}/whl"
    assert check("torch==2.5.1+cu118", "--gpu", "K80")["results"][0]["cuda"] == "11.8"


def test_each_gpu_gets_the_wheel_of_its_usual_host(project, index, check):
    on_arm = LINUX.replace("x86_64", "aarch64")
    index.add("torch", "2.2.2", files=torch_files("12.1", "sm_80 sm_90"), tag=LINUX)
    index.add("torch", "2.2.2", files={"torch/version.py": "cuda = None"}, tag=on_arm)
    index.add("ext", "1.0", files={"k.so": library("sm_90")}, tag=LINUX)
    path = write_wheel(project.folder, "own", "1.0", {"k.so": library("sm_90")})

    def outcomes(*arguments, status=0):
        found = check("torch==2.2.2", "ext==1.0", path, *arguments, status=status)["results"]
        return [result["outcome"] for result in found]

    assert outcomes("--gpu", "GH200", status=1) == ["cpu-only", "unknown", "unknown"]
    assert outcomes("--gpu", "GH200", "--arch", "x86_64") == ["compatible"] * 3


def test_an_extension_is_not_compatible_where_the_torch_that_it_pins_is_not(index, check):
    index.add("torch", "2.7.0", files=torch_files("12.6", "sm_70 sm_90"), tag=LINUX)
    index.add("ext", "1.0", ["torch (==2.7.0)"], files={"k.so": library("sm_90 sm_120")}, tag=LINUX)
    old, new = check("ext==1.0", "--gpu", "H100,RTX 5090")["results"]
    assert (old["outcome"], new["outcome"]) == ("compatible", "unknown")
    assert "another build of torch==2.7.0" in new["reason"]


@pytest.fixture
def releases(index):
    for version, cuda, declared, python in [
        ("1.7.0", "10.2", "sm_37 sm_60", "cp38"),
        ("1.8.0", "10.2", "sm_37 sm_60", "cp38"),
        ("2.0.0", "11.7", "sm_37 sm_60 sm_80", "cp310"),
        ("2.0.1", "11.7", "sm_37 sm_60 sm_80", "cp310"),
        ("2.5.1", "12.4", "sm_60 sm_90", "cp310"),
        ("2.9.0", "12.8", "sm_75 sm_90", "cp310"),
        ("3.0.0rc1", "11.7", "sm_60 sm_90", "cp310"),
    ]:
        tag = f"{python}-{python}-manylinux1_x86_64"
        index.add("torch", version, files=torch_files(cuda, declared), tag=tag)


@pytest.mark.parametrize(
    ("arguments", "newest"),
    [
        (["torch", "--gpu", "P100", "--driver", "470"], "2.0.1"),
        (["torch", "--gpu", "P100"], "2.5.1"),
        (["torch<2.0.1", "--gpu", "P100"], "2.0.0"),
        (["torch", "--gpu", "P100", "--python", "3.8"], "1.8.0"),
    ],
)
def test_a_range_gives_its_newest_compatible_release(project, check, releases, arguments, newest):
    found = check(*arguments)
    assert [r["version"] for r in found["results"] if r["outcome"] == "compatible"] == [newest]
    assert found["newest"][0]["version"] == newest
    assert f"torch {newest}" in project.cli("check", *arguments).stdout


def test_a_search_says_where_it_stopped(project, check, releases):
    assert check("torch", "--gpu", "B200", status=1)["newest"][0]["version"] is None
    said = project.cli("check", "torch", "--gpu", "B200", status=1).stdout
    assert "before 2.0.1 were not read" in said


def test_a_page_of_every_minor(project, check, releases):
    asked = ["torch>=1.8", "--every=minor", "--gpu=K80,H100", "--driver=470", "--driver=580"]
    page = project.cli("check", *asked, "--format=markdown").stdout
    old, new, _ = page.split("\n## ")[1:]
    assert "| torch 2.0.1 | **compatible** |\n| torch 1.8.0 |" in old
    assert "| torch 2.0.1 | kernel-mismatch |" in new
    assert "K80" not in new
