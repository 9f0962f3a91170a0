"""How finely the numbers were stored, read from the numbers themselves."""

from typing import NamedTuple

import numpy as np

from rvsd_jax.discovery.thresholds import ROUNDING, STORED_DIGITS

_SAMPLE = 256
_SHORT = 12  # Half the bits of single precision.
_SINGLE = float(np.finfo(np.float32).eps)


class Precision(NamedTuple):
    """An entry x may be off by ``relative · |x| + absolute``."""

    relative: float = ROUNDING
    absolute: float = 0.0
    arithmetic: float = ROUNDING
    """What a computation in the numbers' format leaves of a result that should be zero."""


DOUBLE = Precision()


def sample(values: np.ndarray) -> np.ndarray:
    """Distinct sizes of real and imaginary parts, from all over an array."""
    flat = values.ravel("K")
    picks = flat[np.linspace(0, flat.size - 1, min(flat.size, _SAMPLE**2 // 16)).astype(int)]
    if np.count_nonzero(picks) < _SAMPLE < flat.size:
        picks = flat[flat != 0]
    sizes = np.unique(np.abs(np.append(picks.real, picks.imag)))
    sizes = sizes[sizes > 0]
    return sizes[:: len(sizes) // _SAMPLE + 1]


def significant_bits(sizes: np.ndarray) -> np.ndarray:
    """The length of each number's binary mantissa, less its trailing zeros."""
    mantissas = np.ldexp(np.frexp(sizes)[0], 53).astype(np.int64)
    return 53 - np.log2(mantissas & -mantissas)


def is_short(values: np.ndarray) -> bool:
    """Whether most mantissas are short, as when nearly equal numbers are subtracted."""
    return bool(np.median(significant_bits(sample(values))) <= _SHORT)


def stored_precision(values: np.ndarray) -> Precision:
    """Single precision or a fixed number of digits, if every number fits and most need it all.

    Integers and short numbers such as 0.25 are exact, whatever their dtype.
    """
    sizes = sample(values)
    if np.array_equal(sizes, np.round(sizes)) and sizes.max(initial=0) < 2**53:
        return DOUBLE
    bits = significant_bits(sizes)
    if bits.max() <= 24 and np.mean(bits > _SHORT) >= 1 / 4:
        return Precision(4 * _SINGLE, 0.0, 4 * _SINGLE)
    texts = [np.format_float_scientific(x, trim="-").split("e") for x in sizes]
    digits = np.array([len(mantissa.replace(".", "")) for mantissa, _ in texts])
    decimals = digits - 1 - np.array([int(exponent) for _, exponent in texts])
    if digits.max() not in STORED_DIGITS:
        return DOUBLE
    full_digits, full_decimals = (np.mean(x == x.max()) for x in (digits, decimals))
    if max(full_digits, full_decimals) < 1 / 4:
        return DOUBLE
    # Half a unit of the last place, which is 1.7 times the typical error.
    if full_decimals > full_digits:
        return Precision(ROUNDING, 10.0 ** -float(decimals.max()) / 2)
    return Precision(max(ROUNDING, 10.0 ** (1 - float(digits.max())) / 2))
