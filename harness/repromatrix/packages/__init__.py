"""Python packages: the frameworks that we know, and the releases on the package index."""
