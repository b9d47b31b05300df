"""The old place of some names of `requirements`."""

from repromatrix.environments.requirements import *  # noqa: F403
