"""What an op's work is at least. The core asks `cost` once for each op, and `flops` for each call that has a formula.

A lower bound rests on these counts, so whatever a kernel might skip is left out.
"""

import math
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from torch_npu._core import dispatch


class Cost(NamedTuple):
    whole_arguments: int  # a bit for each argument all of whose elements are read or written
    left_factor: int  # of a plain product, whose right factor is the next argument; otherwise -1
    has_formula: bool
    writes_results: bool


_ALL, _FIRST = (1 << 64) - 1, 1
_LEFT_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm"), 0),
    **dict.fromkeys(("addmm", "addbmm", "baddbmm", "addmv", "_addmm_activation"), 1),
}
# Beside pointwise ops and products. Any other op may index its arguments, or want only their shapes.
_TOUCHES_ALL = re.compile(
    r"_foreach_.*|_fused_(adam|sgd).*|copy|fill|zero|cat|stack|flip|roll|sum|mean|prod|a?max|a?min|argm(ax|in)|var|std"
    r"|(var|std)_mean|linalg_vector_norm|cumsum|sort|topk|_(log_)?softmax(_backward_data)?|native_dropout(_backward)?"
    r"|native_(layer|group|batch)_norm|(gelu|silu|threshold)(_backward)?|normal|uniform|bernoulli|random"
    r"|npu_((add_|gemma_)?rms_norm|swiglu|rotary_mul|(fast_)?gelu)(_backward)?|npu_(dynamic_quant|quantize|linear)"
    r"|npu_(quant_matmul|weight_quant_batchmatmul|matmul_add_fp32)"
)
_TOUCHES_FIRST = re.compile(r"native_(layer|group|batch)_norm_backward|embedding_dense_backward|convolution_backward")
_HAS_PRODUCTS = re.compile(r"attention(?!_update)|matmul|(^|_)[bg]?mm|linear(_|$)|ffn|conv(\d|_|olution)|mla|lstm|gru")
_UNLIMITED = 1 << 62


def cost(op: str) -> Cost:
    name = _short_name(op)
    left = _LEFT_FACTORS.get(name, -1)
    if left >= 0:
        whole = 0b11 << left
    elif _TOUCHES_ALL.fullmatch(name) or (op.startswith("aten::") and _is_pointwise(op)):
        whole = _ALL
    else:
        whole = _FIRST if name in _FORMULAS or _TOUCHES_FIRST.fullmatch(name) else 0
    return Cost(whole, left, name in _FORMULAS, writes_results=not name.startswith("empty"))


def has_uncounted_products(op: str) -> bool:
    is_counted = op.startswith("aten::") or _short_name(op) in _FORMULAS
    return not is_counted and bool(_HAS_PRODUCTS.search(op.rpartition("::")[2]))


def flops(op: str, args: Sequence[Any], result_shape: Sequence[int]) -> tuple[float, int]:
    """The FLOPs of the call's products, and the width in bits that sets their rate."""
    call = SimpleNamespace(**dict(zip(dispatch.argument_names(op), args, strict=True)), shape=result_shape)
    # Beside int8, a type that is no wide float may hold packed 4-bit values.
    is_wide = args[0].is_floating_point() and args[0].itemsize > 1
    bits = 16 if is_wide else 8 if args[0].dtype is torch.int8 else 4
    return float(_FORMULAS[_short_name(op)](call)), bits


def _short_name(op: str) -> str:
    """Empty for another library's op, whose name says nothing."""
    library, _, name = op.partition("::")
    return name.partition(".")[0].removesuffix("_") if library in ("aten", "npu", "npu_emu") else ""


def _is_pointwise(op: str) -> bool:
    return torch.Tag.pointwise in dispatch.find_op(op).tags


def _rows_times_matrix(rows: torch.Tensor, call: Any) -> int:
    return 2 * math.prod(call.shape) * rows.shape[-1]


def _convolution(call: Any, output: Sequence[int]) -> int:
    return 2 * math.prod(call.input.shape if call.transposed else output) * math.prod(call.weight.shape[1:])


