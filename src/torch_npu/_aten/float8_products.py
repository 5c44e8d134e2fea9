"""`_scaled_mm` and `_scaled_grouped_mm`, which only Ascend950 has. `_card.rules.chip_gaps` refuses them elsewhere.

As on the card, a scale's shape says how it applies; the recipes, swizzles and `use_fast_accum` change nothing.
Limits and error texts are from upstream's op_plugin/ops/opapi/Scaled*Mm*KernelNpuOpApi.cpp.
"""

import functools
import itertools

import torch
from torch import Tensor

from torch_npu._aten.overloads import register_forms
from torch_npu._card import findings
from torch_npu._card.dtypes import FLOATS, FP8, HALF
from torch_npu._card.errors import Code, refusal, type_name
from torch_npu._card.rules.upstream import in_kernel
from torch_npu._card.units import ceil_div
from torch_npu._core.dispatch import register_host_kernel

_E8M0 = torch.float8_e8m0fnu
_BLOCK, _MX_BLOCK = 128, 32
_KERNELS = {"_scaled_mm": "ScaledMm", "_scaled_grouped_mm": "ScaledGroupMm", "_scaled_grouped_mm_v2": "ScaledGroupMmV2"}


def _check(condition: object, message: str, code: Code | None = Code.PARAM) -> None:
    """Without this the call has no meaning."""
    if not condition:
        raise refusal(message, code)


def _limit(condition: object, message: str, code: Code | None = Code.TYPE, op: str = "_scaled_mm") -> None:
    """The card refuses this, but the product can be computed."""
    if not condition:
        findings.refuse(f"aten::{op}", refusal(message, code), source=in_kernel(_KERNELS[op]))


def _first(scales: list[Tensor], name: str) -> Tensor:
    _check(scales, f"{name} must not be empty")
    return scales[0]


def _scaled(x: Tensor, scale: Tensor, name: str) -> Tensor:
    """`x` in float32 times its scale. Both have the contracted dimension second."""
    rows, depth = x.shape
    if scale.dtype is _E8M0:
        # Two neighbouring blocks share one entry of the second dimension.
        if scale.shape == (rows, ceil_div(depth, 2 * _MX_BLOCK), 2):
            return x.float() * scale.float().flatten(1).repeat_interleave(_MX_BLOCK, 1)[:, :depth]
    elif scale.numel() == 1 or scale.shape in ((rows,), (rows, 1)):
        return x.float() * scale.reshape(-1, 1)
    elif (
        scale.dim() == 2 and len(scale) in (rows, ceil_div(rows, _BLOCK)) and scale.shape[1] == ceil_div(depth, _BLOCK)
    ):
        by_row = scale if len(scale) == rows else scale.repeat_interleave(_BLOCK, 0)[:rows]
        return x.float() * by_row.repeat_interleave(_BLOCK, 1)[:, :depth]
    raise refusal(
        f"{name} must hold float32 for the whole tensor, for each of its {rows} vectors or for each block of {_BLOCK}, "
        f"or float8_e8m0fnu pairs for blocks of {_MX_BLOCK}, but got {scale.numel()} {scale.dtype} values in "
        f"{scale.dim()} dimensions for vectors of length {depth}",
        Code.PARAM,
    )


def _product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    by_column = scale_b.transpose(0, 1) if scale_b.dim() > 1 else scale_b
    return _scaled(a, scale_a, "scale_a") @ _scaled(b.T, by_column, "scale_b").T


def _check_bias(bias: Tensor, columns: int, dtype: torch.dtype) -> None:
    _check(bias.numel() == columns, f"Bias must be size {columns} but got {bias.numel()}")
    _limit(dtype is not torch.float32, "Bias is not supported when out_dtype is set to Float32")
    _limit(bias.dtype in HALF, f"Bias must be BFloat16 or Half, but got {type_name(bias.dtype)}")
    needed = "BFloat16" if dtype is torch.bfloat16 else "Float16"
    _limit(
        bias.dtype is dtype or dtype not in HALF,
        f"Bias must be {needed} to compute {type_name(dtype)} output, but got {type_name(bias.dtype)}",
    )


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    for name, x, scale in (("a", a, scale_a), ("b", b, scale_b)):
        got = type_name(x.dtype)
        _limit(x.dtype in FP8, f"mat_{name} must be float8 type (Float8_e4m3fn or Float8_e5m2), but got {got}")
        _check(x.dim() == 2, f"mat_{name} must be a matrix, please check mat_{name} dim num.")
        got = type_name(scale.dtype)
        _limit(
            scale.dtype in (torch.float32, _E8M0), f"scale_{name} must be float32 or float8_e8m0 type, but got {got}"
        )
    _limit({a.dtype, b.dtype} != {torch.float8_e5m2}, "Multiplication of two Float8_e5m2 matrices is not supported")
    _check(a.shape[1] == len(b), f"mat_a and mat_b shapes cannot be multiplied ({list(a.shape)} and {list(b.shape)})")
    out_dtype = out_dtype or a.dtype
    # PyTorch applies scale_result only to a float8 result, which the card cannot give.
    (_check if out_dtype in FP8 else _limit)(
        scale_result is None,
        "scale_result is not supported currently, as output float8 type is not enabled.",
        Code.NOT_SUPPORT,
    )
    _limit(out_dtype in FLOATS, f"out_dtype must be Float32, BFloat16, or Float16, but got {type_name(out_dtype)}")
    if bias is not None:
        _check_bias(bias, b.shape[1], out_dtype)
    if a.dtype == b.dtype and scale_a.dim() == scale_b.dim() == 2 and scale_a.shape[1] == len(scale_b) == 1:
        _limit(a.stride(1) == 1, "mat_a must be contiguous in last dim", None)
        _limit(b.stride(0) == 1, "mat_b must be contiguous in first dim", None)

    product = _product(a, b, scale_a, scale_b)
    return (product if bias is None else product.add_(bias.flatten())).to(out_dtype)


