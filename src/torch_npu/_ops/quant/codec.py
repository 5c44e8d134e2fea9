"""Numbers to the bits of a narrow type, and back: rounding, saturation and packing."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_npu._card.dtypes import SCALE_WORDS
from torch_npu._ops.checks import not_emulated, require, require_choice
from torch_npu._ops.quant.dtypes import FP4_KINDS, FP8_KINDS, DType, storage_dtype

ROUND_MODES = ("rint", "round", "floor", "ceil", "trunc")
LARGEST = {
    DType.int4: 7.0,
    DType.int8: 127.0,
    DType.uint8: 255.0,
    DType.int32: 2.0**31 - 1,
    DType.float8_e4m3fn: 448.0,
    DType.float8_e5m2: 57344.0,
    DType.hifloat8: 32768.0,
    DType.float4_e2m1fn_x2: 6.0,
    DType.float4_e1m2fn_x2: 1.75,
}
_SMALLEST_INTEGER = {DType.int4: -8.0, DType.int8: -128.0, DType.uint8: 0.0, DType.int32: -(2.0**31)}
_FP4_MAGNITUDES = {
    DType.float4_e2m1fn_x2: (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0),
    DType.float4_e1m2fn_x2: (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75),
}
_NOT_EMULATED = (DType.float6_e2m3, DType.float6_e3m2, DType.uint1, DType.string)
_HIFLOAT8_NAN = 0x80
_FP19_MASK = -(1 << 13)


def encode(values: Tensor, kind: DType, round_mode: str | None = None, *, saturate: bool = True) -> Tensor:
    """`values` as a tensor of `storage_dtype(kind)`. Four-bit types are packed along the last dimension.

    Ties go to even by default, but away from zero for HiFloat8. NaN becomes 0 in a type that has none.
    Without `saturate`, an 8-bit float that overflows becomes inf, or NaN if it has no inf.
    """
    round_mode = round_mode or ("round" if kind is DType.hifloat8 else "rint")
    require_rounding(kind, round_mode)
    if kind in _SMALLEST_INTEGER:
        rounded = _round(values.double() if kind is DType.int32 else values.float(), round_mode)
        rounded = rounded.nan_to_num_(0.0).clamp_(_SMALLEST_INTEGER[kind], LARGEST[kind])
        return pack_int4(rounded.to(torch.int8)) if kind is DType.int4 else rounded.to(storage_dtype(kind))
    if kind in FP4_KINDS:
        values = values.float().nan_to_num(0.0)
        codes = _nearest(values, _FP4_MAGNITUDES[kind], round_mode)
        return _pack_nibbles(codes | (values.signbit().to(torch.uint8) << 3))
    if kind is DType.hifloat8:
        return _encode_hifloat8(values.float(), round_mode, saturate)
    if kind in _NOT_EMULATED:
        not_emulated(f"the type {kind}")
    if kind in FP8_KINDS:
        # PyTorch's own answer to an overflow of e4m3fn depends on its version.
        held = values.float().clamp(-LARGEST[kind], LARGEST[kind])
        if saturate:
            values = held
        elif kind is DType.float8_e4m3fn:
            values = held.masked_fill_(values.abs() > 464, math.nan)
    return values.to(storage_dtype(kind))


def require_rounding(kind: DType, round_mode: str) -> None:
    modes = ["rint"] if kind in FP8_KINDS else ["round"] if kind is DType.hifloat8 else ROUND_MODES
    require_choice("round_mode", round_mode, modes)


def decode(stored: Tensor, kind: DType, dim: int | None = None) -> Tensor:
    """The numbers in `stored`: int8 for int4, float32 for narrow floats, and other types as they are.

    Four-bit types unfold along `dim`, which defaults to `packed_dim(stored)`.
    """
    if kind is DType.int4 or kind in FP4_KINDS:
        dim = packed_dim(stored) if dim is None else dim
        packed = _bytes_of(stored.movedim(dim, -1))
        if kind is DType.int4:
            signed = packed.view(torch.int8)
            return torch.stack(((signed << 4) >> 4, signed >> 4), -1).flatten(-2).movedim(-1, dim)
        return _look_up(_fp4_pairs(kind), packed).flatten(-2).movedim(-1, dim)
    if kind is DType.hifloat8:
        return _look_up(_hifloat8_values(), stored.view(torch.uint8))
    if kind in _NOT_EMULATED:
        not_emulated(f"the type {kind}")
    if kind is DType.float8_e8m0fnu:
        return stored.view(torch.float8_e8m0fnu).float()
    stored = stored.view(storage_dtype(kind))
    return stored.float() if kind in FP8_KINDS else stored


def packed_dim(stored: Tensor) -> int:
    """Four-bit elements are neighbours in memory, so a transposed matrix has them packed down its columns."""
    if stored.dim() < 2 or stored.stride(-2) != 1 or stored.stride(-1) != stored.shape[-2]:
        return -1
    return -1 if stored.shape[-1] == 1 and stored.shape[-2] == 1 else -2


def is_transposed(matrix: Tensor) -> bool | None:
    """None if the strides cannot tell."""
    return None if min(matrix.shape[-2:]) <= 1 else packed_dim(matrix) == -2


def swaps_dims(tensor: Tensor, dim: int) -> bool | None:
    """Upstream's test of whether `dim` and the next are transposed, which suits paired scales too."""
    if tensor.shape[dim] == tensor.shape[dim + 1] == 1:
        return None
    return tensor.stride(dim + 1) == tensor.stride(dim) * tensor.shape[dim]


