"""`torch.optim.SGD`'s update."""

from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from torch_npu._card.errors import Code
from torch_npu.npu._common import ending
from torch_npu.optim._common import REQUIRED, Group, Slot, check_not_negative
from torch_npu.optim.npu_fused_optim_base import NpuFusedOptimizerBase

__all__ = ["NpuFusedSGD"]


class NpuFusedSGD(NpuFusedOptimizerBase):
    _skips_latecomers = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = REQUIRED,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        check_not_negative(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum == 0 or abs(dampening) > 1e-15):
            raise ValueError(f"Nesterov momentum requires a momentum and zero dampening{ending(Code.VALUE)}")
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, settings | {"nesterov": nesterov})

    def _update(self, group: Group, slots: list[Slot]) -> None:
        momenta = [slot.state.get("momentum_buffer") for slot in slots]
        settings = {name: group[name] for name in ("lr", "momentum", "dampening", "weight_decay", "nesterov")}
        values, grads = [slot.value for slot in slots], [slot.grad for slot in slots]
        sgd(values, grads, momenta, foreach=False, maximize=False, **settings)
        if group["momentum"]:
            for slot, momentum in zip(slots, momenta, strict=True):
                slot.state["momentum_buffer"] = momentum
