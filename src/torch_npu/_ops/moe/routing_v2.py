"""`npu_moe_init_routing_v2`: sorting tokens by expert, with capacities, a range of local experts and quantisation."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._card.chips import INFERENCE_AND_LATER
from torch_npu._card.dtypes import FLOATS
from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall, leave_unwritten
from torch_npu._ops.checks import (
    limit,
    limit_choice,
    limit_dtype,
    note,
    on_this_chip,
    require,
    require_choice,
    require_integers,
    require_shape,
    required,
)
from torch_npu._ops.moe import quant_modes, router
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import unpacked_shape, writable
from torch_npu._ops.quant.dtypes import FP4_KINDS, FP8_KINDS, DType, kind_of
from torch_npu._ops.registry import fused

_CUMULATIVE, _COUNTS, _PAIRS = range(3)
MOST_EXPERTS = 10240
# It never pads, and returns running totals and then all experts' counts, both as int32.
_HAS_THE_SIMPLE_KERNEL = PerChip(False, INFERENCE_310P=True)
_DTYPES = PerChip[tuple[torch.dtype, ...]]((*FLOATS, torch.int8), INFERENCE_310P=(torch.float16, torch.float32), A5=())
_QUANT_MODES = PerChip(
    [quant_modes.NONE, quant_modes.STATIC, quant_modes.DYNAMIC], INFERENCE_310P=[quant_modes.NONE], A5=quant_modes.MODES
)


class _Layout(NamedTuple):
    """`first` and `end` bound the local experts. With a `capacity`, each of them has that many rows."""

    first: int
    end: int
    capacity: int | None
    rows: int


@fused(
    "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
    "int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, int expert_tokens_num_type=0, "
    "bool expert_tokens_num_flag=False, int quant_mode=-1, int[2] active_expert_range=[], int row_idx_type=0, "
    "int? x_dtype=None) -> (Tensor, Tensor, Tensor, Tensor)",
    chips=INFERENCE_AND_LATER,
)
class InitRoutingV2(FusedCall):
    x: Tensor
    expert_idx: Tensor
    scale: Tensor | None
    offset: Tensor | None
    active_num: int
    expert_capacity: int
    expert_num: int
    drop_pad_mode: int
    expert_tokens_num_type: int
    expert_tokens_num_flag: bool
    quant_mode: int
    active_expert_range: list[int]
    row_idx_type: int
    x_dtype: int | None

    @cached_property
    def layout(self) -> _Layout:
        x, experts, style, capacity = self.x, self.expert_num, self.expert_tokens_num_type, self.expert_capacity
        for argument, tensor in (("x", x), ("expert_idx", self.expert_idx)):
            if tensor.dim() != 2:
                text = f"The {argument} should be 2-Dimension, current is {tensor.dim()}-Dimension."
                require(False, argument, "have 2 dimensions", tensor.shape, upstream=text)
        require_shape("expert_idx", self.expert_idx, (x.shape[0], self.expert_idx.shape[1]))
        require_choice("drop_pad_mode", self.drop_pad_mode, (0, 1))
        require_choice("expert_tokens_num_type", style, (_CUMULATIVE, _COUNTS, _PAIRS))
        require_choice("quant_mode", self.quant_mode, quant_modes.MODES)
        if not self.active_expert_range or self.drop_pad_mode or style == _PAIRS:
            require(experts > 0, "expert_num", "be positive", experts)
        bounds = list(self.active_expert_range or (0, experts))
        text = f"The length of list active_expert_range should be 2, current is {len(bounds)}."
        require(len(bounds) == 2, "active_expert_range", "have 2 entries", bounds, upstream=text)
        first, end = bounds
        require(0 <= first < end, "active_expert_range", "rise from 0 or more", bounds)
        require(experts <= 0 or end <= experts, "active_expert_range", f"end by expert_num, {experts}", bounds)
        most = 5120 if style == _PAIRS else MOST_EXPERTS
        limit(max(experts, end) <= most, "expert_num", f"be at most {most}", max(experts, end))
        if not self.drop_pad_mode or _HAS_THE_SIMPLE_KERNEL.here:
            slots, active = self.expert_idx.numel(), self.active_num
            limit(active >= -1, "active_num", "be -1 or more", active)
            return _Layout(first, end, None, torch.sym_min(active, slots) if active > 0 else slots)
        padded = "when drop_pad_mode is 1"
        require(bounds == [0, experts], "active_expert_range", f"cover all {experts} experts {padded}", bounds)
        require(capacity > 0, "expert_capacity", f"be positive {padded}", capacity)
        limit(capacity <= x.shape[0], "expert_capacity", f"be at most the {x.shape[0]} tokens", capacity)
        text = "INT4 dynamic quantization only supports drop_pad_mode=0." * (self.quant_mode == quant_modes.INT4)
        require(self.quant_mode <= 1, "quant_mode", f"be -1, 0 or 1 {padded}", self.quant_mode, upstream=text)
        require(style != _PAIRS, "expert_tokens_num_type", f"be 0 or 1 {padded}", _PAIRS)
        return _Layout(first, end, capacity, experts * capacity)

    def _carries_mx_scales(self) -> bool:
        return self.quant_mode == quant_modes.NONE and kind_of("x", self.x, self.x_dtype) in (*FP8_KINDS, *FP4_KINDS)

    def check(self) -> None:
        x, scale, mode, layout = self.x, self.scale, self.quant_mode, self.layout
        if not len(x):
            return
        require_choice("row_idx_type", self.row_idx_type, (0, 1))
        require_integers("expert_idx", self.expert_idx)
        limit_dtype("expert_idx", self.expert_idx, (torch.int32,))
        if mode == quant_modes.INT4:
            self._check_int4()
        if _DTYPES.here:
            limit_dtype("x", x, _DTYPES.here)
        limit_choice("quant_mode", mode, _QUANT_MODES.here, on_this_chip())
        if mode in (quant_modes.NONE, quant_modes.DYNAMIC):
            limit(self.offset is None, "offset", f"be None when quant_mode is {mode}", "a tensor")
        if self._carries_mx_scales():
            require_shape("scale", scale, mx.scale_shape(unpacked_shape(x, kind_of("x", x, self.x_dtype), -1)))
            require(scale is None or scale.itemsize == 1, "scale", "hold e8m0 bytes", getattr(scale, "dtype", None))
            return
        limit_dtype("scale", scale, (torch.float32,))
        limit_dtype("offset", self.offset, (torch.float32,))
        if mode == quant_modes.NONE:
            require_shape("scale", scale, (len(x),))
            return
        require(x.dtype in FLOATS, "x", "be float16, bfloat16 or float32 to be quantised", x.dtype)
        if mode in (quant_modes.STATIC, quant_modes.HIFLOAT8_STATIC):
            for argument, value in [("scale", scale), ("offset", self.offset)][: 1 + (mode == quant_modes.STATIC)]:
                require_shape(argument, required(argument, value, f"when quant_mode is {mode}"), (1,))
        elif mode == quant_modes.DYNAMIC:
            text = "INT4 dynamic quantization uses quant_mode=13. quant_mode=1 only supports INT8 dynamic quantization."
            require(self.x_dtype != DType.int4, "x_dtype", "not be int4 when quant_mode is 1", "int4", upstream=text)
            require_shape("scale", scale, (layout.end - layout.first, x.shape[1]), (1, x.shape[1]))

    def _check_int4(self) -> None:
        x, what = self.x, "INT4 dynamic quantization"
        text, wide = f"{what} only supports float32 or bfloat16 x.", x.dtype in (torch.float32, torch.bfloat16)
        limit(wide, "x", "have dtype float32 or bfloat16", x.dtype, Code.TYPE, upstream=text)
        limit(self.offset is None, "offset", "be None", "a tensor", upstream=f"{what} does not support offset.")
        text = f"{what} requires the hidden size of x to be even."
        require(x.shape[1] % 2 == 0, "x", "have an even number of columns for int4", x.shape, upstream=text)
        text = "The optional parameter x_dtype must be torch_npu.int4 or None when quant_mode=13."
        require(self.x_dtype in (None, DType.int4), "x_dtype", "be int4 or None", self.x_dtype, upstream=text)
        require_shape("scale", self.scale, (1, x.shape[1]))

    def shapes(self) -> Any:
        x, layout = self.x, self.layout
        if self.quant_mode != quant_modes.NONE:
            # Quantising no rows reveals the widths and dtypes.
            codes, scales = quant_modes.quantize(x[:0], self.quant_mode, x.new_ones(1), x.new_ones(1))
        elif self.scale is not None and self._carries_mx_scales():
            codes, scales = x, x.new_empty((0, *self.scale.shape[1:]), dtype=torch.uint8)
        else:
            codes, scales = x, x.new_empty(0, dtype=torch.float32)
        rows = (layout.rows,) if layout.capacity is None else (self.expert_num, layout.capacity)
        local = layout.end - layout.first
        if _HAS_THE_SIMPLE_KERNEL.here:
            counts, scales = (
                x.new_empty(size, dtype=torch.int32) for size in (local, max(self.expert_num, layout.end))
            )
        else:
            shape = (self.expert_num, 2) if self.expert_tokens_num_type == _PAIRS else (local,)
            counts, scales = x.new_empty(shape, dtype=torch.int64), scales.new_empty((layout.rows, *scales.shape[1:]))
        slots = x.new_empty(self.expert_idx.numel(), dtype=torch.int32)
        return codes.new_empty((*rows, codes.shape[1])), slots, counts, scales

    def compute(self) -> Any:
        layout = self.layout
        if not len(self.x):
            return tuple(result.zero_() if result.numel() else result for result in self.shapes())
        # Choices of experts on other devices sort after all the local ones.
        chosen = self.expert_idx.flatten().long()
        experts, order = chosen.masked_fill(chosen < layout.first, 1 << 40).sort(stable=True)
        experts = experts[experts < layout.end] - layout.first
        if len(experts) < len(chosen):
            self._note_unknown_experts(chosen)
        counts = experts.bincount(minlength=layout.end - layout.first)
        sources, slots = order[: len(experts)], torch.arange(len(experts))
        if layout.capacity is not None:
            turn = slots - (counts.cumsum(0) - counts)[experts]
            fits = turn < layout.capacity
            sources, slots, experts = sources[fits], (experts * layout.capacity + turn)[fits], experts[fits]
        if self.row_idx_type == 1 and layout.capacity is None:
            row_idx = order.int()
        else:
            row_idx = torch.full_like(order, router.NO_SLOT).index_copy_(0, sources, slots).int()

        codes, scales = self._expand(sources // max(self.expert_idx.shape[1], 1), experts, slots)
        if _HAS_THE_SIMPLE_KERNEL.here:
            totals = torch.constant_pad_nd(counts, (layout.first, max(self.expert_num - layout.end, 0)))
            return codes, row_idx, counts.cumsum(0).int(), totals.int()
        report = self._report(counts)
        if not self.expert_tokens_num_flag:
            leave_unwritten(report)
        return codes, row_idx, report, scales

    def _note_unknown_experts(self, chosen: Tensor) -> None:
        """Programs mark padding with such ids on purpose, and the op's formula drops them."""
        least, most = map(int, chosen.aminmax())
        if least < 0 or 0 < self.expert_num <= most:
            note(
                "expert_idx holds an id that is negative, or not below expert_num. No expert gets those tokens.",
                "If they are not padding, check expert_num and the mapping of expert ids.",
            )

    def _expand(self, tokens: Tensor, experts: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and their scales, with each of `tokens` in its slot."""
        x, scale, mode, layout = self.x, self.scale, self.quant_mode, self.layout

        def by_row(values: Tensor) -> Tensor:
            room = max(layout.rows, len(slots))
            return values.new_full((room,), router.NO_SLOT).index_copy_(0, slots, values)[: layout.rows]

        tokens = by_row(tokens)
        if mode == quant_modes.DYNAMIC and scale is not None and len(scale) > 1:
            smooth = router.take(scale, by_row(experts))
            codes, scales = quant_modes.quantize(router.take(x, tokens), mode, smooth, None)
        else:
            if mode != quant_modes.NONE:
                x, scale = quant_modes.quantize(x, mode, scale, self.offset)
            elif scale is not None:
                scale = scale.view(torch.uint8) if scale.itemsize == 1 else scale.float()
            codes = router.take(x, tokens)
            if scale is None:
                leave_unwritten(scales := torch.empty(layout.rows, dtype=torch.float32))
            else:
                scales = router.take(scale, tokens)
        if layout.capacity is not None:
            return codes.unflatten(0, (self.expert_num, layout.capacity)), scales
        if len(slots) < layout.rows:
            for result in (codes, scales):
                leave_unwritten(writable(result)[len(slots) :])
        return codes, scales

    def _report(self, counts: Tensor) -> Tensor:
        if self.expert_tokens_num_type == _COUNTS or self.layout.capacity is not None:
            return counts
        if self.expert_tokens_num_type == _CUMULATIVE:
            return counts.cumsum(0)
        busy = counts.nonzero().flatten()
        pairs = counts.new_zeros((self.expert_num, 2))
        pairs[: len(busy)] = torch.stack((busy + self.layout.first, counts[busy]), 1)
        return pairs
