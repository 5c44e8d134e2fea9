"""Matmuls whose weight alone is quantised."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._aten import wide
from torch_npu._card.chips import INFERENCE_AND_LATER
from torch_npu._card.dtypes import SCALE_WORDS
from torch_npu._card.errors import aclnn_failure
from torch_npu._card.per_chip import PerChip
from torch_npu._card.units import ceil_div
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    HAS_PAGE_LIMITS,
    limit,
    limit_dtype,
    limit_not_empty,
    limit_rank,
    on_this_chip,
    refuse,
    require,
    require_shape,
    running_op,
)
from torch_npu._ops.quant import codec
from torch_npu._ops.quant.codec import is_transposed
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, FP4_KINDS, INT_KINDS, DType
from torch_npu._ops.quant.limits import HALF_ON_CHIP, is_nz, limit_absent, limit_contiguous, limit_not_nz, limit_target
from torch_npu._ops.quant.scaled_product import Operand
from torch_npu._ops.quant.scaling import join_blocks, split_blocks
from torch_npu._ops.registry import fused

# No more elements of the weight than this are dequantised at once.
_TILE_ELEMENTS = 1 << 19
# With up to this many rows, dequantising costs more than multiplying, so runs of the weight are kept within the cache.
_FEW_ROWS, _RUN_ELEMENTS = 64, 1 << 17
_TAKES_BATCHES = PerChip(True, A2=False, A3=False)
_TAKES_SCALE_WORDS = PerChip(True, INFERENCE_310P=False)


def _dequantize(codes: Tensor, scale: Tensor, offset: Tensor | None, group: int, dtype: torch.dtype) -> Tensor:
    """The weight in the activations' dtype. Where `scale` is float16 each step rounds, as in upstream's tests."""
    rows = codes.dim() - 2
    blocks = split_blocks(codes.to(scale.dtype, copy=True), rows, group)
    if offset is not None:
        blocks += offset.unsqueeze(-2)
    return join_blocks(blocks.mul_(scale.unsqueeze(-2)), rows, codes.shape[-2]).to(dtype)


def _by_runs(x: Tensor, codes: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """The float32 product, from runs of the weight's rows that are dequantised, as above, into the same memory."""
    step, total = max(_RUN_ELEMENTS // codes.shape[1], 16), x.new_zeros((len(x), codes.shape[1]), dtype=torch.float32)
    rooms = {dtype: torch.empty_like(codes[:step], dtype=dtype) for dtype in (scale.dtype, x.dtype, torch.float32)}
    for terms, run in zip(x.float().split(step, 1), codes.split(step), strict=True):
        if len(run) < step:
            rooms = {dtype: room[: len(run)] for dtype, room in rooms.items()}
        values = rooms[scale.dtype].copy_(run)
        values = (values if offset is None else values.add_(offset)).mul_(scale)
        total.addmm_(terms, rooms[torch.float32].copy_(rooms[x.dtype].copy_(values)))
    return total


def _columns_of(values: Tensor, n: int, columns: slice) -> Tensor:
    return torch.atleast_2d(values).expand(-1, n)[:, columns]


@fused(
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None,"
    " Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, int antiquant_group_size=0,"
    " int inner_precise=0, int? weight_dtype=None) -> Tensor",
    chips=INFERENCE_AND_LATER,
)
class WeightQuantBatchMatmul(FusedCall):
    x: Tensor
    weight: Tensor
    antiquant_scale: Tensor
    antiquant_offset: Tensor | None
    quant_scale: Tensor | None
    quant_offset: Tensor | None
    bias: Tensor | None
    antiquant_group_size: int
    inner_precise: int
    weight_dtype: int | None

    @cached_property
    def operand(self) -> Operand:
        for name, tensor in (("x", self.x), ("weight", self.weight)):
            if tensor.dim() < 2:
                text = f"{name} shape do not support dim num less than 2, but it is {tensor.dim()}"
                require(False, name, "have 2 or more dimensions", tensor.shape, upstream=text)
        return Operand.read("weight", self.weight, self.weight_dtype)

    @cached_property
    def result_shape(self) -> tuple[int, ...]:
        shape, x = self.operand.shape, self.x
        (*batch, k, n), depth = shape, x.shape[-1]
        if k != depth:
            text = f"The k of x and weight should be equal. but x_k_dim is {depth}, weight_k_dim is {k}"
            require(False, "weight", f"have as many rows as x has columns, {depth} once unpacked", shape, upstream=text)
        if batch and x.dim() > 2 and tuple(batch) != x.shape[:-2]:
            is_same_rank = len(shape) == x.dim()
            text = "batch of x is diff from batch of weight" if is_same_rank else "x dim is not the same as weight dim"
            require(False, "weight", f"have x's batch dimensions {list(x.shape[:-2])}", shape, upstream=text)
        return *(batch or x.shape[:-2]), x.shape[-2], n

    @property
    def per_channel(self) -> tuple[tuple[int, ...], ...]:
        n = self.result_shape[-1]
        return (1,), (1, 1), (n,), (1, n)

    def check(self) -> None:
        n, k, size = self.result_shape[-1], self.x.shape[-1], self.antiquant_group_size
        scale, per_channel = self.antiquant_scale, self.per_channel
        if size and not (0 < size < k and size % 32 == 0):
            text = "antiquant_group_size can be either 0 or a multiple of 32 within the range 32 to weight_k_dim - 1."
            needed = f"be 0, or a multiple of 32 below the {k} rows of weight"
            require(False, "antiquant_group_size", needed, size, upstream=text)
        if self.quant_scale is None and self.quant_offset is not None:
            text = (
                "Quantization parameters are incorrectly set, quant_offset cannot exist in isolation from quant_scale"
            )
            require(False, "quant_scale", "be given with quant_offset", None, upstream=text)
        if self.inner_precise not in (0, 1):
            text = f"inner_precise only support 0 or 1. but is:{self.inner_precise}"
            require(False, "inner_precise", "be 0 or 1", self.inner_precise, upstream=text)
        self.check_types()
        require_shape("antiquant_scale", scale, *per_channel, *([(ceil_div(k, size), n)] if size else []))
        offsets = per_channel if scale.shape in per_channel else [scale.shape]
        require_shape("antiquant_offset", self.antiquant_offset, *offsets)
        require_shape("bias", self.bias, (n,), (1, n))
        if self.quant_scale is not None:
            require_shape("quant_scale", self.quant_scale, *per_channel)
            require_shape("quant_offset", self.quant_offset, self.quant_scale.shape)
        if HAS_PAGE_LIMITS.here:
            self.check_layout(k, n)

    def check_types(self) -> None:
        x, scale, kind = self.x, self.antiquant_scale, self.operand.kind
        require(x.is_floating_point(), "x", "be a float", x.dtype)
        limit_dtype("x", x, HALF_ON_CHIP.here)
        limit_target("weight", kind, INT_KINDS, (*BYTE_FLOAT_KINDS, *FP4_KINDS))
        words = SCALE_WORDS * (x.dtype is torch.float16 and _TAKES_SCALE_WORDS.here)
        e8m0 = (torch.float8_e8m0fnu, torch.uint8) * (kind in FP4_KINDS)
        limit_dtype("antiquant_scale", scale, (x.dtype, *words, *e8m0))
        limit_dtype("antiquant_offset", self.antiquant_offset, [torch.int32 if scale.dtype in SCALE_WORDS else x.dtype])
        usual = torch.float32 if x.dtype is torch.bfloat16 else x.dtype
        biases = [usual] if HAS_PAGE_LIMITS.here else dict.fromkeys((x.dtype, torch.float32))
        limit_dtype("bias", self.bias, biases)
        if not _TAKES_SCALE_WORDS.here:
            limit_absent(on_this_chip(), quant_scale=self.quant_scale)
        limit_dtype("quant_scale", self.quant_scale, (torch.float32, *SCALE_WORDS))
        limit_dtype("quant_offset", self.quant_offset, [torch.float32])

    def check_layout(self, k: int, n: int) -> None:
        x, weight, scale, offset = self.x, self.weight, self.antiquant_scale, self.antiquant_offset
        limit_not_empty(x=x, weight=weight)
        if not _TAKES_BATCHES.here:
            limit_rank("x", x, 2)
            limit_rank("weight", weight, 2)
        if max(k, n) > 65535:
            limit(False, "weight", f"have at most 65535 rows and columns {on_this_chip()}", self.operand.shape)
        limit(x.shape[-2] <= 65535 or not is_transposed(x), "a transposed x", "have at most 65535 rows", x.shape)
        limit_not_nz(x=x)
        limit_contiguous(bias=self.bias)
        if offset is not None:
            limit(offset.shape == scale.shape, "antiquant_offset", "have the shape of antiquant_scale", offset.shape)
        if scale.dtype in SCALE_WORDS:
            when = "with an int64 antiquant_scale"
            fits = self.operand.kind is DType.int8 and is_transposed(weight) is not False and not is_nz(weight)
            limit(fits, "weight", f"be a transposed view of int8 in the format ND {when}", f"strides {weight.stride()}")
            limit(
                x.shape[-2] <= 96 and not is_transposed(x), "x", f"have at most 96 rows, untransposed, {when}", x.shape
            )
            limit(k % 64 == n % 64 == 0, "weight", f"have sizes that are multiples of 64 {when}", weight.shape)
            limit(scale.shape in ((n,), (1, n)), "an int64 antiquant_scale", "have one for each channel", scale.shape)
            limit_absent(when, quant_scale=self.quant_scale)
        if is_nz(weight):
            limit_absent("with a FRACTAL_NZ weight", quant_scale=self.quant_scale)
            if self.operand.kind is DType.int4:
                self.check_tiled_int4(k, n)

    def check_tiled_int4(self, k: int, n: int) -> None:
        name, size, turned = "an int4 weight in FRACTAL_NZ", self.antiquant_group_size, is_transposed(self.weight)
        strides = f"strides {self.weight.stride()}"
        if self.antiquant_scale.shape in self.per_channel:
            limit(turned is not False, name, "be a transposed view with scales for channels", strides)
            return
        if size not in (64, 128):
            text = f"antiquantGroupSize should be 128 or 64, but actual antiquantGroupSize is [{size}]."
            error = aclnn_failure(
                "aclnnWeightQuantBatchMatmulV2", f"{text}\n{running_op.get()}: this holds for {name}."
            )
            refuse(error, "https://github.com/vllm-project/vllm-ascend/issues/3588")
        limit(not turned, name, "not be a transposed view with scales for groups", strides)
        limit(k % size == n % 64 == 0, name, f"have a multiple of {size} rows and of 64 columns", [k, n])

    def shapes(self) -> Tensor:
        return self.x.new_empty(self.result_shape, dtype=self.x.dtype if self.quant_scale is None else torch.int8)

    def requantization(self) -> tuple[Tensor, Tensor] | None:
        """The output's scale and offset as the matrix unit takes them."""
        scale, offset = self.quant_scale, self.quant_offset
        if scale is None:
            return None
        if scale.dtype not in SCALE_WORDS or offset is not None:
            scale = codec.encode_quant_param(codec.decode_scale(scale), None if offset is None else offset.float())
        return codec.decode_quant_param(scale)

    @cached_property
    def scale(self) -> Tensor:
        """Without an offset there is one rounding, which bfloat16's own product makes: it holds every code exactly."""
        scale = self.antiquant_scale
        stays_narrow = scale.dtype is torch.float16 or (scale.dtype is self.x.dtype and self.antiquant_offset is None)
        return scale if stays_narrow else codec.decode_scale(scale)

    def products(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """The product, some columns at a time."""
        x, codes, scale, offset = self.x, self.operand.values(), self.scale, self.antiquant_offset
        (k, n), rows, by_channel = codes.shape[-2:], x.shape[:-1].numel(), scale.shape in self.per_channel
        if by_channel and rows <= _FEW_ROWS and x.dim() == codes.dim() == 2 and codes.is_contiguous():
            yield slice(None), _by_runs(x, codes, scale, offset)
            return
        step, group = max(64, _TILE_ELEMENTS // max(k, 1), rows), max(k, 1) if by_channel else self.antiquant_group_size
        for columns in (slice(start, start + step) for start in range(0, n, step)):
            shift = None if offset is None else _columns_of(offset, n, columns)
            tile = _dequantize(codes[..., columns], _columns_of(scale, n, columns), shift, group, x.dtype)
            yield columns, wide.matmul(x, tile, dtype)

    def compute(self) -> Tensor:
        result, bias, requantization = self.shapes(), self.bias, self.requantization()
        if result.numel() == 0:
            return result
        for columns, y in self.products(result.dtype if bias is None and requantization is None else torch.float32):
            if bias is not None:
                y += bias[..., columns]
            if requantization is not None:
                factor, zero_point = (_columns_of(values, result.shape[-1], columns) for values in requantization)
                y = codec.encode(y.mul_(factor).add_(zero_point), DType.int8)
            result[..., columns] = y
        return result
