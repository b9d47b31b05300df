"""No credential in an address reaches an export, a stored plan or a message."""

import pytest

from repromatrix.environments.export import Export
from repromatrix.environments.lock import CondaPackage, IndexPackage, LockedEnvironment
from repromatrix.environments.request import request_of
from repromatrix.model import Package, Variant
from repromatrix.util.credentials import without_credentials

PYTHON = CondaPackage(
    name="python", version="3.11.1", build="h0", subdir="linux-64", file="python.conda", sha256="0"
)


def exports(folder, requirements="", git=None, env=None):
    (folder / "r.txt").write_text(requirements)
    packages = {"mine": Package(name="mine", wanted=git)} if git else {}
    request = request_of(Variant(stack="s", requirements="r.txt", packages=packages), folder, False)
    commits = {source.key: "c0ffee" * 6 for source in request.sources}
    locked = LockedEnvironment(
        conda=(PYTHON,), packages=(IndexPackage(name="lib", version="1.0"),), commits=commits
    )
    export = Export(request, locked, env or {})
    return export.requirements(), export.conda(), export.dockerfile("base")


@pytest.mark.parametrize(
    "url",
    [
        "https://me:sekret@index.example/simple",
        "https://me:sekret@a/b@index.example/simple",
        "https://sekret@index.example/simple",
        "https://index.example/sekret/simple",
        "https://index.example/t/sekret/conda-forge",
        "https://index.example/simple/sekret",
        "https://index.example/simple?sekret",
        "https://index.example?token=sekret",
        "https://index.example/simple;key=sekret",
        "https://index.example/simple#sekret",
        "https://sekret0123456789abcdef.index.example/simple",
    ],
)
def test_no_format_holds_a_credential_of_an_index(tmp_path, monkeypatch, url):
    monkeypatch.setattr("repromatrix.environments.conda.channel_url", lambda: url)
    lines = f"-i {url}\n--extra-index-url={url}\n-f {url}"
    for text in exports(tmp_path, lines, env={"PIP_INDEX_URL": url}):
        assert "sekret" not in text
        assert "lib==1.0" in text


@pytest.mark.parametrize(
    ("given", "exported"),
    [
        ("https://me:sekret@git.example/a/b.git", "https://git.example/a/b.git@{}"),
        ("ssh://git@git.example/a/b.git@v1", "ssh://git@git.example/a/b.git@{}"),
        ("https://git.example/Sekret0123456789/b.git", "https://git.example/.../b.git@{}"),
        (
            "https://git.example/b?k=sekret#subdirectory=c",
            "https://git.example/b@{}#subdirectory=c",
        ),
        ("https://github.com/PyTorchLightning/b", "https://github.com/PyTorchLightning/b@{}"),
    ],
)
def test_a_repository_keeps_its_name_and_commit(tmp_path, given, exported):
    for text in exports(tmp_path, git=f"git+{given}"):
        assert f"mine @ git+{exported.format('c0ffee' * 6)}" in text
        assert "sekret" not in text.lower()


def test_only_a_file_whose_index_was_cut_refuses_to_install(tmp_path):
    usual = "-i https://index.example/${TOKEN}/pypi/simple/\n-f https://index.example/whl/cu118"
    whole = exports(tmp_path, usual)[0]
    assert usual.replace("-f", "--find-links") + "\nlib==1.0" in whole
    assert "Fill it in" not in whole
    cut = exports(tmp_path, "--extra-index-url https://index.example/ours/simple")[0]
    assert cut.endswith("--extra-index-url https://index.example/...\n--no-index\nlib==1.0\n")
    assert "Fill it in" in cut


def test_a_stored_plan_keeps_the_users_links_and_stays_json():
    plan = r'["https://{}forum.example/t/Why-Is-My-Loss-NaN/1?p=2\"", "git+https://g.example/b{}"]'
    stored = without_credentials(plan.format("me:sekret@", "?k=sekret"), keep_links=True)
    assert stored == plan.format("", "")


def test_a_message_can_be_cleaned_twice():
    said = without_credentials("`https://index.example/sekret/a.whl`, with url: /sekret/a (x).")
    assert said == without_credentials(said) == "`https://index.example/...`, with url: /... (x)."
