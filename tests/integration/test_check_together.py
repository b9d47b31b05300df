"""`check` on a set of packages: arguments, a requirements file, and an installed environment."""

import io
import venv
import zipfile

import pytest

from repromatrix.errors import UsageError
from repromatrix.hardware import gpus
from repromatrix.packages.releases import _list_releases
from repromatrix.predict.rules import Hardware
from repromatrix.tools.check.package_set import SetJudge
from support.binaries import LINUX, elf, extension, torch_exporting, write_wheel
from support.index import wheel

OLD, NEW = "_ZN2at3oldEv", "_ZN2at3newEv"
TORCHES = {"2.4.0": ("12.1", OLD, "sm_70 sm_80"), "2.5.0": ("12.4", NEW, "sm_80 sm_90")}


def torch(version):
    cuda, symbol, declared = TORCHES[version]
    return torch_exporting(cuda, [symbol], declared)


@pytest.fixture(autouse=True)
def releases(index, tmp_path, monkeypatch):
    """torchvision declares its torch. codec does not, and only its symbols tell."""
    _list_releases.cache_clear()  # each test has another index
    for name, value in {**index.env, "REPROMATRIX_CACHE": str(tmp_path / "cache")}.items():
        monkeypatch.setenv(name, value)
    for version, own, day in (("2.4.0", "0.19", "2024-07-01"), ("2.5.0", "0.20", "2024-10-01")):
        files = {"k.so": extension([TORCHES[version][1]])}
        index.add("torch", version, files=torch(version), tag=LINUX, day=day)
        index.add("torchvision", own, [f"torch=={version}"], files=files, tag=LINUX, day=day)
        index.add("codec", own, files=files, tag=LINUX, day=day)


def judge(*cards, any_gpu=False):
    hardware = [Hardware(card, gpus.capability_of(card)) for card in cards or ["A100"]]
    return SetJudge(hardware, any_gpu, on_read=lambda name: None)


def together(*arguments, files=(), on=(), any_gpu=False):
    return judge(*on, any_gpu=any_gpu).judge_request(arguments, files, None).verdict


def test_the_command_names_the_package_to_change(project):
    asked = ["torch==2.5.0", "torchvision==0.19", "--gpu", "A100", "--together"]
    found = project.json("check", *asked, status=1)["together"]
    assert found["outcome"] == "dependency-conflict"
    assert found["packages"] == {"torch": "2.5.0", "torchvision": "0.19"}
    assert found["reason"].endswith("Change torchvision to 0.20; or else torch to 2.4.0.")


def test_symbols_show_a_conflict_with_a_torch_that_only_another_package_names():
    found = together("torchvision==0.19", "codec")
    assert (found.outcome, found.changes) == ("dependency-conflict", {"codec": "0.19"})
    assert NEW in found.reason


def test_a_requirements_file_is_held_against_every_gpu_that_is_named(tmp_path):
    path = write_wheel(tmp_path, "own", "1.0", {"own.so": extension([NEW])}, ["torch"])
    file = tmp_path / "r.txt"
    file.write_text(f"# mine\r\ntorchvision>=0.20\r\n./{path.name}\r\n", encoding="utf-8-sig")
    good = together(files=[file], on=["A100", "V100"], any_gpu=True)
    assert good.outcome == "compatible"
    assert good.packages == {"own": "1.0", "torch": "2.5.0", "torchvision": "0.20"}
    bad = together(files=[file], on=["A100", "V100"])
    assert (bad.outcome, bad.changes) == ("kernel-mismatch", {"torch": "2.4.0"})


def test_the_advice_comes_from_the_indexes_that_the_file_names(index, tmp_path):
    files = torch_exporting("12.1", [OLD], "sm_60 sm_70")
    index.add("torch", "2.3.0", files=files, tag=LINUX, section="private")
    (tmp_path / "r.txt").write_text(f"--extra-index-url {index.root}/private\ntorch\n")
    assert together(files=[tmp_path / "r.txt"], on=["P100"]).changes == {"torch": "2.3.0"}


def test_a_numpy_that_is_too_new_is_a_conflict_only_where_it_would_be_installed(index, tmp_path):
    files = {"k.so": extension([]), "n.so": elf({".rodata": b"numpy.core._multiarray_umath\0"})}
    index.add("old", "1.0", ["numpy"], files=files, tag=LINUX)
    for version in ("1.26.4", "2.1.0"):
        index.add("numpy", version)
    found = together("old")
    assert (found.outcome, found.packages["numpy"]) == ("compatible", "1.26.4")
    assert "Install 'numpy<2'" in found.reason
    (tmp_path / "r.txt").write_text("old\n")
    assert together(files=[tmp_path / "r.txt"]).changes == {"numpy": "1.26.4"}


def test_a_package_with_no_wheel_is_not_built_and_leaves_the_set_unknown(index, tmp_path):
    index.add("attn", "1.0", built_with=["pip"])
    (tmp_path / "r.txt").write_text("--no-binary :all:\ntorch\nattn\n")
    found = together(files=[tmp_path / "r.txt"])
    assert found.outcome == "unknown"
    assert "for want of a wheel: attn" in found.reason


def test_an_installed_environment_is_read_and_never_run(project, index, tmp_path):
    environment = tmp_path / "env"
    venv.create(environment, symlinks=True)
    (folder,) = environment.glob("lib/*/site-packages")
    trap = f"import pathlib; pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
    traps = dict.fromkeys(["trap.pth", "sitecustomize.py", "torch/__init__.py"], trap)

    def install(*release):
        zipfile.ZipFile(io.BytesIO(wheel(*release)[1])).extractall(folder)

    install("torch", "2.5.0", (), torch("2.5.0") | traps)
    said = project.cli("check", "--env", environment / "bin/python", "--gpu", "A100").stdout
    assert "Together  compatible" in said
    install("torchvision", "0.19", ["torch==2.4.0"], {"k.so": extension([OLD])})
    found = judge().judge_installed(str(environment)).verdict
    assert (found.outcome, found.changes) == ("dependency-conflict", {"torchvision": "0.20"})
    index.status = 503
    assert "Install 'torch==2.4.0'" in judge().judge_installed(str(environment)).verdict.reason
    assert not (tmp_path / "ran").exists()
    (folder / "torch-2.5.0.dist-info/RECORD").write_text("a,b,c,d,e")
    with pytest.raises(UsageError, match="torch cannot be read"):
        judge().judge_installed(str(environment))


def test_mistakes():
    with pytest.raises(UsageError, match="no such program"):
        judge().judge_installed("absent")
    with pytest.raises(UsageError, match="no version of torch==9"):
        together("torch==9")
    with pytest.raises(UsageError, match="Give --arch"):
        together("torch", on=["T4", "GH200"])
