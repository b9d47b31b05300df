"""An operation of MXNet that failed in the background, and whose result nothing waited for."""

import atexit
import contextlib

from . import ledger

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any


def watch_mxnet(mxnet: "Any") -> None:
    @atexit.register  # after MXNet's own handler, and so it runs before its engine stops
    def wait_for_all() -> None:
        with contextlib.suppress(AttributeError):  # it is another module of that name
            try:
                mxnet.nd.waitall()  # which raises only what the script has not been told of
            except mxnet.base.MXNetError as error:
                ledger.Work("an operation that nobody waited for", is_silent=True).raised(error)
