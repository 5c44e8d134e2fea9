"""`npu_fusion_attention`, its later versions and their gradients."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3, A2_AND_LATER
from torch_npu._card.runtime import on_950
from torch_npu._core.dispatch import draw_seed_and_offset, find_op
from torch_npu._ops.attention.engine import Attended, attend, attend_backward
from torch_npu._ops.attention.layouts import shape_in
from torch_npu._ops.attention.training_call import Part, TrainingCall
from torch_npu._ops.checks import limit, limit_dtype, require, require_rank, require_shape
from torch_npu._ops.registry import fused

Results = tuple[Any, ...]

_TRACING = torch._C._TorchDispatchModeKey.PROXY
_COPIES = 8  # of each row's maximum and sum
_SOURCES = ("query", "key", "value", "pse", "query_rope", "key_rope", "sink")
_SOURCES_WITHOUT_ROPE = tuple(name for name in _SOURCES if not name.endswith("rope"))
_SPELLINGS = {"pre_tockens": "pre_tokens", "next_tockens": "next_tokens", "scale_value": "scale"}


def _empty_results(call: TrainingCall) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    for name in ("query", "key", "value"):
        require_rank(name, getattr(call, name), len(call.layout))
    batch, _, queries, _ = call.view(call.query, 1).shape
    width = call.value.shape[-1] // (1 if "N" in call.layout else call.kv_heads)
    out = call.query.new_empty(shape_in(call.layout, batch, call.head_num, queries, width))
    shape = shape_in("TND" if call.packed else "BNSD", batch, call.head_num, queries, _COPIES)
    top, total = (call.query.new_empty(shape, dtype=torch.float32) for _ in range(2))
    return out, top, total, call.query.new_empty(0)


def _statistic_of(part: Part, statistic: Tensor, call: TrainingCall) -> Tensor:
    """As [batch, heads, queries, copies]. Whatever its shape says, a packed one holds each sequence head by head."""
    if not call.packed:
        return statistic[part.batches]
    rows = statistic[part.rows]
    return rows.transpose(0, 1)[None] if call.softmax_layout else rows.view(1, call.head_num, len(rows), _COPIES)


def _forward(call: TrainingCall, *, draws: bool = True) -> Results:
    query, key, value = call.operands()
    parts = call.parts()
    out, top, total, unused = (result.zero_() for result in _empty_results(call))
    if draws and call.keep_prob < 1 and call.dropout_mask is None:
        call.seed, call.offset = ((number + 2**63) % 2**64 - 2**63 for number in draw_seed_and_offset())
    for part, scoring in call.jobs(parts):
        attended = attend(query[part.queries], key[part.keys], value[part.keys], scoring)
        call.view(out)[part.queries] = attended.out
        _statistic_of(part, top, call).copy_(attended.max[..., None])
        _statistic_of(part, total, call).copy_(attended.sum[..., None])
    return out, top, total, unused, call.seed, call.offset, call.count_weights(parts)


def _empty_grads(sources: Sequence[str]) -> Callable[..., Results]:
    def fake(query: Tensor, key: Tensor, value: Tensor, *args: object, **options: Any) -> Results:
        given = options | {"query": query, "key": key, "value": value}
        grads = {name: given[name].new_empty(given[name].shape) for name in sources if given[name] is not None}
        grads.setdefault("sink", query.new_empty(0, dtype=torch.float32))
        return tuple(grads.get(name) for name in sources)

    return fake


def _backward(
    sources: Sequence[str],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    softmax_in: Tensor | None,  # reserved: the card does not read it
    attention_in: Tensor | None,
    numels: int | None = None,
    **options: Any,
) -> Results:
    call = TrainingCall(
        query, key, value, head_num, input_layout, **{_SPELLINGS.get(k, k): v for k, v in options.items()}
    )
    q, k, v = call.operands()
    parts = call.parts()
    out, top, _, _ = _empty_results(call)
    saved = {"dy": dy, "attention_in": attention_in, "softmax_max": softmax_max, "softmax_sum": softmax_sum}
    for (name, tensor), like in zip(saved.items(), (out, out, top, top), strict=True):
        require(tensor is not None, name, "be the forward pass's", None)
        require_shape(name, tensor, like.shape)
        limit_dtype(name, tensor, [like.dtype])
    assert attention_in is not None and softmax_max is not None and softmax_sum is not None
    if call.keep_prob < 1 and numels is not None and not on_950():
        limit(numels >= call.count_weights(parts), "numels", "be the forward pass's when keep_prob is below 1", numels)

    grads = dict(zip(sources, _empty_grads(sources)(query, key, value, **options), strict=True))
    grads = {name: grad.zero_() for name, grad in grads.items() if grad is not None}
    dpse = None if call.pse is None else grads["pse"].float()
    statistics = softmax_max.contiguous(), softmax_sum.contiguous()
    for part, scoring in call.jobs(parts, dpse):
        forward = Attended(
            call.view(attention_in)[part.queries], *(_statistic_of(part, s, call)[..., 0] for s in statistics)
        )
        found = attend_backward(
            call.view(dy)[part.queries], q[part.queries], k[part.keys], v[part.keys], forward, scoring
        )
        _spread(
            found.query, [call.view(grads[name])[part.queries] for name in ("query", "query_rope") if name in grads]
        )
        _spread(found.key, [call.view(grads[n], call.kv_heads)[part.keys] for n in ("key", "key_rope") if n in grads])
        call.view(grads["value"], call.kv_heads)[part.keys] = found.value
        if found.sink is not None:
            grads["sink"] += found.sink
    if dpse is not None:
        grads["pse"].copy_(dpse)
    return tuple(grads.get(name) for name in sources)


def _spread(joined: Tensor, targets: list[Tensor]) -> None:
    for target, piece in zip(targets, joined.split([target.shape[3] for target in targets], 3), strict=True):
        target.copy_(piece)


def _through(grad_op: str, passed_on: str, results: str) -> Callable[..., Results]:
    """A backward that gives `grad_op` these arguments of the forward op, and its results under these names."""
    renamed = {f"result{index}": name for index, name in enumerate(results.split())} | {"scale": "scale_value"}

    def backward(**saved: Any) -> Results:
        # A traced graph holds the fake kernel's seed, with which backward would drop other weights than forward did.
        if saved["keep_prob"] < 1 and "result6" in saved and torch._C._get_dispatch_mode(_TRACING):
            raise RuntimeError(
                "Dropout in this op cannot be compiled, since its seed is an int. Use npu_fusion_attention_v3."
            )
        leading = [saved.pop(name) for name in ("query", "key", "value", "grad", "head_num", "input_layout")]
        grads = find_op(grad_op)(*leading, **{renamed.get(name, name): value for name, value in saved.items()})
        return *grads[:-1], None if saved["sink"] is None else grads[-1]

    names = f"query key value grad head_num input_layout scale {passed_on}".split() + [*renamed][:-1]
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    backward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return backward


_PASSED_ON = (
    "pse atten_mask keep_prob inner_precise prefix actual_seq_qlen actual_seq_kvlen sparse_mode softmax_layout sink"
)
_SAVED = "attention_in softmax_max softmax_sum softmax_in seed offset"

_INPUTS = "Tensor query, Tensor key, Tensor value, int head_num, str input_layout"
_GRAD_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, Tensor? softmax_max=None, Tensor? softmax_sum=None, "
    "Tensor? softmax_in=None, Tensor? attention_in=None"
)
_MASKS = "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None"
_ROPE = "Tensor? query_rope=None, Tensor? key_rope=None"
_TOCKENS = "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0"
_TOKENS = _TOCKENS.replace("tockens", "tokens")
_LENGTHS = "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None"
_TENSOR_LENGTHS = "SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None"
_MODES = "int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False"
_ALIBI = "int pse_type=1, int[]? q_start_idx=None, int[]? kv_start_idx=None"
_SINK = 'str softmax_layout="", Tensor? sink=None'
_DROPOUT = "Tensor? dropout_mask=None, int seed=0, int offset=0"
_DRAWN = "int seed=0, int offset=0, int numels=0"


def _fake_forward(*args: Any, **options: Any) -> Results:
    call = TrainingCall(*args, **options)
    results = _empty_results(call)
    return *results, 0, 0, int(call.count_weights(call.parts()))


@fused(
    f"npu_fusion_attention({_INPUTS}, {_MASKS}, float scale=1., {_TOCKENS}, {_LENGTHS}, {_MODES}, {_SINK}, {_DROPOUT}) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    differentiable=_SOURCES_WITHOUT_ROPE,
    backward=_through("npu::npu_fusion_attention_grad", f"{_PASSED_ON} pre_tockens next_tockens", f"{_SAVED} numels"),
    fake=_fake_forward,
    random=True,
    chips=A2_AND_LATER,
)
def npu_fusion_attention(*args: Any) -> Results:
    return _forward(TrainingCall(*args))


@fused(
    f"npu_fusion_attention_grad({_GRAD_INPUTS}, float scale_value=1., {_TOCKENS}, {_DRAWN}, {_LENGTHS}, {_MODES}, "
    f"{_SINK}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=(),
    fake=_empty_grads(_SOURCES_WITHOUT_ROPE),
    chips=A2_AND_LATER,
)
def npu_fusion_attention_grad(*args: Any, **options: Any) -> Results:
    return _backward(_SOURCES_WITHOUT_ROPE, *args, **options)


@fused(
    f"npu_fusion_attention_v2({_INPUTS}, *, {_MASKS}, {_ROPE}, float scale=1., {_TOKENS}, {_LENGTHS}, {_MODES}, "
    f"{_ALIBI}, {_SINK}, {_DROPOUT}) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    differentiable=_SOURCES,
    backward=_through(
        "npu::npu_fusion_attention_grad_v2",
        f"{_PASSED_ON} pre_tokens next_tokens query_rope key_rope pse_type q_start_idx kv_start_idx",
        f"{_SAVED} numels",
    ),
    fake=_fake_forward,
    random=True,
    chips=A2_AND_LATER,
)
def npu_fusion_attention_v2(*args: Any, **options: Any) -> Results:
    # Only this version, on only this chip, takes its seed from the caller.
    return _forward(TrainingCall(*args, **options), draws=not on_950())


@fused(
    f"npu_fusion_attention_grad_v2({_GRAD_INPUTS}, {_ROPE}, float scale_value=1., {_TOKENS}, {_DRAWN}, {_LENGTHS}, "
    f"{_MODES}, {_ALIBI}, {_SINK}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=(),
    fake=_empty_grads(_SOURCES),
    chips=A2_AND_LATER,
)
def npu_fusion_attention_grad_v2(*args: Any, **options: Any) -> Results:
    return _backward(_SOURCES, *args, **options)


def _fake_forward_v3(*args: Any) -> Results:
    results = _empty_results(TrainingCall(*args))
    return *results, *(results[0].new_empty(1, dtype=torch.int64) for _ in range(2))


def _numbers(argument: str, tensor: Any) -> list[int]:
    if tensor is None:
        return []
    require(tensor.dim() <= 1 and not tensor.is_floating_point(), argument, "be a vector of integers", tensor.shape)
    return list(tensor.flatten().tolist())


@fused(
    f"npu_fusion_attention_v3({_INPUTS}, {_MASKS}, float scale=1., {_TOCKENS}, {_TENSOR_LENGTHS}, {_MODES}, {_SINK}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=_SOURCES_WITHOUT_ROPE,
    backward=_through("npu::npu_fusion_attention_grad_v3", f"{_PASSED_ON} pre_tockens next_tockens", _SAVED),
    fake=_fake_forward_v3,
    random=True,
    chips=A2_A3,
    any_device=("actual_seq_qlen", "actual_seq_kvlen"),
)
def npu_fusion_attention_v3(*args: Any) -> Results:
    """Lengths, seed and offset are tensors, so that a graph can hold the call."""
    call = TrainingCall(*args)
    call.actual_seq_qlen = _numbers("actual_seq_qlen", call.actual_seq_qlen)
    call.actual_seq_kvlen = _numbers("actual_seq_kvlen", call.actual_seq_kvlen)
    *results, seed, offset, _ = _forward(call)
    return *results, *(call.query.new_full((1,), number, dtype=torch.int64) for number in (seed, offset))


@fused(
    f"npu_fusion_attention_grad_v3({_GRAD_INPUTS}, float scale_value=1., {_TOCKENS}, Tensor? seed=None, "
    f"Tensor? offset=None, {_TENSOR_LENGTHS}, {_MODES}, {_SINK}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=(),
    fake=_empty_grads(_SOURCES_WITHOUT_ROPE),
    chips=A2_A3,
    any_device=("actual_seq_qlen", "actual_seq_kvlen", "seed", "offset"),
)
def npu_fusion_attention_grad_v3(*args: Any, **options: Any) -> Results:
    for name in ("actual_seq_qlen", "actual_seq_kvlen"):
        options[name] = _numbers(name, options[name])
    for name in ("seed", "offset"):
        numbers = _numbers(name, options[name]) if options["keep_prob"] < 1 else [0]
        require(len(numbers) == 1, name, "hold one integer when keep_prob is below 1", numbers)
        options[name] = numbers[0]
    return _backward(_SOURCES_WITHOUT_ROPE, *args, **options)
