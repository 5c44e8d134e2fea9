"""The element types that `npu_grouped_matmul` takes together on each chip, from its page and upstream's tests."""

from typing import NamedTuple

from torch_npu._card.chips import Family
from torch_npu._ops.quant.combinations import ABSENT, BF16, E8M0, F16, F32, HALF, HIF8, I4, I8, I32, WORD, Kinds
from torch_npu._ops.quant.dtypes import FLOAT8, FP4, FP8, INTEGERS, WIDE_FLOATS


class _Row(NamedTuple):
    x: Kinds
    weight: Kinds
    output_dtype: Kinds
    scale: Kinds = ABSENT
    per_token_scale: Kinds = ABSENT
    antiquant_scale: Kinds = ABSENT
    bias: Kinds = ()


_310P = (_Row(F16, F16, F16, bias=F16),)
_A2 = (
    *_310P,
    _Row(BF16, BF16, BF16, bias=F32),
    _Row(F32, F32, F32, bias=F32),
    _Row(F16, INTEGERS, F16, antiquant_scale=F16, bias=F16),
    _Row(BF16, INTEGERS, BF16, antiquant_scale=BF16, bias=F32),
    _Row(I8, I8, I8, WORD, bias=I32),
    _Row(I8, I8, I32, ABSENT + WORD, bias=I32),
    _Row(I8, I8, BF16, BF16, ABSENT + F32, bias=I32 + WIDE_FLOATS),
    _Row(I8, I8, F16, F32, ABSENT + F32, bias=I32 + WIDE_FLOATS),
    _Row(I8, I4, HALF, WORD, F32, bias=F32),
    _Row(I4, I4, HALF, WORD, ABSENT + F32),
)
_950 = (
    *_A2,
    _Row(F16, F16, F16, bias=F32),
    _Row(BF16, BF16, BF16, bias=BF16),
    _Row(I8, I4, HALF, F32, F32, F16, F32),
    *(_Row(half, INTEGERS + FLOAT8, half, antiquant_scale=half, bias=half + F32) for half in (F16, BF16)),
    *(_Row(half, FP4, half, antiquant_scale=E8M0, bias=half + F32) for half in (F16, BF16)),
    _Row(FP8[:1], FP4, HALF, ABSENT, E8M0, E8M0, HALF),
    _Row(I8, I8, HALF, WORD, bias=I32),
    _Row(I8, I8, BF16, F32, ABSENT + F32, bias=I32 + BF16 + F32),
    *(_Row(kinds, kinds, WIDE_FLOATS, WORD) for kinds in (FP8, HIF8)),
    *(_Row(kinds, kinds, WIDE_FLOATS, F32, ABSENT + F32) for kinds in (FP8, HIF8)),
    _Row(FP8, FP8, WIDE_FLOATS, E8M0, E8M0),
    _Row(FP4, FP4, WIDE_FLOATS, E8M0, E8M0, bias=F32),
)


def combinations(family: Family) -> list[_Row]:
    """A bias is always optional."""
    rows = {Family.A5: _950, Family.INFERENCE_310P: _310P}.get(family, _A2)
    return [row._replace(bias=row.bias + ABSENT) for row in rows]
