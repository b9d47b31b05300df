"""`find`: searching for a Python and versions on which a script passes."""
