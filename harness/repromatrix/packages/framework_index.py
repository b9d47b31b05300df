from repromatrix.packages.frameworks import BuildIndex

__all__ = ["BuildIndex"]
