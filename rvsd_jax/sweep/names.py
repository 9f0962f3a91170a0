"""What a name in a config may look like."""

import re
from typing import Any

# Names and values end up in file names, plots and spreadsheets, where they must stay plain text.
PLAIN = re.compile(r"\w[\w .,:()/+-]*")
REFERENCE = re.compile(r"\w+(\.\w+)*:\w+")
"""A user's function, as ``module:function``."""


def plain_name(what: str, name: Any) -> str:
    """Require letters, digits and underscores."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise ValueError(f"{what} must be a letter, then letters, digits or _, not {name!r}")
    return name


def is_reference(name: Any) -> bool:
    """Whether the name stands for a user's function."""
    if not isinstance(name, str) or ":" not in name:
        return False
    if not REFERENCE.fullmatch(name):
        raise ValueError(f"name a function as module:function, such as study:model, not {name!r}")
    return True


def listed(value: Any) -> list[Any]:
    """A list, where one item may stand for itself."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else [value]
