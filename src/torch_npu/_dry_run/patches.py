"""Starts a dry run, with every change that it makes to torch and to Python."""

import builtins
import functools
import io
import os
import shutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from torch_npu._card.settings import is_lone_rank
from torch_npu._core import native
from torch_npu._dry_run import calls, checkpoints, links, lone_rank, notes, stand_ins
from torch_npu._hccl import communicator

_OBJECT_COLLECTIVES = (
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list"),
)


def start() -> None:
    notes.announce()
    native.start_dry_run(calls)
    _report_reads()
    _protect_checkpoints()
    communicator.Communicator.link_type = links.LoneLink if is_lone_rank() else links.DryLink  # type: ignore[assignment]
    for name in _OBJECT_COLLECTIVES:
        _wrap(name, _with_values, dist, dist.distributed_c10d)
    if is_lone_rank():
        _meet_nobody()


def _wrap(name: str, wrapper: Callable[..., Any], *modules: ModuleType) -> None:
    wrapped = wrapt.FunctionWrapper(getattr(modules[0], name), wrapper)
    for module in modules:
        setattr(module, name, wrapped)


def _with_values(original: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A pickled object travels as a tensor of bytes, which must arrive whatever its size."""
    with stand_ins.keeping_values():
        return original(*args, **kwargs)


def _report_reads() -> None:
    """These give the host a tensor's values without calling an op."""

    def reporting(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def read(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not native.holds_values(self):
                notes.stand_in_read(name, self)
            return original(self, *args, **kwargs)

        return read

    for method in ("tolist", "numpy"):
        setattr(torch.Tensor, method, reporting(f"Tensor.{method}", getattr(torch.Tensor, method)))
    torch._tensor_str._str = reporting("print", torch._tensor_str._str)


def _protect_checkpoints() -> None:
    _wrap("save", checkpoints.torch_save, torch, torch.serialization)
    _wrap("load", checkpoints.torch_load, torch, torch.serialization)
    _wrap("open", checkpoints.open_file, builtins, io)
    for module, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
        _wrap(name, checkpoints.move_file, module)

    @wrapt.when_imported("safetensors.torch")
    def skip_safetensors(module: ModuleType) -> None:
        _wrap("save_file", checkpoints.safetensors_save, module)

    @wrapt.when_imported("torch.distributed.checkpoint")
    def skip_distributed(module: ModuleType) -> None:
        for name in ("save", "async_save", "save_state_dict"):
            _wrap(name, checkpoints.distributed_save, module, module.state_dict_saver)


def _meet_nobody() -> None:
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    handlers.update(dict.fromkeys(("env", "tcp", "file"), lone_rank.rendezvous))
    dist.distributed_c10d.ProcessGroupGloo = lone_rank.Gloo  # type: ignore[misc, assignment]
    lone_rank.FakeProcessGroup._set_sequence_number_for_group = lambda self: None  # type: ignore[method-assign]
    _wrap("monitored_barrier", lambda *_: None, dist, dist.distributed_c10d)
    for name in _OBJECT_COLLECTIVES:
        _wrap(name, lone_rank.object_collective, dist, dist.distributed_c10d)
