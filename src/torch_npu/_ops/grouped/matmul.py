"""`npu_grouped_matmul`: which rows or terms meet which weight, and where the results go."""

import itertools
import math
from functools import cached_property

import torch
from torch import Tensor

from torch_npu._card.chips import INFERENCE_AND_LATER
from torch_npu._card.dtypes import SCALE_WORDS
from torch_npu._card.errors import Code
from torch_npu._ops.checks import limit, limit_choice, require, require_rank, require_shape
from torch_npu._ops.grouped.groups import GROUPS_FIT, Group, check_group_list, from_counts, leave_rest, read_groups
from torch_npu._ops.grouped.matmul_call import ROWS, TERMS, UNSPLIT, GroupedCall
from torch_npu._ops.grouped.matmul_limits import (
    INT4_OFFSET,
    INT4_ON_950,
    check_layout,
    check_lists,
    check_runs,
    check_types,
)
from torch_npu._ops.grouped.product import (
    ACTIVATIONS,
    Scales,
    block_of_terms,
    scales_of_terms,
    split_product,
    write_product,
)
from torch_npu._ops.quant.codec import decode, unpacked_shape
from torch_npu._ops.quant.dtypes import BYTE_FLOAT_KINDS, FLOAT_KINDS, DType
from torch_npu._ops.registry import fused


def _first(tensors: list[Tensor] | None) -> Tensor | None:
    return tensors[0] if tensors else None


@fused(
    "npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, Tensor? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, int? output_dtype=None, "
    "int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None, int? per_token_scale_dtype=None) -> Tensor[]",
    chips=INFERENCE_AND_LATER,
    missing=(INT4_OFFSET, INT4_ON_950),
    needs_values=GROUPS_FIT,
)
class GroupedMatmul(GroupedCall):
    def check(self) -> None:
        self.check_structure()
        check_types(self)
        check_lists(self)
        check_layout(self)
        self.check_group_list()
        if self.axis == TERMS:
            self.check_terms()
        else:
            self.check_rows()
            check_runs(self)

    def check_group_list(self) -> None:
        if self.axis != TERMS:
            choices = (0, 1) if self.axis == UNSPLIT else (2, 3)
            limit_choice("split_item", self.split_item or 0, choices, f"for group_type {self.axis}")
        if self.has_groups:
            is_free = self.axis == TERMS and self.is_joined
            check_group_list(self.group_list, self.group_list_type, None if is_free else self.experts)

    @property
    def splits_one_x(self) -> bool:
        return len(self.x) == 1 and self.has_groups

    def groups(self, sizes: list[int], is_split: bool) -> list[Group]:
        """Where the tensors of a list are the groups, a `group_list` must agree with them."""
        if not self.has_groups:
            return from_counts(sizes)
        listed = read_groups(self.group_list, self.group_list_type, self.experts, sum(sizes))
        if not is_split and listed != from_counts(sizes):
            require(
                False, "group_list", f"give the groups' own sizes, {sizes}", [end - start for _, start, end in listed]
            )
        return listed

    @cached_property
    def has_token_scale_by_group(self) -> bool:
        tokens, scale = _first(self.per_token_scale), _first(self.scale)
        if (
            tokens is None
            or scale is None
            or self.kinds[0] not in BYTE_FLOAT_KINDS
            or scale.dim() > 1 + self.is_stacked
        ):
            return False
        is_ambiguous = self.experts == self.x[0].shape[:-1].numel()
        return tokens.shape == (self.experts, 1) or (tokens.shape == (self.experts,) and not is_ambiguous)

    def scales(self, expert: int, part: int, rows: slice) -> Scales:
        own = {name: self.own(tensors, expert) for name, tensors in self.by_weight.items() if tensors}
        if self.per_token_scale:
            own["token_scale"] = self.per_token_scale[part][expert if self.has_token_scale_by_group else rows]
        return Scales(**own)

    def check_rows(self) -> None:
        x, (x_kind, _, target) = self.x, self.kinds
        if not self.splits_one_x:
            require(len(x) == self.experts, "x", f"hold 1 tensor, or {self.experts} as weight does", len(x))
        # The matrices of a stack are all alike.
        for expert in range(min(self.experts, len(x)) if self.is_stacked else self.experts):
            part = 0 if len(x) == 1 else expert
            *leading, k = unpacked_shape(x[part], x_kind)
            m, n = math.prod(leading), self.weight_shape(0 if self.is_joined else expert)[1]
            if (found := self.weight_shape(expert)) != [k, n]:
                require(False, "each group's weight", f"have shape {[k, n]} once unpacked", found)
            if self.per_token_scale and not self.has_token_scale_by_group:
                shape = self.per_token_scale[part].shape
                require(shape[:1] == (m,), "per_token_scale", f"have an entry for each of {m} tokens", shape)
            scales = self.scales(expert, part, slice(None))
            require_shape("each group's bias", scales.bias, (n,))
            if m and n and target is not DType.int32:
                scales.check(m, k, n, x_kind)

    def check_terms(self) -> None:
        x, x_kind, when = self.x, self.kinds[0], "when group_type is 2"
        require(len(x) == 1, "x", f"hold 1 tensor {when}", len(x))
        require_rank("x", x[0], 2)
        require(not self.bias, "bias", f"be None {when}", "tensors")
        require(not self.antiquant_scale, "antiquant_scale", f"be None {when}", "tensors")
        limit(x_kind in (*FLOAT_KINDS, *BYTE_FLOAT_KINDS), "x", f"be a float of 8 bits or more {when}", x_kind)
        k, depth = unpacked_shape(x[0], x_kind)[1], sum(self.weight_shape(at)[0] for at in range(self.experts))
        require(depth == k, "weight", f"have {k} rows in all, as x has columns", depth)
        if self.is_joined:
            text = "When group_list is 2(K_SPLIT) and split_item is 2/3, the length of weight must equal x."
            needed = f"hold 1 tensor {when} and split_item is 2 or 3"
            require(len(self.weight) == 1, "weight", needed, len(self.weight), None, upstream=text)
        else:
            require(not self.scale, "scale", f"be None {when} and split_item is 0 or 1", "tensors")
        self.block()

    def block(self) -> int:
        if not self.scale:
            return 0
        m, (k, n) = unpacked_shape(self.x[0], self.kinds[0])[0], self.weight_shape(0)
        return block_of_terms((m, k, n), self.scale[0], _first(self.per_token_scale), len(self.group_list))

    def compute(self) -> list[Tensor]:
        return self.multiply_terms() if self.axis == TERMS else self.multiply_rows()

    def multiply_rows(self) -> list[Tensor]:
        (x_kind, weight_kind, _), activation = self.kinds, self.act_type or 0
        parts = [decode(part, x_kind).flatten(0, -2) for part in self.x]
        groups, results = self.groups([len(part) for part in parts], self.splits_one_x), self.empty_results()
        if self.is_joined:
            leave_rest(results[0], groups)
        for group in groups:
            if group.start == group.end:
                continue
            part, rows = (0, group.span) if len(parts) == 1 else (group.expert, slice(None))
            out = results[0][group.span] if self.is_joined else results[group.expert].flatten(0, -2)
            if not out.numel():
                continue
            x, weight = parts[part][rows], decode(self.own(self.weight, group.expert), weight_kind)
            scales = self.scales(group.expert, part, rows)
            if self.splits_bytes:
                # Upstream's test has the card sum in float16.
                out.copy_(ACTIVATIONS[activation](split_product(x, weight, scales, sums=torch.float16)))
            else:
                write_product(out, x, weight, scales, activation)
        return results

    def multiply_terms(self) -> list[Tensor]:
        x, weights = decode(self.x[0], self.kinds[0]), [decode(weight, self.kinds[1]) for weight in self.weight]
        groups, results = self.groups(list(map(len, weights)), self.is_joined), self.empty_results()
        block = self.block()
        for group, out in zip(groups, results[0] if self.is_joined else results, strict=True):
            if group.start == group.end:
                out.zero_()
                continue
            weight = weights[0][group.span] if self.is_joined else weights[group.expert]
            scales = scales_of_terms(_first(self.scale), _first(self.per_token_scale), group, block)
            write_product(out, x[:, group.span], weight, scales, self.act_type or 0)
        return results


