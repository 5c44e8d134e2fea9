from itertools import pairwise

import torch

from tests.ops.attention_oracle import TABLE, TRIANGLE, from_bnsd, operands, outside_window, softmax_attention, to_bnsd
from tests.ops.quant.reference import E2M1, load
from tests.ops.record import Call, altered, record
from tests.tensors import strided

V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "key_antiquant_scale": "dequant_scale_key",
    "value_antiquant_scale": "dequant_scale_value",
    "key_antiquant_offset": "dequant_offset_key",
    "value_antiquant_offset": "dequant_offset_value",
    "key_antiquant_mode": "key_quant_mode",
    "value_antiquant_mode": "value_quant_mode",
    "quant_scale2": "quant_scale_out",
    "quant_offset2": "quant_offset_out",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}
PROMPT_NAMES = {"scale": "scale_value", "dequant_scale1": "deq_scale1", "dequant_scale2": "deq_scale2"}
INCREMENTAL_NAMES = {"scale": "scale_value", "actual_seq_lengths_kv": "actual_seq_lengths"}
PACKED = {"actual_seq_lengths": [2, 7], "actual_seq_lengths_kv": [4, 9]}
PAGED = {"block_table": TABLE, "block_size": 32, "actual_seq_lengths_kv": [33, 70]}
CAUSAL = {"atten_mask": TRIANGLE, "sparse_mode": 3}


def numbers(stored):
    return load(stored, E2M1 if stored.dtype == torch.uint8 else None)


def cached_token(cache, block, slot, heads):
    return (cache[block, slot] if cache.dim() == 3 else cache[block, ..., slot, :]).reshape(heads, -1)


def span(o, field, padding, index, size, packed):
    if not (lengths := o.get(field)):
        return 0, size
    if packed:
        return list(pairwise([0, *lengths]))[index]
    length = lengths[index % len(lengths)]
    stop = size - max(int(o[padding]), 0) if padding in o else length
    return (stop - length, stop) if stop >= length else (0, 0)


