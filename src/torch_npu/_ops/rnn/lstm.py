"""LSTM. The gates are in PyTorch's order, `j` is the candidate, and the weights are PyTorch's transposed."""

import torch
from torch import Tensor

from torch_npu._card.dtypes import FLOATS
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit_dtype, require, require_rank, require_shape
from torch_npu._ops.registry import fused
from torch_npu._ops.rnn.options import note_one_plain_layer

_STATES = 8  # y, h, c, the four gates, and tanh(c)
_BLIND_BACKWARD = "the gradient with direction=True or flag_seq=True, which upstream does not pass to its backward"


def check_layer(x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor) -> None:
    require_rank("input", x, 3)
    require(len(x), "input", "have a step or more", x.shape)
    limit_dtype("input", x, FLOATS)
    require(bias.dim() == 1 and len(bias) % 4 == 0, "bias", "hold four gates in one dimension", bias.shape)
    state = x.shape[1], len(bias) // 4
    require_shape("weight", weight, (x.shape[2] + state[1], len(bias)))
    require_shape("h", h, (1, *state), state)
    require_shape("c", c, (1, *state), state)


def time_steps(x: Tensor, is_reversed: bool) -> range:
    return range(len(x))[:: -1 if is_reversed else 1]


def _run(
    x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor, live: Tensor | None, is_reversed: bool
) -> list[Tensor]:
    """Where a step is not `live`, its y is 0 and the state passes through."""
    shape = x.shape[1], len(bias) // 4
    states = [x.new_empty(len(x), *shape) for _ in range(_STATES)]
    w_x, w_h = weight.float().split([x.shape[2], shape[1]])
    from_input, h, c = x.float() @ w_x + bias, h.float().reshape(shape), c.float().reshape(shape)
    for t in time_steps(x, is_reversed):
        i, f, j, o = torch.addmm(from_input[t], h, w_h).tensor_split(4, 1)
        i, j, f, o = i.sigmoid(), j.tanh(), f.sigmoid(), o.sigmoid()
        cell = f * c + i * j
        y = o * (squashed := cell.tanh())
        h, c, y = (y, cell, y) if live is None else (y.where(live[t], h), cell.where(live[t], c), y.where(live[t], 0))
        for state, value in zip(states, (y, h, c, i, j, f, o, squashed), strict=True):
            state[t] = value
    return states


@fused(
    "npu_lstm_data(Tensor input, Tensor batch_sizes, Tensor weight, Tensor bias, Tensor seq_mask, Tensor h, Tensor c,"
    " bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first, bool flag_seq,"
    " bool direction) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=("input", "weight", "bias", "h", "c"),
    differentiable_results=(0, 1, 2),
    backward=lambda grads, results, input, batch_sizes, weight, bias, h, c, direction: (
        torch.ops.npu.npu_lstm_data_backward(*grads[:3], input, batch_sizes, weight, bias, h, c, *results, direction)
    ),
    any_device=("batch_sizes",),
)
@fused(
    "npu_lstm(Tensor input, Tensor weight, Tensor bias, Tensor seq_mask, Tensor h, Tensor c, bool has_biases,"
    " int num_layers, float dropout, bool train, bool bidirectional, bool batch_first, bool flag_seq, bool direction)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=("input", "weight", "bias", "h", "c"),
    differentiable_results=(0, 1, 2),
    backward=lambda grads, results, input, weight, bias, h, c, flag_seq, direction: (
        _refuse_blind_backward()
        if flag_seq or direction
        else torch.ops.npu.npu_lstm_backward(*grads[:3], input, weight, bias, h, c, *results)
    ),
    missing=(_BLIND_BACKWARD,),
)
class Lstm(FusedCall):
    """Upstream reads none of the options from `has_biases` to `batch_first`."""

    input: Tensor
    batch_sizes: Tensor
    weight: Tensor
    bias: Tensor
    seq_mask: Tensor
    h: Tensor
    c: Tensor
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool
    flag_seq: bool
    direction: bool

    def check(self) -> None:
        check_layer(self.input, self.weight, self.bias, self.h, self.c)
        note_one_plain_layer(self.num_layers, self.dropout, self.bidirectional, self.batch_first)
        if self.flag_seq:
            shape = *self.input.shape[:2], len(self.bias) // 4
            require_shape("seq_mask", self.seq_mask, shape if self.seq_mask.is_floating_point() else shape[1:2])

    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(self.input.new_empty(*self.input.shape[:2], self.bias.shape[0] // 4) for _ in range(_STATES))

    def compute(self) -> tuple[Tensor, ...]:
        live, mask = None, self.seq_mask
        if self.flag_seq:
            live = mask != 0 if mask.is_floating_point() else (torch.arange(len(self.input))[:, None] < mask)[..., None]
        return tuple(_run(self.input, self.weight, self.bias, self.h, self.c, live, self.direction))


def _refuse_blind_backward() -> None:
    raise NotImplementedError(f"npu_lstm: the emulator does not give {_BLIND_BACKWARD}. Use npu_lstm_data.")


@fused(
    "npu_lstm_cell(Tensor input, Tensor w_ih, Tensor w_hh, Tensor h, Tensor c, Tensor? b_ih=None, Tensor? b_hh=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    differentiable=("input", "w_ih", "w_hh", "b_ih", "b_hh", "h", "c"),
    differentiable_results=(0, 1, 2),
    backward=lambda grads, results, input, w_ih, w_hh, h, c: torch.ops.npu.npu_lstm_cell_backward(
        *grads[:3], input, w_ih, w_hh, h, c, *results
    ),
)
class LstmCell(FusedCall):
    input: Tensor
    w_ih: Tensor
    w_hh: Tensor
    h: Tensor
    c: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None

    def check(self) -> None:
        require_rank("input", self.input, 2)
        require_rank("h", self.h, 2)
        limit_dtype("input", self.input, FLOATS)
        (batch, features), hidden = self.input.shape, self.h.shape[1]
        require_shape("w_ih", self.w_ih, (features, 4 * hidden))
        require_shape("w_hh", self.w_hh, (hidden, 4 * hidden))
        require_shape("h", self.h, (batch, hidden))
        require_shape("c", self.c, (batch, hidden))
        require((self.b_ih is None) == (self.b_hh is None), "b_ih and b_hh", "be given together", "one of them")
        require_shape("b_ih", self.b_ih, (4 * hidden,))
        require_shape("b_hh", self.b_hh, (4 * hidden,))

    def shapes(self) -> tuple[Tensor, ...]:
        shape = self.input.shape[0], self.w_hh.shape[1] // 4
        return tuple(self.input.new_empty(shape if index in (1, 2) else (1, *shape)) for index in range(_STATES))

    def compute(self) -> tuple[Tensor, ...]:
        x = self.input
        bias = x.new_zeros(self.w_hh.shape[1])
        if self.b_ih is not None and self.b_hh is not None:
            bias = (self.b_ih + self.b_hh).to(x.dtype)
        y, h, c, *gates = _run(x[None], torch.cat([self.w_ih, self.w_hh]), bias, self.h, self.c, None, False)
        return y, h[0], c[0], *gates