def _scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scales_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scales_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: list[int] | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    _check(not contraction_dim or len(contraction_dim) == 2, "contraction_dim must have exactly 2 elements")
    _check(
        not contraction_dim or (contraction_dim[0] in (1, -1) and contraction_dim[1] in (0, -2)),
        f"Only the columns of mat_a and the rows of mat_b can be contracted, but got contraction_dim={contraction_dim}",
    )
    return _scaled_mm(a, b, _first(scales_a, "scale_a"), _first(scales_b, "scale_b"), bias, None, out_dtype)


def _check_grouped_operands(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
    if a.dtype not in FP8 or b.dtype not in FP8:
        raise ValueError(f"failed to find valid scaled gemm implementation for {a.dtype} and {b.dtype}")
    for name, x in (("a", a), ("b", b)):
        _check(x.dim() in (2, 3), f"Input tensor mat_{name} must be 2D or 3D, received {x.dim()}D")
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        _check(
            scale.dtype in (torch.float32, _E8M0), f"{name} must be float32 or float8_e8m0fnu, but got {scale.dtype}"
        )
        _check(
            scale.dtype is _E8M0 or scale.dim() in (1, 2),
            f"{name} dimension must be 1D or 2D for fp8, actual dimension: {scale.dim()}",
        )
    _check(a.shape[-1] == b.shape[-2], "contraction dimension mismatch between mat_a and mat_b")


def _grouped_product(
    name: str,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offsets: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    _check((offsets is not None) == (2 in (a.dim(), b.dim())), "offsets required when using 2D input tensor")
    if offsets is not None:
        _check(offsets.dim() == 1, "offsets tensor must be 1D")
        check = _check if offsets.is_floating_point() else functools.partial(_limit, op=name)
        check(offsets.dtype is torch.int32, "offsets data type must be int32", None)
    subject = f"NPU {name}" if name.endswith("v2") else f"{name} on NPU"
    _limit(out_dtype in (None, torch.bfloat16), f"{subject} only supports BF16 output type", None, name)
    _check(b.dim() == 3 and (a.dim() == 2 or len(b) > 1), "K_SPLIT (group_type=2) is not supported yet.", None)
    if offsets is None:
        raise NotImplementedError(f"{name} with a 3-D mat_a is not emulated: pass its rows as a matrix, with offsets")

    spans = list(itertools.pairwise([0, *offsets.tolist()]))
    _check(
        len(spans) == len(b) and all(start <= end <= len(a) for start, end in spans),
        f"offsets must hold {len(b)} rising ends, up to {len(a)}, but got {offsets.tolist()}",
    )
    if scale_b.dtype is _E8M0 and scale_b.dim() == 3:
        scale_b = scale_b.unsqueeze(0)
    _check(scale_a.shape[:1] == a.shape[:1], f"scale_a size[0] must equal {len(a)}")
    _check(scale_b.dim() > 1 and len(scale_b) == len(b), "scale_b size[0] must equal mat_b batch dim (G)")
    result = a.new_zeros((len(a), b.shape[2]), dtype=out_dtype or torch.bfloat16)
    for (start, end), weight, scale in zip(spans, b, scale_b, strict=True):
        result[start:end] = _product(a[start:end], weight, scale_a[start:end], scale)
    return result


def _scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    _check_grouped_operands(a, b, scale_a, scale_b)
    _check(bias is None, "NPU _scaled_grouped_mm does not support bias yet")
    _check(scale_result is None, "NPU _scaled_grouped_mm does not support scale_result yet")
    return _grouped_product("_scaled_grouped_mm", a, b, scale_a, scale_b, offsets, out_dtype)


def _scaled_grouped_mm_v2(
    a: Tensor,
    b: Tensor,
    scales_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scales_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: list[int] | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    scale_a, scale_b = _first(scales_a, "scale_a"), _first(scales_b, "scale_b")
    _check_grouped_operands(a, b, scale_a, scale_b)
    limit = functools.partial(_limit, code=None, op="_scaled_grouped_mm_v2")
    limit(a.shape[-1] % 16 == 0, f"mat_a trailing dimension must be multiple of 16, current shape: {list(a.shape)}")
    limit(b.shape[-1] % 16 == 0, f"mat_b dimensions must be multiple of 16, current shape: {list(b.shape)}")
    _check(bias is None, "NPU _scaled_grouped_mm_v2 does not support bias parameter")
    return _grouped_product("_scaled_grouped_mm_v2", a, b, scale_a, scale_b, offsets, out_dtype)


for _kernel in (_scaled_mm, _scaled_mm_v2):
    register_forms(_kernel.__name__, _kernel, out="out")
for _grouped in (_scaled_grouped_mm, _scaled_grouped_mm_v2):
    register_host_kernel(f"aten::{_grouped.__name__}", _grouped)
