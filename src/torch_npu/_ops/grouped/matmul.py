"""`npu_grouped_matmul`: which rows or terms meet which weight, and where the results go."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_npu._card import runtime
from torch_npu._card.chips import A2_A3, INFERENCE_AND_LATER, Family
from torch_npu._card.errors import Code, refusal
from torch_npu._card.runtime import on_950
from torch_npu._ops.checks import (
    limit,
    limit_choice,
    not_emulated,
    on_this_chip,
    require,
    require_choice,
    require_rank,
    require_shape,
)
from torch_npu._ops.grouped.groups import ENDS, PAIRS, Group, empty_rows, from_counts, read_groups
from torch_npu._ops.grouped.matmul_types import limit_types
from torch_npu._ops.grouped.product import ACTIVATIONS, Factors, factors_of_terms, split_product, write_product
from torch_npu._ops.quant.codec import decode, packed_dim, unpacked_shape
from torch_npu._ops.quant.dtypes import FLOAT8, WIDE_FLOATS, DType, kind_of, operand_kind, resolve, storage_dtype
from torch_npu._ops.registry import fused

_UNSPLIT, _ROWS, _TERMS = -1, 0, 2
_BY_WEIGHT = ("bias", "scale", "antiquant_scale", "antiquant_offset")
_INT4_OFFSET = "offset for int8 by int4"
_INT4_ON_950 = "int8 by int4 without antiquant_scale on the 950"


@dataclass(frozen=True)
class _Call:
    """A weight is stacked if it is one tensor with a matrix for each group. What goes with it is then stacked too."""

    x: list[Tensor]
    weight: list[Tensor]
    x_kind: DType
    weight_kind: DType
    target: DType
    group_list: Any
    group_type: int
    is_joined: bool
    options: dict[str, Any]

    @property
    def is_stacked(self) -> bool:
        return len(self.weight) == 1 and self.weight[0].dim() == 3

    @property
    def experts(self) -> int:
        return self.weight[0].shape[0] if self.is_stacked else len(self.weight)

    @property
    def splits_bytes(self) -> bool:
        return (self.x_kind, self.weight_kind) == (DType.int8, DType.int4) and not self.options["antiquant_scale"]

    def weight_shape(self, expert: int) -> list[int]:
        return unpacked_shape(self.weight[0 if self.is_stacked else expert], self.weight_kind)[-2:]

    def first(self, argument: str) -> Tensor | None:
        return next(iter(self.options[argument] or ()), None)

    def empty(self, *shape: int) -> Tensor:
        return self.x[0].new_empty(shape, dtype=storage_dtype(self.target))


def _read(x: list[Tensor], weight: list[Tensor], options: dict[str, Any]) -> _Call:
    require(x and weight, "x and weight", "each hold a tensor or more", f"{len(x)} and {len(weight)}")
    group_list, group_type, split_item = options["group_list"], options["group_type"], options["split_item"] or 0
    require_choice("split_item", split_item, range(4))
    if "x_dtype" not in options:
        group_list, group_type = group_list or None, _ROWS if group_list or split_item >= 2 else _UNSPLIT
    elif group_type is None:
        raise refusal("npu_grouped_matmul: Requires manual passing group_type, current is None.", Code.TYPE)
    elif group_type not in (_UNSPLIT, _ROWS, _TERMS):
        raise refusal(f"npu_grouped_matmul: The group type must be -1, 0 or 2, but now is [{group_type}].", Code.TYPE)
    for tensor in x:
        require_rank("x", tensor, *(range(2, 7) if split_item < 2 and group_list is None else [2]))
    for tensor in weight:
        require_rank("weight", tensor, *([2, 3] if len(weight) == 1 and group_type != _TERMS else [2]))
    own_kind, declared = kind_of("x", x[0]), (options.get("x_dtype"), options.get("weight_dtype"))
    is_plain = own_kind is DType.float32 and declared == (None, None)
    x_kind = own_kind if is_plain else operand_kind("x", x[0], declared[0])
    weight_kind = (kind_of if is_plain else operand_kind)("weight", weight[0], declared[1])
    target = options["output_dtype"]
    if isinstance(target, torch.dtype):
        target = kind_of("output_dtype", x[0].new_empty(0, dtype=target))
    target = resolve("output_dtype", target, own_kind)
    call = _Call(x, weight, x_kind, weight_kind, target, group_list, group_type, split_item >= 2, options)
    if x_kind not in WIDE_FLOATS and group_type != _TERMS and x[0].shape[0] and call.weight_shape(0)[1]:
        limit(x[0].shape[-1], "x", "have columns when it is quantised", x[0].shape)
    if group_list is None and not (call.is_joined or group_type == _TERMS):
        require(len(x) == call.experts, "x", f"hold a tensor for each of {call.experts} weights", len(x))
    elif group_list is None:
        needs_none = len(x) == call.experts if group_type != _TERMS else not call.is_joined
        require(needs_none and not call.is_stacked, "group_list", "be given to split x", None)
    elif not call.is_joined and group_type != _TERMS:
        needed = "be 2 or 3 when group_list is a tensor that splits rows"
        require(not isinstance(group_list, Tensor), "split_item", needed, split_item)
        fits = len(x) == 1 and len(group_list) == call.experts
        require(fits, "group_list", f"split one x among {call.experts} weights", f"{group_list} for {len(x)}")
    return call


def _empty_results(call: _Call) -> list[Tensor]:
    x = call.x
    if call.is_joined:
        groups = (call.group_list.shape[0],) if call.group_type == _TERMS else ()
        return [call.empty(*groups, sum(part.shape[0] for part in x), call.weight_shape(0)[1])]
    if call.group_type == _TERMS:
        leading = [x[0].shape[:1]] * call.experts
    elif call.group_list is None:
        leading = [part.shape[:-1] for part in x]
    else:
        leading = [torch.Size([end - start]) for start, end in itertools.pairwise([0, *call.group_list])]
    return [call.empty(*shape, call.weight_shape(expert)[1]) for expert, shape in enumerate(leading)]


def _check_types(call: _Call) -> None:
    options = call.options
    for argument in ("activation_input", "activation_quant_scale", "activation_quant_offset"):
        require(not options[argument], argument, "be None", "tensors")
    # Upstream gives no formula for these, and so does not say what the bias must make up for.
    if call.splits_bytes and (options["offset"] or on_950()):
        not_emulated(_INT4_OFFSET if options["offset"] else _INT4_ON_950)
    require(not options["offset"], "offset", "be None", "tensors")
    for argument, tensors in {"x": call.x, "weight": call.weight, **options}.items():
        if argument in ("x", "weight", "per_token_scale", *_BY_WEIGHT) and tensors:
            dtypes = {tensor.dtype for tensor in tensors}
            require(len(dtypes) == 1, argument, "hold tensors of one dtype", sorted(map(str, dtypes)))

    def kind(argument: str) -> DType | None:
        if (tensor := call.first(argument)) is None:
            return None
        if argument == "antiquant_scale" and tensor.dtype is torch.uint8:
            return DType.float8_e8m0fnu
        return kind_of(argument, tensor, options.get(f"{argument}_dtype"))

    kinds = {argument: kind(argument) for argument in ("scale", "per_token_scale", "antiquant_scale", "bias")}
    limit_types(x=call.x_kind, weight=call.weight_kind, output_dtype=call.target, **kinds)
    if options["antiquant_offset"]:
        got = kind("antiquant_offset")
        require(call.x_kind in WIDE_FLOATS and kinds["antiquant_scale"], "antiquant_offset", "go with its scale", got)
        limit(got is kinds["antiquant_scale"], "antiquant_offset", "have the dtype of antiquant_scale", got)
    if (antiquant_scale := call.first("antiquant_scale")) is not None and call.weight_kind is DType.int8:
        by_channel = antiquant_scale.dim() <= 1 + call.is_stacked
        limit(by_channel, "antiquant_scale", "have one scale for each channel of an int8 weight", antiquant_scale.shape)
    if activation := options["act_type"]:
        require_choice("act_type", activation, ACTIVATIONS)
        is_dynamic = kinds["per_token_scale"] or (on_950() and kinds["scale"] in WIDE_FLOATS)
        fits = call.x_kind is call.weight_kind is DType.int8 and is_dynamic
        limit(fits, "act_type", "be 0, except for int8 operands with per_token_scale", activation)


def is_transposed(matrix: Tensor) -> bool | None:
    """None if the strides cannot tell."""
    return None if min(matrix.shape[-2:]) <= 1 else packed_dim(matrix) == -2


def _check_layout(call: _Call) -> None:
    family, by_terms = runtime.chip().family, call.group_type == _TERMS
    for argument in (*_BY_WEIGHT, "per_token_scale"):
        tensors, owner = call.options[argument], "weight" if argument in _BY_WEIGHT else "x"
        count = len(getattr(call, owner))
        require(
            not tensors or len(tensors) == count, argument, f"hold {count} tensors, as {owner} does", len(tensors or ())
        )
        for tensor in tensors if tensors and call.is_stacked and owner == "weight" else ():
            needed = f"have an entry for each of {call.experts} groups"
            require(tensor.shape[:1] == (call.experts,), argument, needed, tensor.shape)
    most = 1024 if family is Family.A5 else 128
    limit(max(len(call.x), len(call.weight)) <= most, "x and weight", f"hold at most {most} tensors", len(call.weight))
    for x in call.x:
        needed = "be a transposed view when group_type is 2" if by_terms else "not be a transposed view"
        limit(is_transposed(x) in (None, by_terms), "x", needed, f"strides {x.stride()}")
    turned = {is_transposed(weight) for weight in call.weight}
    limit(not (by_terms and True in turned), "weight", "not be a transposed view when group_type is 2", "one")
    limit(not {True, False} <= turned, "weight", "hold only transposed views, or none", "both kinds")
    if family in A2_A3:
        for argument, tensors, kind in (("x", call.x, call.x_kind), ("weight", call.weight, call.weight_kind)):
            inner = max(unpacked_shape(tensor, kind)[packed_dim(tensor)] for tensor in tensors)
            limit(inner < 65536, argument, f"have fewer than 65536 elements along memory {on_this_chip()}", inner)
    if family is Family.INFERENCE_310P:
        limit_choice("group_type", call.group_type, [_ROWS], on_this_chip())
        limit(call.weight_shape(0)[1] % 16 == 0, "weight", "have a multiple of 16 columns", call.weight[0].shape)
    if call.options["group_list_type"] == PAIRS and call.group_list is not None:
        is_int8 = call.x_kind is call.weight_kind is DType.int8
        require(not by_terms, "group_list_type", "be 0 or 1 when group_type is 2", PAIRS)
        limit(is_int8 or family is Family.A5, "group_list_type", "be 0 or 1 unless x and weight are int8", PAIRS)
    if not by_terms:
        choices = (0, 1) if call.group_type == _UNSPLIT else (2, 3)
        if "x_dtype" in call.options:
            limit_choice("split_item", call.options["split_item"] or 0, choices, f"for group_type {call.group_type}")
        require(call.group_type == _ROWS or call.group_list is None, "group_list", "be None for group_type -1", "one")


def _groups_of_parts(call: _Call, sizes: list[int]) -> list[Group]:
    """Where the tensors of a list are the groups, a `group_list` must agree with them."""
    groups = from_counts(sizes)
    if call.group_list is not None:
        listed = read_groups(call.group_list, call.options["group_list_type"], len(sizes), sum(sizes))
        got = [group.end - group.start for group in listed]
        require(listed == groups, "group_list", f"give the groups' own sizes, {sizes}", got)
    return groups


def _token_scale(call: _Call, part: int, rows: slice, expert: int) -> Tensor | None:
    if not call.options["per_token_scale"]:
        return None
    scale, tokens = call.options["per_token_scale"][part], call.x[part].shape[:-1].numel()
    is_by_group = scale.shape == (call.experts, 1) or (scale.shape == (call.experts,) and call.experts != tokens)
    weight_scale = call.first("scale")
    if call.x_kind in FLOAT8 and is_by_group and weight_scale is not None and weight_scale.dim() <= 1 + call.is_stacked:
        return scale[expert]
    require(scale.shape[:1] == (tokens,), "per_token_scale", f"have an entry for each of {tokens} tokens", scale.shape)
    return scale[rows]


def _multiply_rows(call: _Call) -> list[Tensor]:
    parts = [decode(part, call.x_kind).flatten(0, -2) for part in call.x]
    if len(parts) == 1 and call.group_list is not None:
        groups = read_groups(call.group_list, call.options["group_list_type"], call.experts, len(parts[0]))
    else:
        require(len(parts) == call.experts, "x", f"hold 1 tensor, or {call.experts} as weight does", len(parts))
        groups = _groups_of_parts(call, [len(part) for part in parts])
    if call.is_joined:
        shape = (sum(map(len, parts)), call.weight_shape(0)[1])
        results = [empty_rows(parts[0], shape, storage_dtype(call.target), groups)]
    else:
        results = _empty_results(call)

    def own(tensors: list[Tensor] | None, expert: int) -> Any:
        return (tensors[0] if call.is_stacked else tensors)[expert] if tensors else None

    activation = call.options["act_type"] or 0
    for group in groups:
        part, rows = (0, group.span) if len(parts) == 1 else (group.expert, slice(None))
        x, out = parts[part][rows], results[0][group.span] if call.is_joined else results[group.expert].flatten(0, -2)
        found, needed = call.weight_shape(group.expert), [x.shape[1], out.shape[1]]
        require(found == needed, "each group's weight", f"have shape {needed} once unpacked", found)
        others = {argument: own(call.options[argument], group.expert) for argument in _BY_WEIGHT}
        require_shape("each group's bias", others["bias"], (out.shape[1],))
        if not out.numel():
            continue
        weight = decode(own(call.weight, group.expert), call.weight_kind)
        factors = Factors(x, weight, token_scale=_token_scale(call, part, rows, group.expert), **others)
        if call.splits_bytes:
            # Upstream's test has the card sum in float16.
            out.copy_(ACTIVATIONS[activation](split_product(factors, sums=torch.float16)))
        else:
            write_product(out, factors, activation)
    return results


def _multiply_terms(call: _Call) -> list[Tensor]:
    require(len(call.x) == 1, "x", "hold 1 tensor when group_type is 2", len(call.x))
    for argument in ("bias", "antiquant_scale"):
        require(not call.options[argument], argument, "be None when group_type is 2", "tensors")
    limit(call.x_kind in (*WIDE_FLOATS, *FLOAT8), "x", "be a float of 8 bits or more when group_type is 2", call.x_kind)
    x, weights = decode(call.x[0], call.x_kind), [decode(weight, call.weight_kind) for weight in call.weight]
    depth = sum(map(len, weights))
    require(depth == x.shape[1], "weight", f"have {x.shape[1]} rows in all, as x has columns", depth)
    if not call.is_joined:
        require(not call.options["scale"], "scale", "be None when group_type is 2 and split_item is 0 or 1", "tensors")
        groups, results = _groups_of_parts(call, list(map(len, weights))), _empty_results(call)
        for group, weight, out in zip(groups, weights, results, strict=True):
            write_product(out, Factors(x[:, group.span], weight))
        return results
    require(len(weights) == 1, "weight", "hold 1 tensor when group_type is 2 and split_item is 2 or 3", len(weights))
    groups, results = read_groups(call.group_list, call.options["group_list_type"], None, depth), _empty_results(call)
    for group, out in zip(groups, results[0], strict=True):
        factors = factors_of_terms(
            x, weights[0], call.first("scale"), call.first("per_token_scale"), group, len(groups)
        )
        if group.start == group.end:
            out.zero_()
        else:
            write_product(out, factors, call.options["act_type"] or 0)
    return results


def _schema(overload: str, group_list: str, rest: str) -> str:
    return (
        f"npu_grouped_matmul{overload}(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
        "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
        f"Tensor[]? per_token_scale=None, {group_list}? group_list=None, Tensor[]? activation_input=None, "
        "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0, "
        f"int? group_type=None, int? group_list_type=0, int? act_type=0, {rest}) -> Tensor[]"
    )


def _fake(x: list[Tensor], weight: list[Tensor], **options: Any) -> list[Tensor]:
    return _empty_results(_read(x, weight, options))


@fused(
    _schema(
        "",
        "Tensor",
        "int[]? tuning_config=None, int? output_dtype=None, int? x_dtype=None, int? weight_dtype=None, "
        "int? scale_dtype=None, int? per_token_scale_dtype=None",
    ),
    differentiable=(),
    fake=_fake,
    chips=INFERENCE_AND_LATER,
    missing=(_INT4_OFFSET, _INT4_ON_950),
)
def npu_grouped_matmul(x: list[Tensor], weight: list[Tensor], **options: Any) -> list[Tensor]:
    """`tuning_config` steers only the card's tiling."""
    call = _read(x, weight, options)
    _check_types(call)
    _check_layout(call)
    return _multiply_terms(call) if call.group_type == _TERMS else _multiply_rows(call)


@fused(
    _schema(".List", "int[]", "ScalarType? output_dtype=None"), differentiable=(), fake=_fake, chips=INFERENCE_AND_LATER
)
def npu_grouped_matmul_by_list(x: list[Tensor], weight: list[Tensor], **options: Any) -> list[Tensor]:
    """Upstream never hands this overload's newer arguments to the card, so only their defaults mean anything."""
    as_list = "when group_list is a list; pass a tensor"
    require(
        options["group_type"] in (None, _UNSPLIT, _ROWS), "group_type", f"not be 2 {as_list}", options["group_type"]
    )
    for argument in ("group_list_type", "act_type"):
        require(options[argument] in (None, ENDS), argument, f"be 0 {as_list}", options[argument])
    require(not options["per_token_scale"], "per_token_scale", f"be None {as_list}", "tensors")
    for matrix in weight:
        limit(matrix.dim() == 2, "weight", f"hold matrices {as_list}", matrix.shape)
    return npu_grouped_matmul(x, weight, **options)
