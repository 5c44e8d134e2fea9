"""Mixes the streams with one another, and adds a layer's output to each."""

import torch
from torch import Tensor

from torch_npu._card.chips import ONLY_950
from torch_npu._card.dtypes import HALF
from torch_npu._card.errors import Code
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, require, require_rank, require_shape
from torch_npu._ops.mhc.streams import check_float32, limit_streams, require_filled
from torch_npu._ops.registry import fused


def _limit_dtype_as_upstream(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], needed: str) -> None:
    if tensor.dtype not in dtypes:
        cpp_name = tensor.type().rpartition(".")[2].removesuffix("Tensor")
        text = f"{name} dtype must be {needed}, but got {cpp_name}"
        limit(False, name, f"have a dtype that is {needed}", tensor.dtype, upstream=text)


class _Mixing(FusedCall):
    x: Tensor
    h_res: Tensor | None
    h_out: Tensor
    h_post: Tensor

    def check(self) -> None:
        x = self.x
        limit_dtype("x", x, HALF)
        limit_dtype("h_out", self.h_out, [x.dtype])
        require_rank("x", x, 3, 4)
        *tokens, n, size = x.shape
        require_shape("h_out", self.h_out, (*tokens, size))
        check_float32(h_res=(self.h_res, (*tokens, n, n)), h_post=(self.h_post, (*tokens, n)))


@fused(
    "npu_mhc_post(Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post) -> Tensor",
    differentiable=("x", "h_res", "h_out", "h_post"),
    backward=lambda grad, x, h_res, h_out, h_post: torch.ops.npu.npu_mhc_post_backward(grad, x, h_res, h_out, h_post),
    chips=ONLY_950,
)
class Post(_Mixing):
    def shapes(self) -> Tensor:
        return self.x.new_empty(self.x.shape)

    def compute(self) -> Tensor:
        # Transposed, as in upstream's tests. The page's formula is not.
        mixed = self.x.float() if self.h_res is None else self.h_res.float().mT @ self.x.float()
        return self.shapes().copy_(mixed + self.h_post.float().unsqueeze(-1) * self.h_out.unsqueeze(-2))


@fused(
    "npu_mhc_post_backward(Tensor grad_y, Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    chips=ONLY_950,
)
class PostBackward(_Mixing):
    grad_y: Tensor

    def check(self) -> None:
        grad, x, h_res = self.grad_y, self.x, self.h_res
        require_filled(Code.PARAM, grad_y=grad, x=x, h_out=self.h_out, h_post=self.h_post)
        _limit_dtype_as_upstream("x", x, HALF, "FLOAT16 or BFLOAT16")
        _limit_dtype_as_upstream("grad_y", grad, (x.dtype,), "the same as x")
        _limit_dtype_as_upstream("h_out", self.h_out, (x.dtype,), "the same as x")
        _limit_dtype_as_upstream("h_post", self.h_post, (torch.float32,), "FLOAT32")
        text = f"x dim must be 3 or 4, but got {x.dim()}"
        require(x.dim() in (3, 4), "x", "have 3 or 4 dimensions", x.shape, upstream=text)
        text = "grad_y shape must be the same as x shape."
        require(grad.shape == x.shape, "grad_y", f"have shape {list(x.shape)}", grad.shape, upstream=text)
        for name, tensor in ("h_out", self.h_out), ("h_post", self.h_post):
            text = f"{name} dim must be {x.dim() - 1}, but got {tensor.dim()}"
            require(tensor.dim() == x.dim() - 1, name, "have one dimension fewer than x", tensor.shape, upstream=text)
        if h_res is not None:
            require_filled(Code.PARAM, h_res=h_res)
            _limit_dtype_as_upstream("h_res", h_res, (torch.float32,), "FLOAT32")
            shape = [*x.shape[:-1], x.shape[-2]]
            text = f"h_res shape must be {shape}, but got {list(h_res.shape)}"
            require(list(h_res.shape) == shape, "h_res", f"have shape {shape}", h_res.shape, upstream=text)
        super().check()
        limit_streams("x", x)

    def shapes(self) -> tuple[Tensor, ...]:
        grad_x, grad_out, grad_post = (like.new_empty(like.shape) for like in (self.x, self.h_out, self.h_post))
        grad_res = grad_x.new_empty((*grad_x.shape[:-1], grad_x.shape[-2]), dtype=torch.float32)
        return grad_x, grad_res, grad_out, grad_post

    def compute(self) -> tuple[Tensor, ...]:
        grad = self.grad_y.float()
        wide = (
            grad if self.h_res is None else self.h_res.float() @ grad,
            self.x.float() @ grad.mT,
            (grad * self.h_post.unsqueeze(-1)).sum(-2),
            (grad * self.h_out.unsqueeze(-2)).sum(-1),
        )
        return tuple(result.copy_(value) for result, value in zip(self.shapes(), wide, strict=True))
