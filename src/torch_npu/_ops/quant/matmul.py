"""`npu_quant_matmul`: both operands are quantised."""

import math
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card import formats
from torch_npu._card.chips import INFERENCE_AND_LATER
from torch_npu._card.dtypes import SCALE_WORDS
from torch_npu._card.errors import Code, refusal
from torch_npu._card.formats import Format
from torch_npu._card.per_chip import PerChip
from torch_npu._card.rules.upstream import in_kernel
from torch_npu._core import native
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    HAS_PAGE_LIMITS,
    limit,
    limit_not_empty,
    not_emulated,
    on_this_chip,
    refuse,
    require,
    require_rank,
    require_shape,
    required,
)
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import (
    decode_quant_param,
    decode_scale,
    encode,
    encode_quant_param,
    is_transposed,
    swaps_dims,
    truncate_to_fp19,
)
from torch_npu._ops.quant.combinations import limit_types
from torch_npu._ops.quant.dtypes import (
    BYTE_FLOAT_KINDS,
    FLOAT_KINDS,
    FP4_KINDS,
    INT_KINDS,
    DType,
    kind_of,
    require_kind,
    resolve,
    storage_dtype,
)
from torch_npu._ops.quant.limits import limit_contiguous, limit_not_nz
from torch_npu._ops.quant.matmul_types import combinations
from torch_npu._ops.quant.scaled_product import (
    Operand,
    block_sizes,
    by_blocks,
    by_mx_blocks,
    group_size,
    multiply,
    mx_scales,
    read_group_sizes,
    result_shape,
    sum_over_groups,
)
from torch_npu._ops.quant.scaling import spread
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles

_W4A8_PER_CHANNEL = "int8 by int4 with a 1-dimensional scale"
_NEEDS_TRANSPOSED_NZ = PerChip(False, INFERENCE_310P=True)
_CHANNELS, _MX_BLOCKS, _FP4_GROUPS, _INT4_GROUPS, _TILES = range(5)


