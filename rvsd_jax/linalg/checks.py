"""Checks on options, which run at trace time, and on concrete values."""

import operator
from typing import Any, get_args

import numpy as np


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Require one of the values of a Literal type."""
    if not isinstance(value, str) or value not in get_args(choices):
        listed = ", ".join(repr(choice) for choice in get_args(choices))
        raise ValueError(f"{name} must be one of {listed}, not {value!r}")


def positive_integer(name: str, value: Any) -> int:
    """Require a static integer of at least 1."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(
            f"{name} must be a plain integer (static under jit), not {value!r}"
        ) from None
    if number < 1 or isinstance(value, bool):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return number


def require_finite(name: str, values: Any) -> None:
    """``values`` are the input that has this name, or something computed from all of it."""
    if not np.isfinite(values).all():
        raise ValueError(f"{name} have NaN or infinite entries; remove or replace them")