@fused(
    "npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None, Tensor[]? scale=None, "
    "Tensor[]? offset=None, Tensor[]? antiquant_scale=None, Tensor[]? antiquant_offset=None, "
    "Tensor[]? per_token_scale=None, int[]? group_list=None, Tensor[]? activation_input=None, "
    "Tensor[]? activation_quant_scale=None, Tensor[]? activation_quant_offset=None, int? split_item=0, "
    "int? group_type=None, int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]",
    chips=INFERENCE_AND_LATER,
)
class GroupedMatmulByList(GroupedMatmul):
    """Upstream never hands this overload's newer arguments to the card, so only their defaults mean anything."""

    @cached_property
    def axis(self) -> int:
        return ROWS if self.group_list or self.is_joined else UNSPLIT

    def check(self) -> None:
        when = "when group_list is a list; pass a tensor"
        require(self.group_type in (None, UNSPLIT, ROWS), "group_type", f"not be 2 {when}", self.group_type)
        require(not self.group_list_type, "group_list_type", f"be 0 {when}", self.group_list_type)
        require(not self.act_type, "act_type", f"be 0 {when}", self.act_type)
        require(not self.per_token_scale, "per_token_scale", f"be None {when}", "tensors")
        for matrix in self.weight:
            limit(matrix.dim() == 2, "weight", f"hold matrices {when}", matrix.shape)
        super().check()
        if self.has_groups:
            limit(self.kinds[1] is not DType.int4, "weight", f"not be int4 {when}", self.kinds[1])
            if self.scale:
                limit(self.scale[0].dtype in SCALE_WORDS, "scale", f"be int64 {when}", self.scale[0].dtype)

    def check_group_list(self) -> None:
        if not (ends := self.group_list):
            return
        for at, (start, end) in enumerate(itertools.pairwise([0, *ends])):
            if end < start:
                name = f"group_list[{at}] - group_list[{at - 1}]" if at else "group_list[0]"
                text = f"{name} should be larger than or equal to 0, but now is {end - start}."
                require(False, "group_list", "be running totals", ends, Code.VALUE, upstream=text)
        require(len(ends) == self.experts, "group_list", f"have an entry for each of {self.experts} weights", ends)
        sizes = [len(part) for part in self.x]
        self.groups(sizes, self.splits_one_x)
        limit(ends[-1] == sum(sizes) or not self.is_joined, "group_list", f"end at the {sum(sizes)} rows of x", ends)
