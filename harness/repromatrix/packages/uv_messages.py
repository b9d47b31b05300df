"""What `find` and `check` read from the text of a failed resolution, since uv gives no error codes.

When a new uv rewords its messages, look here, and at `_error_in` of `environments/uv.py`.
"""

import re


def is_failed_build(message: str) -> bool:
    return "Failed to" in message


def is_missing_release(message: str) -> bool:
    """Whether the index, the Python or the platform lacks a release, which is not a conflict."""
    return bool(re.search("no wheels with|no version of|not found in|depends? on Python", message))


def names_without_wheel(message: str) -> set[str]:
    return set(re.findall(r"Wheels are required for `([\w.-]+)`", message))


def summary(message: str) -> str:
    """Keep the facts of uv's proof that there is no solution, and drop its conclusions."""
    facts = re.findall(r"[Bb]ecause (.*?),? we can conclude", message)
    return f"{'; '.join(facts)}." if facts else message


def mentions(message: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", message))


def is_dependency(message: str, name: str) -> bool:
    return mentions(message, f"depends on {name}")
