"""A group's own names and options, and the ways to make one."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_npu
from tests.hccl.ranks import SIZE, backend_of, on_every_rank, ones, same, temporary_group
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._card.settings import SettingError
from torch_npu._hccl import neighbours


@on_every_rank
def test_communicator_names(rank):
    assert dist.is_hccl_available() and dist.get_default_backend_for_device("npu") == "hccl"
    with temporary_group() as first, temporary_group() as second:
        assert backend_of(first).get_hccl_comm_name(rank, init_comm=False) == ""
        assert backend_of(first).get_hccl_comm_name(rank) == f"group_name_{first.group_name}"
        with pytest.raises(RuntimeError, match="already set the name"):
            backend_of(first)._set_hccl_comm_name("late")
        with pytest.raises(RuntimeError, match="between 1 and 127"):
            backend_of(second)._set_hccl_comm_name("")
        backend_of(second)._set_hccl_comm_name("experts")
        assert backend_of(second).get_hccl_comm_name(rank) == "experts"
    with pytest.raises(RuntimeError, match="the group has been destroyed"):
        backend_of(first).barrier().wait()


@on_every_rank
def test_options(rank):
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 300, "group_name": "tp"}
    with temporary_group(pg_options=options, timeout=datetime.timedelta(seconds=77)) as group:
        options.hccl_config["hccl_buffer_size"] = "300"
        backend = backend_of(group)
        assert isinstance(backend, ProcessGroupHCCL) and backend.options.hccl_config["hccl_buffer_size"] == 300
        assert backend.options._timeout.total_seconds() == 77
    with pytest.raises(RuntimeError, match="Value type of hccl_buffer_size should be int"):
        dist.new_group(pg_options=options)
    with mock.patch.dict(os.environ, HCCL_EXEC_TIMEOUT="5min"), pytest.raises(SettingError, match="HCCL_EXEC_TIMEOUT"):
        dist.new_group()


@on_every_rank
def test_a_timeout_of_years(rank):
    with temporary_group(timeout=datetime.timedelta(days=3650)) as group:
        dist.all_reduce(tensor := ones(1), group=group)
        same(tensor, [4])


@pytest.mark.parametrize("machines", ["aaaa", "abab", "abcd"])
@on_every_rank
def test_ranks_on_several_machines(rank, machines):
    """Each machine has socket addresses of its own."""
    address = neighbours._address
    apart = mock.patch.object(neighbours, "_address", lambda *place: address(*place) + machines[rank])
    with apart, temporary_group() as group:
        for count in (1, 1000):
            dist.all_reduce(tensor := ones(count) * 10**rank, group=group)
            same(tensor, [1111] * count)
        with pytest.raises(dist.DistBackendError, match="rank 3 expects 2 values"):
            dist.all_reduce(ones(2 if rank == 3 else 1), group=group)
        sockets = backend_of(group)._communicator._channels["all"]._link._neighbours.sockets
        assert list(sockets) == [peer for peer in range(SIZE) if peer != rank and machines[peer] == machines[rank]]


@on_every_rank
def test_a_forked_child_leaves_the_group_connected(rank):
    with temporary_group() as group:
        dist.barrier(group)
        if not (child := os.fork()):
            backend_of(group)._communicator._channels["all"]._link._neighbours.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        dist.all_reduce(tensor := ones(1), group=group)
        same(tensor, [4])


@on_every_rank
def test_a_group_made_by_hand_may_reuse_a_store(rank):
    """As vLLM makes its stateless groups."""
    store = dist.PrefixStore("by hand", dist.distributed_c10d._get_default_store())
    for _ in range(2):
        group = dist.ProcessGroup(store, rank, SIZE)
        backend = ProcessGroupHCCL(store, rank, SIZE, ProcessGroupHCCL.Options())
        backend._set_sequence_number_for_group()
        group._register_backend(torch.device("npu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        del backend
        group.allreduce([tensor := ones(1)]).wait()
        same(tensor, [4.0])
        group.shutdown()


@on_every_rank
def test_the_detailed_debug_level(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        with temporary_group() as group:
            dist.all_reduce(tensor := ones(1), group=group)
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    same(tensor, [4.0])
