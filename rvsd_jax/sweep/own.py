"""Finding the functions that a config names as ``module:function``."""

import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from rvsd_jax.sweep.names import is_reference


@contextmanager
def modules_for(names: Sequence[Any], *folders: Path) -> Generator[None]:
    """Look for modules in these folders first, but only if one of the names is a reference.

    It lasts for the whole run, since a function may import other modules while it is traced.
    """
    entries = [str(folder.resolve()) for folder in folders if any(map(is_reference, names))]
    sys.path[:0] = entries
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)


def load_function(reference: str) -> Callable[..., Any]:
    """Import the module, and return the function."""
    module_name, name = reference.split(":")
    invalidate_caches()  # The file may be newer than this process's listing of its folder.
    try:
        module = import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise ValueError(
            f"cannot import {reference}: {error}; modules are sought beside the config, in the "
            "working folder, and among the installed packages"
        ) from None
    # Python would hand back whichever module of this name it had imported first.
    top = module_name.partition(".")[0]
    wanted, loaded = PathFinder.find_spec(top), getattr(sys.modules[top], "__file__", None)
    if wanted and wanted.origin and not (loaded and Path(loaded).samefile(wanted.origin)):
        raise ValueError(f"{wanted.origin} has the name of another module in use; rename it")
    if not callable(function := getattr(module, name, None)):
        raise ValueError(f"the module {module_name} has no function {name!r}")
    return function
