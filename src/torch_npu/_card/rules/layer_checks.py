"""Upstream's checks of layers' ops, where its words are not the CPU's. The others are rows of checks.tsv."""

from collections.abc import Iterator

import torch

from torch_npu._card.chips import Chip
from torch_npu._card.errors import Code, cpp_name
from torch_npu._card.rules.call import Call
from torch_npu._card.rules.conditions import Conditions, if_failed
from torch_npu._card.rules.watch import Rule


def rules(chip: Chip) -> Iterator[Rule]:
    yield if_failed("adaptive_avg_pool2d _adaptive_avg_pool2d", _adaptive_average)
    yield if_failed("avg_pool2d", _average_2d)
    yield if_failed("avg_pool2d_backward", _average_2d_backward)
    yield if_failed("avg_pool3d", _average_3d)
    yield if_failed("max_pool2d_with_indices. max_pool3d_with_indices.", _max_pool)
    yield if_failed("_slow_conv2d_forward _slow_conv2d_backward slow_conv3d_forward", _kernel_size)
    yield if_failed(" ".join(f"{mode}_pad{n}d" for mode in ("reflection", "replication") for n in (1, 2, 3)), _pad)
    yield if_failed("upsample_nearest2d. upsample_nearest2d.out", _nearest)
    yield if_failed("native_layer_norm", _layer_norm)
    yield if_failed("constant_pad_nd", _constant_pad)
    yield if_failed("affine_grid_generator", _affine_grid)
    yield if_failed("_embedding_bag _embedding_bag_forward_only", _embedding_bag)
    yield if_failed("scaled_dot_product_attention", _attention)
    yield if_failed("_masked_softmax", _masked_softmax)
    yield if_failed("nll_loss2d_forward. nll_loss2d_backward", _image_loss)
    yield if_failed("_ctc_loss", _ctc_loss)
    yield if_failed("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward)
    yield if_failed("_pack_padded_sequence", _pack)
    yield if_failed("_pad_packed_sequence", _unpack)
    yield if_failed("_fused_adamw", _adamw)


def _adaptive_average(call: Call) -> Conditions:
    x, size, out = call["self"], call["output_size"], call["out"]
    yield len(size) == 2, "adaptive_avg_pool2d: output size must be 2.", Code.PARAM
    if out is not None:
        text = f"expected dtype {cpp_name(x.dtype)} for `output` but got dtype {cpp_name(out.dtype)}"
        yield x.dtype is out.dtype, text, Code.TYPE
    elif min(size) >= 0 and list(size) != [1, 1]:
        yield x.dim() in (3, 4), "non-empty 3D or 4D (batch mode) tensor expected for input", Code.PARAM


def _average_2d(call: Call) -> Conditions:
    kernel, padding = call["kernel_size"], call["padding"]
    yield kernel, "kernel_size must either be a single int, or a tuple of two ints", Code.PARAM
    yield all(call["stride"] or kernel), "stride should not be zero", Code.VALUE
    yield min(padding, default=0) >= 0, "pad should not be less than 0", Code.VALUE
    fits = all(pad <= size // 2 for pad, size in zip([*padding] * 2, [*kernel] * 2, strict=False))
    yield fits, "pad should be smaller than or equal to half of kernel size", Code.VALUE
    yield call["self"].dim() in (3, 4), "tensor self's dimension must be 3 or 4", Code.PARAM


def _average_2d_backward(call: Call) -> Conditions:
    yield call["divisor_override"] != 0, "divisor must be not zero", Code.VALUE
    yield call["self"].dim() in (3, 4), "tensor self's dimension must be 3 or 4", Code.VALUE


def _average_3d(call: Call) -> Conditions:
    if all(len(call[name] or [1]) in (1, 3) for name in ("kernel_size", "stride", "padding")) and call["kernel_size"]:
        yield call["self"].dim() in (4, 5), "non-empty 4D or 5D (batch mode) tensor expected for input", Code.PARAM
        yield call["divisor_override"] != 0, "divisor must be not zero", Code.VALUE
        yield all(call["stride"] or call["kernel_size"]), "stride should not be zero", Code.VALUE


def _max_pool(call: Call) -> Conditions:
    dims, word = (2, "two") if "2d" in call.op else (3, "three")
    lengths = {name: len(call[name]) in (1, dims) for name in ("kernel_size", "stride", "padding", "dilation")}
    start, end = f"max_pool{dims}d: ", f" a single int, or a tuple of {word} ints"
    yield lengths["kernel_size"], f"{start}kernel_size must either be{end}", Code.PARAM
    yield lengths["stride"] or not call["stride"], f"{start}stride must either be omitted,{end}", Code.PARAM
    yield lengths["padding"], f"{start}padding must be either be{end}", Code.PARAM
    yield lengths["dilation"], f"{start}dilation must be either{end}", Code.PARAM
    text = f"non-empty {dims + 1}D or {dims + 2}D (batch mode) tensor expected for input"
    yield call["self"].dim() - dims in (1, 2), text, Code.PARAM


def _kernel_size(call: Call) -> Conditions:
    sizes = call["kernel_size"]
    if "2d" in call.op:
        yield all(sizes), "kernel_size should not be zero", Code.PARAM
    else:
        text = f"kernel size should be greater than zero, but got: {' x '.join(map(str, sizes))} (TxHxW)"
        yield all(size > 0 for size in sizes), text, Code.PARAM


def _pad(call: Call) -> Conditions:
    dims = int(call.op.partition("_pad")[2][0])
    yield len(call["padding"]) == 2 * dims, f"padding length should be {2 * dims}", Code.PARAM
    yield call["self"].dim() - dims in (1, 2), f"self should be {dims + 1}D or {dims + 2}D", Code.PARAM


def _constant_pad(call: Call) -> Conditions:
    shape, pad = call["self"].shape, call["pad"]
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        return
    for dim in range(len(shape) - len(pad) // 2, len(shape)):
        before, after = pad[2 * (len(shape) - 1 - dim) :][:2]
        text = (
            f"The input size {shape[dim]}, plus negative padding {before} and {after}resulted in a negative output "
            f"size, which is invalid. Check dimension {dim}of your input."
        )
        yield shape[dim] + before + after >= 0, text, Code.PARAM


def _nearest(call: Call) -> Conditions:
    yield call["self"].dim() >= 2, "Input's dim must be at least 2.", Code.PARAM
    yield len(call["output_size"]) >= 2, "Output size must be at least 2.", Code.PARAM


def _layer_norm(call: Call) -> Conditions:
    """Upstream builds the CPU's sentence in a stream, so checks.tsv lacks it."""
    yield not str(call.error).startswith("Given normalized_shape="), str(call.error), Code.PARAM


def _affine_grid(call: Call) -> Conditions:
    yield len(call["size"]) in (4, 5), "AffineGridGenerator needs 4d or 5d size(input).", Code.PARAM


def _embedding_bag(call: Call) -> Conditions:
    for name in ("indices", "weight", "offsets"):
        yield call[name].dim(), f"{name}.dim() must be greater than 0", None
    rank = call["weight"].dim()
    yield rank == 2, f"weight has to be a 2D Tensor, but got Tensor of dimension {rank}", None


def _attention(call: Call) -> Conditions:
    operands, mask = call.args[:3], call["attn_mask"]

    def text(needed: str, field: str, values: list[object]) -> str:
        got = f"query.{field}: {values[0]} key.{field}: {values[1]} and value.{field}: {values[2]}"
        return f"Expected query, key, and value {needed}, but got {got} instead."

    dtypes: list[object] = [cpp_name(x.dtype) for x in operands]
    ranks = [x.dim() for x in operands]
    yield len(set(dtypes)) == 1, text("to have the same dtype", "dtype", dtypes), Code.NOT_SUPPORT
    yield min(ranks) >= 2, text("to all be  at least 2 dimensional", "dim", ranks), Code.NOT_SUPPORT
    if mask is not None:
        yield from attention_mask(call)
        nested = "Nested tensors for query / key are not supported when an explicit attn_mask is set"
        yield not any(x.is_nested for x in operands[:2]), f"Scaled_dot_product_attention: {nested}", Code.NOT_SUPPORT


def attention_mask(call: Call) -> Conditions:
    """The CPU also takes a float32 mask with any query."""
    mask, query = call["attn_mask"], call["query"]
    if mask is not None and mask.dtype not in (torch.bool, query.dtype):
        text = (
            "Expected attn_mask dtype to be bool or to match query dtype, but got attn_mask.dtype: "
            f"{cpp_name(mask.dtype)} and  query.dtype: {cpp_name(query.dtype)} instead."
        )
        yield False, text, Code.NOT_SUPPORT


def _masked_softmax(call: Call) -> Conditions:
    x, mask = call["self"], call["mask"]
    if x.dim() == 4 and call["dim"] in (None, -1, 3) and call["mask_type"] == 2:
        yield mask.dtype is torch.bool, "Mask should be a boolean tensor", Code.TYPE
        text = f"Mask shape should match input. mask: {list(mask.shape)} input: {list(x.shape)}"
        yield mask.shape == x.shape, text, Code.PARAM


def _image_loss(call: Call) -> Conditions:
    if "forward" in call.op:
        yield call["self"].dim() >= 4, "self dim has to be more than or equal 4", Code.PARAM
    yield call["self"].dim() > 1, "self dim has to be more than 1", Code.PARAM


def _ctc_loss(call: Call) -> Conditions:
    yield call["log_probs"].numel(), "_ctc_loss: log_probs tensor must not be empty", None


def _lstm_cell_backward(call: Call) -> Conditions:
    ranks = {call[name].dim() for name in ("cx", "cy", "workspace")}
    yield ranks == {2}, "cx, cy and workspace must be a 2D Tensor", Code.PARAM
    yield call["cx"].shape == call["cy"].shape, "cx and cy must be the same size", Code.PARAM


def _pack(call: Call) -> Conditions:
    x, lengths = call["input"], call["lengths"]
    yield x.dim() >= 2, f"Input must have two dims.{x.dim()}", Code.PARAM
    yield x.numel(), "Cannot pack empty tensors.", Code.PARAM
    if lengths.dim():
        batch = x.shape[0 if call["batch_first"] else 1]
        text = f"Expected 'len(lengths)' to be equal to batch_size, but got {len(lengths)} (batch_size={batch})"
        yield len(lengths) == batch, text, Code.PARAM
    yield lengths.is_cpu, f"'lengths' argument should be a CPU tensor, but got {lengths.device} tensor", Code.PARAM


def _unpack(call: Call) -> Conditions:
    yield call["batch_sizes"].dim(), "Input batch_sizes dim number must larger than one.", Code.PARAM


def _adamw(call: Call) -> Conditions:
    lengths = {len(call[name]) for name in ("self", "grads", "exp_avgs", "exp_avg_sqs", "state_steps")}
    lengths |= {len(call["max_exp_avg_sqs"] or call["self"])}
    yield len(lengths) == 1, "the size of tensor list should be same.", None
