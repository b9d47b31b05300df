"""Reading GPU code out of libraries and wheels."""

import contextlib
import io
import json
import random
import runpy
import tracemalloc
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repromatrix.predict.elf import DamagedError, open_elf
from repromatrix.predict.rules import Hardware, predict_wheel
from repromatrix.predict.wheels import DeflatedReader, PlainReader, scan
from support.binaries import LINUX, container, elf, library, torch_files
from support.index import wheel
from support.project import REPOSITORY


def read(data):
    found = open_elf(PlainReader(io.BytesIO(data), len(data)))
    return found and found.registered_containers()


def scanned(files, name="ext", version="1.0", requires=()):
    filename, data = wheel(name, version, requires, files, LINUX)
    return scan(io.BytesIO(data), filename)


def test_only_the_fatbin_section_counts_whatever_pads_it():
    ours = container("sm_70") + bytes(24) + container("") + container("sm_70") + bytes(5000)
    decoy = container("sm_90")
    found = read(elf({".rodata": decoy, ".nv_fatbin": ours, "__nv_relfatbin": decoy}))
    assert [([e.capability for e in c], n) for c, n in found.items()] == [([70], 2)]


@pytest.mark.parametrize(
    ("name", "version", "requires", "needed", "listing", "cuda"),
    [
        ("mxnet-cu110", "1.8.0", [], ["libcudart.so.11.0"], "sm_80", "11.0"),
        ("ext", "1.0+cu118", [], [], "sm_80", "11.8"),
        ("ext", "1.0", ["nvidia-cuda-runtime-cu12==12.4.127"], [], "sm_80", "12.4"),
        ("ext", "1.0", [], ["libcudart.so.10.1"], "sm_70", "10.1"),
        ("ext", "1.0", [], ["libcudart-d0da41ae.so.11.0"], "sm_80", "11"),
        ("cupy-cuda12x", "13.0", [], [], "sm_80", "12"),
        ("ext", "1.0", [], [], "compute_80:8.2", "12.2"),
        ("ext", "1.0", ["nvidia-cublas-cu12; extra == 'cuda'"], [], "sm_80", None),
    ],
)
def test_the_cuda_is_as_exact_as_the_wheel_tells(name, version, requires, needed, listing, cuda):
    files = {"ext/k.so": library(listing, needed=needed)}
    assert scanned(files, name, version, requires).cuda == cuda


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_large_library_is_read_in_little_memory(tmp_path, method):
    path, size = tmp_path / "big.zip", (8 if method == zipfile.ZIP_BZIP2 else 150) << 20
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        archive.writestr("k.so", elf({".nv_fatbin": container("sm_80"), ".text": bytes(size)}))
    tracemalloc.start()
    with path.open("rb") as file:
        found = scan(file, "big-1.0-py3-none-any.whl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.code[0].sass == ("80",)
    assert peak < 40 << 20


def test_a_member_reads_the_same_at_any_offset():
    chance = random.Random(0)
    data = b"".join(chance.randbytes(3000) + bytes(chance.randrange(40_000)) for _ in range(200))
    with zipfile.ZipFile(io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("m", data)
        member = DeflatedReader(archive.fp, archive.getinfo("m"))
        for _ in range(300):
            at, length = chance.randrange(len(data) + 10), chance.choice([0, 64, 600_000])
            assert member.read_at(at, length) == data[at : at + length]


def test_a_wheel_that_unpacks_past_the_limit_is_refused():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("k.so", library("sm_80"))
        archive.getinfo("k.so").file_size = 33 << 30
    with pytest.raises(DamagedError, match="limit of 32 GiB"):
        scan(data, "big-1.0-py3-none-any.whl")


@st.composite
def damaged(draw, original):
    data = bytearray(original)
    noise = st.one_of(st.binary(min_size=1, max_size=8), st.sampled_from([bytes(8), b"\xff" * 8]))
    for at, patch in draw(st.lists(st.tuples(st.integers(0, len(data) - 1), noise), max_size=4)):
        data[at : at + len(patch)] = patch
    return bytes(data[: draw(st.one_of(st.none(), st.integers(0, len(data))))])


LIBRARY = library("sm_70 sm_90a compute_80:7.4", "sm_75 lto_80", needed=["libcudart.so.12"])
WHEEL = wheel("torch", "2.0", (), torch_files("11.7", "sm_70 sm_80"), LINUX)


@settings(max_examples=1500)
@given(damaged(LIBRARY))
def test_an_altered_library_is_judged_or_called_damaged(data):
    with contextlib.suppress(DamagedError):
        read(data)  # where no wider net would turn a crash into "damaged"
        assert predict_wheel(scanned({"k.so": data}), Hardware("H100", 90, "535")).reason


@settings(max_examples=1000)
@given(damaged(WHEEL[1]))
def test_an_altered_wheel_is_judged_or_called_damaged(data):
    with contextlib.suppress(DamagedError):
        assert predict_wheel(scan(io.BytesIO(data), WHEEL[0]), Hardware("T4", 75)).reason


def test_every_truncation_of_a_library_is_damage():
    for length in range(6, len(LIBRARY)):
        with pytest.raises(DamagedError):
            read(LIBRARY[:length])


@pytest.mark.slow
def test_the_shipped_facts_are_what_the_scanner_reads():
    scanner = runpy.run_path(REPOSITORY / "scripts" / "scan_wheels.py")["scanned"]
    shipped = REPOSITORY / "harness" / "repromatrix" / "data" / "wheels.json"
    assert scanner() == json.loads(shipped.read_text())
