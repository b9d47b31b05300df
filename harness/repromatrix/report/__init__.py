"""Reports on a run's table.

What is said comes from `cell_view` (a cell), `summaries` (a case) and `remarks` (the run), and
`grid` lays a case's cells out. Each format then has a module that only draws.
"""
