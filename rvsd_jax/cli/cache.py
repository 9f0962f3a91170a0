"""Keeping traced programs between runs. JAX's own cache saves only the compiling."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from rvsd_jax.files import atomic_write


def remembered(function: Callable[..., Any], options: dict[str, Any], *arrays: Any) -> Any:
    """``function(*arrays, **options)``, which must return plain containers of arrays."""
    traced = jax.jit(lambda *arrays: function(*arrays, **options))
    folder = jax.config.values["jax_compilation_cache_dir"]
    # JAX refuses to export a GPU's ``eig``, whose kernels it loads only while lowering.
    if folder is None or not Path(folder).is_dir() or jax.default_backend() != "cpu":
        return traced(*arrays)
    shapes = jax.tree.map(lambda x: (x.shape, str(x.dtype)), arrays)
    call = function.__module__, function.__name__, options, shapes
    digest = hashlib.sha256(repr((jax.__version__, call)).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    path = Path(folder, f"{digest.hexdigest()}.stablehlo")
    if path.exists():
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return jax.export.deserialize(bytearray(stored[32:])).call(*arrays)
    program = jax.export.export(traced)(*arrays).serialize()
    with suppress(OSError), atomic_write(path, replace=True) as file:
        file.write(hashlib.sha256(program).digest() + program)
    return jax.export.deserialize(program).call(*arrays)
