"""Attention from its definition, one head at a time in float64, for the oracles of every attention op."""

import torch

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
TABLE = torch.tensor([[3, 0, -1], [4, 1, 2]], dtype=torch.int32)


def softmax_attention(q, k, v, scale, hidden=None, bias=None, sink=None, kept=None):
    """One sequence, as [heads, length, width]. Returns the output, and each row's maximum and sum."""
    shape = (len(q), q.shape[1], k.shape[1])
    results = []
    for head in range(len(q)):
        shared = head // (len(q) // len(k))
        scores = q[head].double() @ k[shared].double().T * scale
        if bias is not None:
            scores = scores + bias.double().expand(shape)[head]
        if hidden is not None:
            scores = scores.masked_fill(hidden.bool().expand(shape)[head], -torch.inf)
        extra = torch.tensor(-torch.inf) if sink is None else sink[head]
        scores = torch.cat([scores, extra.double().expand(shape[1], 1)], 1)
        top = scores.detach().amax(1, keepdim=True)
        weights = (scores - top.nan_to_num(neginf=0)).exp()
        total = weights.sum(1, keepdim=True)
        weights = weights[:, :-1] / torch.where(total == 0, 1, total)
        results.append(((weights if kept is None else weights * kept[head]) @ v[shared].double(), top, total))
    out, top, total = map(torch.stack, zip(*results, strict=True))
    return out, top[..., 0], total[..., 0].detach()


def outside_window(mode, queries, keys, before, after, prefix=0):
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    from_end = (j - keys) - (i - queries)
    return {
        0: (j < i - before) | (j > i + after),
        1: (i < 0) & (j < 0),
        2: j > i,
        3: from_end > 0,
        4: (from_end < -before) | (from_end > after),
        5: (from_end > 0) & (j >= prefix),
        6: (from_end > 0) & (j >= prefix),
    }[mode]


def to_bnsd(x, layout, heads):
    match layout:
        case "BSH":
            return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)
        case "SBH":
            return to_bnsd(x.transpose(0, 1), "BSH", heads)
        case "TND":
            return x.transpose(0, 1)[None]
    return {"BNSD": x, "BSND": x.transpose(1, 2), "NTD": x[None], "NBSD": x.transpose(0, 1)}[layout]


def from_bnsd(x, layout):
    match layout:
        case "BSH":
            return x.transpose(1, 2).flatten(2).contiguous()
        case "SBH":
            return from_bnsd(x, "BSH").transpose(0, 1).contiguous()
        case "TND":
            return x[0].transpose(0, 1).contiguous()
    return {"BNSD": x, "BSND": x.transpose(1, 2), "NTD": x.squeeze(0), "NBSD": x.transpose(0, 1)}[layout].contiguous()


def operands(layout, batch=2, heads=4, kv_heads=2, queries=7, keys=9, width=16, value_width=None, dtype=torch.float32):
    shapes = ((heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width or width))
    return [from_bnsd(torch.randn(1 if "T" in layout else batch, *shape).to(dtype), layout) for shape in shapes]
