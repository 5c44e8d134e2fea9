"""What the optimizers share: checks of their settings, and the pieces of an update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.adam import adam
from torch.optim.optimizer import required

from torch_npu._card.errors import Code
from torch_npu.npu._common import ending

Group = dict[str, Any]
REQUIRED: Any = required
_SPELLED_OUT = {"lr": "learning rate", "eps": "epsilon value"}


class Slot(NamedTuple):
    """One parameter: its pieces of the two buffers, and its state."""

    value: torch.Tensor
    grad: torch.Tensor
    state: dict[str, Any]

    def running(self, name: str, start: float = 0) -> torch.Tensor:
        if name not in self.state:
            self.state[name] = torch.full_like(self.value, start)
        return self.state[name]

    def count_step(self) -> int:
        """Returns the steps taken before this one. The card keeps an int, and `torch.optim` a tensor."""
        taken = int(self.state.get("step", 0))
        self.state["step"] = taken + 1
        return taken

    def update_moments(self, beta1: float, beta2: float, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (
            self.running("exp_avg").mul_(beta1).add_(grad, alpha=1 - beta1),
            self.running("exp_avg_sq").mul_(beta2).addcmul_(grad, grad, value=1 - beta2),
        )


def columns(slots: Sequence[Slot], **wanted: bool) -> list[Any]:
    """The lists that `torch.optim`'s functions take: values, gradients, each state if wanted, then step counts."""
    states = [[slot.running(name) for slot in slots if is_wanted] for name, is_wanted in wanted.items()]
    steps = [torch.tensor(slot.count_step(), dtype=torch.float32, device="cpu") for slot in slots]
    return [[slot.value for slot in slots], [slot.grad for slot in slots], *states, steps]


def step_adam(group: Group, slots: Sequence[Slot], decouples_decay: bool) -> None:
    tensors = columns(slots, exp_avg=True, exp_avg_sq=True, max_exp_avg_sq=group["amsgrad"])
    settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad")}
    settings["beta1"], settings["beta2"] = group["betas"]
    adam(*tensors, decoupled_weight_decay=decouples_decay, foreach=False, maximize=False, **settings)  # type: ignore[misc]


def check(is_valid: bool, name: str, value: object) -> None:
    if not is_valid:
        raise ValueError(f"Invalid {name}: {value}{ending(Code.VALUE)}")


def check_not_negative(**settings: float) -> None:
    for name, value in settings.items():
        check(value is REQUIRED or value >= 0, _SPELLED_OUT.get(name, f"{name} value"), value)


def check_betas(betas: tuple[float, float]) -> None:
    for index, beta in enumerate(betas):
        check(0 <= beta < 1, f"beta parameter at index {index}", beta)


def total_norm(tensors: Sequence[torch.Tensor], order: float = 2) -> torch.Tensor:
    """In float32, since half-precision squares overflow."""
    norms = [torch.linalg.vector_norm(tensor.float(), order) for tensor in tensors]
    return torch.linalg.vector_norm(torch.stack(norms), order)


def clip(grads: Sequence[torch.Tensor], max_norm: float, order: float = 2) -> torch.Tensor:
    norm = total_norm(grads, order)
    if (factor := max_norm / (norm + 1e-6)) < 1:
        for grad in grads:
            grad.mul_(factor)
    return norm
