from repromatrix.packages.releases import download

__all__ = ["download"]
