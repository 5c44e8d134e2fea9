"""Both layers of a feed-forward network in one op, with or without experts."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.dtypes import HALF, SCALE_WORDS
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    limit,
    limit_choice,
    limit_dtype,
    not_emulated,
    require,
    require_choice,
    require_rank,
    require_shape,
    required,
)
from torch_npu._ops.grouped.groups import from_counts
from torch_npu._ops.grouped.product import ACTIVATIONS, Scales, restored_weight, scaled_product
from torch_npu._ops.quant.codec import encode
from torch_npu._ops.quant.dtypes import DType
from torch_npu._ops.quant.limits import limit_not_nz
from torch_npu._ops.registry import fused

_GATED = ("geglu", "swiglu", "reglu")
_GATING = "the activations geglu, swiglu and reglu"
_ACTIVATIONS = {"relu": ACTIVATIONS[1], "gelu": F.gelu, "fastgelu": ACTIVATIONS[4], "silu": ACTIVATIONS[5]}


class _Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    deq_scale: Tensor | None
    antiquant_scale: Tensor | None
    antiquant_offset: Tensor | None

    def of_expert(self, expert: int) -> "_Layer":
        return _Layer(self.weight[expert], *(None if table is None else table[expert] for table in self[1:]))

    def apply(self, x: Tensor) -> Tensor:
        """In float32."""
        scales = Scales(self.deq_scale, None, self.bias, self.antiquant_scale, self.antiquant_offset)
        if not x.is_floating_point():
            return scaled_product(x, self.weight, scales)
        y = wide.matmul(x, restored_weight(self.weight, scales, x.dtype), torch.float32)
        return y if self.bias is None else y.add_(self.bias)


@fused(
    "npu_ffn(Tensor x, Tensor weight1, Tensor weight2, str activation, *, int[]? expert_tokens=None,"
    " int[]? expert_tokens_index=None, Tensor? bias1=None, Tensor? bias2=None, Tensor? scale=None, Tensor? offset=None,"
    " Tensor? deq_scale1=None, Tensor? deq_scale2=None, Tensor? antiquant_scale1=None, Tensor? antiquant_scale2=None,"
    " Tensor? antiquant_offset1=None, Tensor? antiquant_offset2=None, int? inner_precise=None,"
    " ScalarType? output_dtype=None) -> Tensor",
    chips=A2_AND_LATER,
    missing=(_GATING,),
)
class Ffn(FusedCall):
    x: Tensor
    weight1: Tensor
    weight2: Tensor
    activation: str
    expert_tokens: list[int] | None
    expert_tokens_index: list[int] | None
    bias1: Tensor | None
    bias2: Tensor | None
    scale: Tensor | None
    offset: Tensor | None
    deq_scale1: Tensor | None
    deq_scale2: Tensor | None
    antiquant_scale1: Tensor | None
    antiquant_scale2: Tensor | None
    antiquant_offset1: Tensor | None
    antiquant_offset2: Tensor | None
    inner_precise: int | None
    output_dtype: torch.dtype | None

    @property
    def layers(self) -> tuple[_Layer, _Layer]:
        return (
            _Layer(self.weight1, self.bias1, self.deq_scale1, self.antiquant_scale1, self.antiquant_offset1),
            _Layer(self.weight2, self.bias2, self.deq_scale2, self.antiquant_scale2, self.antiquant_offset2),
        )

    @property
    def counts(self) -> list[int]:
        ends = itertools.pairwise([0, *(self.expert_tokens_index or ())])
        return self.expert_tokens or [end - start for start, end in ends]

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype if self.deq_scale1 is None else self.output_dtype or torch.float16

    def check(self) -> None:
        x, weight1, counts = self.x, self.weight1, self.counts
        text = f"x shape dims should be 2~8, but it is {x.dim()}"
        require(2 <= x.dim() <= 8, "x", "have 2 to 8 dimensions", x.shape, None, upstream=text)
        text = "expert_tokens and expert_tokens_index should not have the value simultaneously."
        fits = self.expert_tokens is None or self.expert_tokens_index is None
        require(fits, "expert_tokens", "be None with expert_tokens_index", self.expert_tokens, None, upstream=text)
        require_choice("activation", self.activation, (*_ACTIVATIONS, *_GATED))
        if self.activation in _GATED:  # nothing public says which half is the gate
            not_emulated(_GATING)
        require_choice("inner_precise", self.inner_precise or 0, (0, 1))
        require_rank("weight1", weight1, 3 if counts else 2)
        *experts, k, hidden = weight1.shape
        text = f"The k of x and weight should be equal. but x_k_dim is {x.shape[-1]}, wight1_k_dim is {k}"
        require(k == x.shape[-1], "weight1", f"have {x.shape[-1]} rows", weight1.shape, None, upstream=text)
        require_shape("weight2", self.weight2, (*experts, hidden, k))
        limit(max(k, hidden) < 65536, "weight1", "have fewer than 65536 rows and columns", weight1.shape)
        if counts:
            rows = x.shape[:-1].numel()
            fits = [len(counts)] == experts and min(counts) >= 0 and sum(counts) == rows
            require(fits, "expert_tokens", f"give each of {experts[0]} experts its part of the {rows} tokens", counts)
            limit(len(counts) <= 256, "expert_tokens", "have at most 256 entries", len(counts))
        limit_dtype("x", x, (*HALF, torch.int8))
        limit_not_nz(x=x, weight1=weight1, weight2=self.weight2)
        for number, layer in enumerate(self.layers, 1):
            for name, table in zip(layer._fields[1:], layer[1:], strict=True):
                require_shape(f"{name}{number}", table, (*experts, layer.weight.shape[-1]))
            (self.check_float_layer if x.is_floating_point() else self.check_integer_layer)(number, layer)
        if x.is_floating_point():
            require(self.scale is None and self.offset is None, "offset and scale", "be None unless x is int8", x.dtype)
        else:
            for name, table in (("scale", self.scale), ("offset", self.offset)):
                by_channel = [(*experts, hidden)] if name == "scale" else []
                require_shape(name, required(name, table, "for int8"), tuple(experts or [1]), *by_channel)
                limit_dtype(name, table, [torch.float32])

    def check_float_layer(self, number: int, layer: _Layer) -> None:
        dtype, is_plain = self.x.dtype, self.weight1.is_floating_point()
        require(layer.deq_scale is None, f"deq_scale{number}", "be None unless x is int8", dtype)
        fits = layer.weight.dtype is (dtype if is_plain else torch.int8)
        require(fits, f"weight{number}", "have x's dtype, or be int8 as the other weight is", layer.weight.dtype)
        fits = (
            layer.antiquant_scale is layer.antiquant_offset is None if is_plain else layer.antiquant_scale is not None
        )
        require(fits, f"antiquant_scale{number}", "be given for int8 weights, and only then", layer.weight.dtype)
        limit_dtype(f"bias{number}", layer.bias, [torch.float32 if dtype is torch.bfloat16 else dtype])
        limit_dtype(f"antiquant_scale{number}", layer.antiquant_scale, [dtype])
        limit_dtype(f"antiquant_offset{number}", layer.antiquant_offset, [dtype])
        if is_plain and dtype is torch.bfloat16:
            limit_choice("inner_precise", self.inner_precise or 0, [0], "for bfloat16")

    def check_integer_layer(self, number: int, layer: _Layer) -> None:
        fits = self.x.dtype is layer.weight.dtype is torch.int8
        require(fits, f"x and weight{number}", "both be int8", layer.weight.dtype)
        fits = layer.antiquant_scale is layer.antiquant_offset is None
        require(fits, f"antiquant_scale{number} and its offset", "be None when x is int8", "a tensor")
        scale = required(f"deq_scale{number}", layer.deq_scale, "for int8")
        require(self.dtype in HALF, "output_dtype", "be float16 or bfloat16", self.dtype)
        by_channel = self.scale is not None and self.scale.numel() > max(len(self.counts), 1)
        for_half = (*SCALE_WORDS, *[torch.float32] * (not by_channel))
        limit_dtype(f"deq_scale{number}", scale, for_half if self.dtype is torch.float16 else [torch.bfloat16])
        limit_dtype("deq_scale2", self.deq_scale2, [scale.dtype])
        limit_dtype(f"bias{number}", layer.bias, [torch.int32])

    def shapes(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:-1], self.weight2.shape[-1]), dtype=self.dtype)

    def hidden(self, y: Tensor, expert: int | slice) -> Tensor:
        """The second layer's input. With float16 results each quantised step rounds, as in upstream's test."""
        is_narrow = self.dtype is torch.float16 and (self.inner_precise == 1 or self.scale is not None)
        y = _ACTIVATIONS[self.activation](y.half().float() if is_narrow else y)
        if self.scale is None or self.offset is None:
            return y.to(self.x.dtype)
        y = y.half() if is_narrow else y
        return encode(y.mul_(self.scale[expert].to(y.dtype)).add_(self.offset[expert].to(y.dtype)), DType.int8)

    def compute(self) -> Tensor:
        result, x, has_experts = self.shapes(), self.x.flatten(0, -2), bool(self.counts)
        for group in from_counts(self.counts or [len(x)]):
            if group.start < group.end:
                first, second = (layer.of_expert(group.expert) if has_experts else layer for layer in self.layers)
                hidden = self.hidden(first.apply(x[group.span]), group.expert if has_experts else slice(None))
                result.flatten(0, -2)[group.span] = second.apply(hidden)
        return result
