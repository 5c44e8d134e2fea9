"""An expert's second half in one op: the quantised product, then the weighted sum for each token."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import INDICES, SCALE_WORDS
from torch_npu._card.errors import Code
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    HAS_PAGE_LIMITS,
    limit,
    limit_dtype,
    on_this_chip,
    require,
    require_integers,
    require_shape,
    required,
)
from torch_npu._ops.grouped.groups import COUNTS, ENDS, GROUPS_FIT, check_group_list, read_groups
from torch_npu._ops.grouped.product import Scales, scaled_product, split_product
from torch_npu._ops.quant.codec import decode, unpacked_shape
from torch_npu._ops.quant.dtypes import (
    BYTE_FLOAT_KINDS,
    FP4_KINDS,
    INT_KINDS,
    DType,
    limit_kind,
    operand_kind,
    require_kind,
    resolve,
)
from torch_npu._ops.quant.limits import limit_absent, limit_contiguous, limit_nz
from torch_npu._ops.registry import fused


@fused(
    "npu_grouped_matmul_finalize_routing(Tensor x, Tensor w, Tensor group_list, *, Tensor? scale=None,"
    " Tensor? bias=None, Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? shared_input=None,"
    " Tensor? logit=None, Tensor? row_index=None, ScalarType? dtype=None, float? shared_input_weight=1.0,"
    " int? shared_input_offset=0, int? output_bs=0, int? group_list_type=1, int[]? tuning_config=None,"
    " int? x_dtype=None, int? w_dtype=None, int? scale_dtype=None, int? pertoken_scale_dtype=None) -> Tensor",
    chips=A2_AND_LATER,
    needs_values=f"{GROUPS_FIT}, and that row_index names rows of the result",
)
class GroupedMatmulFinalizeRouting(FusedCall):
    x: Tensor
    w: Tensor
    group_list: Tensor
    scale: Tensor | None
    bias: Tensor | None
    offset: Tensor | None
    pertoken_scale: Tensor | None
    shared_input: Tensor | None
    logit: Tensor | None
    row_index: Tensor | None
    dtype: torch.dtype | None
    shared_input_weight: float | None
    shared_input_offset: int | None
    output_bs: int | None
    group_list_type: int | None
    tuning_config: list[int] | None  # steers only the card's tiling
    x_dtype: int | None
    w_dtype: int | None
    scale_dtype: int | None
    pertoken_scale_dtype: int | None

    @cached_property
    def kinds(self) -> tuple[DType, DType]:
        ranks = [self.x.dim(), self.w.dim()]
        require(ranks == [2, 3], "x and w", "have 2 and 3 dimensions", ranks, upstream="x dim is 2 weight dim is 3")
        return operand_kind("x", self.x, self.x_dtype), operand_kind("w", self.w, self.w_dtype)

    @property
    def splits_bytes(self) -> bool:
        return self.kinds == (DType.int8, DType.int4)

    @property
    def result_shape(self) -> tuple[int, int]:
        n, rows = unpacked_shape(self.w, self.kinds[1])[2], self.output_bs or 0
        require(rows >= 0, "output_bs", "be 0 or more", rows)
        return rows or self.x.shape[0], n

    def scales(self, expert: int, rows: slice) -> Scales:
        scale, bias, offset = (
            None if table is None else table[expert] for table in (self.scale, self.bias, self.offset)
        )
        if scale is not None and scale.dim() == 2 and len(scale) == 1:
            scale = scale[0]
        return Scales(scale, None if self.pertoken_scale is None else self.pertoken_scale[rows], bias, offset=offset)

    def check(self) -> None:
        text = "only support group_list_type's value 0 or 1."
        require(
            self.group_list_type in (ENDS, COUNTS), "group_list_type", "be 0 or 1", self.group_list_type, upstream=text
        )
        require(
            self.dtype in (None, torch.float32), "dtype", "be float32", self.dtype, upstream="The dtype should be float"
        )
        for name, declared in (("scale_dtype", self.scale_dtype), ("pertoken_scale_dtype", self.pertoken_scale_dtype)):
            if (kind := resolve(name, declared, DType.float8_e8m0fnu)) is not DType.float8_e8m0fnu:
                text = f"The optional parameter {name} only supports float8_e8m0fnu or None, but now is {kind}."
                require(False, name, "be float8_e8m0fnu or None", kind, Code.VALUE, upstream=text)
        (x_kind, w_kind), scale, shared = self.kinds, required("scale", self.scale), self.shared_input
        require_kind("x", x_kind, (DType.int8, *BYTE_FLOAT_KINDS, *FP4_KINDS))
        require_kind("w", w_kind, INT_KINDS if x_kind is DType.int8 else (*BYTE_FLOAT_KINDS, *FP4_KINDS))
        (m, k), (experts, depth, n) = unpacked_shape(self.x, x_kind, -1), unpacked_shape(self.w, w_kind)
        require(depth == k and experts, "w", f"hold matrices of {k} rows once unpacked", [experts, depth, n])
        check_group_list(self.group_list, self.group_list_type, experts)
        require(scale.shape[:1] == (experts,), "scale", f"have an entry for each of {experts} experts", scale.shape)
        require_shape("bias", self.bias, (experts, n))
        require(self.splits_bytes or self.offset is None, "offset", "be None unless w is int4", "a tensor")
        require_shape("offset", self.offset, (experts, scale.shape[1] if scale.dim() == 3 else 1, n))
        if self.pertoken_scale is not None:
            shape = self.pertoken_scale.shape
            require(shape[:1] == (m,), "pertoken_scale", f"have an entry for each of {m} tokens", shape)
        self.scales(0, slice(None)).check(m, k, n, x_kind)
        require_shape("logit", required("logit", self.logit), (m,))
        require_shape("row_index", row_index := required("row_index", self.row_index), (m,))
        require_integers("row_index", row_index)
        if shared is not None:
            require_shape("shared_input", shared, (*shared.shape[:1], n))
            start, rows = self.shared_input_offset or 0, self.result_shape[0]
            needed = f"fit the result's {rows} rows from shared_input_offset {start}"
            require(shared.dim() == 2 and 0 <= start <= rows - len(shared), "shared_input", needed, shared.shape)
        limit_dtype("logit", self.logit, [torch.float32])
        limit_dtype("row_index", row_index, INDICES)
        limit_dtype("shared_input", shared, [torch.bfloat16])
        if HAS_PAGE_LIMITS.here:
            self.check_page_limits(m, experts, k, n)

    def check_page_limits(self, m: int, experts: int, k: int, n: int) -> None:
        limit_kind("x", self.kinds[0], [DType.int8], on_this_chip())
        limit(1 <= m <= 131072, "x", "have 1 to 131072 rows", m)
        limit(self.result_shape[0] <= 16384 or not self.output_bs, "output_bs", "be at most 16384", self.output_bs)
        if self.shared_input is not None:
            limit(1 <= len(self.shared_input) <= 2048, "shared_input", "have 1 to 2048 rows", self.shared_input.shape)
        limit_contiguous(**{name: value for name, value in vars(self).items() if isinstance(value, Tensor)})
        limit_dtype("pertoken_scale", self.pertoken_scale, [torch.float32])
        limit_dtype("scale", self.scale, SCALE_WORDS if self.splits_bytes else [torch.float32])
        if self.splits_bytes:
            limit([k, n] == [2048, 7168], "an int4 w", "hold matrices of [2048, 7168]", [k, n])
            limit(self.bias is not None, "bias", "be given for an int4 w", None)
            limit_dtype("bias", self.bias, [torch.float32])
            limit_dtype("offset", self.offset, [torch.float32])
        else:
            limit_nz("an int8 w", self.w)
            limit_absent("for an int8 w", bias=self.bias)
            needed = "have at most 256 experts, a multiple of 16 rows, and a multiple of 32 columns from 256"
            limit(experts <= 256 and k % 16 == n % 32 == 0 and n >= 256, "w", needed, self.w.shape)

    def shapes(self) -> Tensor:
        return self.x.new_empty(self.result_shape, dtype=torch.float32)

    def compute(self) -> Tensor:
        result, x = self.shapes().zero_(), decode(self.x, self.kinds[0], -1)
        logit, row_index = required("logit", self.logit), required("row_index", self.row_index)
        groups = read_groups(self.group_list, self.group_list_type, len(self.w), len(x))
        used = row_index[: groups[-1].end]
        if len(wrong := used[(used < 0) | (used >= len(result))]):
            require(False, "row_index", f"name rows in [0, {len(result)})", wrong[0].item())
        for group in groups:
            if group.start < group.end:
                weight = decode(self.w[group.expert], self.kinds[1])
                operands = x[group.span], weight, self.scales(group.expert, group.span)
                y = split_product(*operands, sums=torch.float16) if self.splits_bytes else scaled_product(*operands)
                result.index_add_(0, row_index[group.span], y.mul_(logit[group.span, None]))
        if (shared := self.shared_input) is not None:
            alpha = 1.0 if self.shared_input_weight is None else self.shared_input_weight
            result.narrow(0, self.shared_input_offset or 0, len(shared)).add_(shared.float(), alpha=alpha)
        return result
