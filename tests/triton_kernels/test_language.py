"""Kernels give the values that PyTorch gives on the CPU."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
libdevice, extension = tl.extra.cann.libdevice, tl.extra.cann.extension

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
SCALE = tl.constexpr(3)


def run(kernel, *inputs, like, grid=(1,), **constants):
    out = torch.zeros_like(like).npu()
    kernel[grid](out, *(x.npu() if isinstance(x, torch.Tensor) else x for x in inputs), **constants)
    return out.cpu()


def check(kernel, *inputs, expected, exact=True, **options):
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close(run(kernel, *inputs, like=expected, **options), expected, equal_nan=True, **tolerance)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def apply_one(out, x, F: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, F(tl.load(x + at)))


@triton.jit
def apply_two(out, x, y, F: tl.constexpr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + at, F(tl.load(x + at), tl.load(y + at)))


@triton.jit
def scaled_sum(out, x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, SCALE * tl.load(x + at, at < n) + tl.load(y + at, mask=at < n, care_padding=False), at < n)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.uint8, torch.int64])
def test_each_step_rounds_to_the_dtype_in_blocks_of_any_length(dtype):
    x, y = (randn(2, 50).abs() * 9).to(dtype)
    check(scaled_sum, x, y, 50, expected=3 * x + y, grid=(8,), BLOCK=7)


@pytest.mark.parametrize("source", [*FLOATS, torch.int32, torch.bool, torch.float8_e4m3fn])
@pytest.mark.parametrize("target", [*FLOATS, torch.int64, torch.int8, torch.float8_e5m2])
def test_a_store_converts_as_torch_does(source, target):
    @triton.jit
    def same(x):
        return x.to(tl.float32)

    x = torch.cat([randn(60) * 20, torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 0.0])]).to(source)
    got = run(apply_one, x, like=torch.zeros(63).to(target), F=same, N=63)
    assert torch.equal(got.float(), x.float().to(target).float())


@triton.jit
def truncated(x):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@triton.jit
def saturated(x):
    return x.to(tl.int8, overflow_mode="saturate")


@triton.jit
def top_bits(x):
    return (x.to(tl.uint32, bitcast=True) >> 28).to(tl.int32) + (x >> 31)


def test_casts_take_their_options():
    x = randn(40)
    check(apply_one, x, expected=(x.view(torch.int32) & -65536).view(torch.float32), F=truncated, N=40)
    for wide in (torch.tensor([300.0, -300.0, 5.7]), torch.tensor([300, -300, 5])):
        check(apply_one, wide, expected=torch.tensor([127, -128, 5]), F=saturated, N=3)
    check(apply_one, torch.tensor([-1, 2**30]).int(), expected=torch.tensor([14, 4]), F=top_bits, N=2)


@triton.jit
def quotient(x, y):
    return x // y


@triton.jit
def remainder(x, y):
    return x % y


@triton.jit
def total(x, y):
    return (x[None, :] + y[None, :]).reshape(3)


def test_integers_divide_toward_zero_and_never_trap():
    x, y = torch.tensor([[7, -7, 7, -7, -(2**31), 1], [2, 2, -2, -2, -1, 0]]).int()
    assert run(apply_two, x, y, like=x, F=quotient, N=6)[:4].tolist() == [3, -3, -3, 3]
    assert run(apply_two, x, y, like=x, F=remainder, N=6)[:4].tolist() == [1, -1, 1, -1]


def test_loaded_bools_add_as_bytes():
    x, y = torch.tensor([[True, True, False], [True, False, False]])
    check(apply_two, x, y, expected=torch.tensor([2, 1, 0]), F=total, N=3)


def test_maximum_passes_over_nan():
    x, y = torch.tensor([[torch.nan, 1, 5], [2, torch.nan, 3]])
    check(apply_two, x, y, expected=torch.fmax(x, y), F=tl.maximum, N=3)


NAMED_AS_IN_TORCH = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfinv exp exp2 expm1 floor isinf isnan lgamma log log10
    log1p log2 reciprocal relu rsqrt signbit sin sinh sqrt tan tanh trunc
"""
UNARY = {
    **{name: getattr(torch, name) for name in NAMED_AS_IN_TORCH.split()},
    "cyl_bessel_i0": torch.i0,
    "gamma": lambda x: torch.tensor([-3.5449077, 3.6256099, 1.7724539, 0.8862269, 1.3293404, 2.3632718]),
    "ilogb": lambda x: x.abs().log2().floor(),
    "isfinited": torch.isfinite,
    "nearbyint": torch.round,
    "round": lambda x: torch.tensor([-1.0, 0, 1, 2, 3, -2]),
}


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_libdevice(name, dtype):
    x = torch.tensor([-0.5, 0.25, 0.5, 1.5, 2.5, -1.5])
    check(apply_one, x.to(dtype), expected=UNARY[name](x).to(dtype), exact=False, F=getattr(libdevice, name), N=6)


