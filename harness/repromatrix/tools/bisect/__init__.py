"""`bisect`: finding the release, the day or the packages at which an outcome changes."""
