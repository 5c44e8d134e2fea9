"""The ops with which serving projects choose experts, map them to replicas and reorder what has arrived."""

import math

import torch

from tests.ops.quant import reference
from tests.ops.record import Call, altered, record
from tests.ops.records.moe_gating import highest
from tests.ops.records.moe_routing_v2 import init_routing
from tests.tensors import FLOATS, HALVES, ints


def softmax_v2(x, *, k=1, finished=None, renorm=0, output_softmax=False):
    rows = x.double().flatten(0, -2)
    chosen = torch.tensor([highest(row, k) for row in rows.tolist()])
    weights = rows.gather(1, chosen).softmax(1) if renorm else rows.softmax(1).gather(1, chosen)
    if finished is not None:
        chosen[finished.flatten()] = x.shape[-1]
    whole = x.double().softmax(-1).float() if output_softmax and not renorm else torch.empty(0)
    return weights.to(x.dtype).view(*x.shape[:-1], k), chosen.int().view(*x.shape[:-1], k), whole


record(
    "npu::npu_moe_gating_top_k_softmax_v2",
    samples=lambda: [
        *(Call(torch.randn(4, 9, dtype=dtype), k=3, output_softmax=True) for dtype in FLOATS),
        Call(torch.randn(2, 3, 9), k=2, finished=torch.rand(2, 3) < 0.5, renorm=1, output_softmax=True),
        Call(torch.randn(4, 9).round(), k=4, renorm=None),
        Call(torch.cat([torch.randn(2, 300), torch.randn(2, 300).round()]), k=3),  # long rows, with and without ties
    ],
    oracle=softmax_v2,
    bad_inputs=lambda: [
        (Call(torch.ones(4)), "The x's shape should be 2D or 3D"),
        (Call(torch.ones(2, 4), k=5), r"The k's shape should be in \[0, 4\]"),
        (Call(torch.ones(2, 4), renorm=2), "renorm must be 0 or 1, but got: 2"),
        (Call(torch.ones(2, 4), finished=torch.ones(3).bool()), "Input rows should be same as finished rows"),
    ],
)


