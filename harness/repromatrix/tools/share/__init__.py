"""`share`: one file with a run's results, and how such files from others join the table."""
