"""What the card refuses on a stream that is capturing."""

from typing import Any

import torch

from torch_npu._card import errors, findings
from torch_npu._card.errors import Code, Module


def check_call(name: str, args: list[Any], tags: list[torch.Tag]) -> None:
    if name == "aten::copy_":
        destination, source, non_blocking = args
        if destination.is_cpu != source.is_cpu and not non_blocking and source.numel():
            refuse(
                name,
                107030,
                "rtMemcpy execution failed, reason=the current capture mode does not support this operation",
                "Copy into a static tensor before the replay, or use pinned memory and non_blocking=True.",
                "https://github.com/vllm-project/vllm/issues/46673",
            )
    elif name.startswith("aten::index.Tensor"):
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
            refuse_sync(name)
    elif name.startswith("aten::repeat_interleave.Tensor"):
        if args[1] is None:
            refuse_sync(name)
    elif torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
        refuse_sync(name)


def refuse_sync(op: str) -> None:
    refuse(
        op,
        107027,
        f"Not allow to synchronize captured-stream: {op} makes the host wait, and the stream is captured",
        "Keep values on the device during capture: no item(), and no op whose shape depends on values.",
        "https://github.com/vllm-project/vllm-ascend/issues/16736",
    )


def refuse(op: str, number: int, detail: str, fix: str, source: str) -> None:
    ending = errors.suffix(Module.PTA, Code.ACL)
    error = RuntimeError(f"NPU function error: {op} failed, error code is {number}{ending}.\n{detail}")
    findings.refuse(op, error, source=source, fix=fix)
