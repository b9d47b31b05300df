"""A cell's output: kept within a limit."""

LIMIT = 64 << 20
_LONGEST_LINE = 1 << 16


class Log:
    """Collects a cell's output, and past the limit keeps only its head and its tail."""

    def __init__(self, limit: int = LIMIT) -> None:
        self._half = limit // 2 - 100
        self._head, self._tail, self._dropped = bytearray(), bytearray(), 0
        self._unfinished = {True: b"", False: b""}  # the last line of each stream

    def write(self, chunk: bytes, is_stdout: bool = True) -> None:
        """Whole lines only, or one stream's message could land inside a line of the other."""
        chunk = self._unfinished[is_stdout] + chunk
        end = len(chunk) if len(chunk) > _LONGEST_LINE else chunk.rfind(b"\n") + 1
        self._unfinished[is_stdout] = chunk[end:]
        self._keep(chunk[:end])

    def _keep(self, chunk: bytes) -> None:
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        if (excess := len(self._tail) - self._half) > 0:
            del self._tail[:excess]
            self._dropped += excess

    @property
    def is_cut(self) -> bool:
        return bool(self._dropped)

    def text(self) -> str:
        head, tail = bytes(self._head), bytes(self._tail)
        last = b"\n".join(filter(None, self._unfinished.values()))
        if self._dropped:
            # Cut at line ends, so that no half of a secret is left to escape redaction.
            head = head[: head.rfind(b"\n", -(1 << 16)) + 1 or None]
            tail = tail[tail.find(b"\n", 0, 1 << 16) + 1 :]
            dropped = self._dropped + len(self._head) + len(self._tail) - len(head) - len(tail)
            head += f"\n[repromatrix left out {dropped:,} bytes here]\n".encode()
        return (head + tail + last).decode(errors="backslashreplace")
