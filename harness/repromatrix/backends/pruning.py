"""The old place of two functions of `environments.cache`."""

from repromatrix.environments.cache import is_short_of_space, make_room

__all__ = ["is_short_of_space", "make_room"]
