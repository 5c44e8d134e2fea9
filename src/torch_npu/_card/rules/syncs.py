"""Calls at which the host waits for the device: for a value, for a result's shape, or for a blocking copy."""

from collections.abc import Iterator

import torch

from torch_npu._card.chips import Chip
from torch_npu._card.findings import Kind
from torch_npu._card.rules import upstream
from torch_npu._card.rules.call import Call
from torch_npu._card.rules.watch import Rule, When
from torch_npu._core.values import tensors_in

_SHAPED_BY_DATA = "nonzero masked_select bincount _unique _unique2 unique_dim unique_consecutive"
_MASKS = frozenset({torch.bool, torch.uint8})
_FOR_VALUE = "reads a value"
_FOR_SHAPE = "needs the result's shape"


def rules(chip: Chip) -> Iterator[Rule]:
    always = When(always=True)
    yield Rule(["_local_scalar_dense", "equal"], always, lambda call: call.note(Kind.SYNC, _FOR_VALUE))
    yield Rule(upstream.overloads(_SHAPED_BY_DATA), always, lambda call: call.note(Kind.SYNC, _FOR_SHAPE))
    yield Rule(["index.Tensor"], When(dtypes=_MASKS), _check_index)
    yield Rule(upstream.overloads("repeat_interleave.Tensor repeat_interleave.self_Tensor"), always, _check_repeats)
    # After the call, so that it also sees the copy inside `to`, which need not then look at every cast.
    yield Rule(["copy_"], When(host_tensor=True), _check_copy, after=True)


def _check_index(call: Call) -> None:
    if any(index.dtype in _MASKS and index.device.type == "npu" for index in tensors_in(call["indices"])):
        call.note(Kind.SYNC, _FOR_SHAPE)


def _check_repeats(call: Call) -> None:
    if call["output_size"] is None:
        call.note(Kind.SYNC, _FOR_SHAPE)


def _check_copy(call: Call) -> None:
    target, source = call["self"], call["src"]
    if call["non_blocking"] or not isinstance(source, torch.Tensor) or not target.numel():
        return
    if target.is_cpu != source.is_cpu:
        call.note(Kind.SYNC, "copies to the host" if target.is_cpu else "copies to the device without non_blocking")