def visible_pairs(rows: int, columns: int, before: int = _UNLIMITED, after: int = _UNLIMITED) -> int:
    """How many scores have their key at most `before` places before their query, and `after` places after it."""

    def up_to(diagonal: int) -> int:
        def triangle(side: int) -> int:
            return max(side, 0) * (side + 1) // 2

        reach = rows + diagonal
        return triangle(reach) - triangle(diagonal) - triangle(reach - columns) + triangle(diagonal - columns)

    return max(up_to(after) - up_to(-before - 1), 0)


def _plain_attention(call: Any) -> int:
    *batch, rows, width = call.query.shape
    pairs = visible_pairs(rows, call.key.shape[-2], after=0 if call.is_causal else _UNLIMITED)
    return 2 * math.prod(batch) * pairs * (width + call.value.shape[-1])


def _fusion_attention(call: Any) -> int:
    layout = call.input_layout.upper()
    query, key, value = (dict(zip(layout, x.shape, strict=False)) for x in (call.query, call.key, call.value))
    if "H" in layout:
        width = query["H"] + query["H"] * value["H"] // max(key["H"], 1)
    else:
        width = query["N"] * (query["D"] + value["D"])
    if "T" not in layout:
        return 2 * width * query["B"] * _fused_pairs(call, query["S"], key["S"])
    if not all(isinstance(ends, list) for ends in (call.actual_seq_qlen, call.actual_seq_kvlen)):
        return 0
    rows, columns = (
        [max(end - start, 0) for start, end in zip([0, *ends], ends, strict=False)]
        for ends in (call.actual_seq_qlen, call.actual_seq_kvlen)
    )
    return 2 * width * sum(_fused_pairs(call, *sizes) for sizes in zip(rows, columns, strict=False))


def _fused_pairs(call: Any, rows: int, columns: int) -> int:
    if call.atten_mask is None or call.sparse_mode == 1:
        return rows * columns
    before, after = (vars(call).get(f"{end}_tockens", vars(call).get(f"{end}_tokens")) for end in ("pre", "next"))
    shift = columns - rows  # from the upper left corner's diagonal to the lower right's
    bands = {0: (before, after), 2: (_UNLIMITED, 0), 4: (before - shift, after + shift)}
    bands |= dict.fromkeys((3, 5, 6), (_UNLIMITED, shift))
    return visible_pairs(rows, columns, *bands[call.sparse_mode]) if call.sparse_mode in bands else 0


# Attention's backward has four products to the forward's two, and a fifth if it recomputes the scores.
_FORMULAS: dict[str, Callable[[Any], int]] = {
    "convolution": lambda call: _convolution(call, call.shape),
    "_convolution": lambda call: _convolution(call, call.shape),
    "convolution_backward": lambda call: sum(call.output_mask[:2]) * _convolution(call, call.grad_output.shape),
    "_scaled_dot_product_flash_attention_for_cpu": _plain_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda call: 2 * _plain_attention(call),
    "attention": _plain_attention,
    "attention_backward": lambda call: 2 * _plain_attention(call),
    **{f"npu_fusion_attention{version}": _fusion_attention for version in ("", "_v2", "_v3")},
    **{f"npu_fusion_attention_grad{v}": lambda call: 2 * _fusion_attention(call) for v in ("", "_v2", "_v3")},
    "npu_linear": lambda call: _rows_times_matrix(call.input, call),
    "npu_matmul_add_fp32": lambda call: 2 * len(call.x) * call.total.numel(),
    "npu_quant_matmul": lambda call: _rows_times_matrix(call.x1, call),
    "npu_weight_quant_batchmatmul": lambda call: _rows_times_matrix(call.x, call),
    "npu_all_gather_base_mm": lambda call: _rows_times_matrix(call.input, call),
    "npu_mm_all_reduce_base": lambda call: _rows_times_matrix(call.x1, call),
    "npu_mm_reduce_scatter_base": lambda call: _rows_times_matrix(call.input, call) * call.world_size,
}
