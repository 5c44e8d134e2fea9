"""Sequences of single-headed keys in every layout, one query token at a time, for the sparse attention oracles."""

import torch

from tests.tensors import ints

TABLE = torch.tensor([[3, 0, -1], [4, 1, 2], [-1, -1, -1]], dtype=torch.int32)

# The leading dimensions of query and key, then their layouts and lengths, and the block table. Among them are padding,
# sequences with no queries or no keys, and one with more queries than keys.
CASES = {
    "whole": ((2, 3), (2, 20), "BSND", "BSND", None, None, None),
    "padded": ((3, 4), (3, 20), "BSND", "BSND", ints(2, 4, 1), ints(17, 2, 0), None),
    "packed": ((7,), (30,), "TND", "TND", ints(3, 3, 7), ints(11, 14, 30), None),
    "paged": ((3, 2), (5, 16), "BSND", "PA_BSND", None, ints(17, 40, 0), TABLE),
    "packed and paged": ((5,), (5, 16), "TND", "PA_BSND", ints(1, 4, 5), ints(32, 35, 0), TABLE),
}


def places(tensor, layout, lengths, table=None):
    """For each sequence, the index of each of its tokens."""
    lengths = [tensor.shape[1]] * len(tensor) if lengths is None else [int(n) for n in lengths]
    if layout == "TND":
        return [[(t,) for t in range(start, stop)] for start, stop in zip([0, *lengths], lengths, strict=False)]
    if layout == "BSND":
        return [[(b, t) for t in range(n)] for b, n in enumerate(lengths)]
    size = tensor.shape[1]
    return [[(int(table[b, t // size]), t % size) for t in range(n)] for b, n in enumerate(lengths)]


def each_query(query, key, of_query, of_key, query_lengths, key_lengths, table, mode):
    """The index of each query token, and those of the keys that it may see."""
    sequences = places(query, of_query, query_lengths), places(key, of_key, key_lengths, table)
    for queries, keys in zip(*sequences, strict=True):
        for i, at in enumerate(queries):
            yield at, [place for j, place in enumerate(keys) if mode == 0 or j <= len(keys) - len(queries) + i]


def listed(row, visible, block_size=1):
    blocks = [*row.flatten().tolist(), -1]
    return [place for b in blocks[: blocks.index(-1)] for place in visible[b * block_size : (b + 1) * block_size]]


def rows(tensor, chosen):
    return torch.stack([tensor[place][0] for place in chosen])


def random_indices(case, count, block_size=1):
    """Rows of different lengths, with keys that the causal mask hides among them."""
    tokens, keys, *description = CASES[case]
    indices = torch.full((*tokens, 1, count), -1, dtype=torch.int32)
    for number, (at, visible) in enumerate(each_query(indices, torch.empty(keys), *description, 0)):
        chosen = torch.randperm(-(-len(visible) // block_size))[: min(count, 12) - number % 3]
        indices[at][0, : len(chosen)] = chosen
    return indices


def gradients(function, inputs, grad):
    """Of a function in float64, rounded to the inputs' dtypes."""
    with torch.enable_grad():
        wide = [x.detach().double().requires_grad_() for x in inputs]
        grads = torch.autograd.grad(function(*wide), wide, grad.double(), materialize_grads=True)
    return [g.to(x.dtype) for g, x in zip(grads, inputs, strict=True)]
