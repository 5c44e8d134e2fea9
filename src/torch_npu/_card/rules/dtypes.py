"""The dtypes that single CANN kernels refuse, as reported from real cards."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from torch_npu._card import runtime
from torch_npu._card.chips import A2_A3, Chip
from torch_npu._card.rules import cann, upstream
from torch_npu._card.rules.call import Call
from torch_npu._card.rules.watch import Rule, When

_TORCH_FL = "https://github.com/flagos-ai/Torch-FL/blob/1adbc97478fb/docs/reference/dtype-support.md"


@dataclass(frozen=True)
class Reported:
    ops: str
    source: str
    listed: str = ""  # the support list in the card's error, in its order
    only: frozenset[torch.dtype] = frozenset()  # the refused dtypes, where these are not all that the list lacks
    arguments: tuple[str, ...] = ("self",)
    api: str = ""  # where it is not the op's own
    fix: str = ""  # where the usual one for the dtype does not help

    @functools.cached_property
    def supported(self) -> list[torch.dtype]:
        return cann.parse(self.listed)

    @functools.cached_property
    def refused(self) -> frozenset[torch.dtype]:
        return self.only or frozenset(cann.NAMES) - cann.FLOAT8 - set(self.supported)

    def check(self, call: Call) -> None:
        for position, (argument, dtype) in enumerate(call.dtypes):
            if argument in self.arguments and dtype in self.refused:
                named = f"tensor {position}" if argument == "tensors" else argument
                error = cann.lacks_dtype(self.api or _api(call), named, dtype, self.supported)
                fix = self.fix or cann.fix_for(dtype)
                if runtime.chip().family in A2_A3 and not call.takes_older_kernel:
                    return call.refuse(error, self.source, fix)
                sentence = str(error).rpartition("(EZ1001): ")[2]
                return call.doubt(f"Reported from another chip or mode: {sentence}", self.source, fix)


TABLE = (
    Reported(
        "add",
        "https://github.com/Ascend/pytorch/issues/158",
        "FLOAT INT32 INT64 FLOAT16 INT16 INT8 UINT8 DOUBLE BOOL BFLOAT16 COMPLEX64 COMPLEX128",
        only=cann.WIDE_UNSIGNED,
        arguments=("self", "other"),
    ),
    Reported(
        "cat",
        "https://github.com/Ascend/pytorch/issues/83",
        "FLOAT INT32 INT64 FLOAT16 INT16 INT8 UINT8 DOUBLE COMPLEX64 BFLOAT16 BOOL",
        arguments=("tensors",),
    ),
    Reported(
        "repeat_interleave.self_int repeat_interleave.self_Tensor",
        "https://github.com/huggingface/diffusers/issues/10428",
        "UINT8 INT8 INT16 INT32 INT64 BOOL FLOAT16 FLOAT BFLOAT16",
    ),
    Reported("index", "https://github.com/vllm-project/vllm-omni/issues/4911", only=cann.COMPLEX),
    # The same report's complex64 cases pass, though the list lacks that dtype too.
    Reported(
        "normal_.",
        "https://github.com/flagos-ai/FlagGems/issues/3267",
        "FLOAT16 FLOAT DOUBLE INT16 INT32 INT64 INT8 UINT8 BOOL BFLOAT16",
        only=frozenset({torch.complex32}),
    ),
    Reported(
        "matmul mm bmm",
        _TORCH_FL,
        "FLOAT FLOAT16 BFLOAT16",
        only=cann.INTEGERS | {torch.float64},
        arguments=("self", "other", "mat2"),
        fix="Use float32, or run this step on the CPU.",
    ),
    # No fused kernel takes float64, so the card computes attention with matmul.
    Reported(
        "scaled_dot_product_attention",
        _TORCH_FL,
        "FLOAT FLOAT16 BFLOAT16",
        only=frozenset({torch.float64}),
        arguments=("query",),
        api="aclnnMatmul",
    ),
    Reported("neg", _TORCH_FL, only=frozenset({torch.int16, torch.uint8}), fix="Use int32."),
)


def rules(chip: Chip) -> Iterator[Rule]:
    for row in TABLE:
        yield Rule(upstream.overloads(row.ops), When(dtypes=row.refused), row.check)


def _api(call: Call) -> str:
    """`x + 1` arrives as the overload for two tensors, and the card then turns to the kernel for a scalar."""
    for_scalar = upstream.kernels().get(f"{call.op.partition('.')[0]}.Scalar")
    return (for_scalar if for_scalar and not isinstance(call["other"], torch.Tensor) else call.kernel).api
