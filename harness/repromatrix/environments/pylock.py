"""The old place of two names."""

from repromatrix.environments.lock import require_glibc
from repromatrix.environments.uv import Resolution

__all__ = ["Resolution", "require_glibc"]
