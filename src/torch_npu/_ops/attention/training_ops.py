"""`npu_fusion_attention`, its later versions and their gradients."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3, A2_AND_LATER
from torch_npu._card.per_chip import PerChip
from torch_npu._core.dispatch import find_op
from torch_npu._ops.attention.training import SOURCES, Backward, Forward, Results
from torch_npu._ops.attention.training_call import TrainingCall
from torch_npu._ops.checks import limit, require
from torch_npu._ops.registry import fused

_TRACING = torch._C._TorchDispatchModeKey.PROXY
_SOURCES_WITHOUT_ROPE = tuple(name for name in SOURCES if not name.endswith("rope"))
_LEADING = ("query", "key", "value", "grad", "head_num", "input_layout")  # of each gradient op
_TOCKENS = {"pre_tokens": "pre_tockens", "next_tokens": "next_tockens"}
_V2_TAKES_THE_CALLERS_SEED = PerChip(False, A5=True)
_TRIANGLE = "the fixed triangle's values"
_TRIANGLE_AND_LENGTHS = "the fixed triangle's values, and all that depends on the lengths in TND"


def _through(grad_op: str, passed_on: str, results: str) -> Callable[..., Results]:
    """A backward that gives `grad_op` these arguments of the forward op, and its results under these names."""
    result_names = {f"result{index}": name for index, name in enumerate(results.split())}
    renamed = result_names | {"scale": "scale_value"}

    def backward(**saved: Any) -> Results:
        # A traced graph holds the fake kernel's seed, with which backward would drop other weights than forward did.
        if saved["keep_prob"] < 1 and "result6" in saved and torch._C._get_dispatch_mode(_TRACING):
            raise RuntimeError(
                "Dropout in this op cannot be compiled, since its seed is an int. Use npu_fusion_attention_v3."
            )
        leading = [saved.pop(name) for name in _LEADING]
        grads = find_op(grad_op)(*leading, **{renamed.get(name, name): value for name, value in saved.items()})
        return *grads[:-1], None if saved["sink"] is None else grads[-1]

    names = [*_LEADING, "scale", *passed_on.split(), *result_names]
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    backward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return backward


_PASSED_ON = (
    "pse atten_mask keep_prob inner_precise prefix actual_seq_qlen actual_seq_kvlen sparse_mode softmax_layout sink"
)
_SAVED = "attention_in softmax_max softmax_sum softmax_in seed offset"


@fused(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, str softmax_layout="", Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, int offset=0)'
    " -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    differentiable=_SOURCES_WITHOUT_ROPE,
    backward=_through("npu::npu_fusion_attention_grad", f"{_PASSED_ON} pre_tockens next_tockens", f"{_SAVED} numels"),
    random=True,
    chips=A2_AND_LATER,
    needs_values=_TRIANGLE,
)
class FusionAttention(Forward):
    pre_tockens: int
    next_tockens: int

    names = _TOCKENS


@fused(
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? softmax_max=None, "
    "Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., "
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int seed=0, "
    "int offset=0, int numels=0, int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, "
    'int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None)'
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values=_TRIANGLE,
)
class FusionAttentionGrad(Backward):
    pre_tockens: int
    next_tockens: int

    names = _TOCKENS | {"scale": "scale_value"}
    sources = _SOURCES_WITHOUT_ROPE


@fused(
    "npu_fusion_attention_v2(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? query_rope=None, "
    "Tensor? key_rope=None, float scale=1., float keep_prob=1., int pre_tokens=2147483647, "
    "int next_tokens=2147483647, int inner_precise=0, int[]? prefix=None, int[]? actual_seq_qlen=None, "
    "int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, int pse_type=1, "
    'int[]? q_start_idx=None, int[]? kv_start_idx=None, str softmax_layout="", Tensor? sink=None, '
    "Tensor? dropout_mask=None, int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    differentiable=SOURCES,
    backward=_through(
        "npu::npu_fusion_attention_grad_v2",
        f"{_PASSED_ON} pre_tokens next_tokens query_rope key_rope pse_type q_start_idx kv_start_idx",
        f"{_SAVED} numels",
    ),
    random=True,
    chips=A2_AND_LATER,
    needs_values=_TRIANGLE,
)
class FusionAttentionV2(Forward):
    @property
    def draws_its_seed(self) -> bool:
        return not _V2_TAKES_THE_CALLERS_SEED.here

    def check_operands(self) -> None:
        for queries, keys in zip(*self.ends, strict=False):
            if max(queries, keys) > 1_000_000:
                text = f"The sequence length should not greater than 1M, but got q{queries}kv{keys}"
                limit(False, "the lengths", "end within 1000000 tokens", (queries, keys), None, upstream=text)
        super().check_operands()


@fused(
    "npu_fusion_attention_grad_v2(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, "
    "*, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? softmax_max=None, "
    "Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, Tensor? query_rope=None, "
    "Tensor? key_rope=None, float scale_value=1., float keep_prob=1., int pre_tokens=2147483647, "
    "int next_tokens=2147483647, int inner_precise=0, int seed=0, int offset=0, int numels=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None, str softmax_layout="", '
    "Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    needs_values=_TRIANGLE,
)
class FusionAttentionGradV2(Backward):
    names: ClassVar = {"scale": "scale_value"}


class _Version3(TrainingCall):
    """Lengths, seed and offset are tensors, so that a graph can hold the call."""

    @cached_property
    def ends(self) -> tuple[list[int], list[int]]:
        return self.actual_seq_qlen.tolist(), self.actual_seq_kvlen.tolist()

    def check(self) -> None:
        for name in ("actual_seq_qlen", "actual_seq_kvlen"):
            if (ends := getattr(self, name)) is not None:
                require(ends.dim() == 1, name, "be a vector", ends.shape, upstream="tensor must be 1-dimensional")
                require(not ends.is_floating_point(), name, "hold integers", ends.dtype)
        self.check_as_upstream()
        self.check_operands()
        if not self.packed:
            self.check_sequences()


@fused(
    "npu_fusion_attention_v3(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, SymInt[]? prefix=None, "
    "Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    'bool sync=False, str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)',
    differentiable=_SOURCES_WITHOUT_ROPE,
    backward=_through("npu::npu_fusion_attention_grad_v3", f"{_PASSED_ON} pre_tockens next_tockens", _SAVED),
    random=True,
    chips=A2_A3,
    any_device=("actual_seq_qlen", "actual_seq_kvlen"),
    needs_values=_TRIANGLE_AND_LENGTHS,
)
class FusionAttentionV3(_Version3, FusionAttention):
    def shapes(self) -> Results:
        self.check_as_upstream()
        return *self.empty_results(), *(self.query.new_empty(1, dtype=torch.int64) for _ in range(2))

    def compute(self) -> Results:
        if self.packed:
            self.check_sequences()
        *results, seed, offset, _ = super().compute()
        return *results, *(self.query.new_full((1,), number, dtype=torch.int64) for number in (seed, offset))


@fused(
    "npu_fusion_attention_grad_v3(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, "
    "*, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? softmax_max=None, "
    "Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, float scale_value=1., "
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, "
    "Tensor? seed=None, Tensor? offset=None, SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, "
    "Tensor? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, "
    'str softmax_layout="", Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)',
    chips=A2_A3,
    any_device=("actual_seq_qlen", "actual_seq_kvlen", "seed", "offset"),
    needs_values=_TRIANGLE_AND_LENGTHS,
)
class FusionAttentionGradV3(_Version3, FusionAttentionGrad):
    seed: Tensor
    offset: Tensor

    def check(self) -> None:
        super().check()
        for name in ("seed", "offset") if self.keep_prob < 1 else ():
            number = getattr(self, name)
            holds = number is not None and number.numel() == 1 and not number.is_floating_point()
            require(holds, name, "hold one integer when keep_prob is below 1", getattr(number, "shape", None))

    def compute(self) -> Results:
        if self.packed:
            self.check_sequences()
        return self.gradients(int(self.seed), int(self.offset)) if self.keep_prob < 1 else self.gradients(0, 0)
