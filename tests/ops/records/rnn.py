"""LSTM and GRU, against PyTorch's own cells."""

import torch

from tests.ops.record import Call, OnHost, simple
from tests.tensors import ints, ones, pullback

OPTIONS = True, 1, 0.0, True, False, False
STEPS, BATCH, FEATURES, HIDDEN = 3, 2, 5, 4


def over_time(states, last):
    """On the card, only the last step of h and c passes a gradient, and it is taken for the final state's."""
    return torch.stack([*(state.detach() for state in states[:-1]), states[-1].detach() + (last - last.detach())])


def lstm(x, weight, bias, mask, h, c, *options):
    is_masked, is_reversed = options[-2:]
    h, c, rows = h[0], c[0], {}
    for t in sorted(range(len(x)), reverse=is_reversed):
        i, f, j, o = (torch.cat([x[t], h], 1) @ weight + bias).chunk(4, 1)
        y, cell = torch.lstm_cell(x[t], (h, c), weight[: x.shape[2]].t(), weight[x.shape[2] :].t(), bias, bias * 0)
        live = (mask[t] if mask.is_floating_point() else (t < mask)[:, None].float()) if is_masked else 1
        h, c = live * y + (1 - live) * h, live * cell + (1 - live) * c
        rows[t] = live * y, h, c, i.sigmoid(), j.tanh(), f.sigmoid(), o.sigmoid(), cell.tanh()
    y, hs, cs, *gates = zip(*(rows[t] for t in range(len(x))), strict=True)
    return torch.stack(y), over_time(hs, h), over_time(cs, c), *map(torch.stack, gates)


def lstm_inputs(mask):
    weights = torch.randn(FEATURES + HIDDEN, 4 * HIDDEN), torch.randn(4 * HIDDEN)
    return torch.randn(STEPS, BATCH, FEATURES), *weights, mask, *torch.randn(2, 1, BATCH, HIDDEN)


def packed_samples():
    sizes = torch.tensor([2, 1, 1])
    x, *rest = lstm_inputs((torch.arange(BATCH) < sizes[:, None])[..., None].repeat(1, 1, HIDDEN).float())
    return [Call(x, OnHost(sizes), *rest, *OPTIONS, True, is_reversed) for is_reversed in (False, True)]


BAD_LSTM = ones(1, 1, 2), ones(2, 4), ones(4), ones(0), ones(1, 1, 1), ones(1, 1, 1)
WEIGHT_SHAPE = r"weight must have shape \[3, 4\]"
simple(
    "npu_lstm",
    lstm,
    lambda: [
        Call(*lstm_inputs(ones(0)), *OPTIONS, False, False),
        Call(*lstm_inputs(ints(3, 1)), *OPTIONS, True, True).forward_only(),
    ],
    (Call(*BAD_LSTM, *OPTIONS, False, False), WEIGHT_SHAPE),
)
simple(
    "npu_lstm_data",
    lambda x, sizes, *rest: lstm(x, *rest),
    packed_samples,
    (Call(BAD_LSTM[0], ints(1), *BAD_LSTM[1:], *OPTIONS, False, False), WEIGHT_SHAPE),
)


def lstm_gradients(grads, x, weight, bias, h, c, mask, is_reversed):
    def run(x, weight, bias, h, c):
        return lstm(x, weight, bias, mask, h, c, mask is not None, is_reversed)[:3]

    return pullback(run, (x, weight, bias, h, c), tuple(torch.zeros_like(grads[0]) if g is None else g for g in grads))


def lstm_backward_samples():
    x, weight, bias, _, h, c = inputs = lstm_inputs(None)
    dy, dh = torch.randn(2, STEPS, BATCH, HIDDEN)
    return [Call(dy, dh, None, x, weight, bias, h, c, *lstm(*inputs, False, False))]


def packed_backward_samples():
    for call in packed_samples():
        x, sizes, weight, bias, _, h, c, *options = call.args
        saved = lstm(x, *call.args[2:])
        yield Call(*torch.randn(3, STEPS, BATCH, HIDDEN), x, sizes, weight, bias, h, c, *saved, options[-1])


def packed_gradients(dy, dh, dc, x, sizes, weight, bias, h, c, *rest):
    lengths = (torch.arange(BATCH) < sizes[:, None]).sum(0)
    return lstm_gradients((dy, dh, dc), x, weight, bias, h, c, lengths, rest[-1])


