"""Wheels whose most common GPU code does not tell the whole story."""

import io

import pytest

from repromatrix.hardware import gpus
from repromatrix.predict.rules import Hardware, predict_wheel
from repromatrix.predict.wheels import scan
from support.binaries import LINUX, container, elf, library
from support.index import wheel


def predict(files, gpu, driver=None, cuda=None, name="ext", version="1.0"):
    filename, data = wheel(name, version, (), files, LINUX)
    hardware = Hardware(gpu, gpus.capability_of(gpu), driver)
    return predict_wheel(scan(io.BytesIO(data), filename), hardware, cuda)


FOR_EACH_CUDA = {
    "ext/libext_cuda118.so": library("sm_60 sm_80"),
    "ext/libext_cuda124.so": library("sm_60 sm_80"),
    "ext/libext_cuda128.so": library("sm_80 sm_120"),
}


@pytest.mark.parametrize(
    ("gpu", "driver", "cuda", "outcome", "words"),
    [
        ("RTX 5090", None, None, "compatible", "built for CUDA 12.8:"),
        ("P100", None, None, "compatible", "built for CUDA 11.8 to 12.4:"),
        ("A100", "470", None, "compatible", "built for CUDA 11.8:"),
        ("RTX 5090", None, "12.4", "kernel-mismatch", "its library for CUDA 12.4"),
        ("A100", None, "12.6", "unknown", "and not 12.6"),
        ("H100", None, None, "kernel-mismatch", "sm_90"),
    ],
)
def test_one_library_for_each_cuda(gpu, driver, cuda, outcome, words):
    found = predict(FOR_EACH_CUDA, gpu, driver, cuda)
    assert found.outcome == outcome
    assert words in found.reason


def test_two_libraries_for_one_cuda_that_disagree():
    files = {**FOR_EACH_CUDA, "ext/libext_cuda128_old.so": library("sm_60 sm_80 sm_120")}
    assert predict(files, "P100", cuda="12.8").outcome == "unknown"
    assert predict(files, "A100", cuda="12.8").outcome == "compatible"


def test_a_package_that_falls_back_takes_the_nearest_older_library():
    found = predict(FOR_EACH_CUDA, "P100", cuda="12.6", name="bitsandbytes", version="0.50.0")
    assert found.outcome == "compatible"
    assert "its library for CUDA 12.4" in found.reason


WITH_EXTRAS = {
    "ext/core.so": library(*["sm_75 sm_80 sm_90"] * 3, *["sm_90a"] * 4),
    "ext/attention.so": library(*["sm_80 compute_80:8.7"] * 20),
}


def test_optional_kernels_that_outnumber_the_rest_do_not_speak_for_the_wheel():
    found = predict(WITH_EXTRAS, "T4")
    assert found.outcome == "compatible"
    assert "nothing in attention.so" in found.reason


def test_nor_does_a_small_helper_or_a_bundled_library_that_covers_more_gpus():
    files = {
        "ext/core.so": library(*["sm_80"] * 30),
        "ext/helper.so": library("sm_70 sm_80"),
        "ext.libs/libcublas-1a2b.so.12": library(*["sm_70 sm_80"] * 90),
    }
    assert predict(files, "V100").outcome == "kernel-mismatch"


def test_a_side_library_whose_ptx_is_too_new_for_the_driver():
    assert predict(WITH_EXTRAS, "H100", "570").outcome == "compatible"
    assert predict(WITH_EXTRAS, "A100", "550").outcome == "compatible"
    found = predict(WITH_EXTRAS, "H100", "550")
    assert found.outcome == "unknown"
    assert "attention.so" in found.reason
    assert "PTX needs driver 570.26" in found.reason


@pytest.mark.parametrize(
    ("containers", "needed", "driver", "outcome"),
    [
        (2, ["libnvrtc.so.11.2"], "460", "unknown"),
        (2, ["libnvrtc.so.11.2"], "470", "compatible"),
        (2, [], "460", "compatible"),
        (200, ["libnvrtc.so.11.2"], "460", "compatible"),
    ],
)
def test_compiling_at_run_time_needs_the_cudas_own_driver(containers, needed, driver, outcome):
    files = {"k.so": library(*["sm_75"] * containers, needed=needed)}
    assert predict(files, "T4", driver, version="1.0+cu114").outcome == outcome


@pytest.mark.parametrize(
    ("name", "gpu", "cuda", "outcome"),
    [
        ("cupy-cuda11x", "RTX 5090", None, "kernel-mismatch"),
        ("cupy-cuda12x", "RTX 5090", None, "unknown"),
        ("cupy-cuda12x", "RTX 5090", "12.6", "kernel-mismatch"),
        ("cupy-cuda12x", "RTX 5090", "12.8", "compatible"),
        ("cupy-cuda12x", "A100", None, "compatible"),
        ("cupy-cuda102", "A100", None, "compatible"),
    ],
)
def test_compiling_at_run_time_needs_a_cuda_that_knows_the_gpu(name, gpu, cuda, outcome):
    files = {"k.so": library("sm_80 sm_120"), "nvrtc.so": elf({})}
    assert predict(files, gpu, cuda=cuda, name=name).outcome == outcome


@pytest.mark.parametrize(
    ("listing", "name", "outcome"),
    [
        ("sm_80 sm_90a compute_80:8.7", "ext", "kernel-mismatch"),
        ("sm_80 sm_90a compute_90:8.7", "ext", "jit"),
        ("sm_80 sm_90 compute_80:8.7", "ext", "jit"),
        ("sm_80 sm_90a compute_80:8.7", "xformers", "jit"),
    ],
)
def test_newest_kernels_that_have_no_ptx(listing, name, outcome):
    assert predict({"k.so": library(listing)}, "RTX 5090", name=name).outcome == outcome


@pytest.mark.parametrize(
    ("target", "times", "gpu", "outcome"),
    [
        ("sm_90a", 3, "RTX 5090", "kernel-mismatch"),
        ("sm_90a", 3, "H100", "compatible"),
        ("sm_90", 3, "RTX 5090", "jit"),
        ("sm_90a", 1, "RTX 5090", "jit"),
    ],
)
def test_embedded_kernels_count_by_the_target_in_their_ptx(target, times, gpu, outcome):
    embedded = container("sm_70 sm_80 compute_90:8.5", f".target {target}\n".encode())
    decoy = embedded[:8] + b"\xff" * 20
    sections = {
        ".nv_fatbin": container("sm_80 sm_90 compute_90:8.3") * 2,
        ".rodata": b"text" + decoy + embedded * times,
    }
    assert predict({"k.so": elf(sections)}, gpu).outcome == outcome
