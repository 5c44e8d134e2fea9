"""Adam without bias correction, as BERT was trained with, and fairseq's, whose caller corrects the step size."""

import torch
from torch import Tensor

from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import require
from torch_npu._ops.optimizer.adam import check_state
from torch_npu._ops.registry import fused
from torch_npu._ops.tiles import tiles


@fused(
    "npu_bert_apply_adam.out(Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor grad, Scalar max_grad_norm,"
    " Scalar global_grad_norm, Scalar weight_decay, Scalar? step_size=None, int adam_mode=0, *, Tensor[] out)"
    " -> (Tensor, Tensor, Tensor)",
    writes=("out",),
)
class BertAdam(FusedCall):
    lr: float
    beta1: float
    beta2: float
    epsilon: float
    grad: Tensor
    max_grad_norm: float
    global_grad_norm: float
    weight_decay: float
    step_size: float | None
    adam_mode: int
    out: list[Tensor]

    def check(self) -> None:
        check_state(self.out, self.grad)
        require(not self.adam_mode or self.step_size is not None, "step_size", "be given with adam_mode=1", None)

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        step = self.step_size if self.adam_mode else self.lr
        scalars = [step, self.lr, self.beta1, self.beta2, self.epsilon, self.weight_decay]
        # Upstream hands them to the kernel in the parameter's dtype.
        step, lr, beta1, beta2, epsilon, decay = torch.tensor(scalars, dtype=self.out[0].dtype).tolist()
        clip = self.max_grad_norm / self.global_grad_norm if 0 < self.max_grad_norm < self.global_grad_norm else 1
        for var, m, v, grad in tiles(*self.out, self.grad, along=range(self.grad.dim())):
            clipped = grad.float() * clip
            mean, square = m.float().lerp(clipped, 1 - beta1), v.float().lerp(clipped.square(), 1 - beta2)
            var.copy_(var.float() * (1 - lr * decay) - step * mean / (square.sqrt() + epsilon))
            m.copy_(mean)
            v.copy_(square)
