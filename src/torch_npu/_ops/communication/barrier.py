"""Waiting for every rank of a group."""

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._ops.checks import not_emulated
from torch_npu._ops.communication.ranks import Ranks
from torch_npu._ops.registry import fused


@fused(
    "_npu_distribute_barrier(Tensor x_ref, str group, int world_size, *, Tensor? time_out=None,"
    " Tensor? elastic_info=None) -> Tensor",
    differentiable=(),
    fake=lambda x_ref, *args, **kwargs: torch.empty_like(x_ref),
    chips=A2_AND_LATER,
    missing=("time_out", "elastic_info"),
)
def _npu_distribute_barrier(x_ref: Tensor, group: str, world_size: int, **options: Tensor | None) -> Tensor:
    for name, value in options.items():
        if value is not None:
            not_emulated(name)
    Ranks("group", group, ("world_size", world_size)).barrier()
    return x_ref
