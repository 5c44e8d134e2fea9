"""The buffers behind every fused optimizer."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT

from torch_npu._card.errors import Code
from torch_npu.npu._common import ending
from torch_npu.optim._common import Group, Slot, clip
from torch_npu.utils import npu_combine_tensors

__all__ = ["NpuFusedOptimizerBase"]

_DTYPES = (torch.float32, torch.float16)


class _Buffers(NamedTuple):
    """Each list has one entry for each of `_DTYPES`."""

    values: list[torch.Tensor | None]
    grads: list[torch.Tensor | None]
    pieces: dict[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    """The parameters that have gradients at first use move into the buffers, and only the buffers are updated."""

    is_fused_optimizer = True
    _buffers = _Buffers([None, None], [None, None], {})
    # The card's optimizers differ in these two ways.
    _closure_has_grad = False
    _skips_latecomers = False

    def __init__(self, params: ParamsT, default: dict[str, Any]) -> None:
        super().__init__(params, default)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.set_grad_enabled(self._closure_has_grad):
            loss = closure() if closure else None
        with torch.no_grad():
            self._combine()
            self._check_buffers_are_in_use()
            pieces = self._buffers.pieces
            self._prepare_step()
            for group in self.param_groups:
                if slots := [Slot(*pieces[param], self.state[param]) for param in group["params"] if param in pieces]:
                    self._update(group, slots)
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError(f"set_to_none is not supported in fused optimizers{ending(Code.VALUE)}")
        self._combine()
        for grads in self._grad_buffers():
            grads.zero_()

    def get_combined_params(self) -> list[torch.Tensor | None]:
        return self._buffers.values

    def get_combined_grads(self) -> list[torch.Tensor | None]:
        return self._buffers.grads

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        self._combine()
        grads = self._grad_buffers()
        return clip(grads, float(max_norm), float(norm_type)) if grads else torch.tensor(0.0)

    def _prepare_step(self) -> None:
        """For what spans all groups."""

    def _update(self, group: Group, slots: list[Slot]) -> None:
        raise NotImplementedError(f"{type(self).__name__} defines no update.{ending(Code.NOT_SUPPORT)}")

    def _grad_buffers(self) -> list[torch.Tensor]:
        return [grads for grads in self._buffers.grads if grads is not None]

    def _params(self) -> list[Any]:
        return [param for group in self.param_groups for param in group["params"]]

    @torch.no_grad()
    def _combine(self) -> None:
        if self._buffers.pieces:
            return
        params = [param for param in self._params() if param.grad is not None]
        for param in params:
            if param.dtype not in _DTYPES:
                raise TypeError(
                    "Fused optimizer's parameters must be either float32 or float16, "
                    f"but received {param.dtype}{ending(Code.TYPE)}"
                )
            if param.grad.is_sparse:
                raise RuntimeError(f"{type(self).__name__} does not support sparse gradients{ending(Code.NOT_SUPPORT)}")
        by_dtype = [[param for param in params if param.dtype == dtype] for dtype in _DTYPES]
        self._buffers = _Buffers(
            [npu_combine_tensors(alike) for alike in by_dtype],
            [npu_combine_tensors([param.grad for param in alike]) for alike in by_dtype],
            {param: (param.data, param.grad.data) for param in params},
        )

    def _check_buffers_are_in_use(self) -> None:
        """A card trains on in these cases, wrongly and without a word."""
        name = type(self).__name__
        for param in self._params():
            if param in self._buffers.pieces:
                value, grad = self._buffers.pieces[param]
                has_moved = param.data_ptr() != value.data_ptr()
                if has_moved or param.grad is None or param.grad.data_ptr() != grad.data_ptr():
                    warnings.warn(
                        f"A parameter or its gradient has left {name}'s buffer, so the step does not see it, here or "
                        "on a card. Clear gradients with optimizer.zero_grad(), not model.zero_grad(), and do not "
                        "move the model after the first step.",
                        RuntimeWarning,
                        stacklevel=4,
                    )
            elif param.grad is not None:
                text = f"{name} cannot update a parameter that had no gradient at its first step, here or on a card."
                if not self._skips_latecomers:
                    raise RuntimeError(text)
                warnings.warn(text, RuntimeWarning, stacklevel=4)
