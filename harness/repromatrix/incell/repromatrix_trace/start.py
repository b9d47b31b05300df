"""Starting the tracer when the case itself imports torch, so that imports keep their order."""

import sys

TYPE_CHECKING = False  # importing typing would slow every Python of the cell
if TYPE_CHECKING:
    from ..repromatrix_imports import after_import
else:  # in a cell, these modules stand at the top level
    from repromatrix_imports import after_import


def watch() -> None:
    after_import("torch", lambda _: _start("start"))
    after_import("torch._dynamo", lambda _: _start("stay_out_of_compiled_code"))


def _start(step: str) -> None:
    try:
        from . import tracer

        getattr(tracer, step)()
    except Exception as error:  # the case must run as it would untraced
        print(f"[repromatrix cannot trace this torch: {error!r}]", file=sys.stderr)
