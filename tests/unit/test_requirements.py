"""Reading the hashes and the includes of a requirements file."""

import hashlib

import pytest

from repromatrix.environments.request import request_of
from repromatrix.errors import UsageError
from repromatrix.model import Package, Variant

RIGHT, WRONG = hashlib.sha256(b"wheel").hexdigest(), "0" * 64


@pytest.fixture
def request_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.whl").write_bytes(b"wheel")
    (tmp_path / "folder").mkdir()

    def read(text, **settings):
        (tmp_path / "r.txt").write_text(text.format(url=tmp_path.as_uri()))
        variant = Variant(stack="s", python="3.11", requirements="r.txt", **settings)
        return request_of(variant, tmp_path, with_pytest=False)

    return read


@pytest.mark.parametrize(
    "line", ["./a.whl --hash=sha256:", "./a.whl#sha256=", "a @ {url}/a.whl#sha256="]
)
def test_a_local_file_must_have_its_hash(request_for, line):
    assert [source.location for source in request_for(line + RIGHT).sources] == ["a.whl"]
    with pytest.raises(UsageError, match=f"r.txt:1: no hash there fits a.whl, .*{RIGHT}"):
        request_for(line + WRONG)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"six==1\n    --hash=sha256:{RIGHT}", "r.txt:2: a hash must follow a package"),
        ("\nsix==1 \\\n --hash=md5:abcd", "r.txt:2: 'md5:abcd' is not a whole sha256"),
        ("six==1 --hash=sha256:abcd", "is not a whole sha256"),
        (f"./folder --hash=sha256:{RIGHT}", "has no hash to check"),
        (f"a @ git+file:///a.git#sha256={RIGHT}", "has no hash to check"),
    ],
)
def test_a_hash_that_cannot_be_checked_is_refused(request_for, text, message):
    with pytest.raises(UsageError, match=message):
        request_for(text)


def test_hashes_are_in_the_key_only_where_they_hold(request_for):
    hashed = f"six==1 --hash=sha256:{RIGHT}"
    assert request_for(hashed).key == request_for(f"\n{hashed}").key != request_for("six==1").key
    own = {"packages": {"six": Package(name="six", wanted="2")}}
    assert request_for(hashed, **own).key == request_for("six==1", **own).key


def test_a_file_of_constraints_can_also_give_requirements(request_for, tmp_path):
    (tmp_path / "pins.txt").write_text("six==1")
    assert request_for("-c pins.txt\n-r pins.txt").requirements == ("six==1",)
