"""GRU. The gates are in PyTorch's order, and the weights are PyTorch's transposed."""

import torch
from torch import Tensor

from torch_npu._card.dtypes import FLOATS
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, require, require_rank, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.rnn.options import note_one_plain_layer

_STATES = 6  # y, h, the update and reset gates, the candidate, and the hidden state's part of the candidate


class _Layer(FusedCall):
    input: Tensor
    hx: Tensor
    weight_input: Tensor
    weight_hidden: Tensor
    bias_input: Tensor
    bias_hidden: Tensor
    seq_length: Tensor

    def state_shape(self) -> tuple[int, int, int]:
        return self.input.shape[0], self.input.shape[1], self.bias_input.shape[0] // 3

    def check(self) -> None:
        require_rank("input", self.input, 3)
        require_rank("bias_input", self.bias_input, 1)
        limit_dtype("input", self.input, FLOATS)
        limit_dtype("bias_input", self.bias_input, FLOATS)
        steps, batch, hidden = self.state_shape()
        require(steps, "input", "have a step or more", self.input.shape)
        require_shape("bias_input", self.bias_input, (3 * hidden,))
        require_shape("bias_hidden", self.bias_hidden, (3 * hidden,))
        require_shape("weight_input", self.weight_input, (self.input.shape[2], 3 * hidden))
        require_shape("weight_hidden", self.weight_hidden, (hidden, 3 * hidden))
        require_shape("hx", self.hx, (1, batch, hidden), (batch, hidden))


@fused(
    "npu_gru(Tensor input, Tensor hx, Tensor weight_input, Tensor weight_hidden, Tensor bias_input, Tensor bias_hidden,"
    " Tensor seq_length, bool has_biases, int num_layers, float dropout, bool train, bool bidirectional,"
    " bool batch_first) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=("weight_input", "weight_hidden", "input", "bias_input", "bias_hidden", "hx"),
    differentiable_results=(0, 1),
    backward=lambda grads, results, input, weight_input, weight_hidden, bias_input, bias_hidden, seq_length, hx: (
        torch.ops.npu.npu_gru_backward(
            *grads[:2], input, weight_input, weight_hidden, bias_input, bias_hidden, seq_length, hx, *results
        )
    ),
)
class Gru(_Layer):
    """Upstream reads nothing from `seq_length` on."""

    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool

    def check(self) -> None:
        super().check()
        note_one_plain_layer(self.num_layers, self.dropout, self.bidirectional, self.batch_first)

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(self.bias_input.new_empty(self.state_shape()) for _ in range(_STATES))

    def compute(self) -> tuple[Tensor, ...]:
        states, weight = self.shapes(), self.weight_hidden.float()
        h = self.hx.float().reshape(self.state_shape()[1:])
        for t, from_input in enumerate(self.input.float() @ self.weight_input.float() + self.bias_input):
            x_reset, x_update, x_new = from_input.tensor_split(3, 1)
            h_reset, h_update, h_new = (h @ weight + self.bias_hidden).tensor_split(3, 1)
            reset, update = (x_reset + h_reset).sigmoid(), (x_update + h_update).sigmoid()
            new = (x_new + reset * h_new).tanh()
            h = new.lerp(h, update)
            for state, value in zip(states, (h, h, update, reset, new, h_new), strict=True):
                state[t] = value
        return states


@fused(
    "npu_gru_backward(Tensor? grady, Tensor? gradh, Tensor input, Tensor weight_input, Tensor weight_hidden,"
    " Tensor bias_input, Tensor bias_hidden, Tensor seq_length, Tensor hx, Tensor y_output, Tensor h_output,"
    " Tensor output_updata, Tensor output_reset, Tensor output_new, Tensor hidden_new)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
class GruBackward(_Layer):
    """Of `gradh`, upstream hands its kernel the last step alone."""

    grady: Tensor | None
    gradh: Tensor | None
    y_output: Tensor
    h_output: Tensor
    output_updata: Tensor
    output_reset: Tensor
    output_new: Tensor
    hidden_new: Tensor

    def check(self) -> None:
        super().check()
        for name in ("grady", "gradh", "h_output", "output_updata", "output_reset", "output_new", "hidden_new"):
            require_shape(name, getattr(self, name), self.state_shape())

    def shapes(self) -> tuple[Tensor, ...]:
        sources = self.weight_input, self.weight_hidden, self.input, self.bias_input, self.bias_hidden, self.hx
        return tuple(self.input.new_empty(source.shape) for source in sources)

    def compute(self) -> tuple[Tensor, ...]:
        steps, batch, hidden = self.state_shape()
        before = torch.cat([self.hx.reshape(1, batch, hidden), self.h_output[:-1]]).float()
        dh = torch.zeros_like(before[0]) if self.gradh is None else self.gradh[-1].float()
        by_input, by_hidden = before.new_empty(2, steps, batch, 3 * hidden)
        saved = self.output_updata, self.output_reset, self.output_new, self.hidden_new
        weight = self.weight_hidden.float()
        for t in reversed(range(steps)):
            update, reset, new, h_new = (state[t].float() for state in saved)
            dh = dh if self.grady is None else dh + self.grady[t]
            dnew = dh * (1 - update) * (1 - new * new)
            gates = dnew * h_new * reset * (1 - reset), dh * (before[t] - new) * update * (1 - update)
            by_input[t], by_hidden[t] = torch.cat([*gates, dnew], 1), torch.cat([*gates, dnew * reset], 1)
            dh = dh * update + by_hidden[t] @ weight.t()
        found = (
            torch.einsum("tbi,tbg->ig", self.input.float(), by_input),
            torch.einsum("tbi,tbg->ig", before, by_hidden),
            by_input @ self.weight_input.float().t(),
            by_input.sum((0, 1)),
            by_hidden.sum((0, 1)),
            dh,
        )
        return tuple(out.copy_(gradient) for out, gradient in zip(self.shapes(), found, strict=True))
