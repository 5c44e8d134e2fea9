"""Triton's arithmetic on NumPy arrays, where NumPy's own differs. No function here changes an array."""

from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl

# An array, or one of NumPy's scalars.
Array = Any

_DTYPES = {
    "int1": np.dtype(bool),
    "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8e4b8": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "fp8e5": np.dtype(ml_dtypes.float8_e5m2),
    "fp8e5b16": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"fp{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_NARROW_FLOATS = {dtype for name, dtype in _DTYPES.items() if "int" not in name and dtype.itemsize < 4}


def numpy_dtype(dtype: tl.dtype) -> np.dtype:
    scalar = dtype.scalar
    if not scalar.is_ptr() and scalar.name not in _DTYPES:
        raise NotImplementedError(f"The dtype {scalar} is not emulated.")
    return _DTYPES["int64" if scalar.is_ptr() else scalar.name]


def widen(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype in _NARROW_FLOATS else x


def constant(value: Any, dtype: np.dtype) -> Array:
    return np.asarray(value).astype(dtype)[()]


def expand(x: Array, shape: tuple[int, ...]) -> Array:
    if x.shape == shape:
        return x
    # Several times quicker than `broadcast_to` on small blocks.
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result


def convert(x: Array, dtype: np.dtype) -> Array:
    return widen(x).astype(dtype)


def convert_toward_zero(x: Array, dtype: np.dtype) -> Array:
    nearest = convert(x, dtype)
    overshot = ~(np.abs(widen(nearest)) <= np.abs(widen(x))) & ~np.isnan(x)
    bits = reinterpret(nearest, np.dtype(f"u{dtype.itemsize}"))
    return reinterpret(bits - overshot.astype(bits.dtype), dtype)


def saturate(x: Array, dtype: np.dtype) -> Array:
    """To an integer dtype. NaN gives zero."""
    x, limits = widen(x), np.iinfo(dtype)
    inside = np.where(x == x, x, 0).astype(dtype)
    return np.where(x >= limits.max, dtype.type(limits.max), np.where(x <= limits.min, dtype.type(limits.min), inside))


def float_to_int(x: Array, dtype: np.dtype) -> Array:
    """Triton leaves a value out of range undefined. It must not depend on the host's processor."""
    x = widen(x)
    if np.abs(x).max() < 2**31:
        return x.astype(np.int32).astype(dtype, copy=False)
    return saturate(x, dtype if dtype.itemsize >= 4 else np.dtype(np.int32)).astype(dtype)


def reinterpret(x: Array, dtype: np.dtype) -> Array:
    return np.asarray(x).view(dtype)[()]


def divide_toward_zero(x: Array, y: Array) -> Array:
    if y.size == 1 < x.size and y > 0 and x.min() >= 0:
        # As indices are. NumPy divides by one number many times faster than it takes a remainder.
        return x // y
    return (x - np.fmod(x, y)) // y


def multiply_high(x: Array, y: Array) -> Array:
    bits, unsigned = 8 * x.dtype.itemsize, np.dtype(f"u{x.dtype.itemsize}")
    wide_x, wide_y = (np.asarray(each).astype(unsigned).astype(np.uint64 if bits < 64 else object) for each in (x, y))
    return np.asarray(wide_x * wide_y >> bits).astype(unsigned).astype(x.dtype)


def multiply_add(x: Array, y: Array, z: Array) -> Array:
    if x.dtype.kind in "iu":
        return x * y + z
    return (x.astype(np.float64) * y.astype(np.float64) + z.astype(np.float64)).astype(x.dtype)


def dot(x: Array, y: Array, accumulator: Array) -> Array:
    if x.dtype.kind in "iu":
        # Exact, and unlike integers it reaches BLAS.
        return (x.astype(np.float64) @ y.astype(np.float64)).astype(np.int64).astype(np.int32) + accumulator
    return (widen(x) @ widen(y) + widen(accumulator)).astype(accumulator.dtype, copy=False)


def gather(x: Array, index: Array, axis: int) -> Array:
    outside = (index < 0) | (index >= x.shape[axis])
    if outside.any():
        raise IndexError(f"gather has the index {index[outside][0]}, but axis {axis} has {x.shape[axis]} elements.")
    return x[index] if x.ndim == 1 else np.take_along_axis(x, index.astype(np.int64), axis)


def histogram(x: Array, bins: int, mask: Array | None) -> Array:
    counted = (x >= 0) & (x < bins) & (True if mask is None else mask)
    return np.bincount(x[counted].astype(np.int64), minlength=bins).astype(np.int32)
