"""The card's dtype habits: half precision rounds once, int32 indexes, and float dtypes mix."""

import pytest
import torch
import torch.nn.functional as F

from tests.aten.databases import gradients
from tests.tensors import HALVES
from torch_npu._aten import cast_tables
from torch_npu._aten.overloads import overloads_of
from torch_npu._card import runtime

IMAGE, VOLUME = (2, 3, 9, 9), (2, 3, 6, 6, 6)


def labels(x, *shape):
    return (torch.arange(torch.Size(shape).numel()) % 3).view(shape).to(x.device)


def resize(mode, size, **options):
    return lambda x: F.interpolate(x, size, mode=mode, **options)


# Each function, then the shapes of its arguments. Gradients are exact too, as they use no rounded result.
EXACT_BOTH_WAYS = {
    "adaptive_avg_pool3d": (lambda x: F.adaptive_avg_pool3d(x, 4), VOLUME),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 4), IMAGE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 1), IMAGE),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 3, 1), VOLUME),
    "bicubic": (resize("bicubic", 14), IMAGE),
    "bicubic_antialiased": (resize("bicubic", 4, antialias=True), IMAGE),
    "bilinear_antialiased": (resize("bilinear", 4, antialias=True), IMAGE),
    "embedding": (lambda w: F.embedding(labels(w, 900), w, padding_idx=1), (5, 8)),
    "embedding_by_frequency": (lambda w: F.embedding(labels(w, 9, 9), w, scale_grad_by_freq=True), (5, 8)),
    "grid_sample": (lambda x, grid: F.grid_sample(x, grid, align_corners=False), IMAGE, (2, 5, 5, 2)),
    "inverse": (torch.inverse, (4, 4)),
    "kl_div": (lambda x, y: F.kl_div(x, y, reduction="none"), (50,), (50,)),
    "linear_1d": (resize("linear", 20), (2, 3, 9)),
    "mse_loss": (F.mse_loss, (300,), (300,)),
    "reflection_pad": (lambda x: F.pad(x, (4,) * 6, "reflect"), VOLUME),
    "replication_pad": (lambda x: F.pad(x, (7,) * 4, "replicate"), IMAGE),
    "trilinear": (resize("trilinear", 9), VOLUME),
}
EXACT_FORWARD = {
    "addbmm": (torch.addbmm, (5, 6), (9, 5, 7), (9, 7, 6)),
    "addmv": (lambda *args: torch.addmv(*args, alpha=0.3, beta=0.7), (40,), (40, 9), (9,)),
    "addr": (torch.addr, (9, 9), (9,), (9,)),
    "affine_grid": (lambda theta: F.affine_grid(theta, IMAGE, False), (2, 2, 3)),
    "binary_cross_entropy": (F.binary_cross_entropy, (99,), (99,)),
    "binary_cross_entropy_with_logits": (F.binary_cross_entropy_with_logits, (99,), (99,)),
    "cdist": (torch.cdist, (9, 5), (7, 5)),
    "cross": (torch.linalg.cross, (30, 3), (30, 3)),
    "foreach_add": (lambda x: torch._foreach_add([x], 0.1)[0], (99,)),
    "linspace": (lambda x: torch.linspace(0, 7, 999, dtype=x.dtype, device=x.device), (1,)),
    "log_softmax": (lambda x: x.log_softmax(1), (9, 99)),
    "logit": (torch.logit, (99,)),
    "logit_in_place": (lambda x: x.clone().logit_(), (99,)),
    "logit_out": (lambda x: torch.logit(x.detach(), out=x.new_empty(0)), (99,)),
    "logsumexp": (lambda x: x.logsumexp(1), (30, 9)),
    "nll_loss": (lambda x: F.nll_loss(x, labels(x, 3000)), (3000, 4)),
    "pdist": (torch.pdist, (9, 5)),
    "prod": (lambda x: x.prod(1), (50, 4)),
    "prod_with_dtype": (lambda x: x.prod(1, dtype=x.dtype), (50, 4)),
    "soft_margin_loss": (lambda x, y: F.soft_margin_loss(x, y.detach()), (99,), (99,)),
    "xlogy": (torch.xlogy, (99,), (99,)),
}


def on_npu_and_in_float32(function, shapes, dtype):
    values = [(torch.rand(shape) * 0.9 + 0.05).to(dtype) for shape in shapes]
    for args in ([x.npu() for x in values], [x.float() for x in values]):
        yield function(*(x.requires_grad_() for x in args)), args


