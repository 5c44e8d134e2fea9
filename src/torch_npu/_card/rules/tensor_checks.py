"""Upstream's checks of tensors' ops, where its words are not the CPU's. The others are rows of checks.tsv."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_npu._card.chips import Chip
from torch_npu._card.dtypes import INDICES, INTEGERS
from torch_npu._card.errors import Code, type_name
from torch_npu._card.per_chip import PerChip
from torch_npu._card.rules.call import Call
from torch_npu._card.rules.conditions import MIXED_DEVICES, Conditions, if_failed
from torch_npu._card.rules.watch import Rule

_MOVES_COMPARED_OPERANDS = PerChip(False, A5=True)
_EXPONENTIAL = PerChip("exponential_", A5="npu_sim_exponential_")
_AGAINST_STEP = "upper bound and larger bound inconsistent with step sign"


def rules(chip: Chip) -> Iterator[Rule]:
    yield if_failed("matmul matmul_backward", _matmul)
    yield if_failed("bmm", _bmm)
    yield if_failed("addbmm", _addbmm)
    yield if_failed("linalg_cross", _cross)
    yield if_failed("linalg_qr", _qr)
    yield if_failed("_linalg_svd.", _svd)
    yield if_failed("slogdet.", _slogdet)
    yield if_failed("argmin", _argmin)
    yield if_failed("bincount", _bincount)
    yield if_failed("histc", _histc)
    yield if_failed("unique_dim unique_consecutive", _unique)
    yield if_failed("repeat_interleave", _repeat)
    yield if_failed("one_hot", _one_hot)
    yield if_failed("index_fill", _index_fill)
    yield if_failed("scatter_reduce.two_out", _scatter_reduce)
    yield if_failed("arange range", _range)
    yield if_failed("logspace", _logspace)
    yield if_failed("exponential", _exponential)
    yield if_failed("tanh.out", _tanh)
    yield if_failed("stft", _stft)
    yield if_failed("_fft_c2c _fft_r2c _fft_c2r", _fft)
    yield if_failed("mul_.Tensor fmod_.Tensor", _in_place)
    yield if_failed("eq_.Tensor ne_.Tensor lt_.Tensor le_.Tensor gt_.Tensor ge_.Tensor", _compare_in_place)
    yield if_failed("_amp_foreach_non_finite_check_and_unscale_.", _unscale)


def _matmul(call: Call) -> Conditions:
    if isinstance(call["other"], Tensor):
        ranks = call["self"].dim(), call["other"].dim()
        yield all(ranks), f"matmul got error dimentions: {ranks}", Code.PARAM


def _bmm(call: Call) -> Conditions:
    for name in ("self", "mat2"):
        yield call[name].dim() == 3, f"{name} must be a 3D tensor", None


def _addbmm(call: Call) -> Conditions:
    for rank in (call["batch1"].dim(), call["batch2"].dim()):
        yield rank >= 3, f"Expected least 3D tensor, but got a tensor with sizes {rank}", Code.PARAM


def _cross(call: Call) -> Conditions:
    x, y, dim = call["self"], call["other"], call["dim"]
    if x.dim() == y.dim() and -x.dim() <= dim < x.dim():
        sizes = x.shape[dim], y.shape[dim]
        text = f"linalg.cross: inputs dimension {dim % x.dim()} must have length 3. Got {sizes[0]} and {sizes[1]}"
        yield sizes == (3, 3), text, Code.PARAM


def _qr(call: Call) -> Conditions:
    rank, mode = call["A"].dim(), call["mode"]
    yield rank >= 2, f"linalg_qr: The input tensor must have at least 2 dimensions, but got {rank}", Code.PARAM
    text = f"linalg_qr: received unrecognized mode '{mode}', expected one of 'reduced'(default), 'r', or 'complete'"
    yield mode in ("reduced", "complete", "r"), text, Code.PARAM


def _svd(call: Call) -> Conditions:
    yield call["A"].dim() >= 2, "The dim of input tensor must larger than two.", Code.VALUE


def _slogdet(call: Call) -> Conditions:
    rank = call["self"].dim()
    yield rank >= 2, f"Expected nonempty least 2D tensor, but got a tensor with sizes {rank}", Code.PARAM


def _argmin(call: Call) -> Conditions:
    has_values = call["self"].numel() or call["dim"] is not None
    yield has_values, "Expected reduction dim to be specified for input.numl()==0", Code.PARAM


def _bincount(call: Call) -> Conditions:
    x = call["self"]
    is_negative = x.dtype.is_signed and not x.is_complex() and x.numel() and x.min() < 0
    yield not is_negative, "bincount only support 1-d non-negative integral inputs.", Code.VALUE


def _histc(call: Call) -> Conditions:
    yield call["bins"] > 0, "bins must be > 0", Code.VALUE


def _unique(call: Call) -> Conditions:
    x, dim = call["self"], call["dim"]
    yield dim is None or dim < x.dim(), "Dim's value must be smaller than self's dim.", Code.VALUE
    if call.op == "unique_dim" and -x.dim() <= dim:
        empty = x.shape.count(0)
        if x.shape[dim]:
            text = "There are 0 sized dimensions, and they aren't selected, so unique cannot be applied."
            yield not empty, text, Code.PARAM
        yield empty <= 1, "Number of zero sized dimensions is more than one, so unique cannot be applied.", Code.PARAM


def _repeat(call: Call) -> Conditions:
    x, repeats, dim, total = call["self"], call["repeats"], call["dim"], call["output_size"]
    if x is None:
        yield repeats.dim() == 1, "repeat_interleave only accept 1D vector as repeat", None
        yield repeats.dtype in INDICES, "repeats has to be Long or Int tensor", None
        yield total is not None or (repeats >= 0).all(), "repeats cannot be negative.", None
        return
    yield -max(x.dim(), 1) <= (dim or 0) < max(x.dim(), 1), "dim value is not in valid range.", Code.PARAM
    length = x.numel() if dim is None or not x.dim() else x.shape[dim]
    if isinstance(repeats, Tensor):
        fits = repeats.shape in ((), (1,), (length,))
        yield fits, "repeats must have the same size as input along dim", Code.PARAM
    else:
        yield repeats >= 0, "repeats can not be negative.", Code.PARAM
        yield total in (None, length * repeats), "Allocated size does not match required size.", Code.VALUE


def _one_hot(call: Call) -> Conditions:
    classes = call["num_classes"]
    yield classes >= -1, "NPU error, not yet support negative num_classes, when num_classes less than -1", Code.PARAM
    text = "NPU error, can not infer total number of classes from empty tensor."
    yield call["self"].numel() or classes > 0, text, Code.PARAM


def _index_fill(call: Call) -> Conditions:
    if isinstance(value := call["value"], Tensor):
        yield not value.dim(), f"Value should be a 0-dimensional tensor, but got {value.dim()}", Code.VALUE


def _scatter_reduce(call: Call) -> Conditions:
    known = "none, sum, add, amin, min, amax, max, mul, prod or mean"
    text = f"scatter_reduce_out(): expected reduce to be one of {known}, but got {call['reduce']}"
    yield call["reduce"] in known.replace(" or", ",").split(", "), text, Code.PARAM


def _range(call: Call) -> Conditions:
    start, end, step = call["start"] or 0, call["end"], 1 if call["step"] is None else call["step"]
    if any(isinstance(value, complex) for value in (start, end, step)):
        return
    is_finite = math.isfinite(start) and math.isfinite(end)
    if call.op.startswith("range"):
        yield is_finite, "unsupported range: start -> end", Code.NOT_SUPPORT
    yield step > 0 or step < 0, "step must be nonzero", Code.VALUE
    yield is_finite, f"unsupported range: {start:g} -> {end:g}", Code.VALUE
    yield end >= start if step > 0 else end <= start, _AGAINST_STEP, Code.VALUE


def _logspace(call: Call) -> Conditions:
    yield call["steps"] >= 0, f"logspace requires non-negative steps, given steps is {call['steps']}", Code.PARAM


def _exponential(call: Call) -> Conditions:
    name = "exponential_" if call["self"].dtype is torch.float64 else _EXPONENTIAL.here
    yield call["lambd"] > 0, f"{name} expects lambd > 0.0, but found lambd={call['lambd']:g}", Code.PARAM


def _tanh(call: Call) -> Conditions:
    is_float = call["out"].dtype not in (*INTEGERS, torch.bool)
    yield is_float, "result dtype can't be cast to the desired output type.\n", Code.TYPE


def _stft(call: Call) -> Conditions:
    x, points, hop, width, window = call.args[:5]
    yield x.dim() in (1, 2), "input should be a 1D or 2D tensor", Code.PARAM
    yield 0 < points <= x.shape[-1], "expected: 0 < n_fft < input.size(-1)", Code.PARAM
    yield (points // 4 if hop is None else hop) > 0, "expected: hop_length > 0", Code.VALUE
    if width is not None:
        text = "expected: window size and win_length should be equal"
        yield window is None or window.shape == (width,), text, Code.PARAM
        yield 0 < width <= points, "expected: 0 < win_length <= n_fft", Code.PARAM
    text = "output type should be float, double, complex<float> or complex<double>"
    yield type_name(x.dtype).removeprefix("Complex") in ("Float", "Double"), text, Code.TYPE


def _fft(call: Call) -> Conditions:
    """These checks have no words."""
    for tensor, kind in ((call["self"], call.op[5]), (call["out"], call.op[7])):
        if tensor is not None:
            yield tensor.is_complex() if kind == "c" else tensor.is_floating_point(), "", Code.PARAM


def _in_place(call: Call) -> Conditions:
    yield not call["self"].is_cpu, "Inplace tensor self must be NPU-Tensor.", Code.PARAM


def _compare_in_place(call: Call) -> Conditions:
    x, other, name = call["self"], call["other"], call.kernel.function
    if _MOVES_COMPARED_OPERANDS.here:
        yield not x.is_cpu, f"inplace {name} requires self to be NPU tensor", Code.PARAM
    elif name in ("ge_", "gt_", "le_") and isinstance(other, Tensor) and (other.dim() or not other.is_cpu):
        yield x.device == other.device, f"{MIXED_DEVICES}, but found at least two devices", Code.INTERNAL


def _unscale(call: Call) -> Conditions:
    for name in ("inv_scale", "found_inf"):
        yield call[name].numel() == 1, f"{name} must be a 1-element tensor", Code.PARAM
    for name in ("inv_scale", "found_inf"):
        yield call[name].dtype is torch.float32, f"{name} must be a float tensor", Code.TYPE
