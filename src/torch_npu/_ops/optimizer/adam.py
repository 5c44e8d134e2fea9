"""One step of Adam or AdamW, written into the parameter and its two moments."""

from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from torch_npu._card.dtypes import FLOATS, HALF
from torch_npu._card.errors import Code, refusal
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, note, require, require_shape, running_op
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles

_ADAM_TAKES_FLOAT32_SCALARS = PerChip(False, A5=True)


def check_state(out: list[Tensor], grad: Tensor) -> None:
    require(len(out) == 3, "out", "be the three tensors (var, m, v)", len(out))
    var, m, v = out
    limit_dtype("var", var, FLOATS)
    for name, tensor in (("m", m), ("v", v), ("grad", grad)):
        require_shape(name, tensor, var.shape)
        limit_dtype(name, tensor, [var.dtype])


class _Step(FusedCall):
    beta1_power: float
    beta2_power: float
    lr: float
    beta1: float
    beta2: float
    epsilon: float
    grad: Tensor
    out: list[Tensor]

    def check(self) -> None:
        check_state(self.out, self.grad)

    def shapes(self) -> None:
        return None

    def scalars(self, dtype: torch.dtype, *more: float) -> tuple[Tensor, ...]:
        """Upstream passes the scalars to its kernel as tensors of `dtype`."""
        if dtype in HALF:
            note(
                f"The card rounds the betas, lr and epsilon to {dtype}, where 0.999 can become 1, and 1e-8 zero.",
                "Keep the parameters and the optimizer's state in float32.",
                source="op_plugin/ops/aclops/ApplyAdamWKernelNpu.cpp and ApplyAdamKernelNpu.cpp",
            )
        scalars = [self.beta1_power, self.beta2_power, self.lr, self.beta1, self.beta2, self.epsilon, *more]
        return torch.tensor(scalars, dtype=dtype, device=self.grad.device).float().unbind()

    def wide_tiles(self, *more: Tensor) -> Iterator[list[Tensor]]:
        """Float32 tiles of the state, the gradient and `more`. What the caller writes to the state's is stored."""
        for tile in tiles(*self.out, self.grad, *more, along=range(self.grad.dim())):
            widened = [part.float() for part in tile]
            yield widened
            for part, result in zip(tile[:3], widened, strict=False):
                part.copy_(result)


@fused(
    "npu_apply_adam.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon,"
    " Tensor grad, bool? use_locking, bool? use_nesterov, *, Tensor[] out) -> (Tensor, Tensor, Tensor)",
    writes=("out",),
)
class Adam(_Step):
    """The powers include this step."""

    use_locking: bool | None  # has no effect on results
    use_nesterov: bool | None

    def compute(self) -> None:
        dtype = torch.float32 if _ADAM_TAKES_FLOAT32_SCALARS.here else self.out[0].dtype
        power1, power2, rate, decay1, decay2, eps = self.scalars(dtype)
        step = rate * (1 - power2).sqrt() / (1 - power1)
        for var, m, v, g in self.wide_tiles():
            m.lerp_(g, 1 - decay1)
            v.lerp_(g * g, 1 - decay2)
            var.addcdiv_(m.lerp(g, 1 - decay1) if self.use_nesterov else m, v.sqrt().add_(eps), value=-float(step))


@fused(
    "npu_apply_adam_w.out(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1,"
    " Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize, *,"
    " Tensor[] out) -> (Tensor, Tensor, Tensor)",
    writes=("out",),
)
class AdamW(_Step):
    """The powers are those of the step before."""

    weight_decay: float
    max_grad_norm: Tensor | None  # AMSGrad's largest second moment so far
    amsgrad: bool | None
    maximize: bool | None

    def check(self) -> None:
        super().check()
        if self.amsgrad:
            text, peak = "if amsgrad is true, max_grad_norm input must be entered", self.max_grad_norm
            require(peak is not None, "max_grad_norm", "be given when amsgrad is True", None, upstream=text)
            require_shape("max_grad_norm", peak, self.grad.shape)
            limit(False, "amsgrad", "be False", self.amsgrad)

    def compute(self) -> None:
        peaks = [self.max_grad_norm] if self.amsgrad and self.max_grad_norm is not None else []
        power1, power2, rate, decay1, decay2, eps, shrink = self.scalars(self.out[0].dtype, self.weight_decay)
        step, kept, correction = rate / (1 - power1 * decay1), 1 - rate * shrink, 1 - power2 * decay2
        for var, m, v, g, *peak in self.wide_tiles(*peaks):
            m.lerp_(-g if self.maximize else g, 1 - decay1)
            v.lerp_(g * g, 1 - decay2)
            spread = ((v.maximum(*peak) if peak else v) / correction).sqrt_().add_(eps)
            var.mul_(kept).addcdiv_(m, spread, value=-float(step))


@fused(
    "npu_apply_adam(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon,"
    " Tensor grad, bool? use_locking, bool? use_nesterov) -> (Tensor, Tensor, Tensor)"
)
@fused(
    "npu_apply_adam_w(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1,"
    " Scalar beta2, Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize)"
    " -> (Tensor, Tensor, Tensor)"
)
def _without_out(*_: object) -> NoReturn:
    """Upstream has these overloads, and they always raise."""
    raise refusal(f"{running_op.get()} is not implemented for Tensor: pass out=(var, m, v).", Code.PARAM)
