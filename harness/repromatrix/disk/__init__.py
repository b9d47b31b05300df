"""Files: reading and writing them, locking them, and which of them belong to a project."""
