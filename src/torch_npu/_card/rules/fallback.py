"""Ops for which the card has no kernel, and which it runs on the CPU with a copy each way."""

import re
from collections.abc import Callable, Iterator

import torch

from torch_npu._card import environment, errors, findings, runtime
from torch_npu._card.chips import Chip
from torch_npu._card.errors import Code, refusal
from torch_npu._card.findings import Kind
from torch_npu._card.per_chip import PerChip
from torch_npu._card.rules import upstream
from torch_npu._card.rules.call import Call
from torch_npu._card.rules.upstream import Route, in_kernel, in_pytorch
from torch_npu._card.rules.watch import Rule, When

# The emulator reaches these where the card has a kernel for the whole op, or for its backward.
_OUR_OWN_ROUTE = re.compile(r"_scaled_dot_product_flash_attention_for_cpu|_weight_norm_interface|mkldnn_|_slow_conv2d")
_SUMS_SCATTERED_FLOATS = PerChip(True, A5=False)
# When a kernel turns to the CPU, the start of its file's name, and its limit.
_Case = tuple[Callable[[Call], object], str, str]
_FIX = "In a hot loop, express it with ops that the card has, or keep this step's data on the CPU."


def rules(chip: Chip) -> Iterator[Rule]:
    yield Rule(whole_ops(), When(always=True), check)
    if findings.observer:
        yield Rule(partial_ops(), When(always=True), _note_partial)


def whole_ops() -> list[str]:
    return [
        op for op, kernel in upstream.kernels().items() if kernel.route is Route.CPU and not _OUR_OWN_ROUTE.match(op)
    ]


def partial_ops() -> list[str]:
    """Those whose kernel turns to the CPU for some arguments."""
    return upstream.overloads(" ".join(_CASES))


def runs_on_host(call: Call) -> bool:
    return call.kernel.route is Route.CPU or (not call.takes_older_kernel and bool(_case_of(call)[0](call)))


def check(call: Call) -> None:
    """Also for other libraries' ops that have only a CPU kernel."""
    name = f"aten::{call.kernel.function}" if call.op in upstream.kernels() else call.name
    if environment.number("TORCH_NPU_FALLBACK_CPU_DISABLE"):
        text = (
            f"The operator '{name}' would execute its main computation on CPU through dispatcher backend fallback "
            "because no kernel is registered for the NPU PrivateUse1 backend, "
            "but CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1."
        )
        source = in_pytorch("framework/utils/CpuFallbackUtils.h")
        return call.refuse(refusal(text, Code.NOT_SUPPORT), source, "Move the inputs to the CPU for this op.")
    text = (
        f"CAUTION: The operator '{name}' is not currently supported on the NPU backend and will fall back to run on "
        "the CPU. This may have performance implications."
    )
    errors.warn_once(text, "npu_cpu_fallback")
    call.note(Kind.FALLBACK, text, in_pytorch("aten/VariableFallbackKernel.cpp"), _FIX)


def _note_partial(call: Call) -> None:
    if runs_on_host(call):
        _, kernel, limit = _case_of(call)
        call.note(Kind.FALLBACK, f"The card's kernel computes this on the CPU. {limit}", in_kernel(kernel), _FIX)


def _case_of(call: Call) -> _Case:
    return _CASES[upstream.family_of(call.op)]


def _is_no_plain_sum(call: Call) -> bool:
    is_plain = call["reduce"] in ("sum", "add") and call["include_self"] and call["self"].dtype is torch.float32
    return call["out"] is None and not (is_plain and _SUMS_SCATTERED_FLOATS.here)


def _has_fractional_correction(call: Call) -> bool:
    return isinstance(call["correction"], float) and not call["correction"].is_integer()


def _is_other_softmax(call: Call) -> bool:
    return call["self"].dim() != 4 or call["dim"] not in (None, -1, 3) or call["mask_type"] != 2


def _shrinks_too_far(call: Call) -> bool:
    sizes = zip(call["self"].shape[-2:], call["output_size"], strict=False)
    return not runtime.chip().is_a2_or_later or any(before > 50 * after for before, after in sizes)


_CORRECTION = "It takes only a whole number as correction."
_SHRINKING = "It shrinks at most 50 times, from A2 on."
_CASES: dict[str, _Case] = {
    "scatter_reduce": (
        _is_no_plain_sum,
        "ScatterReduce",
        "It has only float32 sums with include_self, before the 950.",
    ),
    "std": (_has_fractional_correction, "Std", _CORRECTION),
    "std_mean": (_has_fractional_correction, "StdMean", _CORRECTION),
    "var": (_has_fractional_correction, "Var", _CORRECTION),
    "var_mean": (_has_fractional_correction, "Var", _CORRECTION),
    "adaptive_max_pool3d": (lambda call: call["self"].dtype is torch.float64, "AdaptiveMaxPool3d", "It lacks float64."),
    "_masked_softmax": (
        _is_other_softmax,
        "MaskedSoftMax",
        "It has only the last of four dimensions, with mask_type 2.",
    ),
    "_upsample_bilinear2d_aa": (_shrinks_too_far, "UpsampleBilinear2dAA", _SHRINKING),
    "_upsample_bicubic2d_aa": (_shrinks_too_far, "UpsampleBicubic2dAA", _SHRINKING),
    "_embedding_bag_per_sample_weights_backward": (
        lambda call: True,
        "EmbeddingBagPerSampleWeightsBackward",
        "It has no other way.",
    ),
}