@pytest.mark.parametrize("name", ["atan2", "copysign", "fmod", "hypot", "nextafter", "pow"])
def test_libdevice_of_two(name):
    x, y = randn(2, 9)
    check(apply_two, x, y, expected=getattr(torch, name)(x, y), exact=False, F=getattr(libdevice, name), N=9)


@triton.jit
def along(out, x, F: tl.constexpr, AXIS: tl.constexpr):
    result = F(tl.load(x + tl.arange(0, 3)[:, None] * 300 + tl.arange(0, 300)[None, :]), AXIS)
    tl.store(out + tl.arange(0, result.numel), tl.ravel(result))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (tl.sum, torch.sum),
        (tl.max, torch.amax),
        (tl.min, torch.amin),
        (tl.argmax, torch.argmax),
        (tl.argmin, torch.argmin),
        (tl.cumsum, torch.cumsum),
        (tl.flip, lambda x, axis: x.flip(axis)),
    ],
    ids=["sum", "max", "min", "argmax", "argmin", "cumsum", "flip"],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_reductions_work_in_float32(function, oracle, axis, dtype):
    x = (randn(3, 300) + 2).to(dtype)
    check(along, x, expected=oracle(x, axis).flatten(), exact=False, F=function, AXIS=axis)


def test_sort_takes_any_length():
    x = randn(3, 300)
    check(along, x, expected=x.sort().values.flatten(), F=tl.sort, AXIS=1)


