"""Which backend runs a variant, and what is said about that, with no engine."""

import docker.errors
import pytest

from repromatrix.backends import Reaper
from repromatrix.backends.docker.engine import engine_errors
from repromatrix.backends.registry import Backends
from repromatrix.environments import sources
from repromatrix.errors import HarnessError
from repromatrix.model import Variant

BUILT = Variant(stack="s")


@pytest.fixture
def said():
    return []


@pytest.fixture
def backends(tmp_path, monkeypatch, said):
    def no_engine():
        raise HarnessError("no engine")

    monkeypatch.setattr("repromatrix.backends.docker.engine.connect", no_engine)
    monkeypatch.setattr(sources, "backend_name", "auto")
    return Backends(Reaper("test", tmp_path), said.append)


def test_the_choice_is_said_once_and_holds_for_source_builds(backends, said):
    assert [backends.choose(asked, BUILT) for asked in ("auto", "auto", "local")] == ["local"] * 3
    assert (len(said), sources.backend_name) == (1, "local")
    assert [backends.choose("docker", BUILT) for _ in range(2)] == ["docker"] * 2
    assert (len(said), sources.backend_name) == (2, "docker")


def test_an_interpreter_overrides_the_option_and_an_image_refuses_it(backends, said):
    assert backends.choose("auto", Variant(stack="s", image="a", interpreter="b")) == "docker"
    assert not said
    assert backends.choose("docker", Variant(stack="s", interpreter="b")) == "local"
    assert len(said) == 1
    with pytest.raises(HarnessError):
        backends.choose("local", Variant(stack="s", image="a"))


def test_an_engine_that_cannot_give_a_gpu_gets_advice():
    with pytest.raises(HarnessError, match="Container Toolkit") as raised, engine_errors("start"):
        raise docker.errors.APIError("", explanation="could not select device driver")
    assert "Container Toolkit" not in str(raised.value.__cause__)  # `doctor` has its own advice
