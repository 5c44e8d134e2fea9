"""An expert's first half in one op: the quantised product, SwiGLU, and quantisation for the second."""

from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.errors import Code, aclnn_failure
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    limit,
    limit_dtype,
    on_this_chip,
    one_of,
    refuse,
    require,
    require_choice,
    require_rank,
    require_shape,
)
from torch_npu._ops.grouped.groups import COUNTS, ENDS, GROUPS_FIT, check_group_list, leave_rest, read_groups
from torch_npu._ops.grouped.product import Scales, scaled_product, split_product
from torch_npu._ops.grouped.stacks import matrix_of, matrix_shape, untiled
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.codec import decode, empty_codes, is_transposed, swaps_dims, unpacked_shape, writable
from torch_npu._ops.quant.dtypes import (
    BYTE_FLOAT_KINDS,
    FLOAT_KINDS,
    FP4_KINDS,
    FP8_KINDS,
    INT_KINDS,
    MX_KINDS,
    WORD_KINDS,
    DType,
    kind_of,
    limit_kind,
    operand_kind,
    require_kind,
    resolve,
    storage_dtype,
)
from torch_npu._ops.quant.glu import activate
from torch_npu._ops.quant.limits import is_nz, limit_not_nz
from torch_npu._ops.quant.scaling import quantize_rows
from torch_npu._ops.registry import fused

_PER_GROUP, _MX = 1, 2  # mode 0 has a scale for each channel
_DECLARED_KINDS = (*FP4_KINDS, DType.hifloat8)
_SCALES_OF_INTEGERS = {DType.int8: FLOAT_KINDS, DType.int4: (DType.float32, *WORD_KINDS)}
_HAS_INT4 = PerChip(True, A5=False)


