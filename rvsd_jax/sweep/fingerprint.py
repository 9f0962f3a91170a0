"""A digest of what a function computes: its traced program, and the constants in it.

Tracing follows every call and lookup, so an edit to a helper or to a dict changes the digest,
while an edit to a comment or a move to another file does not.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

_CALLBACK = b"callback"
_RANDOM_BITS = "jax_threefry_partitionable"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# JAX keeps separate traces for each value of this context.
_TRACES = jax.make_user_context(None)


def traced_afresh(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, but using no trace that JAX made before now.

    JAX keeps its trace of whatever was given to ``jit``, ``scan`` or the like. After an edit to a
    value that such a helper reads, that trace would give the old digest, and the old rows too.
    """
    token = object()

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _TRACES(token):
            return function(*args, **kwargs)

    return call


def _program(closed: Any) -> Iterator[bytes]:
    """A jaxpr's printed form would leave out the entries of its arrays."""
    jaxpr = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, int] = {}

    def named(variables: Any) -> list[Any]:
        return [
            (x.val if isinstance(x, Literal) else numbers.setdefault(x, len(numbers)), str(x.aval))
            for x in variables
        ]

    inputs = named([*jaxpr.constvars, *jaxpr.invars])
    yield from _pieces([inputs, getattr(closed, "consts", [])])
    for step in jaxpr.eqns:
        name = step.primitive.name
        if name in ("pure_callback", "io_callback", "buffer_callback"):
            yield _CALLBACK
        # The name of a jitted function decides nothing.
        options = sorted(x for x in step.params.items() if x[0] != "name")
        yield from _pieces([name, named(step.invars), named(step.outvars), options])
    yield from _pieces(named(jaxpr.outvars))


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, str | int | None):
        yield repr(value).encode()
    elif isinstance(value, list | tuple):
        yield b"(%d" % len(value)
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, set | frozenset):
        yield from _pieces(sorted(map(repr, value)))
    elif hasattr(value, "eqns"):
        yield from _program(value)
    elif isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        yield from _pieces(jax.random.key_data(value))
    elif hasattr(value, "__array__") and not isinstance(value, type):
        yield hashlib.sha256(np.asarray(value).tobytes()).digest()
    elif callable(value) and not isinstance(value, type):
        yield b"function"  # A derivative rule. Where one is used, its steps are in the program.
    else:
        yield _ADDRESS.sub("", repr(value)).encode()


def fingerprint(function: Callable[..., Any], *arguments: Any) -> tuple[str, bool]:
    """The digest, and whether it is complete: it cannot see what a callback to Python does."""
    # JAX would reuse its trace of a function that it has seen, so give it a new one.
    traced, outputs = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    # This setting changes the random numbers, but only when the program is compiled.
    digest, complete = hashlib.sha256(b"%d" % jax.config.values.get(_RANDOM_BITS, 1)), True
    for piece in _pieces([traced, str(jax.tree.structure(outputs))]):
        digest.update(piece + b"\0")
        complete &= piece is not _CALLBACK
    return digest.hexdigest(), complete