@triton.jit
def then(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@triton.jit
def larger_by_branch(a, b):
    if a > b:
        return a
    return b


@triton.jit
def recurrence(out, a, b, REVERSE: tl.constexpr):
    at = tl.arange(0, 11)
    pair = tl.load(a + at), tl.load(b + at)
    tl.store(out + at, tl.associative_scan(pair, 0, then, reverse=REVERSE)[1])
    tl.store(out + 11, tl.reduce(pair, 0, then)[1])
    tl.store(out + 12, tl.reduce(pair[0], 0, larger_by_branch))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_users_combining_function_keeps_its_order(reverse):
    a, b = randn(2, 11)

    def states(order):
        result, state = torch.zeros(11), 0
        for i in order:
            result[i] = state = state * a[i] + b[i]
        return result

    expected = torch.cat([states(range(11)[:: -1 if reverse else 1]), states(range(11))[-1:], a.max()[None]])
    check(recurrence, a, b, expected=expected, exact=False, REVERSE=reverse)


@triton.jit
def matmul(out, a, b, M, N, K, ACC: tl.constexpr):
    row = tl.program_id(0) * 6
    a_block = tl.make_block_ptr(a, (M, K), (K, 1), (row, 0), (6, 5), (1, 0))
    b_blocks = tl.make_tensor_descriptor(b, [N, K], [K, 1], [16, 5])
    acc = tl.zeros([6, 16], ACC)
    for k in range(0, K, 5):
        acc = tl.dot(tl.load(a_block, boundary_check=(0, 1)), b_blocks.load([0, k]).T, acc)
        a_block = tl.advance(a_block, (0, 5))
    out_block = tl.make_block_ptr(out, (M, N), (N, 1), (row, 0), (6, 16), (1, 0))
    tl.store(out_block, acc.to(out.dtype.element_ty), boundary_check=(0, 1))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
def test_dot_through_block_pointers_and_descriptors(dtype):
    a, b = (randn(10, 13) * 30).round().to(dtype), (randn(9, 13) * 30).round().to(dtype)
    accumulator = tl.float32 if dtype.is_floating_point else tl.int32
    check(matmul, a, b, 10, 9, 13, expected=a.float() @ b.float().T, grid=(2,), ACC=accumulator)


@triton.jit
def shifted(out, x, PADDING: tl.constexpr, DIM: tl.constexpr = 0):
    block = tl.make_block_ptr(x, [3], [1], [0], [4], [0]).advance([-1])
    tl.store(out + tl.arange(0, 4), tl.load(block, boundary_check=(DIM,), padding_option=PADDING))


def test_a_block_pointer_pads_as_told():
    check(shifted, torch.tensor([1.0, 2, 3]), expected=torch.tensor([torch.nan, 1, 2, 3]), PADDING="nan")
    check(shifted, torch.tensor([True, False, True]), expected=torch.tensor([0, 1, 0, 1]).bool(), PADDING="zero")
    with pytest.raises(RuntimeError, match="'nan' is not supported for int64"):
        run(shifted, torch.arange(3), like=torch.arange(4), PADDING="nan")
    with pytest.raises(RuntimeError, match="dimensions below 1"):
        run(shifted, torch.arange(3), like=torch.arange(4), PADDING="", DIM=1)


@triton.jit
def pair_at(x, AS_BLOCK: tl.constexpr):
    return tl.make_block_ptr(x, [2], [1], [0], [2], [0]) if AS_BLOCK else x + tl.arange(0, 2)


@pytest.mark.parametrize("as_block", [False, True])
def test_cache_hints_come_by_position_or_by_their_own_names(as_block):
    @triton.jit
    def hinted(out, x, AS_BLOCK: tl.constexpr):
        by_position = tl.load(pair_at(x, AS_BLOCK), None, None, (), "", ".cg", "evict_last", True)
        by_name = tl.load(pair_at(x, AS_BLOCK), eviction_policy="evict_first", volatile=True)
        tl.store(pair_at(out, AS_BLOCK), by_position, None, (), ".wb", "evict_last")
        pair_at(out + 2, AS_BLOCK).store(by_name, None, cache_modifier=".cs")

    @triton.jit
    def misspelt_load(out, AS_BLOCK: tl.constexpr):
        tl.load(pair_at(out, AS_BLOCK), boundry_check=(0,))

    @triton.jit
    def misspelt_store(out, AS_BLOCK: tl.constexpr):
        tl.store(pair_at(out, AS_BLOCK), 1.0, boundry_check=(0,))

    x = randn(2)
    check(hinted, x, expected=x.repeat(2), AS_BLOCK=as_block)
    for kernel in (misspelt_load, misspelt_store):
        with pytest.raises(RuntimeError, match="unexpected keyword argument 'boundry_check'"):
            run(kernel, like=x, AS_BLOCK=as_block)


@pytest.mark.parametrize(
    ("block_shape", "text"),
    [((), "at least one dimension"), ((0,), "must be positive"), ((2**21,), "exceeds"), ((1, 1), "one length")],
)
def test_a_block_pointer_needs_a_block_that_can_exist(block_shape, text):
    @triton.jit
    def point(out, SHAPE: tl.constexpr):
        tl.make_block_ptr(out, [2], [1], [0], SHAPE, [0])

    with pytest.raises(RuntimeError, match=text):
        run(point, like=randn(2), SHAPE=block_shape)


@triton.jit
def swap_columns(out, x, first):
    at = tl.arange(0, 3)[:, None] * 6 + tl.arange(0, 6)
    block = tl.load(x + at)
    odd = extension.extract_slice(block, (0, first), (3, 3), (1, 2))
    extension.compile_hint(odd, "bitwise_mask")
    tl.store(out + at, tl.insert_slice(block, odd + block.get_element((2, first)), (0, 0), (3, 3), (1, 1)))


def test_slices():
    x = randn(3, 6)
    check(swap_columns, x, 1, expected=torch.cat([x[:, 1::2] + x[2, 1], x[:, 3:]], 1))
    with pytest.raises(RuntimeError, match="extract_slice reaches elements 2 to 6 of a dimension that has 6"):
        run(swap_columns, x, 2, like=x)


@triton.jit
def control_flow(out, n, absent, HALF: tl.constexpr = 4):
    at = tl.arange(0, 2 * HALF)
    count, step = 0, -7
    for i in extension.parallel(n, 0, -1, bind_sub_block=True):
        count += i.to(tl.int64).to(tl.int32)
    while count > 4 and not count == 7:  # noqa: SIM201
        count -= 1
    if absent is not None and tl.load(absent) > 0:
        return
    for j in tl.static_range(2):
        tl.store(out + j * 8 + at, tl.where(at > 1 and at < 4 or at == 7, count, min(step // 2, n)))  # noqa: RUF021


def test_control_flow_means_what_it_does_when_compiled():
    """A named number is a tensor, so it divides toward zero, and `and` works on each lane."""
    check(control_flow, 4, None, expected=torch.tensor([-3, -3, 7, 7, -3, -3, -3, 7] * 2))


@triton.jit
def shuffle(out, x):
    at = tl.arange(0, 6)
    even, odd = tl.split(tl.load(x + at).reshape(3, 2))
    tl.store(out + at, tl.gather(tl.interleave(odd, even), 5 - at, 0))
    tl.store(out + 6 + tl.arange(0, 4), tl.histogram(at // 2, 4))


def test_shuffles():
    check(shuffle, torch.arange(6.0), expected=torch.tensor([4.0, 5, 2, 3, 0, 1, 2, 2, 2, 0]))


def test_random_numbers_are_philox():
    @triton.jit
    def words(out):
        a, b, c, d = tl.randint4x(0, tl.arange(0, 1))
        tl.store(out + tl.arange(0, 4), tl.interleave(tl.interleave(a, c), tl.interleave(b, d)).to(tl.uint32))

    # The known answer of Philox4x32-10 for a zero key and counter.
    check(words, expected=torch.tensor([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]))


@triton.jit
def tally(out, bins, values):
    at = tl.arange(0, 6)
    where, value = tl.load(bins + at), tl.load(values + at)
    tl.store(out + 6 + at, tl.atomic_add(out + where, value, mask=at < 5))
    tl.atomic_min(out + 3 + where, -value)
    tl.atomic_cas(out + 2, 0, 9)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
def test_atomics_on_one_address_take_turns(dtype):
    expected = torch.tensor([8, 7, 9, -4, -5, -6, 0, 0, 1, 4, 2, 0]).to(dtype)
    check(tally, torch.tensor([0, 1, 0, 0, 1, 2]), torch.arange(1, 7).to(dtype), expected=expected)
