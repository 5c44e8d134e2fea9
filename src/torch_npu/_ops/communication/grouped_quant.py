"""The ops of `grouped` on 8-bit and 4-bit floats, with one scale for each tensor or with MX scales."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import ONLY_950
from torch_npu._card.dtypes import HALF
from torch_npu._card.errors import Code
from torch_npu._ops.checks import limit, not_emulated, require, require_choice, require_rank, required
from torch_npu._ops.communication.grouped import COUNTS_AGREE, Exchange
from torch_npu._ops.communication.product import Factor, check_product, float_dtype, product
from torch_npu._ops.communication.ranks import Ranks
from torch_npu._ops.grouped.groups import from_counts
from torch_npu._ops.moe.router import take, transposing_order
from torch_npu._ops.quant.dtypes import MX_KINDS, DType, limit_kind
from torch_npu._ops.registry import fused

_PER_TENSOR, _MX = 1, 6
_QUANTIZED_TRANSFER = "quantised communication"


class _Quantized(Exchange):
    gmm_x_scale: Tensor
    gmm_weight_scale: Tensor
    gmm_y_dtype: int
    mm_x_scale: Tensor | None
    mm_weight_scale: Tensor | None
    gmm_x_quant_mode: int | None
    gmm_weight_quant_mode: int | None
    mm_x_quant_mode: int | None
    mm_weight_quant_mode: int | None
    group_size: list[int] | None
    gmm_x_dtype: int | None
    gmm_weight_dtype: int | None
    gmm_x_scale_dtype: int | None
    gmm_weight_scale_dtype: int | None
    mm_x_dtype: int | None
    mm_weight_dtype: int | None
    mm_x_scale_dtype: int | None
    mm_weight_scale_dtype: int | None
    mm_y_dtype: int | None

    takes_a_scale_for_each_expert = False

    def _own(self, scale: Tensor, expert: int) -> Tensor:
        is_by_expert = self.takes_a_scale_for_each_expert and scale.shape == self.gmm_weight.shape[:1]
        return scale[expert : expert + 1] if is_by_expert else scale

    def left(self, rows: Tensor, scale: Tensor, expert: int) -> Factor:
        return Factor("gmm_x", rows, "gmm_x_scale", self._own(scale, expert), self.gmm_x_dtype, self.gmm_x_scale_dtype)

    def weight_of(self, expert: int) -> Factor:
        scales = self.gmm_weight_scale
        scale = scales[expert] if scales.dim() > 1 else self._own(scales, expert)
        declared = self.gmm_weight_dtype, self.gmm_weight_scale_dtype
        return Factor("gmm_weight", self.gmm_weight[expert], "gmm_weight_scale", scale, *declared)

    def shared_expert(self) -> tuple[Factor, Factor] | None:
        if self.mm_x is None and self.mm_weight is None:
            return None
        x, weight = required("mm_x", self.mm_x, "with mm_weight"), required("mm_weight", self.mm_weight, "with mm_x")
        text = "The input mm_y_dtype must be provided when mm_x and mm_weight are present."
        require(self.mm_y_dtype is not None, "mm_y_dtype", "be given", None, upstream=text)
        left = Factor("mm_x", x, "mm_x_scale", self.mm_x_scale, self.mm_x_dtype, self.mm_x_scale_dtype)
        declared = self.mm_weight_dtype, self.mm_weight_scale_dtype
        return left, Factor("mm_weight", weight, "mm_weight_scale", self.mm_weight_scale, *declared)

    def _check_pair(self, factors: tuple[Factor, Factor], modes: tuple[int | None, int | None]) -> None:
        mode = self.gmm_x_quant_mode
        for factor, own in zip(factors, modes, strict=True):
            name = f"{factor.name}_quant_mode"
            require(
                own is not None, name, "be given", None, upstream=f"The input {name} must be provided, but got None."
            )
            require_choice(name, own, (mode,) if mode in (_PER_TENSOR, _MX) else (_PER_TENSOR, _MX))
            scale = required(factor.scale_name, factor.scale)
            fits = factor.has_mx_scale if mode == _MX else scale.shape == (1,) and scale.dtype is torch.float32
            require(fits, factor.scale_name, "be float8_e8m0fnu" if mode == _MX else "be one float32", scale.shape)
            kinds = MX_KINDS if mode == _MX else (DType.hifloat8,)
            limit_kind(factor.name, factor.operand.kind, kinds, f"when {name} is {mode}")
        check_product(*factors, None, self.group_size)
        sizes = factors[1].shape
        limit(0 < min(sizes) <= max(sizes) < 65536, factors[1].name, "have sizes from 1 to 65535", sizes)

    def check(self) -> None:
        size, weight, sizes = self.ep_world_size, self.gmm_weight, [2, 4, 8, 16, 32, 64, 128, 256]
        require_rank("gmm_x", self.gmm_x, 2)
        require(weight.dim() == 3 and len(weight), "gmm_weight", "have 3 dimensions and an expert", weight.shape)
        scale = self.gmm_weight_scale
        fits = scale.dim() < 2 or len(scale) == len(weight)
        require(fits, "gmm_weight_scale", "have an entry for each expert", scale.shape)
        text = f"The input ep_world_size should be in {sizes}, but got {size}."
        limit(size in sizes, "ep_world_size", f"be one of {sizes}", size, Code.VALUE, upstream=text)
        routed = self.left(self.gmm_x, self.gmm_x_scale, 0), self.weight_of(0)
        self._check_pair(routed, (self.gmm_x_quant_mode, self.gmm_weight_quant_mode))
        dtype = float_dtype("gmm_y_dtype", self.gmm_y_dtype)
        limit(dtype in HALF, "gmm_y_dtype", "be float16 or bfloat16", dtype)
        if shared := self.shared_expert():
            self._check_pair(shared, (self.mm_x_quant_mode, self.mm_weight_quant_mode))
            limit(self._shared_dtype() is dtype, "mm_y_dtype", "be gmm_y_dtype", self._shared_dtype())
            limit(shared[0].shape[1] <= 12288, "mm_x", "have at most 12288 columns", shared[0].shape)
        self.check_counts()
        is_few = len(weight) <= 32 and len(self.send_counts) <= 256
        limit(is_few, "gmm_weight", "have at most 32 experts, and 256 in all", weight.shape)

    def _shared_dtype(self) -> torch.dtype:
        return float_dtype("mm_y_dtype", self.mm_y_dtype or 0)

    def _empty_rows(self, count: int) -> Tensor:
        dtype = float_dtype("gmm_y_dtype", self.gmm_y_dtype)
        return self.gmm_x.new_empty((count, self.weight_of(0).shape[1]), dtype=dtype)

    def shapes(self) -> Any:
        result = self._empty_rows(sum(self.recv_counts))
        if not (shared := self.shared_expert()):
            return result, None
        return result, result.new_empty((shared[0].shape[0], shared[1].shape[1]), dtype=self._shared_dtype())

    def multiply(self, rows: Tensor, scale: Tensor, counts: Sequence[int]) -> Tensor:
        result = self._empty_rows(len(rows))
        for expert, start, end in from_counts(counts):
            if start < end:
                left = self.left(rows[start:end], scale[start:end] if scale.dim() > 1 else scale, expert)
                result[start:end] = product(left, self.weight_of(expert), None)
        return result

    def shared_product(self) -> Tensor | None:
        return product(*shared, None).to(self._shared_dtype()) if (shared := self.shared_expert()) else None


@fused(
    "npu_alltoallv_quant_gmm(Tensor gmm_x, Tensor gmm_weight, Tensor gmm_x_scale, Tensor gmm_weight_scale, str hcom,"
    " int ep_world_size, int[] send_counts, int[] recv_counts, int gmm_y_dtype, *, Tensor? send_counts_tensor=None,"
    " Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor? mm_weight=None, Tensor? mm_x_scale=None,"
    " Tensor? mm_weight_scale=None, int? gmm_x_quant_mode=None, int? gmm_weight_quant_mode=None,"
    " int? mm_x_quant_mode=None, int? mm_weight_quant_mode=None, bool permute_out_flag=False, int[]? group_size=None,"
    " int? gmm_x_dtype=None, int? gmm_weight_dtype=None, int? gmm_x_scale_dtype=None, int? gmm_weight_scale_dtype=None,"
    " int? mm_x_dtype=None, int? mm_weight_dtype=None, int? mm_x_scale_dtype=None, int? mm_weight_scale_dtype=None,"
    " int? mm_y_dtype=None, str? comm_mode=None) -> (Tensor, Tensor, Tensor)",
    chips=ONLY_950,
    needs_values=COUNTS_AGREE,
)
class ExchangeThenQuantMultiply(_Quantized):
    def shapes(self) -> tuple[Tensor | None, ...]:
        x = self.gmm_x
        return *super().shapes(), x.new_empty((sum(self.recv_counts), x.shape[1])) if self.permute_out_flag else None

    def compute(self) -> tuple[Tensor | None, ...]:
        ranks, scale = Ranks("hcom", self.hcom), self.gmm_x_scale
        sent, received = self.agreed_counts(ranks)

        def exchange(rows: Tensor) -> Tensor:
            arrived = ranks.swap(rows.view(torch.uint8).contiguous(), sent.sum(1).tolist(), received.sum(1).tolist())
            return take(arrived, transposing_order(received)).view(rows.dtype)

        tokens = exchange(self.gmm_x)
        result = self.multiply(tokens, exchange(scale) if scale.dim() > 1 else scale, received.sum(0).tolist())
        return result, self.shared_product(), tokens if self.permute_out_flag else None


@fused(
    "npu_quant_gmm_alltoallv(Tensor gmm_x, Tensor gmm_weight, Tensor gmm_x_scale, Tensor gmm_weight_scale, str hcom,"
    " int ep_world_size, int[] send_counts, int[] recv_counts, int gmm_y_dtype, *, Tensor? send_counts_tensor=None,"
    " Tensor? recv_counts_tensor=None, Tensor? mm_x=None, Tensor? mm_weight=None, Tensor? mm_x_scale=None,"
    " Tensor? mm_weight_scale=None, Tensor? comm_quant_scale=None, int? gmm_x_quant_mode=None,"
    " int? gmm_weight_quant_mode=None, int? mm_x_quant_mode=None, int? mm_weight_quant_mode=None,"
    " int? comm_quant_mode=None, int[]? group_size=None, int? gmm_x_dtype=None, int? gmm_weight_dtype=None,"
    " int? gmm_x_scale_dtype=None, int? gmm_weight_scale_dtype=None, int? mm_x_dtype=None, int? mm_weight_dtype=None,"
    " int? mm_x_scale_dtype=None, int? mm_weight_scale_dtype=None, int? comm_quant_dtype=None, int? mm_y_dtype=None,"
    " str? comm_mode=None) -> (Tensor, Tensor)",
    chips=ONLY_950,
    missing=(_QUANTIZED_TRANSFER,),
    needs_values=COUNTS_AGREE,
)
class QuantMultiplyThenExchange(_Quantized):
    comm_quant_scale: Tensor | None
    comm_quant_mode: int | None
    comm_quant_dtype: int | None

    takes_a_scale_for_each_expert = True

    def check(self) -> None:
        if self.comm_quant_mode or self.comm_quant_scale is not None or self.comm_quant_dtype not in (None, -1):
            not_emulated(_QUANTIZED_TRANSFER)
        super().check()

    def compute(self) -> tuple[Tensor, Tensor | None]:
        ranks = Ranks("hcom", self.hcom)
        sent, received = self.agreed_counts(ranks)
        rows = self.multiply(self.gmm_x, self.gmm_x_scale, sent.sum(0).tolist())[transposing_order(sent.T)]
        return ranks.swap(rows, sent.sum(1).tolist(), received.sum(1).tolist()), self.shared_product()
