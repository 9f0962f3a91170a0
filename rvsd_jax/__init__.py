"""Robust vector space decomposition in JAX: find the blocks hidden in noisy matrices."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rvsd_jax._api import *  # noqa: F403

__version__ = "0.2.0"


# The names load on first use, so that the command line can print its help without JAX.
def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    api = import_module("rvsd_jax._api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module 'rvsd_jax' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