def zero_other_groups(row, kept, groups, summed):
    size = len(row) // groups
    merits = [sum(sorted(row[start : start + size])[-summed:]) for start in range(0, len(row), size)]
    return [value if place // size in highest(merits, kept) else 0 for place, value in enumerate(row)]


def group_topk(x, k, group_num=1, n=1):
    x.copy_(torch.tensor([zero_other_groups(row, k, group_num, n) for row in x.tolist()]))


record(
    "atb::_npu_group_topk",
    samples=lambda: [
        *(Call(torch.randn(3, 24, dtype=dtype), 2, 4, n) for dtype in HALVES for n in (1, 3)),
        Call(torch.randn(2, 1024).half(), 1),
    ],
    oracle=group_topk,
    bad_inputs=lambda: [
        (Call(torch.ones(2, 8).half(), 1, 3), "group_num must divide 8 experts"),
        (Call(torch.ones(2, 8).half(), 3, 2), r"k must be in \[1, 2\]"),
        (Call(torch.ones(2, 8).half(), 1, 2, 5), r"n must be in \[1, 4\]"),
        (Call(torch.ones(2, 1025).half(), 1), "at most 1024 experts"),
    ],
)


def add_topk_div(x, add_num, *, group_num, group_topk, n, k, is_norm=True, scale=1, y=None, indices=None, **mapping):
    scores = x.double().sigmoid()
    steered = (scores + add_num).tolist()
    chosen = [highest(zero_other_groups(row, group_topk, group_num, n), k) for row in steered]
    weights = scores.gather(1, torch.tensor(chosen))
    weights = weights / weights.sum(1, keepdim=True) * scale if is_norm else weights
    if mapping.get("enable_expert_mapping"):
        counts, table = mapping["mapping_num"].tolist(), mapping["mapping_table"].tolist()
        chosen = [[table[e][token % max(1, counts[e])] for e in row] for token, row in enumerate(chosen)]
    weights, chosen = weights.float(), torch.tensor(chosen).int()
    return (weights, chosen) if y is None else (y.copy_(weights), indices.copy_(chosen))


def add_topk_div_call(dtype=torch.float16, **options):
    options = {"group_num": 4, "group_topk": 2, "n": 2, "k": 3} | options
    return Call(torch.randn(5, 16, dtype=dtype), torch.randn(16, dtype=dtype), **options)


def mapping(most=3):
    table = torch.randint(99, (16, 3)).int()
    return {"mapping_num": torch.arange(16).int() % (most + 1), "mapping_table": table, "enable_expert_mapping": True}


def add_topk_div_samples(**out):
    for dtype in FLOATS:
        yield add_topk_div_call(dtype, scale=2.5, **out)
    yield add_topk_div_call(is_norm=False, scale=2.5, activation_type="activation_sigmoid", **out)
    yield add_topk_div_call(**mapping(), **out)


def add_topk_div_bad_inputs(**out):
    yield add_topk_div_call(activation_type="relu", **out), "activation_type must be activation_sigmoid"
    yield add_topk_div_call(k=17, **out), r"k must be in \[1, 16\]"
    yield add_topk_div_call(enable_expert_mapping=True, **out), "mapping_num must be given"
    yield add_topk_div_call(**mapping(4), **out).needs_values(), r"mapping_num must lie in \[0, 4\)"


def results():
    return {"y": torch.zeros(5, 3), "indices": torch.zeros(5, 3).int()}


record(
    "atb::npu_fused_add_topk_div", samples=add_topk_div_samples, oracle=add_topk_div, bad_inputs=add_topk_div_bad_inputs
)
record(
    "atb::npu_fused_add_topk_div.out",
    samples=lambda: add_topk_div_samples(**results()),
    oracle=add_topk_div,
    bad_inputs=lambda: [
        *add_topk_div_bad_inputs(**results()),
        (add_topk_div_call(k=2, **results()), r"y must have shape \[5, 2\]"),
    ],
)


def routing_quant(x, expert_idx, *, expert_num, quant_mode=1, active_num=1024, drop_pad_mode=0, **options):
    style = options.pop("expert_tokens_num_mode", 0)
    wants_counts = options.pop("expert_tokens_before_capacity_flag", False)
    options |= {"active_num": active_num or 1024, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}
    rows, slots, counts, scales = init_routing(x, expert_idx, expert_num=6, quant_mode=quant_mode, **options)
    report = None if drop_pad_mode else (None, counts.cumsum(0).int(), counts.int())[style]
    return rows, slots, report, counts.int() if drop_pad_mode and wants_counts else None, scales if quant_mode else None


def routing_quant_call(**options):
    return Call(torch.randn(7, 16).half(), torch.randint(6, (7, 2)).int(), **{"expert_num": 6} | options)


record(
    "npu::npu_moe_init_routing_quant",
    samples=lambda: [
        routing_quant_call(expert_tokens_num_mode=1, scale=torch.rand(6, 16)),
        routing_quant_call(expert_num=0, active_num=0),
        routing_quant_call(expert_tokens_num_mode=2, active_num=5, scale=torch.rand(1, 16)),
        routing_quant_call(quant_mode=0, scale=torch.tensor([40.0]), offset=torch.ones(1)),
        routing_quant_call(drop_pad_mode=1, expert_capacity=2, expert_tokens_before_capacity_flag=True),
    ],
    oracle=routing_quant,
    bad_inputs=lambda: [
        (routing_quant_call(quant_mode=-1), "Parameter 'quant_mode' must be 0 or 1, but got: -1"),
        (routing_quant_call(expert_tokens_num_mode=3), "must be 0, 1, or 2, but got: 3"),
        (routing_quant_call(quant_mode=0), "scale must be given"),
        (altered(routing_quant_call(), {0: lambda x: x[:3]}), r"The number of rows in input 'x' \(3\)"),
    ],
    compare=reference.same_with_exact_integers,
)


def re_routing(tokens, counts, *, per_token_scales=None, expert_token_num_type=1, idx_type=0):
    owners = [expert for row in counts.tolist() for expert, count in enumerate(row) for _ in range(count)]
    order = sorted(range(len(owners)), key=owners.__getitem__)
    index = [order.index(place) for place in range(len(order))] if idx_type else order
    totals = counts.sum(0) if expert_token_num_type else counts.sum(0).cumsum(0)
    scales = ... if per_token_scales is None else per_token_scales[order]
    return tokens[order], scales, ints(*index), totals.to(counts.dtype)


def arrived(dtype=torch.float16, width=8):
    return (torch.randn(9, width) * 9).to(dtype), torch.tensor([[2, 0, 1], [1, 3, 2]])


record(
    "npu::npu_moe_re_routing",
    samples=lambda: [
        Call(*arrived(torch.int8), per_token_scales=torch.rand(9)),
        Call(arrived()[0], arrived()[1].int()),
        Call(*arrived(), expert_token_num_type=0, idx_type=1).on("950"),
    ],
    oracle=re_routing,
    bad_inputs=lambda: [
        (Call(torch.ones(9).half(), arrived()[1]), "tokens dim should larger than 1"),
        (Call(*arrived(torch.float32)), "tokens must have dtype float16, bfloat16 or int8"),
        (Call(*arrived(width=16384)), "tokens must have from 1 to 16383 columns"),
        (Call(*arrived(), idx_type=1), "idx_type must be 0"),
        (Call(*arrived(), expert_token_num_type=0), "expert_token_num_type must be 1"),
        (Call(*arrived(), per_token_scales=torch.ones(8)), "per_token_scales must have 9 rows"),
        (Call(arrived()[0], arrived()[1] + 1).needs_values(), "must add up to the 9 tokens, but got 15"),
    ],
)


def update_expert(ids, table, *, expert_scales=None, pruning_threshold=None, active_mask=None, **options):
    mapped = ids.clone()
    for token, row in enumerate(ids.tolist()):
        for choice, expert in enumerate(row):
            count, *places = table[expert].tolist()
            if options.get("balance_mode"):
                mapped[token, choice] = places[token % count]
            else:
                mapped[token, choice] = places[options["local_rank_id"] // math.ceil(options["world_size"] / count)]
    if expert_scales is None:
        return mapped, ...
    pruned = expert_scales.double() < expert_scales.double().sum(1, keepdim=True) * pruning_threshold
    return mapped, ~pruned & (True if active_mask is None else active_mask[:, None])


def update_call(tokens=6, **options):
    table = torch.cat([ints(1, 2, 3, 3, 2)[:, None], torch.randint(11, (5, 3)).int()], 1)
    options = {"local_rank_id": 5, "world_size": 8} | options
    return Call(torch.rand(tokens, 5).argsort(1)[:, :3].int(), table, **options)


def pruning():
    return {"expert_scales": torch.rand(6, 3), "pruning_threshold": torch.tensor([0.1, 0.3, 0.4])}


record(
    "npu::npu_moe_update_expert",
    samples=lambda: [
        update_call(**pruning(), active_mask=torch.arange(6) < 4),
        altered(update_call(**pruning(), balance_mode=1, world_size=-1), {0: torch.Tensor.long}),
        update_call(512, local_rank_id=7),
    ],
    oracle=update_expert,
    bad_inputs=lambda: [
        (update_call(local_rank_id=8), r"local_rank_id must lie in \[0, 8\)"),
        (update_call(local_rank_id=0, world_size=2), "eplb_table must have from 2 to 3 columns"),
        (update_call(world_size=769), "world_size must be from 2 to 768"),
        (update_call(513), "expert_ids must have from 1 to 512 rows"),
        (update_call(expert_scales=torch.ones(6, 3)), "must be given together"),
        (update_call(active_mask=torch.ones(6).bool()), "expert_scales must be given with active_mask"),
        (update_call(**pruning(), active_mask=torch.arange(6) > 0).needs_values(), "all its true values first"),
        (altered(update_call(), {0: lambda ids: ids + 5}).needs_values(), r"expert_ids must lie in \[0, 5\)"),
        (altered(update_call(), {1: lambda table: table * 0}).needs_values(), r"counts must lie in \[1, 4\)"),
    ],
    chip="A3",
)
