"""The checks in upstream's own kernels that PyTorch's CPU kernels do not make."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from torch_npu._card.chips import A2_AND_LATER, Chip, Family
from torch_npu._card.errors import Code, aclnn_failure, refusal
from torch_npu._card.rules import cann, upstream
from torch_npu._card.rules.call import Call
from torch_npu._card.rules.watch import Rule, When

# PyTorch's names for dtypes in its C++ errors: of the scalar type, and of the C++ type where a row needs that.
_TYPE_NAMES = {
    torch.bool: "Bool",
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.uint16: "UInt16",
    torch.uint32: "UInt32",
    torch.uint64: "UInt64",
    torch.complex32: "ComplexHalf",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
}
_CPP_NAMES = {
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "c10::complex<float>",
    torch.complex128: "c10::complex<double>",
}
_FLOAT64 = frozenset({torch.float64})
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_WIDE = _FLOAT64 | cann.COMPLEX
_FLOAT8_AND_FLOAT4 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2})


def _always(call: Call) -> bool:
    return True


def _takes_fast_route(call: Call) -> bool:
    """Other lists go tensor by tensor, through the ordinary ops."""
    first = call.tensors[0][1]
    return all(t.dtype is first.dtype and t.device == first.device and t.is_contiguous() for _, t in call.tensors)


@dataclass(frozen=True)
class Refuses:
    """The kernel refuses these dtypes for its first argument."""

    ops: str
    dtypes: frozenset[torch.dtype]
    text: str  # {name} and {cpp_name} stand for the dtype
    kernel: str  # the start of its file's name
    code: Code | None = Code.TYPE
    chips: tuple[Family, ...] = tuple(Family)
    applies: Callable[[Call], bool] = _always

    def check(self, call: Call) -> None:
        dtype = call.dtypes[0][1] if call.dtypes else None
        if dtype in self.dtypes and not call.takes_older_kernel and self.applies(call):
            text = self.text.format(name=_TYPE_NAMES.get(dtype), cpp_name=_CPP_NAMES.get(dtype))
            error = refusal(text, self.code) if self.code else RuntimeError(text)
            call.refuse(error, upstream.in_kernel(self.kernel), cann.fix_for(dtype))


def _foreach(ops: str, kernel: str, allowed: str = "half, float or bfloat16", code: Code | None = None) -> Refuses:
    return Refuses(ops, _WIDE, f"input must be {allowed}", f"Foreach{kernel}", code, A2_AND_LATER, _takes_fast_route)


TABLE = (
    Refuses(
        "sort.stable sort.values_stable argsort.stable", _FLOAT64, "Input data type should not be float64 ", "Sort"
    ),
    Refuses(
        "upsample_bilinear2d", _FLOAT64, "upsample_binlinear_2d not support torch.fp64 dtypes", "UpsampleBilinear2d"
    ),
    Refuses(
        "_linalg_svd.",
        frozenset(_CPP_NAMES) - {torch.float32},
        "svd_npu only supported Float, but get{cpp_name}",
        "LinalgSvd",
    ),
    Refuses("random_.from", cann.WIDE_UNSIGNED, "self scalar_type:{name}is not surpported.", "Random"),
    Refuses(
        "random_.",
        cann.WIDE_UNSIGNED,
        "self scalar_type:{name}is not surpported.",
        "Random",
        chips=tuple(family for family in Family if family is not Family.A5),
    ),
    Refuses(
        "round.decimals round_.decimals round.decimals_out",
        frozenset(_TYPE_NAMES),
        "\"round_npu\" not implemented for '{name}'",
        "RoundDecimals",
    ),
    Refuses(
        "_thnn_fused_lstm_cell",
        frozenset({torch.bfloat16, torch.float64}),
        "lstm_cell input_gates must be float or half",
        "LstmCell",
        code=None,
    ),
    _foreach("_foreach_exp", "Exp"),
    _foreach("_foreach_expm1", "Expm1"),
    _foreach("_foreach_log", "Log"),
    _foreach("_foreach_log2", "Log2"),
    _foreach("_foreach_log10", "Log10"),
    _foreach("_foreach_log1p", "Log1p"),
    _foreach("_foreach_reciprocal", "Reciprocal", code=Code.TYPE),
    _foreach("_foreach_neg", "Neg", "half or float or int32 or bfloat16", Code.TYPE),
    _foreach("_foreach_zero", "ZeroInplace", "half, float, int or short or bfloat16", Code.TYPE),
    _foreach("_foreach_pow.Scalar _foreach_pow_.Scalar", "PowScalar", "half, float, int32 or bfloat16"),
    _foreach("_foreach_div.Scalar _foreach_div_.Scalar _foreach_div.ScalarList _foreach_div_.ScalarList", "Div"),
)


def rules(chip: Chip) -> Iterator[Rule]:
    for row in TABLE:
        if chip.family in row.chips:
            yield Rule(upstream.overloads(row.ops), When(dtypes=row.dtypes), row.check)
    yield Rule(["scaled_dot_product_attention"], When(mixed=_FLOATS), _check_attention_mask)
    yield Rule(upstream.overloads("affine_grid_generator_backward"), When(min_rank=5), _check_affine_grid)
    if chip.family is Family.A5:
        yield Rule(["constant_pad_nd"], When(dtypes=_FLOAT8_AND_FLOAT4), _check_negative_padding)


def _check_attention_mask(call: Call) -> None:
    """The CPU also takes a float32 mask with any query."""
    mask, query = call["attn_mask"], call["query"]
    if mask is not None and mask.dtype is not query.dtype and {mask.dtype, query.dtype} <= _FLOATS:
        text = (
            "Expected attn_mask dtype to be bool or to match query dtype, but got attn_mask.dtype: "
            f"{_CPP_NAMES[mask.dtype]} and  query.dtype: {_CPP_NAMES[query.dtype]} instead."
        )
        call.refuse(
            refusal(text, Code.NOT_SUPPORT),
            upstream.in_kernel("ScaledDotProductAttention"),
            "Pass a bool mask, which also takes the fused kernel, or attn_mask.to(query.dtype).",
        )


def _check_affine_grid(call: Call) -> None:
    if len(call["size"]) == 5 and not call.takes_older_kernel:
        call.refuse(
            refusal("AffineGridGeneratorBackward needs 4d (spatial) input.", Code.PARAM),
            upstream.in_kernel("AffineGridGeneratorBackward"),
            "Build a 3-D grid that needs a gradient on the CPU.",
        )


def _check_negative_padding(call: Call) -> None:
    """Upstream's test shows the refusal, but not its words."""
    if call["self"].dtype in _FLOAT8_AND_FLOAT4 and min(call["pad"], default=0) < 0:
        call.refuse(
            aclnn_failure("aclnnConstantPadNd", "The padding of a float8 or float4 tensor cannot be negative."),
            upstream.in_op_plugin("test/test_base_ops/test_constant_pad_nd.py"),
            "Take a slice instead.",
        )