@fused(
    "npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None,"
    " Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None,"
    " int? pertoken_scale_dtype=None, int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor",
    chips=INFERENCE_AND_LATER,
    missing=(_W4A8_PER_CHANNEL,),
    needs_values="that an int64 scale carries an offset only for an int8 result",
)
class QuantMatmul(FusedCall):
    x1: Tensor
    x2: Tensor
    scale: Tensor
    offset: Tensor | None
    pertoken_scale: Tensor | None
    bias: Tensor | None
    output_dtype: int | None
    x1_dtype: int | None
    x2_dtype: int | None
    pertoken_scale_dtype: int | None
    scale_dtype: int | None
    group_sizes: list[int] | None
    y_scale: Tensor | None

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        return Operand.read("x1", self.x1, self.x1_dtype), Operand.read("x2", self.x2, self.x2_dtype)

    @cached_property
    def target(self) -> DType:
        return resolve("output_dtype", self.output_dtype)

    @cached_property
    def granularity(self) -> int:
        (a, b), scale, tokens = self.operands, self.scale, self.pertoken_scale
        if kind_of("scale", scale, self.scale_dtype) is DType.float8_e8m0fnu:
            return _MX_BLOCKS
        if b.kind in FP4_KINDS:
            return _FP4_GROUPS
        is_per_group = scale.dim() == 2 and (scale.shape[0] > 1 or self.offset is not None)
        if b.kind is DType.int4 and (a.kind is DType.int8 or is_per_group):
            return _INT4_GROUPS
        return _TILES if tokens is not None and min(scale.dim(), tokens.dim()) >= 2 else _CHANNELS

    @property
    def paired_scales(self) -> dict[str, Tensor | None]:
        return {"pertoken_scale": self.pertoken_scale, "scale": self.scale}

    def check(self) -> None:
        shape, groups = result_shape(*self.operands), read_group_sizes(self.group_sizes)
        self.check_types()
        self.check_layout(shape)
        self.check_scales(groups)

    def check_types(self) -> None:
        (a, b), tokens = self.operands, self.pertoken_scale
        others = {"bias": self.bias, "offset": self.offset, "y_scale": self.y_scale}
        kinds = {name: None if tensor is None else kind_of(name, tensor) for name, tensor in others.items()}
        kinds["pertoken_scale"] = (
            None if tokens is None else kind_of("pertoken_scale", tokens, self.pertoken_scale_dtype)
        )
        kinds["scale"] = kind_of("scale", self.scale, self.scale_dtype)
        limit_types(combinations, x1=a.kind, x2=b.kind, output_dtype=self.target, **kinds)
        require_kind("output_dtype", self.target, (*FLOAT_KINDS, DType.int8, DType.int32, *BYTE_FLOAT_KINDS))

    def check_layout(self, shape: tuple[int, ...]) -> None:
        (a, b), bias, x2_format = self.operands, self.bias, Format(native.get_format(self.x2))
        if x2_format not in formats.NZ and formats.is_internal(x2_format):
            text = f"x2 should be in the original image format or nz format, but it is {x2_format.value}"
            limit(False, "x2", "have the format ND or FRACTAL_NZ", x2_format, upstream=text)
        limit_not_nz(x1=self.x1)
        if _NEEDS_TRANSPOSED_NZ.here and x2_format in formats.NZ and is_transposed(self.x2) is False:
            limit(False, "a FRACTAL_NZ x2", f"be a transposed view {on_this_chip()}", f"strides {self.x2.stride()}")
        if b.kind is DType.int4:
            limit(self.x2.dim() == 2, "x2", "have 2 dimensions for int4", self.x2.shape)
        if bias is not None:
            require_shape("bias", bias, shape[-1:], *[(*shape[:-2], 1, shape[-1])] * (len(shape) <= 3))
        if not HAS_PAGE_LIMITS.here:
            return
        limit_not_empty(x1=self.x1, x2=self.x2)
        for operand in (a, b):
            if operand.inner_size > 65535:
                limit(False, operand.name, f"have rows of at most 65535 elements {on_this_chip()}", operand.shape)
        if bias is not None and bias.dim() == 2:
            limit(False, "bias", f"have 1 dimension for a matrix {on_this_chip()}", bias.shape)
        if a.kind is DType.int4:
            limit_contiguous(x1=self.x1, x2=None if is_transposed(self.x2) else self.x2)

    def check_scales(self, groups: list[int]) -> None:
        (a, b), scale, tokens, bias = self.operands, self.scale, self.pertoken_scale, self.bias
        n = b.shape[-1]
        if self.granularity == _CHANNELS:
            require(max(groups) <= 1, "group_sizes", "have no size above 1 without scales for groups", groups)
            require_shape("scale", scale, (1,), (n,), (1, n))
            require_shape("offset", self.offset, (1,), (n,), (1, n))
            self.check_tokens(is_column=False)
            if self.target is DType.int32:
                fits = a.kind in INT_KINDS and b.kind in INT_KINDS and (bias is None or not bias.is_floating_point())
                require(fits, "x1, x2 and bias", "be integers for int32 output", a.kind)
            return
        if self.granularity == _MX_BLOCKS:
            self.check_transposes(trailing=3)
            mx_scales(a, b, self.paired_scales, groups)
        elif self.granularity == _TILES:
            self.check_transposes(trailing=2)
            block_sizes(a, b, required("pertoken_scale", tokens), scale, groups)
        elif self.granularity == _FP4_GROUPS:
            terms = self.group_terms()
            limit(terms == mx.BLOCK, "group_sizes", "have groups of 32 terms for an fp4 weight", terms)
            require_shape("y_scale", self.y_scale, (1, n))
        else:
            if scale.dim() == 1 and scale.numel():
                not_emulated(_W4A8_PER_CHANNEL)
            self.group_terms()
            require_shape("offset", self.offset, *([scale.shape] if a.kind is DType.int4 else [(n,), (1,)]))
            if a.kind is DType.int4 and HAS_PAGE_LIMITS.here:
                limit(self.offset is not None, "offset", "be given with a 2-dimensional scale", None)
            self.check_tokens(is_column=True)
        if bias is not None:
            require(bias.is_floating_point(), "bias", "be a float with scales for groups", bias.dtype)

    def group_terms(self) -> int:
        """How many terms share a row of `scale`."""
        (k, n), usual = self.operands[1].shape[-2:], mx.BLOCK if self.granularity == _FP4_GROUPS else 256
        require_rank("scale", self.scale, 2)
        require_shape("scale", self.scale, (self.scale.shape[0], n))
        return group_size("scale", self.scale, -2, k, read_group_sizes(self.group_sizes)[2], usual)

    def check_tokens(self, *, is_column: bool) -> None:
        tokens, rows = self.pertoken_scale, self.operands[0].shape[:-1]
        if tokens is None or tokens.shape == (rows[-1],):
            return
        is_single, needed = tokens.shape == (1,), f"have shape [{rows[-1]}]"
        require(is_single or tokens.numel() == math.prod(rows), "pertoken_scale", needed, tokens.shape)
        limit(not HAS_PAGE_LIMITS.here if is_single else is_column, "pertoken_scale", needed, tokens.shape)

    def check_transposes(self, trailing: int) -> None:
        """The card wants the scales of a transposed matrix transposed too. Upstream checks that before their shapes."""
        if self.x2.dtype is torch.float32:
            return
        for operand, (argument, scale) in zip(self.operands, self.paired_scales.items(), strict=True):
            if scale is None or scale.dim() < trailing or not scale.numel():
                continue
            if {swaps_dims(operand.stored, -2), swaps_dims(scale, -trailing)} == {True, False}:
                text = (
                    f"Input {operand.name} tensor and {argument} tensor's transpose are not same, please check input."
                )
                refuse(refusal(text, Code.PARAM), in_kernel("QuantMatmul"))

    def shapes(self) -> Tensor:
        return self.x1.new_empty(result_shape(*self.operands), dtype=storage_dtype(self.target))

    def compute(self) -> Tensor:
        if self.granularity == _CHANNELS:
            return self.by_channels()
        (a, b), groups = self.operands, read_group_sizes(self.group_sizes)
        if self.granularity == _MX_BLOCKS:
            wide = by_mx_blocks(a, b, self.paired_scales, groups)
        elif self.granularity == _TILES:
            wide = by_blocks(a, b, required("pertoken_scale", self.pertoken_scale), self.scale, groups)
        elif self.granularity == _FP4_GROUPS:
            factor = spread(decode_scale(self.scale), -2, self.group_terms(), b.shape[-2])
            wide = multiply(a.values(), b.values() * factor)
            wide = wide if self.y_scale is None else wide.mul_(decode_scale(self.y_scale))
        else:
            wide = self.by_int4_groups()
        return encode(wide if self.bias is None else wide.add_(self.bias), self.target)

    def token_column(self, tokens: Tensor) -> Tensor:
        rows = self.operands[0].shape[:-1]
        return (tokens[:, None] if tokens.shape in ((rows[-1],), (1,)) else tokens.reshape(*rows, 1)).float()

    def by_channels(self) -> Tensor:
        (a, b), scale, tokens, target = self.operands, self.scale, self.pertoken_scale, self.target
        bias, offset, is_integer = self.bias, self.offset, a.kind in INT_KINDS
        # Upstream hands such a scale to the matrix unit, in the form that `npu_trans_quant_param` gives it.
        is_word = scale.dtype in SCALE_WORDS
        on_matrix_unit = is_word or (
            scale.dtype is torch.float32 and tokens is None and not (is_integer and target is DType.bfloat16)
        )
        factor = truncate_to_fp19(scale) if on_matrix_unit and not is_word else decode_scale(scale)
        if offset is not None:
            offset = decode_quant_param(encode_quant_param(factor, offset.float()))[1]
        elif is_word and (packed_offset := decode_quant_param(scale)[1]).any():
            offset = packed_offset
            limit(target is DType.int8, "scale", "carry an offset only when output_dtype is int8", target)

        total = multiply(a.values(), b.values())
        if bias is not None and (not bias.is_floating_point() or (on_matrix_unit and not is_integer)):
            total += bias
            bias = None
        if target is DType.int32:
            return total

        result = total.new_empty(total.shape, dtype=storage_dtype(target))
        factors = [factor] if tokens is None else [factor, self.token_column(tokens)]
        terms = [term.float() for term in (bias, offset) if term is not None]
        ranked = [tensor[(None,) * (total.dim() - tensor.dim())] for tensor in (*factors, *terms)]
        for tile, out, *parameters in tiles(total, result, *ranked, along=range(total.dim() - 1)):
            wide = tile.float()
            for index, parameter in enumerate(parameters):
                (wide.mul_ if index < len(factors) else wide.add_)(parameter)
            out.copy_(wide if target in FLOAT_KINDS else encode(wide, target))
        return result

    def by_int4_groups(self) -> Tensor:
        (a, b), size, factor = self.operands, self.group_terms(), decode_scale(self.scale)
        x1, weight = a.values(), b.values()
        if a.kind is DType.int4:
            wide = sum_over_groups(x1, weight, size, factor, b_offset=self.offset)
        else:
            # The card splits each int8 into two signed int4, so it multiplies by x1 - 8. The offset undoes that.
            wide = sum_over_groups(x1, weight, size, factor)
            wide -= sum_over_groups(x1.new_full((1, x1.shape[-1]), 8), weight, size, factor)
            if self.offset is not None:
                wide += self.offset
        return wide if self.pertoken_scale is None else wide.mul_(self.token_column(self.pertoken_scale))