@fused(
    "npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale, Tensor x_scale, "
    "Tensor group_list, *, Tensor? smooth_scale=None, Tensor[]? weight_assist_matrix=None, Tensor? bias=None, "
    "int? dequant_mode=0, int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=1, int? group_list_type=0, "
    "int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None, int? weight_scale_dtype=None, "
    "int? x_scale_dtype=None) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values=GROUPS_FIT,
)
class GroupedMatmulSwigluQuantV2(FusedCall):
    x: Tensor
    weight: list[Tensor]
    weight_scale: list[Tensor]
    x_scale: Tensor
    group_list: Tensor
    smooth_scale: Tensor | None = None
    weight_assist_matrix: list[Tensor] | None = None
    bias: Tensor | None = None
    dequant_mode: int | None = None
    dequant_dtype: int | None = None
    quant_mode: int | None = None
    quant_dtype: int | None = None
    group_list_type: int | None = None
    tuning_config: list[int] | None = None  # steers only the card's tiling
    x_dtype: int | None = None
    weight_dtype: int | None = None
    weight_scale_dtype: int | None = None
    x_scale_dtype: int | None = None

    @cached_property
    def scale_kind(self) -> DType:
        for name, tensors in (("weight", self.weight), ("weight_scale", self.weight_scale)):
            text = f"The size of {name} should be greater than 0, current size is 0"
            require(tensors, name, "hold a tensor or more", 0, upstream=text)
        return kind_of("weight_scale", self.weight_scale[0], self.weight_scale_dtype)

    @property
    def is_mx(self) -> bool:
        return self.scale_kind is DType.float8_e8m0fnu

    @cached_property
    def channels(self) -> int:
        is_mx, scale, counts = self.is_mx, self.weight_scale[0], [len(self.weight), len(self.weight_scale)]
        require_rank("x", self.x, 2)
        require(counts[0] == counts[1], "weight and weight_scale", "hold as many tensors", counts)
        require_rank("weight_scale", scale, *([3, 4] if is_mx else [2, 3]))
        n = scale.shape[-2 if is_mx else -1]
        require(n > 0 and n % 2 == 0, "weight_scale", "have an even number of channels", scale.shape)
        return n

    @cached_property
    def kinds(self) -> tuple[DType, DType]:
        return operand_kind("x", self.x, self.x_dtype), operand_kind("weight", self.weight[0], self.weight_dtype)

    @cached_property
    def target(self) -> DType:
        """The page gives int8 the number 0, and the schema gives it 1."""
        target = resolve("quant_dtype", self.quant_dtype or None)
        require_kind("quant_dtype", target, MX_KINDS if self.is_mx else (DType.int8, *BYTE_FLOAT_KINDS))
        return target

    @property
    def working_kind(self) -> DType:
        return resolve("dequant_dtype", self.dequant_dtype or None, DType.float32)

    @property
    def is_listed(self) -> bool:
        return self.weight[0].dim() == 2

    def scales(self, expert: int, rows: slice) -> Scales:
        scale = self.weight_scale[expert] if self.is_listed else self.weight_scale[0][expert]
        return Scales(
            scale, self.x_scale[rows], self.weight_assist_matrix[0][expert] if self.weight_assist_matrix else None
        )

    def check(self) -> None:
        n, weight, x_kind = self.channels, self.weight, self.kinds[0]
        if not self.is_listed:
            text = f"The size of weight should be 1, current size is {len(weight)}"
            needed = "hold one tensor of all experts, or a matrix for each"
            require(len(weight) == 1, "weight", needed, len(weight), upstream=text)
            require_rank("weight", weight[0], 3, 5)
        experts, count = (len(tensors if self.is_listed else tensors[0]) for tensors in (weight, self.weight_scale))
        require(count == experts > 0, "weight_scale", f"have an entry for each of {experts} experts", count)
        self.check_declared_types()
        self.check_modes(_MX if self.is_mx else self.weight_scale[0].dim() - 2 + self.is_listed)
        m, k = unpacked_shape(self.x, x_kind, -1)
        token_kind = kind_of("x_scale", self.x_scale, self.x_scale_dtype)
        require_kind("x_scale", token_kind, (self.scale_kind if self.is_mx else DType.float32,))
        require_shape("x_scale", self.x_scale, mx.scale_shape((m, k)) if self.is_mx else (m,))
        self.check_on_chip(k, n)
        assist = self.weight_assist_matrix[0] if self.weight_assist_matrix else None
        require_shape("smooth_scale", self.smooth_scale, (experts, n // 2), (experts,))
        require_shape("weight_assist_matrix", assist, (experts, n))
        limit_dtype("smooth_scale", self.smooth_scale, (torch.float32,))
        limit_dtype("weight_assist_matrix", assist, (torch.float32,))
        require_kind("dequant_dtype", self.working_kind, FLOAT_KINDS)
        check_group_list(self.group_list, self.group_list_type, experts)
        for expert, tensor in enumerate(weight):
            found = matrix_shape(tensor, self.kinds[1])
            require(found == [k, n], "each expert's weight", f"have shape {[k, n]} once unpacked", found)
            self.scales(expert, slice(None)).check(m, k, n, x_kind)

    def check_declared_types(self) -> None:
        operands = "torch_npu.float4_e2m1fn_x2, torch_npu.float4_e1m2fn_x2, torch_npu.hifloat8,"
        for argument, declared, kinds, listed in (
            ("x_dtype", self.x_dtype, _DECLARED_KINDS, operands),
            ("weight_dtype", self.weight_dtype, _DECLARED_KINDS, operands),
            ("weight_scale_dtype", self.weight_scale_dtype, [DType.float8_e8m0fnu], "float8_e8m0fnu"),
            ("x_scale_dtype", self.x_scale_dtype, [DType.float8_e8m0fnu], "float8_e8m0fnu"),
        ):
            if declared is not None and (kind := resolve(argument, declared)) not in kinds:
                text = (
                    f"The optional parameter {argument} only supports {listed} or None, but the actual value is {kind}."
                )
                limit(False, argument, f"be {one_of([*kinds, None])}", kind, Code.VALUE, upstream=text)
        takes_one = self.kinds == (DType.float8_e4m3fn, DType.float4_e2m1fn_x2)
        if (self.x_dtype is None) != (self.weight_dtype is None) and not takes_one:
            text = "The optional parameter x_dtype and weight_dtype should both be torch_npu.float4_e2m1fn_x2, "
            text += "torch_npu.float4_e1m2fn_x2torch_npu.hifloat8, or None."
            limit(False, "x_dtype and weight_dtype", "be given together", "one", Code.VALUE, upstream=text)

    def check_modes(self, scale_mode: int) -> None:
        (x_kind, weight_kind), is_mx = self.kinds, self.is_mx
        require(self.bias is None, "bias", "be None", "a tensor")
        require_choice("group_list_type", self.group_list_type or ENDS, (ENDS, COUNTS))
        for argument, given, mode in (
            ("dequant_mode", self.dequant_mode, scale_mode),
            ("quant_mode", self.quant_mode, _MX * is_mx),
        ):
            require((given or 0) == mode, argument, f"be {mode} for this weight_scale", given)
        require_kind("x", x_kind, MX_KINDS if is_mx else (*INT_KINDS, *BYTE_FLOAT_KINDS))
        require_kind(
            "weight", weight_kind, MX_KINDS if is_mx else INT_KINDS if x_kind in INT_KINDS else BYTE_FLOAT_KINDS
        )
        is_split, pairing = self.kinds == (DType.int8, DType.int4), f"{x_kind} by {weight_kind}"
        needed = "be given for int8 by int4, and only then"
        require(bool(self.weight_assist_matrix) == is_split, "weight_assist_matrix", needed, pairing)
        require(scale_mode != _PER_GROUP or x_kind in INT_KINDS, "weight_scale", "have 2 dimensions for floats", 3)
        limit(is_split or scale_mode != _PER_GROUP, "dequant_mode", "be 1 only for int8 by int4", scale_mode)
        limit(self.smooth_scale is None or x_kind is DType.int4, "smooth_scale", "be None unless x is int4", x_kind)
        if not is_mx:
            usual = _SCALES_OF_INTEGERS.get(weight_kind, (DType.bfloat16, DType.float32))
            limit_kind("weight_scale", self.scale_kind, WORD_KINDS if is_split else usual, f"for {pairing}")

    def check_on_chip(self, k: int, n: int) -> None:
        (x_kind, weight_kind), first, chip = self.kinds, self.weight[0], on_this_chip()
        is_tiled = first.dim() == 5 or is_nz(first)
        limit_not_nz(x=self.x)
        if _HAS_INT4.here:
            limit_kind("x", x_kind, INT_KINDS, chip)
            limit_kind("weight", weight_kind, INT_KINDS if x_kind is DType.int8 else (x_kind,), f"when x is {x_kind}")
            limit_kind("dequant_dtype", self.working_kind, (DType.float32,), chip)
            limit_kind("quant_dtype", self.target, (DType.int8,), chip)
            longest = 65536 if weight_kind is DType.int8 else 20000
            limit(n <= 10240, "weight", f"have at most 10240 columns {chip}", n)
            limit(k < longest, "x", f"have fewer than {longest} columns {chip}", k)
            if weight_kind is DType.int8:
                limit(is_tiled, "an int8 weight", "have the format FRACTAL_NZ", "a base format")
        else:
            limit_kind("dequant_dtype", resolve("dequant_dtype", self.dequant_dtype, DType.float32), FLOAT_KINDS)
            limit_kind("weight", weight_kind, (DType.int8, *BYTE_FLOAT_KINDS, *FP4_KINDS), chip)
            targets = MX_KINDS if x_kind in FP4_KINDS else FP8_KINDS if x_kind in FP8_KINDS else (x_kind,)
            limit_kind("quant_dtype", self.target, targets, f"when x is {x_kind}")
            limit(not self.is_mx or n % 128 == 0, "weight", "have a multiple of 128 columns with MX scales", n)
            if self.is_mx and not is_tiled and self.weight_scale[0].dim() == 4:
                turned = [swaps_dims(self.weight_scale[0], 1), is_transposed(first)]
                if set(turned) == {True, False} and self.weight_scale[0].shape[1] > 1:
                    text = "The transposition of weightScale/weight should be equal, but actual transpositions are "
                    refuse(aclnn_failure("aclnnGroupedMatmulSwigluQuantV2", text + "{}/{}.".format(*turned).lower()))
            limit(x_kind not in FP4_KINDS or k != 2, "x", "have more than 2 columns of fp4", k)
        if not (self.is_mx and is_tiled) and self.kinds != (DType.float8_e4m3fn, DType.float4_e2m1fn_x2):
            text = f"The size of weight should be 1, current size is {len(self.weight)}"
            needed = "hold one tensor without MX scales and FRACTAL_NZ"
            limit(len(self.weight) == 1, "weight", needed, len(self.weight), upstream=text)

    def shapes(self) -> tuple[Tensor, ...]:
        x, shape = self.x, (self.x.shape[0], self.channels // 2)
        codes = empty_codes(x, self.target, shape)
        if not self.is_mx:
            return codes, x.new_empty(x.shape[0], dtype=torch.float32)
        codes = codes.view(torch.float4_e2m1fn_x2) if self.target is DType.float4_e2m1fn_x2 else codes
        return codes, x.new_empty(mx.scale_shape(shape), dtype=torch.float8_e8m0fnu)

    def compute(self) -> tuple[Tensor, ...]:
        results, values, stack = self.shapes(), decode(self.x, self.kinds[0], -1), untiled(self.weight[0])
        groups = read_groups(self.group_list, self.group_list_type, len(self.group_list), len(values))
        outs = [leave_rest(writable(result), groups) for result in results]
        for group in groups:
            if group.start == group.end:
                continue
            matrix = self.weight[group.expert] if self.is_listed else matrix_of(stack, group.expert)
            operands = values[group.span], decode(matrix, self.kinds[1]), self.scales(group.expert, group.span)
            y = split_product(*operands, sums=torch.float32) if self.weight_assist_matrix else scaled_product(*operands)
            y = activate(y.to(storage_dtype(self.working_kind)).float(), 1, left=True)
            if self.smooth_scale is not None:
                y *= self.smooth_scale[group.expert]
            found = mx.quantize(y, self.target) if self.is_mx else quantize_rows(y, self.target)
            for out, part in zip(outs, found, strict=True):
                out[group.span] = part.view(out.dtype)
        return results
