"""Runs the code of source packages for uv: in a container, or else with clean variables."""
