"""`check --format html`, in a real browser."""

import contextlib
import json

import pytest
import typer
from typer.testing import CliRunner

from repromatrix.cli.check import command
from repromatrix.errors import HarnessError, UsageError
from repromatrix.packages.releases import _list_releases
from support.binaries import LINUX, torch_files
from support.framework_index import add_frameworks
from support.index import Index
from support.pages import PHONE, accessibility_faults, scrolls_sideways, served, visit


def check(env, *arguments):
    """Runs the command in this process, which is quicker, and returns what it prints."""
    _list_releases.cache_clear()
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, arguments, env=env, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def frameworks():
    with contextlib.closing(Index()) as index:
        yield add_frameworks(index)


@pytest.fixture(scope="module")
def site(tmp_path_factory, frameworks):
    folder = tmp_path_factory.mktemp("site")
    (folder / "under").mkdir()
    saved(folder / "under", check(frameworks, "--format", "html"))
    return folder


@pytest.fixture
def page_url(site):
    return (site / "under/check.html").as_uri()


def saved(folder, page):
    (folder / "check.html").write_text(page, "utf-8")
    return (folder / "check.html").as_uri()


def choose(page, gpu, driver, python):
    for name, value in {"gpu": gpu, "driver": driver, "python": python}.items():
        page.select_option(f"[name={name}]", value)


def said(page, framework):
    return " ".join(page.get_by_role("region", name=framework).text_content().split())


def test_each_choice_gets_its_build_and_the_reasons_against_newer_ones(browser, page_url):
    answers = {
        ("RTX 5090", "580", "3.12"): ["should load", "pip install torch==2.12.0It has"],
        ("RTX 5090", "580", "3.10"): ["torch==2.11.0It", "2.12.0: not for this Python"],
        ("RTX 5090", "570", "3.12"): [
            "pip install torch==2.8.0It",
            "torch 2.12.0, 2.11.0: needs a newer driver. CUDA 13.0 needs driver 580",
            "torch 2.11.0+cu126: no kernels for this GPU",
        ],
        ("GTX 1080 Ti", "", "3.12"): ["pip install torch==2.11.0+cu126 --index-url https://"],
        # A newer driver would not help these two.
        ("GTX 1080 Ti", "535", "3.12"): ["newer build (no kernels for this GPU)"],
        ("K80", "470", "3.10"): ["pip install torch==2.0.1It", "too new for this GPU. CUDA 13.0"],
        ("GH200", "580", "3.12"): ["No build that should load", "does not use the GPU"],
    }
    with visit(browser, page_url) as page:
        assert "Choose your card" in page.get_by_role("status").inner_text()
        for choice, texts in answers.items():
            choose(page, *choice)
            assert [text for text in texts if text not in said(page, "PyTorch")] == [], choice
        assert "127.0.0.1" not in page.content()  # a mirror's address is never published

        choose(page, "H100", "570", "3.12")
        assert "loads after compilingpredicted" in said(page, "TensorFlow")
        assert said(page, "JAX").startswith("JAXunknown")
        assert "Not read, so a better build may exist: jax-cuda13-plugin" in said(page, "JAX")

        choose(page, "H100", "470", "3.12")
        assert "Hopper takes drivers from 520" in page.get_by_role("status").inner_text()
        assert page.get_by_role("region").count() == 0


def test_the_page_agrees_with_a_plain_check(browser, frameworks, tmp_path):
    cards, drivers = ["P100", "T4", "H100", "RTX 5090"], ["535", "570", "580"]
    asked = [
        "torch",
        "--python=3.10",
        f"--gpu={','.join(cards)}",
        *(f"--driver={d}" for d in drivers),
    ]
    url = saved(tmp_path, check(frameworks, *asked, "--format=html"))
    newest = json.loads(check(frameworks, *asked, "--json"))["newest"]
    assert {row["version"] for row in newest} == {"2.11.0", "2.8.0", "2.0.1", None}
    with visit(browser, url) as page:
        for row in newest:
            choose(page, row["gpu"], row["driver"], "3.10")
            commands = [f"pip install torch=={row['version']}"] if row["version"] else []
            assert page.locator("pre").all_inner_texts() == commands, row


def test_by_keyboard_under_a_sub_path_with_the_choice_in_the_link(browser, site):
    link = "under/check.html?gpu=T4&driver=530&python=3.9"
    with served(site) as root, visit(browser, f"{root}/{link}") as page:
        for key in ("Tab", "Tab", "ArrowDown", "Tab", "ArrowDown"):
            page.keyboard.press(key)
        assert page.url.endswith("?gpu=T4&driver=535&python=3.10")
        page.reload()
        assert "pip install torch==2.11.0+cu126" in said(page, "PyTorch")
        page.get_by_label("Python").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert page.get_by_text("CUDA 13.0 needs driver 580").first.is_visible()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_on_a_phone(browser, page_url, scheme):
    link = f"{page_url}?gpu=K80&driver=470&python=3.10"
    with visit(browser, link, viewport=PHONE, color_scheme=scheme) as page:
        assert page.locator("pre").first.bounding_box()["y"] < PHONE["height"]
        assert not scrolls_sideways(page)
        assert accessibility_faults(page) == []


def test_a_wheel_that_cannot_be_read_is_unknown_and_a_name_stays_text(browser, index, tmp_path):
    index.add("torch", "2.1.0", files=torch_files("12.1", "sm_70 sm_75 sm_80 sm_86"), tag=LINUX)
    index.files = dict.fromkeys(index.files, b"not a wheel")
    card = "T4 </script><img src=x>"
    page_text = check(index.env, "torch", "--gpu", card, "--format", "html")
    with visit(browser, saved(tmp_path, page_text)) as page:
        assert card in page.get_by_role("status").inner_text()
        assert said(page, "torch").startswith("torchunknown")
        assert "It could not be read" in said(page, "torch")


def test_no_page_is_made_of_nothing(index):
    env = add_frameworks(index)
    for asked, message in {"torch>9": "matches no wheel", "a.whl": "Give a requirement"}.items():
        with pytest.raises(UsageError, match=message):
            check(env, asked, "--format", "html")
    index.status = 503
    with pytest.raises(HarnessError, match="index failed"):
        check(env, "--format", "html")
