"""Writing `Origins` down: as lines of a stack, and as a requirements file beside the matrix."""

import os
import re
from pathlib import Path

from repromatrix.errors import UsageError
from repromatrix.scaffold.drafts import comment_lines, yaml_line, yaml_list, yaml_text
from repromatrix.scaffold.origins import Origins
from repromatrix.scaffold.requirement_entries import relative_path


def stack_lines(origins: Origins, matrix: Path) -> list[str]:
    lines = comment_lines(2, *origins.remarks)
    if origins.cudas:
        cudas = yaml_list(["none", *sorted(origins.cudas - {"none"})])
        lines.append(yaml_line(2, "cuda", cudas, "for the framework's own index"))
    if origins.lines:
        note = "the indexes and the sources that `packages` cannot name"
        lines.append(yaml_line(2, "requirements", yaml_text(_file_beside(matrix).name), note))
    return lines


def requirements_file(origins: Origins, matrix: Path) -> dict[Path, str]:
    """Return the file that `stack_lines` refers to, with its text, if one is needed."""
    if not origins.lines:
        return {}
    path, text = _file_beside(matrix), ""
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. Move it, or name another matrix file with -f.")
    for line in origins.lines:
        if found := re.fullmatch(r"(-[rcf] |)(/.*)", line):
            line = found[1] + relative_path(Path(found[2]), matrix.parent)
        text += f"{line}\n"
    return {path: text}


def _file_beside(matrix: Path) -> Path:
    return matrix.with_name(f"{matrix.stem}-requirements.txt")