def assert_rounded_once(actual, wide, dtype):
    torch.testing.assert_close(actual.cpu(), wide.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", EXACT_BOTH_WAYS | EXACT_FORWARD)
def test_half_precision_rounds_once(name, dtype):
    function, *shapes = (EXACT_BOTH_WAYS | EXACT_FORWARD)[name]
    ours, wide = on_npu_and_in_float32(function, shapes, dtype)
    assert_rounded_once(ours[0], wide[0], dtype)
    if name in EXACT_BOTH_WAYS:
        for actual, expected in zip(gradients(*ours), gradients(*wide), strict=True):
            assert_rounded_once(actual, expected, dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("counts", [4096, [4096], [4096, 0, 3]])
def test_the_gradient_of_repeats_counts_them_all(counts, dim, dtype):
    """Added one by one, ones stop at 256 in bfloat16 and at 2048 in float16."""
    x, counts = torch.randn({None: (3,), 0: (3, 2), 1: (2, 3, 2)}[dim]).to(dtype), torch.tensor(counts)
    ours = x.npu().requires_grad_()
    repeated = ours.repeat_interleave(counts.npu(), dim)
    repeated.sum().backward()
    assert_rounded_once(repeated, x.repeat_interleave(counts, dim), dtype)
    assert ours.grad.movedim(dim or 0, -1).cpu().eq(counts).all()


NORMS = {
    "layer": (lambda x, weight, bias: F.layer_norm(x, (8,), weight, bias), (3000, 8), (8,), (8,)),
    "layer_without_parameters": (lambda x: F.layer_norm(x, (8,)), (30, 8)),
    "batch": (lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, True), (40, 3, 9, 9), (3,), (3,)),
    "batch_without_parameters": (lambda x: F.batch_norm(x, None, None, training=True), IMAGE),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", NORMS)
def test_norms_keep_their_statistics_and_sums_wide(name, dtype):
    function, *shapes = NORMS[name]
    ours, wide = on_npu_and_in_float32(function, shapes, dtype)
    for actual, expected in zip((ours[0], *gradients(*ours)), (wide[0], *gradients(*wide)), strict=True):
        assert actual.dtype is dtype
        torch.testing.assert_close(actual.cpu().float(), expected, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-4)


def test_half_batch_norm_updates_its_running_statistics():
    x, norm, wide = torch.randn(IMAGE).half() + 3, torch.nn.BatchNorm2d(3).half().npu(), torch.nn.BatchNorm2d(3)
    norm(x.npu())
    wide(x.float())
    assert_rounded_once(norm.running_mean, wide.running_mean, torch.half)
    assert_rounded_once(norm.running_var, wide.running_var, torch.half)


@pytest.mark.parametrize("op", [torch._softmax, torch._log_softmax])
def test_softmax_half_to_float(op):
    x = torch.randn(4, 9).half()
    ours, wide = x.npu().requires_grad_(), x.float().requires_grad_()
    results = op(ours, 1, True), op(wide, 1, False)
    assert_rounded_once(*results, torch.float32)
    assert_rounded_once(*gradients(results[0], ours), *gradients(results[1], wide), torch.half)


WITH_INDICES = {
    "cross_entropy": lambda x, index: F.cross_entropy(x, index),
    "index_copy": lambda x, index: x.index_copy(0, index, x * 2),
    "index_fill": lambda x, index: x.index_fill(0, index[:2], 5),
    "max_unpool": lambda x, index: F.max_unpool2d(x[None, :2, :2], index.view(1, 2, 2), 2),
    "multilabel_margin_loss": lambda x, index: F.multilabel_margin_loss(x, index.expand(4, 4) - 1),
    "nll_loss2d": lambda x, index: F.nll_loss(x.view(1, 4, 2, 2), index.view(1, 2, 2)),
    "one_hot": lambda x, index: F.one_hot(index) * x,
    "put_": lambda x, index: x.clone().put_(index, x[1]),
    "take": lambda x, index: x.take(index),
}


@pytest.mark.parametrize("name", WITH_INDICES)
def test_int32_serves_as_an_index(name):
    x, index = torch.randn(4, 4, requires_grad=True), torch.tensor([2, 3, 0, 1])
    ours = x.detach().npu().requires_grad_()
    actual, expected = WITH_INDICES[name](ours, index.int().npu()), WITH_INDICES[name](x, index)
    torch.testing.assert_close(
        [actual, gradients(actual, ours)], [expected, gradients(expected, x)], check_device=False
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integer_inputs_keep_their_dtype(dtype):
    x = torch.tensor([2, 0, 2], dtype=dtype, device="npu")
    rows, counts = F.one_hot(x), torch.histc(x, 4, 0, 3)
    assert (rows.dtype, rows.tolist()) == (dtype, [[0, 0, 1], [1, 0, 0], [0, 0, 1]])
    assert (counts.dtype, counts.tolist()) == (dtype, [1, 0, 2, 0])
    assert x.bool().abs().tolist() == [True, False, True]


def test_hardsigmoid_of_int32():
    assert F.hardsigmoid(torch.tensor([-4, 2, 3], dtype=torch.int32).npu()).tolist() == [0, 0, 1]


def test_foreach_add_agrees_with_add_in_float16():
    """So an optimizer takes the same steps with `foreach` as without."""
    x, y = torch.randn(2, 15).half().npu()
    assert torch.equal(*torch._foreach_add([x], [y], alpha=-0.7), x.add(y, alpha=-0.7))


def test_foreach_add_keeps_all_of_alpha_in_bfloat16():
    values = torch.randn(2, 99).bfloat16()
    # Every product with this alpha is exact in float32, and bfloat16 would round it to 1.
    alpha, (x, y), (first, second) = 1 + 2**-9, values.float(), ([row] for row in values.npu())
    assert_rounded_once(*torch._foreach_add(first, second, alpha=alpha), x + y * alpha, torch.bfloat16)
    torch._foreach_add_(first, second, alpha=alpha)
    assert_rounded_once(*first, x + y * alpha, torch.bfloat16)
    assert not torch.equal(first[0].cpu(), values.sum(0))


@pytest.mark.parametrize("dtype", HALVES)
def test_foreach_rounds_float16_at_each_step_and_bfloat16_once(dtype):
    values = torch.randn(3, 99).to(dtype)
    x, y, z = values.float() if dtype is torch.bfloat16 else values
    first, second, third = ([row] for row in values.npu())
    assert_rounded_once(*torch._foreach_sub(first, second, alpha=5), x - y * 5, dtype)
    assert_rounded_once(*torch._foreach_addcdiv(first, second, third, torch.tensor([3.0])), x + y / z * 3, dtype)
    torch._foreach_addcmul_(first, second, third, 0.3)
    assert_rounded_once(*first, x + y * z * 0.3, dtype)
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add(first, second * 2, alpha=2)


def test_a_float_index_is_still_refused():
    with pytest.raises(RuntimeError, match="long"):
        torch.ones(3, device="npu").take(torch.zeros(1, device="npu"))


MIXING = {
    "addmm": (torch.addmm, (5,), (4, 6), (6, 5)),
    "baddbmm": (torch.baddbmm, (2, 4, 5), (2, 4, 6), (2, 6, 5)),
    "bmm": (torch.bmm, (2, 4, 6), (2, 6, 5)),
    "conv2d": (F.conv2d, IMAGE, (4, 3, 2, 2)),
    "conv_transpose1d": (F.conv_transpose1d, (2, 3, 9), (3, 4, 2)),
    "matmul": (torch.matmul, (2, 4, 6), (6, 5)),
}


@pytest.mark.parametrize(("first", "others"), [(torch.half, torch.float), (torch.float, torch.bfloat16)])
@pytest.mark.parametrize("name", MIXING)
def test_mixed_floats_give_the_first_arguments_dtype(name, first, others):
    function, *shapes = MIXING[name]
    wide = [torch.randint(-9, 9, shape).float().requires_grad_() for shape in shapes]
    ours = [x.detach().to("npu", others if index else first).requires_grad_() for index, x in enumerate(wide)]
    actual, expected = function(*ours), function(*wide)
    assert_rounded_once(actual, expected, first)
    for x, grad, wide_grad in zip(ours, gradients(actual, ours), gradients(expected, wide), strict=True):
        torch.testing.assert_close(grad.cpu(), wide_grad.to(x.dtype))


def test_addmv_promotes():
    addend, matrix, vector = torch.randn(3).half(), torch.randn(3, 4), torch.randn(4)
    actual = torch.addmv(addend.npu(), matrix.npu(), vector.npu())
    assert_rounded_once(actual, torch.addmv(addend.float(), matrix, vector), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_renorm_with_p_zero_limits_the_count_of_nonzeros(dtype):
    x = torch.tensor([[2.0, -4, 6, 8], [0, 3, 0, 0], [0, 0, 0, 0]], dtype=dtype)
    expected = x * torch.tensor([[0.5], [1], [1]], dtype=dtype)
    torch.testing.assert_close(x.npu().renorm(0, 0, 2).cpu(), expected)
    torch.testing.assert_close(x.npu().renorm_(0, 0, 2).cpu(), expected)


def test_float4_is_padded_by_values():
    with runtime.emulating("950"):
        x = torch.tensor([[0x21, 0x43]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2).npu()
        assert F.pad(x, (2, 4, 0, 1)).view(torch.uint8).tolist() == [[0, 0x21, 0x43, 0, 0], [0] * 5]
        with pytest.raises(RuntimeError, match="when input dtype is fp4"):
            F.pad(x, (1, 1))


def test_other_ops_do_not_mix_floats():
    with pytest.raises(RuntimeError, match=r"Half|Float"):
        F.grid_sample(torch.ones(IMAGE).half().npu(), torch.zeros(2, 1, 1, 2).npu(), align_corners=False)


def test_every_row_names_an_op_and_its_arguments():
    for name, casts in cast_tables.casts_by_op().items():
        schemas = [torch._C._get_schema(*found.partition(".")[::2]) for found in overloads_of(name)]
        arguments = {argument.name for schema in schemas for argument in schema.arguments}
        named = {like for like in casts.results if isinstance(like, str) and like.isidentifier()}
        assert schemas, name
        assert arguments >= {*casts.indices, *casts.widened_by_kernel, *named}, name
