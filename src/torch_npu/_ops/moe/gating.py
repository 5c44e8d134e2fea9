"""Choosing each token's experts from the router's logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu._card import findings
from torch_npu._card.chips import A2_AND_LATER, INFERENCE_AND_LATER
from torch_npu._card.dtypes import FLOATS, INDICES
from torch_npu._card.errors import Code
from torch_npu._card.units import round_up
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, require, require_choice, require_rank, require_shape
from torch_npu._ops.moe import router
from torch_npu._ops.moe.expected import ANY_FLOAT, expect_dtype, expect_rank
from torch_npu._ops.registry import fused

_SOFTMAX, _SIGMOID = 0, 1
_MOST_EXPERTS = 2048


class _Words(NamedTuple):
    """Upstream words the same refusals differently in each version."""

    x: str
    k: str
    finished_rank: str
    finished_sizes: str


@fused(
    "npu_moe_gating_top_k_softmax(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)",
    backward_raises=True,
    # The 310P is not on the op's page, but vllm-ascend calls it there.
    chips=INFERENCE_AND_LATER,
)
class GatingSoftmax(FusedCall):
    x: Tensor
    finished: Tensor | None
    k: int

    words = _Words("The x", "The k", "x dims shoud be largs finished dims than 1.", "Input rows shoud be same.")

    def check(self) -> None:
        x, finished, k, words = self.x, self.finished, self.k, self.words
        require(x.dim() in (2, 3), "x", "have 2 or 3 dimensions", x.shape, upstream=f"{words.x} should be 2D or 3D")
        expect_dtype("x", x, FLOATS, "float16, float32 or bfloat16", Code.PARAM)
        bounds = f"be in [0, {x.shape[-1]}]"
        require(0 <= k <= x.shape[-1], "k", bounds, k, upstream=f"{words.k} should {bounds}")
        limit(k <= 1024, "k", "be at most 1024", k)
        expect_dtype("finished", finished, [torch.bool], "bool", Code.PARAM)
        if finished is not None and finished.shape != x.shape[:-1]:
            text = words.finished_sizes if finished.dim() == x.dim() - 1 else words.finished_rank
            require(False, "finished", f"have shape {list(x.shape[:-1])}", finished.shape, upstream=text)

    def shapes(self) -> tuple[Tensor, ...]:
        shape = (*self.x.shape[:-1], self.k)
        return tuple(self.x.new_empty(shape, dtype=dtype) for dtype in (self.x.dtype, torch.int32, torch.int32))

    def compute(self) -> tuple[Tensor, ...]:
        x, probs = self.x, self.x.softmax(-1, dtype=torch.float32)
        chosen = router.best(probs, self.k)
        places = torch.arange(chosen.numel(), dtype=torch.int32, device=x.device)
        places = places.view(self.k, *x.shape[:-1]).movedim(0, -1).contiguous()
        return probs.gather(-1, chosen).to(x.dtype), self.unless_finished(chosen), places

    def unless_finished(self, chosen: Tensor) -> Tensor:
        """A finished token goes to the expert after the last."""
        if self.finished is not None:
            chosen = chosen.masked_fill(self.finished.bool()[..., None], self.x.shape[-1])
        return chosen.int()


@fused(
    "npu_moe_gating_top_k_softmax_v2(Tensor x, *, int k=1, Tensor? finished=None, int? renorm=0,"
    " bool? output_softmax=False) -> (Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
)
class GatingSoftmaxV2(GatingSoftmax):
    renorm: int | None  # take the softmax of the chosen logits only
    output_softmax: bool | None

    words = _Words(
        "The x's shape",
        "The k's shape",
        "x.dim() should be 1 more than finished.dim().",
        "Input rows should be same as finished rows.",
    )

    def check(self) -> None:
        super().check()
        text = f"renorm must be 0 or 1, but got: {self.renorm}"
        require(self.renorm in (None, 0, 1), "renorm", "be 0 or 1", self.renorm, upstream=text)

    def shapes(self) -> tuple[Tensor, ...]:
        shape = self.x.shape if self.output_softmax and not self.renorm else (0,)
        return *super().shapes()[:2], self.x.new_empty(shape, dtype=torch.float32)

    def compute(self) -> tuple[Tensor, ...]:
        scores = self.x.float() if self.renorm else self.x.softmax(-1, dtype=torch.float32)
        chosen = router.best(scores, self.k)
        weights = scores.gather(-1, chosen).softmax(-1) if self.renorm else scores.gather(-1, chosen)
        whole = scores if self.output_softmax and not self.renorm else scores.new_empty(0)
        return weights.to(self.x.dtype), self.unless_finished(chosen), whole


def within_best_groups(scores: Tensor, kept: int, groups: int, summed: int, fill: float = -torch.inf) -> Tensor:
    """The scores, with `fill` outside the `kept` groups whose `summed` best scores add up highest."""
    if kept == groups:
        return scores
    grouped = scores.unflatten(1, (groups, -1))
    merit = grouped.amax(2) if summed == 1 else grouped.topk(min(summed, grouped.shape[2])).values.float().sum(2)
    left_out = torch.ones_like(merit, dtype=torch.bool).scatter_(1, router.best(merit, kept), False)
    return grouped.masked_fill(left_out[..., None], fill).flatten(1)


def _gating_backward(
    grad: Tensor,
    result1: Tensor,
    result2: Tensor,
    renorm: int,
    norm_type: int,
    out_flag: bool,
    routed_scaling_factor: float,
    eps: float,
) -> Any:
    if not out_flag:
        findings.note_difference(
            "npu_moe_gating_top_k",
            "The backward reads the third result, which the card writes only with out_flag=True.",
            source="upstream's derivatives.yaml",
            fix="Pass out_flag=True when x needs a gradient.",
        )
    return torch.ops.npu.npu_moe_gating_top_k_backward(
        result2, grad, result1, renorm=renorm, norm_type=norm_type, routed_scaling_factor=routed_scaling_factor, eps=eps
    )


@fused(
    "npu_moe_gating_top_k(Tensor x, int k, *, Tensor? bias=None, Tensor? input_ids=None, Tensor? tid2eid=None, "
    "int k_group=1, int group_count=1, int group_select_mode=0, int renorm=0, int norm_type=0, bool out_flag=False, "
    "float routed_scaling_factor=1.0, float eps=1e-20) -> (Tensor, Tensor, Tensor)",
    differentiable=("x",),
    backward=_gating_backward,
    chips=A2_AND_LATER,
    needs_values="input_ids and tid2eid in range",
)
class GatingTopK(FusedCall):
    x: Tensor
    k: int
    bias: Tensor | None
    input_ids: Tensor | None
    tid2eid: Tensor | None
    k_group: int
    group_count: int
    group_select_mode: int
    renorm: int
    norm_type: int
    out_flag: bool
    routed_scaling_factor: float
    eps: float

    def check(self) -> None:
        x, bias = self.x, self.bias
        expect_rank("x", x, 2)
        expect_dtype("x", x, FLOATS, ANY_FLOAT)
        if bias is not None:
            text, needed = "The dtype of x and bias should be same", f"have dtype {str(x.dtype)[6:]}"
            limit(bias.dtype == x.dtype, "bias", needed, bias.dtype, None, upstream=text)
            expect_rank("bias", bias, 1)
            text = "The bias first dim should be same as x second dim"
            require(bias.shape == x.shape[1:], "bias", f"have shape [{x.shape[1]}]", bias.shape, None, upstream=text)
        self._check_hashing()
        require_choice("group_select_mode", self.group_select_mode, (0, 1))
        require_choice("norm_type", self.norm_type, (_SOFTMAX, _SIGMOID))
        require_choice("renorm", self.renorm, (0,))
        experts, k, kept, groups = x.shape[1], self.k, self.k_group, self.group_count
        require(groups > 0 and experts % groups == 0, "group_count", f"divide {experts} experts", groups)
        require(1 <= kept <= groups, "k_group", f"be in [1, {groups}]", kept)
        size = experts // groups
        require(1 <= k <= size * kept, "k", f"be in [1, {size * kept}], the experts in the chosen groups", k)
        limit(size > 2, "group_count", "leave more than 2 experts in a group", f"groups of {size}")
        padded = round_up(size, 32) * groups
        limit(padded <= _MOST_EXPERTS, "x", f"have at most {_MOST_EXPERTS} experts, with groups padded to 32", padded)

    def _check_hashing(self) -> None:
        ids, table = self.input_ids, self.tid2eid
        text = "input_ids and tid2eid must be both provided or both omitted"
        require(
            (ids is None) == (table is None), "input_ids and tid2eid", "be given together", "one", None, upstream=text
        )
        if ids is None or table is None:
            return
        for argument, tensor, rank in (("input_ids", ids, 1), ("tid2eid", table, 2)):
            expect_dtype(argument, tensor, INDICES, "int32 or int64", of=argument)
            expect_rank(argument, tensor, rank)
        text = "The input_ids first dim should be same as x first dim"
        require(len(ids) == len(self.x), "input_ids", f"have shape [{len(self.x)}]", ids.shape, None, upstream=text)
        text = "The tid2eid second dim should be same as k"
        require(table.shape[1] == self.k, "tid2eid", f"have {self.k} columns", table.shape, None, upstream=text)

    def shapes(self) -> tuple[Tensor, Tensor, Tensor]:
        x = self.x
        require_rank("x", x, 2)
        shape = (x.shape[0], self.k)
        return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32), x.new_empty(x.shape, dtype=torch.float32)

    def compute(self) -> tuple[Tensor, Tensor, Tensor]:
        x = self.x
        scores = x.softmax(1, dtype=torch.float32) if self.norm_type == _SOFTMAX else x.float().sigmoid()
        if self.input_ids is not None and self.tid2eid is not None:
            router.require_within("input_ids", self.input_ids, 0, len(self.tid2eid))
            chosen = self.tid2eid[self.input_ids.long()].long()
            router.require_within("tid2eid", chosen, 0, x.shape[1])
        else:
            # The bias steers the choice, and never reaches the weights.
            steered = scores if self.bias is None else scores + self.bias
            steered = within_best_groups(steered, self.k_group, self.group_count, 1 + self.group_select_mode)
            chosen = router.best(steered, self.k)
        weights = scores.gather(1, chosen)
        if self.norm_type == _SIGMOID:
            weights /= weights.sum(1, keepdim=True) + self.eps
        return weights.mul_(self.routed_scaling_factor).to(x.dtype), chosen.int(), scores


@fused(
    "npu_moe_gating_top_k_backward(Tensor x_norm, Tensor grad_y, Tensor expertIdx, *, int renorm=0, int norm_type=0, "
    "float routed_scaling_factor=1.0, float eps=1e-20) -> Tensor",
    chips=A2_AND_LATER,
    needs_values="expert ids in range",
)
class GatingTopKBackward(FusedCall):
    x_norm: Tensor
    grad_y: Tensor
    expertIdx: Tensor
    renorm: int
    norm_type: int
    routed_scaling_factor: float
    eps: float

    def check(self) -> None:
        scores, grad, kind = self.x_norm, self.grad_y, self.norm_type
        require_rank("x_norm", scores, 2)
        require_rank("grad_y", grad, 2)
        require_shape("grad_y", grad, (len(scores), grad.shape[1]))
        require_shape("expertIdx", self.expertIdx, grad.shape)
        limit_dtype("x_norm", scores, (torch.float32,))
        limit_dtype("grad_y", grad, FLOATS)
        limit_dtype("expertIdx", self.expertIdx, (torch.int32,))
        require_choice("norm_type", kind, (_SOFTMAX, _SIGMOID))
        require_choice("renorm", self.renorm, (0,) if kind == _SOFTMAX else (0, 1))
        limit(kind == _SIGMOID, "norm_type", "be 1, since only sigmoid gating has a backward", kind)
        limit(2 <= scores.shape[1] <= _MOST_EXPERTS, "x_norm", f"have 2 to {_MOST_EXPERTS} experts", scores.shape)
        limit(1 <= grad.shape[1] <= scores.shape[1], "grad_y", f"have 1 to {scores.shape[1]} columns", grad.shape)

    def shapes(self) -> Tensor:
        return self.grad_y.new_empty(self.x_norm.shape)

    def compute(self) -> Tensor:
        router.require_within("expertIdx", self.expertIdx, 0, self.x_norm.shape[1])
        scores, chosen, dtype = self.x_norm.float(), self.expertIdx.long(), self.grad_y.dtype
        picked, pull = scores.gather(1, chosen), self.grad_y.float() * self.routed_scaling_factor
        if self.norm_type == _SIGMOID:
            total = picked.sum(1, keepdim=True) + self.eps
            pull = (pull - (pull * picked).sum(1, keepdim=True) / total) / total
            return torch.zeros_like(scores).scatter_add_(1, chosen, pull * picked * (1 - picked)).to(dtype)
        through_sum = scores * -(pull * picked).sum(1, keepdim=True)
        return through_sum.scatter_add_(1, chosen, pull * picked).to(dtype)
