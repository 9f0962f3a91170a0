"""Copying host arrays to the device."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rvsd_jax.backend import cpu
from rvsd_jax.backend.compiling import is_plain_call

_ALIGNMENT = 64  # XLA adopts host memory that starts at a multiple of this many bytes.


def to_device(array: np.ndarray) -> Array:
    """``jnp.asarray``, which on a CPU is up to five times slower than a copy by NumPy."""
    if array.nbytes < cpu.HOST_COPY_FROM or not is_plain_call() or jax.default_backend() != "cpu":
        return jnp.asarray(array)
    room = np.empty(array.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % _ALIGNMENT)
    copy[...] = array
    return jax.device_put(copy)
