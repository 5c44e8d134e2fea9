"""Ops on the device itself: its overflow flag, and its cache."""

import torch
from torch import Tensor

from torch_npu._card.errors import warn_once
from torch_npu._card.per_chip import PerChip
from torch_npu._card.rules import saturation
from torch_npu._core import native
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, not_emulated, require, require_shape
from torch_npu._ops.registry import fused

_STATUS_LENGTH = 8
_DEBUG_FLAG = "the debug flag (mode=1)"
# Elsewhere the status is a new int32 tensor.
_STATUS_IS_WRITTEN_TO_INPUT = PerChip(False, FIRST_910=True, INFERENCE_310P=True)


@fused("npu_alloc_float_status(Tensor self) -> Tensor")
def npu_alloc_float_status(x: Tensor) -> Tensor:
    return x.new_zeros(_STATUS_LENGTH, dtype=torch.float32)


@fused("npu_clear_float_status(Tensor self, int mode=0) -> Tensor", missing=(_DEBUG_FLAG,))
class ClearFloatStatus(FusedCall):
    input: Tensor
    mode: int

    def check(self) -> None:
        text = f"mode only supported for ORIGINAL_MODE(0) DEBUG_MODE(1), but got mode:{self.mode}"
        require(self.mode in (0, 1), "mode", "be 0 or 1", self.mode, upstream=text)
        if self.mode:
            not_emulated(_DEBUG_FLAG)

    def shapes(self) -> Tensor:
        return self.input.new_empty(_STATUS_LENGTH)

    def compute(self) -> Tensor:
        saturation.overflowed.discard(native.device_of_running_call())
        return self.shapes().zero_()


# The write is not declared, as upstream: PyTorch cannot compile a writing op that has an argument named `mode`.
@fused("npu_get_float_status(Tensor self, int mode=0) -> Tensor", missing=(_DEBUG_FLAG,), on_host=False)
class GetFloatStatus(ClearFloatStatus):
    def check(self) -> None:
        super().check()
        if _STATUS_IS_WRITTEN_TO_INPUT.here:
            require_shape("input", self.input, (_STATUS_LENGTH,))

    def shapes(self) -> Tensor:
        return self.input.new_empty(_STATUS_LENGTH, dtype=None if _STATUS_IS_WRITTEN_TO_INPUT.here else torch.int32)

    def compute(self) -> Tensor:
        status = self.shapes().zero_()
        status[:1].fill_(self.input.device.index in saturation.overflowed)
        if _STATUS_IS_WRITTEN_TO_INPUT.here:
            self.input.copy_(status)
        return status


@fused("_amp_foreach_non_finite_check(Tensor[] scaled_grads) -> bool")
class NonFiniteCheck(FusedCall):
    """Reads and clears the device's flag. It does not look at the gradients."""

    scaled_grads: list[Tensor]

    def check(self) -> None:
        require(self.scaled_grads, "scaled_grads", "not be empty", self.scaled_grads)

    def shapes(self) -> bool:
        return False

    def compute(self) -> bool:
        warn_once("Non finite check on NPU device!")
        overflowed = (device := native.device_of_running_call()) in saturation.overflowed
        saturation.overflowed.discard(device)
        return overflowed


@fused("npu_prefetch(Tensor self, Tensor? dependency, int max_size, int offset=0) -> ()")
class Prefetch(FusedCall):
    """Warms the card's L2 cache, which changes no value."""

    input: Tensor
    dependency: Tensor | None
    max_size: int
    offset: int

    def check(self) -> None:
        most, offset, size = self.max_size, self.offset, self.input.nbytes
        text = f"max_size should be greater than zero, but got {most}"
        limit(most > 0, "max_size", "be positive", most, upstream=text)
        text = f"offset should not be smaller than zero, but got {offset}"
        limit(offset >= 0, "offset", "not be negative", offset, upstream=text)
        text = f"offset out of range of tensor size, tensor size: {size}, offset: {offset}"
        limit(offset < size, "offset", f"be less than the input's {size} bytes", offset, upstream=text)

    def shapes(self) -> None:
        torch._check(self.max_size > 0, lambda: f"The max_size should be greater than zero, but got {self.max_size}.")
        torch._check(self.offset >= 0, lambda: f"The offset should be nonnegative, but got {self.offset}.")

    def compute(self) -> None:
        return None
