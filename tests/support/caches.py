"""The tests' caches. An environment takes 66 MB or more, and the suite builds hundreds."""

import contextlib
import os
from pathlib import Path

import docker
import pytest

from repromatrix.backends.docker.images import own_name
from repromatrix.disk.files import remove_tree
from repromatrix.environments import cache

_ALL_BUT_ENVIRONMENTS = ("made-by-repromatrix", "conda/repodata", "wheels", "locks")
_made = []
_KEPT = 4  # environments, since the next test often needs the same ones


def common_cache():
    """The cache that lasts for the whole run, for an environment that takes long to build."""
    return Path(os.environ["TESTS_COMMON_CACHE"])


def new_cache(folder, sharing=("conda/repodata",)):
    """Make a cache that has these folders of the common one, and nothing else."""
    _made.append(folder)
    for name in sharing:
        (common_cache() / name).mkdir(parents=True, exist_ok=True)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(common_cache() / name)
    return folder


def workers_cache(folder):
    """Its environments are one worker's, so removing them disturbs no other worker's test."""
    return new_cache(folder, _ALL_BUT_ENVIRONMENTS)


def trim(folder):
    """Remove all but the environments that were used last."""
    for prefix in sorted(folder.glob("envs/*"), key=cache.last_used)[:-_KEPT]:
        remove_tree(prefix)


def remove_images(engine):
    """Remove those of this process's caches, since the engine may be the machine's own."""
    for folder in _made:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("REPROMATRIX_CACHE", str(folder))
            for name in own_images(engine):
                with contextlib.suppress(docker.errors.APIError):
                    engine.remove_image(name)


def own_images(engine):
    """List the names of the images of the cache that REPROMATRIX_CACHE names."""
    names = [name for image in engine.images() for name in image["RepoTags"] or ()]
    return sorted(name for name in names if name.startswith(own_name()))


@contextlib.contextmanager
def throwaway_cache(folder):
    """Use a new cache in the block, and then remove it with all its downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPROMATRIX_CACHE", str(new_cache(folder)))
        try:
            yield folder
        finally:
            remove_tree(folder)