SAVED = [ones(1, 1, 1)] * 10
simple(
    "npu_lstm_backward",
    lambda *args: lstm_gradients(args[:3], *args[3:8], None, False),
    lstm_backward_samples,
    (Call(None, None, None, *BAD_LSTM[:3], *SAVED), WEIGHT_SHAPE),
)
simple(
    "npu_lstm_data_backward",
    packed_gradients,
    packed_backward_samples,
    (Call(None, None, None, BAD_LSTM[0], ints(1), *BAD_LSTM[1:3], *SAVED, False), WEIGHT_SHAPE),
)


def cell(x, w_ih, w_hh, h, c, b_ih=None, b_hh=None):
    bias = torch.zeros(4 * HIDDEN) if b_ih is None else b_ih + b_hh
    y, h, c, *gates = lstm(x[None], torch.cat([w_ih, w_hh]), bias, None, h[None], c[None], False, False)
    return y, h[0], c[0], *gates


def cell_inputs():
    weights = torch.randn(FEATURES, 4 * HIDDEN), torch.randn(HIDDEN, 4 * HIDDEN)
    return torch.randn(BATCH, FEATURES), *weights, *torch.randn(2, BATCH, HIDDEN)


def cell_gradients(dy, dh, dc, x, w_ih, w_hh, h, c, *saved):
    def run(x, w_ih, w_hh, b_ih, b_hh, h, c):
        return cell(x, w_ih, w_hh, h, c, b_ih, b_hh)[:3]

    return pullback(run, (x, w_ih, w_hh, *torch.zeros(2, 4 * HIDDEN), h, c), (dy, dh, dc))


BAD_CELL = ones(1, 2), ones(4, 2), ones(1, 4), ones(1, 1), ones(1, 1)
simple(
    "npu_lstm_cell",
    cell,
    lambda: [Call(*cell_inputs(), *torch.randn(2, 4 * HIDDEN)), Call(*cell_inputs())],
    (Call(*BAD_CELL), r"w_ih must have shape \[2, 4\]"),
)
simple(
    "npu_lstm_cell_backward",
    cell_gradients,
    lambda: [Call(*map(torch.randn_like, cell(*inputs)[:3]), *inputs, *cell(*inputs)) for inputs in [cell_inputs()]],
    (Call(None, None, None, *BAD_CELL, *SAVED[:8]), "w_ih must have shape"),
)


def gru(x, h, w_ih, w_hh, b_ih, b_hh, *unread):
    h, rows = h[0], []
    for step in x:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = (step @ w_ih + b_ih).chunk(3, 1), (h @ w_hh + b_hh).chunk(3, 1)
        h, reset = torch.gru_cell(step, h, w_ih.t(), w_hh.t(), b_ih, b_hh), (x_r + h_r).sigmoid()
        rows.append((h, (x_z + h_z).sigmoid(), reset, (x_n + reset * h_n).tanh(), h_n))
    hs, *gates = zip(*rows, strict=True)
    return torch.stack(hs), over_time(hs, h), *map(torch.stack, gates)


def gru_inputs():
    weights = torch.randn(FEATURES, 3 * HIDDEN), torch.randn(HIDDEN, 3 * HIDDEN), *torch.randn(2, 3 * HIDDEN)
    return torch.randn(STEPS, BATCH, FEATURES), torch.randn(1, BATCH, HIDDEN), *weights


def gru_backward_samples():
    x, h, *weights = inputs = gru_inputs()
    return [Call(*torch.randn(2, STEPS, BATCH, HIDDEN), x, *weights, ints(STEPS), h, *gru(*inputs))]


def gru_gradients(dy, dh, x, w_ih, w_hh, b_ih, b_hh, _, h, *saved):
    dx, dfirst, *dweights = pullback(lambda *inputs: gru(*inputs)[:2], (x, h, w_ih, w_hh, b_ih, b_hh), (dy, dh))
    return *dweights[:2], dx, *dweights[2:], dfirst


BAD_GRU = ones(3, 2), ones(1, 3), ones(3), ones(3), ints(1)
simple(
    "npu_gru",
    gru,
    lambda: [Call(*gru_inputs(), ints(STEPS), *OPTIONS)],
    (Call(ones(1, 1, 2), ones(1, 1, 1), *BAD_GRU, *OPTIONS), r"weight_input must have shape \[2, 3\]"),
)
simple(
    "npu_gru_backward",
    gru_gradients,
    gru_backward_samples,
    (Call(None, None, ones(1, 1, 2), *BAD_GRU, *SAVED[:7]), "weight_input must have shape"),
)
