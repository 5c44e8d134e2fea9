"""Sends PyTorch's `c10d` ops to the Python backend. PyTorch's own kernels would reach only its C++ half."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _make_nccl_premul_sum, _ProcessGroupWrapper

from torch_npu._core import dispatch
from torch_npu._hccl import rules, work

# Each op's method. It takes the arguments before the group, then those named here, then options if the op has any.
_METHODS = {
    "allreduce_": ("allreduce",),
    "allreduce_coalesced_": ("allreduce_coalesced",),
    "reduce_": ("reduce",),
    "broadcast_": ("broadcast",),
    "allgather_": ("allgather",),
    "allgather_coalesced_": ("allgather_coalesced",),
    "_allgather_base_": ("_allgather_base",),
    "allgather_into_tensor_coalesced_": ("allgather_into_tensor_coalesced",),
    "reduce_scatter_": ("reduce_scatter",),
    "_reduce_scatter_base_": ("_reduce_scatter_base",),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced",),
    "gather_": ("gather",),
    "scatter_": ("scatter",),
    "alltoall_": ("alltoall",),
    "alltoall_base_": ("alltoall_base", "output_split_sizes", "input_split_sizes"),
    "barrier": ("barrier",),
    "send": ("send", "dst", "tag"),
    "recv_": ("recv", "src", "tag"),
    "recv_any_source_": ("recv_anysource", "tag"),
}
_PLAIN_OPS = {
    kind.value: dist.ReduceOp(kind)
    for name, kind in dist.ReduceOp.RedOpType.__members__.items()
    if name != "PREMUL_SUM"
}


def backend_of(group: dist.ProcessGroup) -> Any:
    """The group's `ProcessGroupHCCL`, or None."""
    if not any(device.type == "npu" for device in group._device_types):
        return None
    return as_hccl(group._get_backend(torch.device("npu")))


def as_hccl(backend: Any) -> Any:
    # TORCH_DISTRIBUTED_DEBUG=DETAIL adds a wrapper that compares the ranks' calls, which hccl does anyway.
    inner = backend.wrapped_pg if isinstance(backend, _ProcessGroupWrapper) else backend
    return inner if hasattr(inner, "get_hccl_comm_name") else None


@functools.cache
def install() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")
        for name in _METHODS:
            for key in ("PrivateUse1", "CPU"):
                dispatch.library("c10d").impl(name, _kernel(name, key), key, with_keyset=True)
        # DDP sends the gradients of sparse embeddings this way, and the card refuses them.
        dispatch.library("c10d").impl(
            "allreduce_", _kernel("allreduce_", "PrivateUse1"), "SparsePrivateUse1", with_keyset=True
        )


def _kernel(name: str, key: str) -> Callable[..., Any]:
    op = dispatch.find_op(f"c10d::{name}")
    original = torch.library.get_kernel(op, key)
    names = dispatch.argument_names(f"c10d::{name}")
    position = names.index("process_group")
    method, *passed = _METHODS[name]
    returns_tensors = len(op._schema.returns) > 1

    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        group = dist.ProcessGroup.unbox(args[position])
        served_elsewhere = key == "CPU" and dispatch.HOST in group._device_types
        if served_elsewhere or (backend := backend_of(group)) is None:
            return original.call_boxed(keys, *args)
        given = dict(zip(names, args, strict=False))
        blocking = not given.get("async_op", True)
        arguments = [*args[: 0 if name == "barrier" else position], *(given[argument] for argument in passed)]
        if "async_op" in names:
            arguments.append(_options(given, blocking))
        on_host = key == "CPU" and name != "barrier"
        with rules.refusing_host_call(method, args[:position]) if on_host else contextlib.nullcontext():
            handle = work.for_dispatcher(getattr(backend, method)(*arguments), blocking)
        return (args[0], handle) if returns_tensors else handle

    return kernel


def _options(given: dict[str, Any], blocking: bool) -> SimpleNamespace:
    return SimpleNamespace(
        asyncOp=not blocking,
        reduceOp=_unbox(given["reduce_op"]) if "reduce_op" in given else None,
        rootRank=given.get("root_rank"),
        device_ids=given.get("device_ids"),
    )


def _unbox(boxed: Any) -> dist.ReduceOp:
    return _PLAIN_OPS.get(boxed.op()) or _make_nccl_premul_sum(torch.ops.npu_emu.premul_factor(boxed))
