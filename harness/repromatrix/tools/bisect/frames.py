"""Where a trial's fatal exception was raised: in the user's code, or in which package."""

import re
from dataclasses import dataclass

_FRAME = re.compile(r'(?m)^ *File "(.+)", line (\d+)(?:, in .+)?\n(?:    +(.*))?')
_INSTALLED = re.compile(r"/site-packages/(google/\w+|[\w-]+)")
_NOT_THE_USERS = re.compile(r"/lib/python3\.\d+t?/|^<|/incell/|\.p(yx|xd|xi)$")


@dataclass(frozen=True)
class Frame:
    """Holds one entry of a traceback."""

    file: str
    line: int
    code: str

    @property
    def module(self) -> str | None:
        """The installed top-level module that the file belongs to."""
        found = _INSTALLED.search(self.file)
        return found[1].replace("/", ".") if found else None

    @property
    def is_users(self) -> bool:
        return not _NOT_THE_USERS.search(self.file)

    @property
    def is_import(self) -> bool:
        return self.code.startswith(("import ", "from "))


def last_traceback(log: str) -> list[Frame]:
    """Return the frames of the log's last exception, outermost first."""
    # What a finalizer raises while Python exits comes after the exception that ended it.
    for text in reversed(re.split(r"(?<!>\n)Traceback \(most recent call last\):", log)):
        fatal = text.partition("\nException ignored in")[0]
        if frames := _FRAME.findall(fatal):
            return [Frame(file, int(line), code) for file, line, code in frames]
    return []


def without_paths(evidence: str) -> str:
    """Leave out where the environment lies, which differs between trials and between hosts."""
    return re.sub(r"/[^\s'\"()]*/site-packages/", "", evidence)


def missing_module(evidence: str) -> str | None:
    found = re.search(r"No module named '?([\w.]+)", evidence)
    return found[1] if found else None
