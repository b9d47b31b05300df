"""Which indexes are asked for a project's releases, and what is made of their answers."""

import datetime
import os
from unittest.mock import Mock

import pytest
from pypi_simple import DistributionPackage

from repromatrix.errors import UnavailableError
from repromatrix.packages import frameworks, releases
from repromatrix.packages.index_settings import Indexes, chosen_indexes
from repromatrix.packages.releases import Releases

MAIN, OTHER, THIRD = (f"https://{name}.invalid/" for name in ("main", "other", "third"))
PURE, CP38, CP311 = "py3-none-any", "cp38-cp38-linux_x86_64", "cp311-cp311-linux_x86_64"


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("UV_", "PIP_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)


@pytest.fixture
def pages(monkeypatch):
    """The files of the project `lib`, by index."""
    pages = {}
    monkeypatch.setenv("UV_DEFAULT_INDEX", MAIN)
    monkeypatch.setattr(releases, "_list_files", lambda name, url: pages.get(url))
    monkeypatch.setattr(releases, "require_answer", lambda url: None)
    releases._list_releases.cache_clear()
    yield pages
    releases._list_releases.cache_clear()


def wheel(version, day=None, tag=PURE, yanked=False):
    file = DistributionPackage(
        f"lib-{version}-{tag}.whl", "", "lib", version, "wheel", {}, "", None
    )
    file.upload_time = datetime.datetime.fromisoformat(day) if day else None
    file.is_yanked = yanked
    return file


def versions(listed):
    return " ".join(str(release.version) for release in listed)


def test_each_view_of_one_list(pages):
    pages[MAIN] = [
        wheel("2.0", "2022-01-01"),
        wheel("1.0", "2020-01-01"),
        wheel("1.1", "2020-06-01", yanked=True),
        wheel("1.5"),
        wheel("3.0rc1", "2023-01-01"),
        wheel("4.0", "2024-01-01", "cp311-cp311-win_amd64"),
        wheel("nonsense"),
    ]
    assert versions(Releases().all("lib")) == "1.0 1.1 1.5 2.0 3.0rc1"
    pages.clear()  # the index is asked once
    assert versions(Releases().final("lib")) == "1.0 1.5 2.0"
    assert versions(Releases().dated("lib")) == "1.0 1.1 2.0"
    assert versions(Releases().up_to("lib", "2021-01-01")) == "1.0"
    assert str(Releases().newest("lib", "<2").version) == "1.5"
    assert Releases().newest("lib", "3") is None


def test_an_unknown_project_has_no_releases(pages):
    assert Releases().final("lib") == []
    with pytest.raises(UnavailableError):
        Releases().all("lib")


def test_a_wheel_can_come_later_than_its_release(pages):
    pages[MAIN] = [wheel("1.0", "2020-01-01", CP38), wheel("1.0", "2022-11-01", CP311)]
    listed = Releases(machine="x86_64")
    assert listed.all("lib")[0].day == "2020-01-01"
    assert listed.first_wheel_day("lib", "3.11") == "2022-11-01"
    assert listed.first_wheel_day("lib", "3.12") is None
    (on_arm,) = Releases(machine="aarch64").all("lib")
    assert (on_arm.is_compiled, on_arm.wheels) == (True, ())


def test_pips_extra_index_adds_releases_and_uvs_hides_them(pages, monkeypatch):
    pages |= {MAIN: [wheel("1.0")], OTHER: [wheel("1.0"), wheel("2.0")], THIRD: [wheel("0.1")]}
    both = Releases((f"--extra-index-url {OTHER}",)).all("lib")
    assert [release.wheels[0].index_url for release in both] == [MAIN, OTHER]
    monkeypatch.setenv("UV_INDEX", f"https://empty.invalid/ {THIRD}")
    assert versions(Releases().all("lib")) == "0.1"


def test_the_order_in_which_settings_name_the_index(monkeypatch, tmp_path):
    (tmp_path / "pip.conf").write_text("[global]\nindex_url = conf\nextra-index-url = a b\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    assert chosen_indexes() == Indexes("conf", [], ["a", "b"])
    (tmp_path / "uv.toml").write_text('[pip]\nindex-url = "toml"\n')
    assert chosen_indexes() == Indexes("toml", [], [])
    monkeypatch.setenv("PIP_INDEX_URL", "pip")
    assert chosen_indexes().default == "pip"
    options = ["-i earlier", "--pre", "--index-url=file"]
    assert chosen_indexes(options).default == "file"
    monkeypatch.setenv("UV_DEFAULT_INDEX", "uv")
    assert chosen_indexes(options).default == "uv"


def test_uvs_named_indexes_get_their_credentials(monkeypatch, tmp_path):
    (tmp_path / "uv.toml").write_text(
        f'index = [{{url = "{MAIN}", default = true}}, {{url = "{OTHER}", name = "my-corp"}},'
        f' {{url = "{THIRD}", explicit = true}}, {{url = "folder", format = "flat"}}]'
    )
    monkeypatch.setenv("UV_INDEX", f"my-corp={THIRD} {MAIN}?via={OTHER}")
    monkeypatch.setenv("UV_INDEX_MY_CORP_PASSWORD", "a/b")
    assert chosen_indexes().all() == [
        "https://:a%2Fb@third.invalid/",
        f"{MAIN}?via={OTHER}",
        "https://:a%2Fb@other.invalid/",
        MAIN,
    ]


def test_settings_that_cannot_be_parsed_name_no_index(monkeypatch, tmp_path):
    (tmp_path / "uv.toml").write_text("[[")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "uv.toml"))
    assert chosen_indexes().all() == []


def test_uv_is_asked_once_where_a_frameworks_own_indexes_are(monkeypatch, tmp_path):
    monkeypatch.setenv("REPROMATRIX_CACHE", str(tmp_path))
    logs = [f"DEBUG No cache entry for: {MAIN}whl/cpu/torch/"]
    monkeypatch.setattr(frameworks, "run_command", lambda *_, **__: Mock(stderr=logs.pop()))
    monkeypatch.setattr(frameworks, "_public_root", frameworks._public_root.__wrapped__)
    for label in ("cu118", "cpu"):  # as two processes would
        assert frameworks.BuildIndex(label).public_url() == f"{MAIN}whl/{label}/"
