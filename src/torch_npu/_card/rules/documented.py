"""What the card may refuse: upstream's documentation understates support, and some reports give no exact trigger."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

import torch

from torch_npu._card.chips import A2_A3, Chip
from torch_npu._card.rules import cann, upstream
from torch_npu._card.rules.call import Call
from torch_npu._card.rules.watch import Rule, When

_PAGES = "Ascend/pytorch, docs/zh/api/native_api/pytorch_2-13-0/"
# The lists leave bfloat16 out even for matmul and gather, with which every bfloat16 model runs.
_DOUBTABLE = frozenset(cann.NAMES) - {torch.bfloat16}
# The lists are for the data, not for conditions, masks and indices.
_OPERANDS = ("self", "input", "tensors", "tensor1", "tensor2", "mat1", "mat2", "batch1", "batch2")


def rules(chip: Chip) -> Iterator[Rule]:
    working = _seen_to_work()
    for family, names, page in upstream.rows("documented.tsv"):
        unlisted = _DOUBTABLE - _named(names) - working[family]
        check = functools.partial(_check_dtype, unlisted, names, page)
        yield Rule(upstream.overloads(family), When(dtypes=unlisted), check)
    yield Rule(upstream.computing_ops(), When(min_rank=cann.MAX_RANK + 1), _check_rank)
    if chip.family in A2_A3:
        yield Rule(["npu::npu_rotary_mul"], When(always=True), _check_rotary_layout)


def _seen_to_work() -> dict[str, set[torch.dtype]]:
    """By op: the dtypes in the card's own lists, in upstream's tests, and in code that runs only on cards."""
    found = defaultdict(set)
    for ops, _, _, listed, *_ in upstream.rows("reported.tsv"):
        for op in ops.split():
            found[upstream.family_of(op)].update(cann.parse(listed))
    for family, names, _ in itertools.chain(upstream.rows("tested.tsv"), upstream.rows("working.tsv")):
        found[family] |= _named(names)
    return found


def _named(names: str) -> set[torch.dtype]:
    return {getattr(torch, name) for name in names.split()}


def _check_dtype(unlisted: frozenset[torch.dtype], listed: str, page: str, call: Call) -> None:
    operands = [dtype for argument, dtype in call.dtypes if argument in _OPERANDS]
    # A narrower second operand is promoted, so the kernel never computes in its dtype.
    if operands and isinstance(other := call["other"], torch.Tensor) and other.dim():
        with contextlib.suppress(RuntimeError):
            operands.append(torch.promote_types(operands[0], other.dtype))
    if dtype := next((dtype for dtype in operands if dtype in unlisted), None):
        name = str(dtype).removeprefix("torch.")
        text = f"Upstream's documentation does not list {name} for this op. It lists {listed.replace(' ', ', ')}."
        call.doubt(text, _PAGES + page)


def _check_rank(call: Call) -> None:
    if any(tensor.dim() > cann.MAX_RANK for _, tensor in call.tensors):
        call.doubt(
            "A tensor has more than 8 dimensions. The card's copy kernel refuses that, and this one may too.",
            "https://github.com/sgl-project/sglang/issues/14159",
            "Merge dimensions that stay next to each other.",
        )


def _check_rotary_layout(call: Call) -> None:
    """The card's error gives no threshold, so the figures are the op's documented ones."""
    x, cos = call.args[:2]
    is_bnsd = x.dim() == cos.dim() == 4 and cos.shape[1] == 1 < x.shape[1] and cos.shape[2] > 1
    if not is_bnsd or call["rotary_mode"] != "half" or call["rotate"] is not None:
        return
    if x.shape[0] * x.shape[1] > 1024 or x.shape[3] * x.element_size() % 32:
        call.doubt(
            "aclnnRotaryPositionEmbedding has failed with error code 561002: when input is BNSD layout and  B * N is "
            "large or D is not aligned, please do not use RotaryPositionEmbedding fusion operator.",
            "https://github.com/modelscope/ms-swift/issues/9329",
            "Apply it before the heads are transposed, in the BSND layout.",
        )
