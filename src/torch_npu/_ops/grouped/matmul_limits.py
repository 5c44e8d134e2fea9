"""What the card refuses of `npu_grouped_matmul`."""

import math

from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.checks import limit, limit_choice, not_emulated, on_this_chip, require, require_choice
from torch_npu._ops.grouped.groups import PAIRS
from torch_npu._ops.grouped.matmul_call import ROWS, TERMS, UNSPLIT, GroupedCall
from torch_npu._ops.grouped.matmul_types import combinations
from torch_npu._ops.grouped.product import ACTIVATIONS
from torch_npu._ops.quant.codec import is_transposed, packed_dim, unpacked_shape
from torch_npu._ops.quant.combinations import limit_types
from torch_npu._ops.quant.dtypes import FLOAT_KINDS, FP4_KINDS, DType, kind_of

INT4_OFFSET = "offset for int8 by int4"
INT4_ON_950 = "int8 by int4 without antiquant_scale on the 950"

_SPLITS_BYTES = PerChip(True, A5=False)
_ACTIVATES_WITHOUT_TOKEN_SCALES = PerChip(False, A5=True)
_TAKES_PAIRS_FOR_ANY_TYPE = PerChip(False, A5=True)
_MOST_TENSORS = PerChip(128, A5=1024)
_LONGEST_INNER_AXIS = PerChip(math.inf, A2=65535, A3=65535)
_TAKES_ONE_STACK_ONLY = PerChip(False, INFERENCE_310P=True)


def check_types(call: GroupedCall) -> None:
    x_kind, weight_kind, target = call.kinds
    for argument, tensors in (
        ("activation_input", call.activation_input),
        ("activation_quant_scale", call.activation_quant_scale),
        ("activation_quant_offset", call.activation_quant_offset),
    ):
        require(not tensors, argument, "be None", "tensors")
    # Upstream gives no formula for these, and so does not say what the bias must make up for.
    if call.splits_bytes and (call.offset or not _SPLITS_BYTES.here):
        not_emulated(INT4_OFFSET if call.offset else INT4_ON_950)
    require(not call.offset, "offset", "be None", "tensors")
    others = {"per_token_scale": call.per_token_scale, **call.by_weight}
    for argument, tensors in {"x": call.x, "weight": call.weight, **others}.items():
        if tensors and len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
            require(False, argument, "hold tensors of one dtype", sorted(map(str, dtypes)))

    declared = {"scale": call.scale_dtype, "per_token_scale": call.per_token_scale_dtype}
    kinds = {name: kind_of(name, held[0], declared.get(name)) if held else None for name, held in others.items()}
    if kinds["antiquant_scale"] is DType.uint8:
        kinds["antiquant_scale"] = DType.float8_e8m0fnu
    offset_kind = kinds.pop("antiquant_offset")
    limit_types(combinations, x=x_kind, weight=weight_kind, output_dtype=target, **kinds)
    if offset_kind:
        require(x_kind in FLOAT_KINDS and call.antiquant_scale, "antiquant_offset", "go with its scale", offset_kind)
        is_alike = offset_kind is kinds["antiquant_scale"]
        limit(is_alike, "antiquant_offset", "have the dtype of antiquant_scale", offset_kind)
    if call.antiquant_scale and weight_kind is DType.int8:
        shape = call.antiquant_scale[0].shape
        is_per_channel = len(shape) <= 1 + call.is_stacked
        limit(is_per_channel, "antiquant_scale", "have one scale for each channel of an int8 weight", shape)
    if call.act_type:
        require_choice("act_type", call.act_type, ACTIVATIONS)
        is_dynamic = call.per_token_scale or (_ACTIVATES_WITHOUT_TOKEN_SCALES.here and kinds["scale"] in FLOAT_KINDS)
        fits = x_kind is weight_kind is DType.int8 and is_dynamic
        limit(fits, "act_type", "be 0, except for int8 operands with per_token_scale", call.act_type)


def check_lists(call: GroupedCall) -> None:
    for argument, tensors in {**call.by_weight, "per_token_scale": call.per_token_scale}.items():
        if not tensors:
            continue
        owner, count = ("x", len(call.x)) if argument == "per_token_scale" else ("weight", len(call.weight))
        require(len(tensors) == count, argument, f"hold {count} tensors, as {owner} does", len(tensors))
        if call.is_stacked and owner == "weight" and (shape := tensors[0].shape)[:1] != (call.experts,):
            require(False, argument, f"have an entry for each of {call.experts} groups", shape)
    most = _MOST_TENSORS.here
    limit(max(len(call.x), len(call.weight)) <= most, "x and weight", f"hold at most {most} tensors", len(call.weight))
    ranks = sorted({x.dim() for x in call.x})
    limit(len(ranks) == 1, "x", "hold tensors of one rank", ranks)
    if _TAKES_ONE_STACK_ONLY.here:
        limit_choice("group_type", call.axis, [ROWS], on_this_chip())
        limit(call.is_stacked, "weight", f"be one tensor of 3 dimensions {on_this_chip()}", call.weight[0].shape)
        limit(call.weight_shape(0)[1] % 16 == 0, "weight", "have a multiple of 16 columns", call.weight[0].shape)
    if call.group_list_type == PAIRS and call.has_groups:
        require(call.axis != TERMS, "group_list_type", "be 0 or 1 when group_type is 2", PAIRS)
        fits = call.kinds[:2] == (DType.int8, DType.int8) or _TAKES_PAIRS_FOR_ANY_TYPE.here
        limit(fits, "group_list_type", "be 0 or 1 unless x and weight are int8", PAIRS)
    require(call.axis != UNSPLIT or not call.has_groups, "group_list", "be None for group_type -1", "one")


def check_layout(call: GroupedCall) -> None:
    (x_kind, weight_kind, _), by_terms, first = call.kinds, call.axis == TERMS, call.x[0]
    if x_kind in FP4_KINDS and weight_kind in FP4_KINDS:
        text = "In mxfp4, dim K should not be 2."
        limit(first.shape[1] != 1, "x", "have more than 2 columns of fp4", first.shape, Code.VALUE, upstream=text)
    for x in call.x:
        if is_transposed(x) not in (None, by_terms):
            needed = "be a transposed view when group_type is 2" if by_terms else "not be a transposed view"
            limit(False, "x", needed, f"strides {x.stride()}")
    turned = {is_transposed(weight) for weight in call.weight}
    limit(not (by_terms and True in turned), "weight", "not be a transposed view when group_type is 2", "one")
    limit(not {True, False} <= turned, "weight", "hold only transposed views, or none", "both kinds")
    for argument, tensors, kind in (("x", call.x, x_kind), ("weight", call.weight, weight_kind)):
        inner = max(unpacked_shape(tensor, kind)[packed_dim(tensor)] for tensor in tensors)
        if inner > _LONGEST_INNER_AXIS.here:
            limit(False, argument, f"have fewer than 65536 elements along memory {on_this_chip()}", inner)


def check_runs(call: GroupedCall) -> None:
    """The runs of an int4 weight's terms that share an antiquant scale."""
    scales = enumerate(call.antiquant_scale or ())
    if call.kinds[1] is DType.int4:
        runs = {
            call.weight_shape(at)[0] // s.shape[-2] for at, s in scales if s.dim() == 2 + call.is_stacked and s.numel()
        }
        limit(len(runs) <= 1, "antiquant_scale", "scale runs of one length in every weight", sorted(runs))
        fits = not is_transposed(call.weight[0]) or all(run % 2 == 0 for run in runs)
        limit(fits, "antiquant_scale", "scale runs of even length in a transposed weight", sorted(runs))
