"""Keeping the text of each warning, which tells it from the results on standard error."""

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

    from .repromatrix_imports import after_import
else:  # in a cell, these modules stand at the top level
    from repromatrix_imports import after_import


def watch(output: str) -> None:
    def keep_texts(warnings: "Any") -> None:
        real, kept = warnings._formatwarnmsg_impl, set()

        def format_and_keep(message: "Any") -> "Any":
            text = real(message)
            if text not in kept:
                kept.add(text)
                try:
                    with open(f"{output}/warnings", "ab") as file:
                        file.write(text.encode(errors="backslashreplace") + b"\0")
                except Exception:  # such as at shutdown, when `open` is gone
                    return text
            return text

        warnings._formatwarnmsg_impl = format_and_keep

    after_import("warnings", keep_texts)