def unpacked_shape(stored: Tensor, kind: DType, dim: int | None = None) -> list[int]:
    """The shape of `decode(stored, kind, dim)`."""
    shape = list(stored.shape)
    if kind is DType.int4 or kind in FP4_KINDS:
        shape[packed_dim(stored) if dim is None else dim] *= 2 * stored.element_size()
    return shape


def require_packable(shape: Sequence[int], kind: DType, upstream: str = "") -> int:
    """How many values of `kind` share a stored element. They must fill the last dimension."""
    count = 8 if kind is DType.int4 else 2 if kind in FP4_KINDS else 1
    if count > 1 and not (shape and shape[-1] % count == 0):
        require(False, "the last dimension", f"be a multiple of {count} for {kind}", list(shape), upstream=upstream)
    return count


def empty_codes(like: Tensor, kind: DType, shape: Sequence[int] | None = None) -> Tensor:
    """Room for what `encode` makes of values of `shape`, by default that of `like`."""
    sizes = list(like.shape if shape is None else shape)
    if (count := require_packable(sizes, kind)) > 1:
        sizes[-1] //= count
    return like.new_empty(sizes, dtype=storage_dtype(kind))


def writable(tensor: Tensor) -> Tensor:
    """Elements of one byte as uint8, since PyTorch cannot fill or index every narrow float."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def pack_int4(values: Tensor) -> Tensor:
    """The low four bits of eight neighbours in one int32, the first of them lowest."""
    require(values.shape[-1] % 8 == 0, "the last dimension", "be a multiple of 8 for int4", values.shape)
    packed = _pack_nibbles(values.to(torch.uint8) & 0xF)
    return _reinterpret(packed, torch.int32, values.shape[-1] // 8)


def truncate_to_fp19(scale: Tensor) -> Tensor:
    """The 19 leading bits of a float32, which are all that the card's matrix unit takes of a scale."""
    return (scale.view(torch.int32) & _FP19_MASK).view(torch.float32)


def encode_quant_param(scale: Tensor, offset: Tensor | None = None, *, round_to_nearest: bool = False) -> Tensor:
    """The int64 of `npu_trans_quant_param`: an FP19 scale in bits 13 to 31, an int9 offset from bit 37, and bit 46."""
    bits = scale.view(torch.int32).long()
    if round_to_nearest:
        bits = bits + 0xFFF + ((bits >> 13) & 1)
    word = (bits & 0xFFFFE000) | (1 << 46)
    return word if offset is None else word | ((offset.round().nan_to_num(0.0).clamp(-256, 255).long() & 0x1FF) << 37)


def decode_quant_param(word: Tensor) -> tuple[Tensor, Tensor]:
    """The float32 scale and offset in an int64 or uint64 scale."""
    word = word.view(torch.int64)
    return truncate_to_fp19(word.int().view(torch.float32)), ((word << 18) >> 55).float()


def decode_scale(scale: Tensor) -> Tensor:
    """Any scale as float32: a float, a word from `npu_trans_quant_param`, or e8m0, for which plain bytes are taken."""
    if scale.dtype in SCALE_WORDS:
        return decode_quant_param(scale)[0]
    if scale.dtype in (torch.uint8, torch.int8):
        return decode(scale, DType.float8_e8m0fnu)
    return scale.float()


def _round(values: Tensor, round_mode: str) -> Tensor:
    if round_mode == "round":
        whole = values.trunc()
        return whole + ((values - whole) * 2).trunc_().nan_to_num_(0.0)
    return getattr(values, "round" if round_mode == "rint" else round_mode)()