def tokens_of(o, name, tensor, layout, index):
    """One sequence's keys or values, dequantised, and where they start."""
    heads, start, places = o["num_key_value_heads"], 0, []
    if "block_table" in o:
        length = o["actual_seq_lengths_kv"][index]
        places = [(o["block_table"][index, t // o["block_size"]], t % o["block_size"]) for t in range(max(length, 1))]
        x = numbers(torch.stack([cached_token(tensor, *place, heads) for place in places], 1))[:, :length]
    else:
        x = to_bnsd(numbers(tensor), layout, heads)[0 if "T" in layout else index]
        start, stop = span(o, "actual_seq_lengths_kv", "kv_padding_size", index, x.shape[1], "T" in layout)
        x = x[:, start:stop]
    if f"{name}_shared_prefix" in o:
        prefix = to_bnsd(numbers(o[f"{name}_shared_prefix"]), layout, heads)[0]
        x = torch.cat([prefix[:, : o["actual_shared_prefix_len"][0]], x], 1)

    def factor(what, default):
        if (given := o.get(f"{name}_antiquant_{what}")) is not None:
            mode = o.get(f"{name}_antiquant_mode", 0)
        elif f"antiquant_{what}" in o:
            given, mode = o[f"antiquant_{what}"][int(name == "value")], o.get("antiquant_mode", 0)
        else:
            return default
        given, tokens = given.double(), slice(start, start + x.shape[1])
        match mode:
            case 0:
                return given.reshape(heads, 1, -1) if given.numel() > 1 else given
            case 1:
                return given.flatten(0, -2)[index, tokens, None]
            case 2:
                return given[:, None, None]
            case 3:
                return given[index, :, tokens, None]
            case 4 | 5:
                return torch.stack([given[block, ..., slot] for block, slot in places], -1)[..., None]
        return 2 ** (given[0, index, :, tokens][..., torch.arange(x.shape[2]) // 32] - 127)

    return (x + factor("offset", 0)) * factor("scale", 1), start


def hidden_keys(o, index, rows, columns, decoding):
    queries, keys = rows.stop - rows.start, columns.stop - columns.start
    mask, mode = o.get("atten_mask"), o.get("sparse_mode", 0) % 10
    if mask is None:
        return None
    if mode == 9:
        if mask.dim() == 1:
            mask = mask[sum((b - a) ** 2 for a, b in pairwise([0, *o["actual_seq_lengths"][:index]])) :]
        square = mask[index] if mask.dim() == 3 else mask[: queries**2].view(queries, queries)
        return torch.cat([torch.zeros(queries, keys - queries, dtype=torch.bool), square], 1)
    if decoding:
        return mask.flatten(1)[index, columns]
    window = outside_window(mode, queries, keys, o.get("pre_tokens", 2**31), o.get("next_tokens", 2**31))
    return (
        window
        if mode > 1
        else window | (mask if mask.dim() == 2 else mask[index % len(mask)])[..., rows, columns].bool()
    )


def infer(query, key, value, **o):
    layouts = ["NTD"] if o["input_layout"] == "NSD" else o["input_layout"].split("_")
    layout, out_layout = layouts[0], layouts[-1]
    packed, heads = "T" in o["input_layout"], o["num_heads"]
    q = to_bnsd(query.double(), layout, heads)
    outs = lse = None
    for index in range(len(o["actual_seq_lengths"]) if packed else len(q)):
        batch = 0 if packed else index
        rows = slice(*span(o, "actual_seq_lengths", "query_padding_size", index, q.shape[2], packed))
        (k, start), (v, _) = tokens_of(o, "key", key, layout, index), tokens_of(o, "value", value, layout, index)
        qs, scale = q[batch, :, rows], o["scale"] * float(o.get("dequant_scale1", 1))
        if "query_rope" in o:
            rope = tokens_of(o, "rope", o["key_rope"], layout, index)[0]
            qs = torch.cat([qs, to_bnsd(o["query_rope"].double(), layout, heads)[batch, :, rows]], 2)
            if "dequant_scale_query" in o:
                qs = qs * to_bnsd(o["dequant_scale_query"][..., None], layout, heads)[batch, :, rows]
                rope = rope * o["key_antiquant_scale"]
            k = torch.cat([k, rope], 2)
        corner = (slice(0, qs.shape[1]), slice(0, k.shape[1])) if packed else (rows, slice(start, start + k.shape[1]))
        hidden = hidden_keys(o, index, *corner, q.shape[2] == 1 and not packed and o.get("sparse_mode", 0) < 3)
        bias = o["pse_shift"][index % len(o["pse_shift"])][:, corner[0], corner[1]] if "pse_shift" in o else None
        if o.get("inner_precise") == 1 and query.dtype == torch.float16 and bias is None:
            products = qs @ k.repeat_interleave(heads // len(k), 0).mT
            bias = (products.half() - products) * scale
        out, top, total = softmax_attention(qs, k, v, scale, hidden, bias, o.get("learnable_sink"))
        if "quant_scale1" in o:
            k, v = (x.repeat_interleave(heads // len(x), 0) for x in (k, v))
            weights = ((qs @ k.mT * scale - top[..., None]).exp() * o["quant_scale1"]).round()
            out = weights @ v * o["dequant_scale2"] / total[..., None]
        if outs is None:
            outs = torch.zeros(*q.shape[:3], v.shape[2]).double()
            lse = torch.full((*q.shape[:3], 1), -torch.inf)
        outs[batch, :, rows], lse[batch, :, rows, 0] = out, top + total.log()
    dtype = query.dtype if query.element_size() > 1 else o["query_rope"].dtype if "query_rope" in o else torch.float16
    if "quant_scale2" in o:
        scale, offset = (o.get(name, torch.zeros(1)).flatten() for name in ("quant_scale2", "quant_offset2"))
        outs, dtype = to_bnsd(from_bnsd(outs, "BSH") * scale + offset, "BSH", heads), o.get("out_dtype", torch.int8)
        outs = outs.round().clamp(-128, 127) if dtype == torch.int8 else outs
    lse = from_bnsd(lse, "TND" if packed else "BNSD") if o.get("softmax_lse_flag") else torch.empty(0)
    return from_bnsd(outs, out_layout).to(dtype), lse


def sample(layout="BNSD", sizes=None, tensors=None, **options):
    sizes = {"dtype": torch.float16, "width": 64} | (sizes or {})
    inputs = operands(layout.split("_")[0] if layout != "NSD" else "NTD", **sizes)
    inputs[3 - len(tensors or ()) :] = tensors or ()
    heads = {"num_heads": sizes.get("heads", 4), "num_key_value_heads": sizes.get("kv_heads", 2)}
    return Call(*inputs, **{"input_layout": layout, "scale": 0.2, **heads, **options})


def halves(*shape, count=2):
    return [torch.randn(shape).half() for _ in range(count)]


def int8s(*shape, count=2):
    return [torch.randint(-8, 8, shape, dtype=torch.int8) for _ in range(count)]


def scales(shape, mode, dtype=torch.float32, offsets=True):
    options = {}
    for name in ("key", "value"):
        options |= {f"{name}_antiquant_scale": (torch.rand(shape) / 4).to(dtype), f"{name}_antiquant_mode": mode}
        options |= {f"{name}_antiquant_offset": torch.randn(shape).to(dtype)} if offsets else {}
    return options


ONE = {"queries": 1}
LATENT = {"width": 512, "kv_heads": 1}


def prompt_samples():
    yield sample("BSND", **CAUSAL)
    yield sample("BSH", {"dtype": torch.bfloat16}, actual_seq_lengths=[3, 7], actual_seq_lengths_kv=[5], **CAUSAL)
    yield sample("BNSD_BSND", atten_mask=TRIANGLE[None].char(), sparse_mode=4, pre_tokens=2, next_tokens=1)
    yield sample("TND", {"width": 192, "value_width": 128}, **PACKED, atten_mask=TRIANGLE, sparse_mode=2)
    for shape in ((7, 9), (2, 16, 32), (1, 1, 7, 9)):
        yield sample(atten_mask=torch.rand(shape) < 0.5, pre_tokens=3, next_tokens=2)
    yield sample(atten_mask=torch.rand(2, 1, 7, 9) < 0.5, sparse_mode=1, pse_shift=torch.randn(1, 4, 7, 16).half())
    yield sample(quant_scale2=torch.tensor([20.0]))
    yield sample("BSH", quant_scale2=torch.rand(256) * 200, quant_offset2=torch.randn(256))
    factors = {"dequant_scale1": 0.02, "quant_scale1": 100.0, "dequant_scale2": 0.01}
    yield sample(
        tensors=[*int8s(2, 4, 7, 64, count=1), *int8s(2, 2, 9, 64)],
        **{n: torch.tensor([f]) for n, f in factors.items()},
    )


def incremental_samples():
    yield sample("BSH", ONE, actual_seq_lengths_kv=[0, 6])
    yield sample("BSND", ONE, atten_mask=torch.rand(2, 9) < 0.5, pse_shift=torch.randn(2, 4, 1, 9).half())
    mask = torch.rand(2, 1, 1, 9) < 0.3
    yield sample(sizes=ONE, actual_seq_lengths_kv=[4, 8], kv_padding_size=torch.tensor([2]), atten_mask=mask)
    yield sample("BSH", ONE, halves(5, 32, 128), **PAGED)
    yield sample("BNSD", ONE, halves(5, 2, 32, 64), **PAGED)
    scale, offset = halves(2, 2, 1, 64)
    yield sample("BNSD", ONE, int8s(5, 2, 32, 64), **PAGED, antiquant_scale=scale / 8, antiquant_offset=offset)


def shared_samples():
    lse = {"softmax_lse_flag": True}
    yield sample("TND", tensors=halves(5, 32, 128), actual_seq_lengths=[1, 7], **PAGED, **CAUSAL)
    yield altered(sample(), {0: strided, 1: strided, 2: strided})
    yield altered(sample(), {0: strided}).on("950")
    for layout in ("BSH_BNSD", "BSND_BNSD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "NSD"):
        yield sample(layout, **lse)
    for layout in ("NTD", "NTD_TND", "TND_NTD"):
        yield sample(layout, actual_seq_lengths=[0, 5, 7], actual_seq_lengths_kv=[1, 4, 9], **CAUSAL, **lse)
    window = {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tokens": 8, "next_tokens": 0}
    yield sample("TND", {"queries": 2}, halves(5, 2, 4, 32, 16), actual_seq_lengths=[1, 2], **PAGED, **window)
    yield sample(sizes=ONE, sparse_mode=2, pre_tokens=0, next_tokens=0)
    rope = {"query_rope": torch.randn(2, 4, 1, 64).half(), "key_rope": torch.randn(5, 1, 32, 64).half()}
    yield sample("BNSD_NBSD", LATENT | ONE, halves(5, 1, 32, 512), **rope, **PAGED, **lse)
    rope = {"query_rope": torch.randn(7, 4, 64).half(), "key_rope": torch.randn(9, 2, 64).half()}
    yield sample("TND", {"width": 128}, **rope, **PACKED, **CAUSAL)
    yield sample("TND", {"width": 128}, **rope, **PACKED, atten_mask=torch.rand(29) < 0.5, sparse_mode=9)
    rope = {"query_rope": torch.randn(2, 4, 7, 64).half(), "key_rope": torch.randn(2, 1, 9, 64).half()}
    yield sample("BNSD", LATENT, **rope, atten_mask=torch.rand(2, 7, 7) < 0.5, sparse_mode=9)
    for mode, shape in enumerate([(2, 1, 64), (1, 2, 96), (2,), (2, 2, 96), (5, 32), (5, 2, 32)]):
        factors = scales(shape, mode, torch.float16 if mode in (0, 2) else torch.float32)
        yield sample("BNSD", ONE, int8s(5, 2, 2, 32, 32), **PAGED, **factors)
    per_token = {name: x for name, x in scales((2, 9), 1).items() if name.startswith("value")}
    yield sample("BNSD", ONE, int8s(2, 2, 9, 64), **scales((2, 1, 64), 0, torch.float16) | per_token)
    yield sample(sizes={"dtype": torch.bfloat16}, tensors=int8s(2, 2, 9, 64), **scales((2, 9), 1))
    yield sample(sizes=ONE, tensors=halves(5, 32, 128), **PAGED, atten_mask=torch.rand(2, 96) < 0.5)
    nibbles = [torch.randint(-(2**31), 2**31, (2, 9, 16)).int() for _ in range(2)]
    yield sample("BSH", ONE, nibbles, **scales((1, 128), 0, torch.float16))


def samples_v1():
    yield from shared_samples()
    yield from prompt_samples()
    yield from incremental_samples()
    key_prefix, value_prefix = halves(1, 2, 5, 64)
    prefix = {"key_shared_prefix": key_prefix, "value_shared_prefix": value_prefix, "actual_shared_prefix_len": [3]}
    yield sample(**prefix, actual_seq_lengths_kv=[6, 9], **CAUSAL)
    padding = {"query_padding_size": torch.tensor([1]), "kv_padding_size": torch.tensor([-3])}
    lengths = {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [5, 9]}
    yield sample(**padding, **lengths, atten_mask=torch.rand(7, 9) < 0.3)
    yield sample("BNSD", ONE, int8s(2, 2, 9, 64), antiquant_scale=torch.rand(2, 2, 9) / 4, antiquant_mode=1)


def samples_v2():
    yield from shared_samples()
    yield sample(
        "TND", {"dtype": torch.bfloat16}, **PACKED, learnable_sink=torch.randn(4).bfloat16(), softmax_lse_flag=True
    )
    rope = {"query_rope": torch.randn(2, 1, 4, 64).bfloat16(), "key_rope": torch.randn(5, 1, 4, 32, 16).bfloat16()}
    factors = scales((1,), 0, offsets=False) | {"dequant_scale_query": torch.rand(2, 1, 4) / 8, "query_quant_mode": 3}
    tensors = [*int8s(2, 1, 4, 512, count=1), *int8s(5, 1, 16, 32, 32)]
    yield sample("BSND_NBSD", LATENT, tensors, **rope, **factors, **PAGED)
    float8 = [x.to(torch.float8_e4m3fn) for x in halves(2, 2, 9, 64)]
    yield sample("BNSD", ONE, float8, **scales((1,), 0, torch.float16, offsets=False)).on("950")
    yield sample(quant_scale2=torch.tensor([20.0]), out_dtype=torch.float8_e5m2).on("950")
    float4 = [torch.randint(256, (2, 2, 9, 32), dtype=torch.uint8) for _ in range(2)]
    exponents = {f"{n}_antiquant_scale": torch.randint(123, 127, (1, 2, 2, 9, 2)).byte() for n in ("key", "value")}
    kinds = {"key_dtype": E2M1, "value_dtype": E2M1}
    yield sample("BNSD", ONE, float4, **scales((1,), 6, offsets=False) | exponents, **kinds).on("950")


def bad_calls():
    yield sample(input_layout="SBH"), "input_layout must be BSH, BSND"
    yield sample(num_key_value_heads=3), "num_key_value_heads must divide the 4 query heads"
    yield sample(input_layout="BSH"), "query must have 3 dimensions"
    yield sample("BSH", num_heads=2**62), f"query must hold {2**62} heads"


def bad_inputs():
    yield from bad_calls()
    yield sample(sizes=ONE | {"dtype": torch.float32}), "query must be float16, bfloat16 or int8"
    yield sample(sizes=ONE, tensors=halves(2, 2, 9, 32)), "key must have the query's head size, 64"
    yield sample(sizes=ONE, tensors=int8s(2, 2, 9, 64)), "must be given when key is int8"
    yield sample(sizes=ONE, actual_seq_lengths_kv=[3, 10]), "must be at most the length of its tensor, 9"
    yield sample(sizes=ONE, atten_mask=torch.zeros(2, 1, 1, 8).bool()), "atten_mask must cover 1 queries and 9 keys"
    yield sample(sizes=ONE, pse_shift=torch.zeros(1, 1, 1, 9).half()), "pse_shift must have shape"


def bad_fused_inputs():
    yield from bad_inputs()
    yield sample(tensors=[torch.ones(2, 2, 9, 0).half()]), "value must have a head size above 0"
    caches = halves(5, 32, 128)
    yield sample(sparse_mode=3), "atten_mask must be given when sparse_mode is 3"
    yield sample(sparse_mode=5), "sparse_mode must be 0, 1, 2, 3, 4 or 9"
    yield sample(sizes=ONE, atten_mask=TRIANGLE, sparse_mode=4), "must be TND for sparse_mode 4 to apply"
    yield sample("TND"), "must be given in a T layout"
    yield sample("TND", {"width": 80}, **PACKED), r"head sizes must be 64, .*, but got \(80, 80\)"
    yield sample("TND", {"queries": 8}, **PACKED), r"queryT\(8\) must be equal to the last element of actual\w+\(7\)"
    yield sample("BSH", tensors=caches, **PAGED), "block_size must be a multiple of 128"
    yield sample("BSH", ONE, caches, **PAGED | {"block_size": 16}), "when block_size is 16"
    yield (
        sample("BSH", ONE, caches, **PAGED | {"actual_seq_lengths_kv": [65]}).needs_values(),
        "must name blocks from 0 to 4, but got -1",
    )
    yield sample("BSH", ONE, caches, **PAGED | {"actual_seq_lengths_kv": [1, 97]}), r"at least shape \[2, 4\]"
    yield sample(query_rope=torch.ones(2, 4, 7, 64).half()), "query_rope and key_rope must come together"
    yield (
        sample("BNSD", ONE, int8s(2, 2, 9, 64), **scales((3,), 0, torch.float16)),
        "must hold 1 number, or 2 heads by 64 channels",
    )
    yield sample("BNSD", ONE, int8s(2, 2, 9, 64), **scales((2, 8), 1)), "must cover every key"
    yield sample(input_layout="BSH"), "^query's dim should be consistent with that of Layout"
    yield altered(sample(), {2: strided}).on("950"), "value must be contiguous on Ascend950"
    yield sample(sizes=ONE, tensors=caches, **PAGED, atten_mask=torch.zeros(2, 70).bool()), "cover whole blocks, 96"
    yield (
        sample(atten_mask=torch.zeros(2, 7, 7).bool(), sparse_mode=9),
        "query_rope must be given when sparse_mode is 9",
    )
    yield sample("NTD", {"width": 192}, **PACKED), "value must not have a head size of 192 in NTD"
    yield sample(sizes=ONE | {"width": 24}, pse_shift=torch.zeros(1, 4, 1, 9).half()), "a multiple of 16"
    yield sample("BSH_NBSD", {"queries": 17}), "at most 16 tokens in each sequence for an NBSD output"
    yield from bad_scales()
    yield from bad_latents()
    yield from bad_output_scales()


def bad_scales():
    codes, per_channel = int8s(2, 2, 9, 64), scales((2, 1, 64), 0, torch.float16)
    yield sample("BNSD", ONE, codes, **scales((2, 2, 0), 1)), "scale(_key)? must not be empty"
    yield sample("BNSD", ONE, codes, **scales((2, 1, 64), 0)), "must have dtype float16"
    yield sample("BNSD", ONE, codes, **scales((2, 9), 1, torch.float16)), "must have dtype float32"
    yield sample("BNSD", ONE, codes, **per_channel | {"key_antiquant_offset": None}), "must come together"
    per_head = {name: x for name, x in scales((2,), 2, torch.float16).items() if name.startswith("value")}
    yield sample("BNSD", ONE, codes, **per_channel | per_head), "must be equal, or 0 and 1 for one query"
    yield sample(tensors=codes, **scales((2,), 2, torch.float16)), "must be 0 or 1 for several queries"
    yield sample("TND", tensors=int8s(9, 2, 64), **PACKED, **per_channel), "key must not be quantised in a T layout"
    paged = PAGED | {"block_size": 128}
    yield sample(tensors=int8s(5, 2, 128, 64), **paged, **per_channel), "must have the 5-D NZ shape"
    nibbles = [x.int() for x in int8s(5, 2, 32, 8)]
    yield sample("BNSD", ONE, nibbles, **PAGED, **per_channel), "block_table must be None with an int4 key"
    nibbles = [x.int() for x in int8s(2, 2, 9, 8)]
    for factors in (scales((2,), 2, torch.float16), scales((1,), 0, torch.float16)):
        yield sample("BNSD", ONE, nibbles, **factors), "an int4 key must have a scale for each channel or token"
    mixed = per_channel | {name: x for name, x in scales((2, 9), 1).items() if name.startswith("value")}
    yield sample("BNSD", ONE | {"dtype": torch.bfloat16}, codes, **mixed), "query must be float16 when"
    narrow, nibbles = ONE | {"width": 32}, [x.int() for x in int8s(2, 2, 9, 4)]
    yield sample("BNSD", narrow, nibbles, **scales((2, 9), 1)), "must have a head size that is a multiple of 64"


def bad_latents():
    rope = {"query_rope": torch.randn(2, 4, 7, 64).half(), "key_rope": torch.randn(2, 1, 9, 64).half()}
    yield sample("BNSD_BSND", LATENT, **rope), "input_layout must be .* with query_rope and a head size of 512"
    yield sample("BNSD", LATENT, **{n: x.bfloat16() for n, x in rope.items()}), "query_rope must have dtype float16"
    factors = scales((1,), 0, torch.float16)
    yield sample("BNSD", LATENT, int8s(2, 1, 9, 512), **rope, **factors), "key must not be quantised with query_rope"


def bad_output_scales():
    one = {"quant_scale2": torch.ones(1)}
    yield sample(quant_scale2=torch.ones(256), softmax_lse_flag=True), "must be False with a quant_scale.* for each"
    yield sample(sizes={"width": 48}, quant_scale2=torch.ones(192)), "must have a head size that is a multiple of 32"
    yield sample(**one, quant_offset2=torch.ones(1).bfloat16()), "must have dtype float32"
    yield sample(sizes={"dtype": torch.bfloat16}, quant_scale2=torch.ones(1).half()), "dtype float32 or bfloat16"
    yield sample(**one, atten_mask=TRIANGLE, sparse_mode=4, next_tokens=-1), "must not be negative in a band"
    yield sample(sizes={"queries": 10}, **one, quant_offset2=torch.ones(1), **CAUSAL), "every query must see a key"


def bad_v1_inputs():
    yield from bad_fused_inputs()
    codes, whole = int8s(2, 2, 9, 64), int8s(2, 4, 7, 64, count=1) + int8s(2, 2, 9, 64)
    yield sample("BNSD", ONE, codes, antiquant_scale=torch.ones(2, 2, 0), antiquant_mode=1), "scale must not be empty"
    yield sample("BNSD", ONE, codes, antiquant_scale=torch.ones(2)), "antiquant_scale must have dtype float16"
    yield sample(antiquant_offset=torch.ones(2).half()), "antiquant_offset must be None without antiquant_scale"
    factors = dict.fromkeys(("dequant_scale1", "quant_scale1", "dequant_scale2"), torch.ones(1))
    yield sample("BNSD_NBSD", tensors=whole, **factors), "input_layout must be .* with an int8 query"
    yield sample(tensors=whole, **factors | {"quant_scale1": torch.ones(1).half()}), "must have dtype float32"
    padded = {"actual_seq_lengths_kv": [9], "kv_padding_size": torch.tensor([1])}
    yield sample(**padded).needs_values(), "must fit in the 8 tokens before the padding"
    yield sample(**padded | {"kv_padding_size": torch.tensor([0]).int()}), "kv_padding_size must have dtype int64"
    yield sample(**padded, quant_scale2=torch.ones(256)), "kv_padding_size must be None with a quant_scale2 for each"


def bad_v2_inputs():
    yield from bad_fused_inputs()
    yield sample("TND", **PACKED, learnable_sink=torch.ones(4)), "learnable_sink must have dtype bfloat16 or float16"
    for sizes in ({"queries": 16}, {"queries": 17, "dtype": torch.bfloat16}):
        yield sample("BNSD", sizes, int8s(2, 2, 9, 64), **scales((2, 9), 1)), "must be bfloat16, with at most 16 tokens"


def bad_prompts():
    yield from bad_inputs()
    yield sample().on("950"), "no longer supported on Ascend950"
    yield sample().on("310P"), "num_key_value_heads must be 0 or 4 on Ascend310P"
    for name, option in {"pre_tokens": 3, "next_tokens": 3, "sparse_mode": 1, "actual_seq_lengths": [3]}.items():
        yield sample(sizes={"kv_heads": 4}, **{name: option}).on("310P"), f"{name} must be .* on Ascend310P"


def renamed(options, names):
    return {names.get(name, name): value for name, value in options.items()}


def record_as(name, names, samples, oracle, bad_inputs, adapt=lambda call: None):
    def rename(call):
        adapt(call)
        call.kwargs = renamed(call.kwargs, names)
        return call

    record(
        f"npu::{name}",
        samples=lambda: map(rename, samples()),
        oracle=lambda *args, **options: oracle(*args, **renamed(options, {new: old for old, new in names.items()})),
        bad_inputs=lambda: [(rename(call), pattern) for call, pattern in bad_inputs()],
    )


def infer_into(*args, out, **options):
    results = infer(*args, **options)
    out[0].copy_(results[0])
    return out[0], out[1].copy_(results[1]) if options.get("softmax_lse_flag") else out[1]


def out_samples():
    yield sample("TND", **PACKED, out=[torch.ones(7, 4, 64).half(), torch.ones(1).half()])
    yield sample("BSND", softmax_lse_flag=True, out=[torch.ones(2, 7, 4, 64).half(), torch.ones(2, 4, 7, 1)])


def bad_outs():
    yield sample(out=[torch.ones(1)]), "out must be a list of 2 tensors"
    yield sample(out=[torch.ones(1), torch.ones(1)]), r"out\[0\] must have shape \[2, 4, 7, 64\]"


def only_shapes(call):
    call.args = call.args[::2]
    del call.kwargs["scale"]


for version, names, samples, bad in (
    ("", {}, samples_v1, bad_v1_inputs),
    ("_v2", V2_NAMES, samples_v2, bad_v2_inputs),
):
    op = f"npu_fused_infer_attention_score{version}"
    record_as(op, names, samples, infer, bad)
    record_as(f"{op}.out", names, out_samples, infer_into, bad_outs)
    record_as(f"_{op}_get_max_workspace", names, lambda: [sample()], lambda q, *a, **o: q.new_empty(0), bad_calls)
    record_as(
        f"_{op}_infer_output",
        names,
        lambda: [sample("BSH_NBSD", {"value_width": 32}, softmax_lse_flag=True)],
        lambda *args, **options: (torch.zeros(4, 2, 7, 32).half(), torch.zeros(2, 4, 7, 1)),
        bad_calls,
        only_shapes,
    )

record_as(
    "npu_prompt_flash_attention",
    PROMPT_NAMES,
    lambda: [
        *prompt_samples(),
        sample(atten_mask=TRIANGLE, sparse_mode=12),
        sample(atten_mask=torch.eye(7, 9).bool()),
        sample(sizes={"kv_heads": 4}).on("310P"),
    ],
    lambda *args, **options: infer(
        *args, inner_precise=options.get("sparse_mode", 0) < 10, **{"next_tokens": 0} | options
    )[0],
    bad_prompts,
)
record_as(
    "npu_incre_flash_attention",
    INCREMENTAL_NAMES,
    incremental_samples,
    lambda *args, **options: infer(*args, **options)[0],
    lambda: [*bad_inputs(), (sample(), "query must have one token in each sequence")],
)


def attention_update(lse, local_out, update_type):
    weights = [part.double().exp() for part in lse]
    out = sum(weight[:, None] * part for weight, part in zip(weights, local_out, strict=True)) / sum(weights)[:, None]
    return out.nan_to_num().to(local_out[0].dtype), sum(weights).log().float() if update_type else None


def update_samples():
    yield Call(list(torch.randn(3, 6) * 50), list(torch.randn(3, 6, 16)), 1)
    yield Call([torch.tensor([-torch.inf, 1]), torch.full((2,), -torch.inf)], halves(2, 8), 1)
    yield Call([torch.randn(4)], [torch.randn(4, 8).bfloat16()], 0)


record(
    "npu::npu_attention_update",
    samples=update_samples,
    oracle=attention_update,
    bad_inputs=lambda: [
        (Call([torch.ones(4)], halves(4, 8), 0), "lse and local_out must have one length"),
        (Call([torch.ones(4, 1)], [torch.ones(4, 8)], 0), r"lse must have shape \[4\]"),
        (Call([torch.ones(4)], [torch.ones(4, 12)], 0), "multiple of 8"),
    ],
)
