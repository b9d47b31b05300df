"""`--offline` and `--bundle`: the switch that all code which reaches an index asks first."""

from pathlib import Path

from repromatrix.errors import HarnessError

enabled = False
bundle: Path | None = None


def lacking(what: str) -> HarnessError:
    """Return the error for something that only an index could give."""
    where, flag = "The cache", ""
    if bundle:
        where, flag = f"The bundle {bundle.name}", " --bundle FILE"
    return HarnessError(
        f"{where} lacks {what}, and this run is offline. "
        f"Run `repromatrix build{flag}` where the index can be reached."
    )


def require_online(what: str) -> None:
    if enabled:
        raise lacking(what)