def _nearest(values: Tensor, magnitudes: tuple[float, ...], round_mode: str) -> Tensor:
    """For each value, the index of the magnitude that it rounds to. `magnitudes` ascend from zero."""

    def count(bounds: list[float] | tuple[float, ...], *, inclusive: bool) -> Tensor:
        size = values.abs().contiguous()
        if len(bounds) < 8:  # a few vector passes beat a search
            passed = [(size >= bound if inclusive else size > bound).view(torch.uint8) for bound in bounds]
            return functools.reduce(Tensor.add_, passed)
        table = torch.tensor(bounds, dtype=torch.float32, device=values.device)
        return torch.bucketize(size, table, right=inclusive, out_int32=True)

    if round_mode in ("rint", "round"):
        middles = [(low + high) / 2 for low, high in itertools.pairwise(magnitudes)]
        if round_mode == "rint":  # one float32 step up, so that a tie stays on the even index below
            middles = [m if index % 2 else m + 2.0 ** (math.frexp(m)[1] - 24) for index, m in enumerate(middles)]
        return count(middles, inclusive=True)
    inward = count(magnitudes[1:], inclusive=True)
    if round_mode == "trunc":
        return inward
    return torch.where(
        values < 0 if round_mode == "floor" else values > 0, count(magnitudes[:-1], inclusive=False), inward
    )


def _hifloat8_magnitude(code: int) -> float:
    """A prefix gives the width of a sign-and-magnitude exponent with a hidden bit (arXiv:2409.16626, section 2)."""
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    width = 4 if code >= 96 else 3 if code >= 64 else 2 if code >= 32 else 1 if code >= 16 else 0
    mantissa_width = min(3, 5 - width)
    exponent = 0
    if width:
        field, hidden = code >> mantissa_width, 1 << (width - 1)
        exponent = (hidden + field % hidden) * (-1 if field & hidden else 1)
    return math.ldexp(1 + code % (1 << mantissa_width) / (1 << mantissa_width), exponent)


@functools.cache
def _hifloat8_values() -> tuple[float, ...]:
    positive = [m if m <= LARGEST[DType.hifloat8] else math.inf for m in map(_hifloat8_magnitude, range(128))]
    return (*positive, math.nan, *(-value for value in positive[1:]))


@functools.cache
def _hifloat8_ladder() -> tuple[tuple[float, ...], tuple[int, ...]]:
    """The magnitudes in ascending order, and their codes. The last is the one that stands for inf."""
    codes = tuple(sorted(range(128), key=_hifloat8_magnitude))
    return tuple(map(_hifloat8_magnitude, codes)), codes


def _encode_hifloat8(values: Tensor, round_mode: str, saturate: bool) -> Tensor:
    magnitudes, codes = _hifloat8_ladder()
    steps = _nearest(values, magnitudes[:-1] if saturate else magnitudes, round_mode)
    unsigned = torch.tensor(codes, dtype=torch.uint8, device=values.device)[steps]
    negative = (values < 0) & (unsigned != 0)  # there is one zero
    return (unsigned | (negative.to(torch.uint8) << 7)).masked_fill_(values.isnan(), _HIFLOAT8_NAN)


@functools.cache
def _fp4_pairs(kind: DType) -> tuple[tuple[float, float], ...]:
    values = (*_FP4_MAGNITUDES[kind], *(-magnitude for magnitude in _FP4_MAGNITUDES[kind]))
    return tuple((low, high) for high in values for low in values)


def _look_up(table: tuple[object, ...], codes: Tensor) -> Tensor:
    values = torch.tensor(table, dtype=torch.float32, device=codes.device)
    return values.index_select(0, codes.reshape(-1).int()).view(*codes.shape, *values.shape[1:])


def _pack_nibbles(codes: Tensor) -> Tensor:
    require(codes.shape[-1] % 2 == 0, "the last dimension", "be even for a 4-bit type", codes.shape)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def _bytes_of(tensor: Tensor) -> Tensor:
    if tensor.element_size() == 1:
        return tensor.view(torch.uint8)
    return _reinterpret(tensor, torch.uint8, tensor.shape[-1] * tensor.element_size())


def _reinterpret(tensor: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    """`view(dtype)`, which by itself refuses the strides that dimensions of size 0 or 1 can have."""
    flat = tensor.contiguous().view(-1)
    flat = flat.as_strided(flat.shape, (1,))
    return flat.view(dtype).view(*tensor.shape[:-1], width)
