"""Ranks that disagree, lag, never come, or die."""

import contextlib
import datetime
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torch_npu
from tests.hccl.ranks import backend_of, on_every_rank, ones, same, temporary_group
from tests.loopback import LOOPBACK


@on_every_rank
def test_ranks_that_disagree_all_raise_and_the_group_survives(rank):
    odd = rank == 2
    for call, pattern in (
        (lambda t: dist.all_reduce(t[: 3 if odd else 4]), "all_reduce.*rank 0 sends 4 values.*rank 2 expects 3 values"),
        (
            lambda t: dist.all_reduce(t.view(torch.int32) if odd else t),
            "of float32, and rank 2 expects 4 values of int32",
        ),
        (lambda t: dist.broadcast(t[: 0 if odd else 4], 0), "broadcast.*rank 2 expects nothing"),
        (lambda t: dist.broadcast(t, 1 if odd else 0), "broadcast from 0, and rank 2 called broadcast from 1"),
        (lambda t: dist.all_reduce(t, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM), "with SUM.*with MAX"),
        (lambda t: dist.barrier() if odd else dist.all_reduce(t), "called all_reduce.*rank 2 called barrier"),
        (lambda t: dist.all_to_all_single(t, ones(4), None, [2, 0, 1, 1] if odd else None), "rank 2 sends 2 values"),
    ):
        with pytest.raises(dist.DistBackendError, match=pattern):
            call(tensor := ones(4) * rank)
        same(tensor, [rank] * 4)
    dist.all_reduce(tensor)
    same(tensor, [6] * 4)


@on_every_rank
def test_a_sender_and_a_receiver_that_disagree_both_raise(rank):
    with pytest.raises(dist.DistBackendError, match=r"sends 8 values of float32, and rank \d expects 4"):
        dist.recv(ones(4), rank - 1) if rank % 2 else dist.send(ones(8), rank + 1)


@on_every_rank
def test_an_async_failure_surfaces_however_the_program_waits(rank):
    def poll(work):
        while not work.is_completed():
            os.sched_yield()

    for wait in (
        lambda work: work.wait(),
        lambda work: work.get_future().wait(),
        lambda work: torch.npu.synchronize(),
        lambda work: dist.barrier(),
        poll,
    ):
        work = dist.all_reduce(ones(1 + rank), async_op=True)
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            wait(work)
        assert not work.is_success()


@pytest.mark.parametrize("setting", ["HCCL_EXEC_TIMEOUT", "hccl_exec_timeout", "the group's timeout"])
@on_every_rank
def test_a_rank_that_does_not_call(rank, setting):
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {setting: 1}
    with mock.patch.dict(os.environ, {setting: " 1 "}), temporary_group([1, 3], pg_options=options) as group:
        if rank % 2:
            backend_of(group).get_hccl_comm_name(rank)
        if rank == 1:
            if setting == "the group's timeout":
                group.set_timeout(datetime.timedelta(seconds=1))
            with pytest.raises(
                dist.DistBackendError, match=rf"all_reduce failed: timed out after 1 s \({setting}.*rank 3"
            ):
                dist.all_reduce(ones(1), group=group)
            with pytest.raises(dist.DistBackendError, match="barrier failed: an earlier all_reduce failed"):
                dist.barrier(group)
        dist.barrier()
        if rank == 3:
            with pytest.raises(dist.DistBackendError, match="all_reduce failed: lost the connection to rank 1"):
                dist.all_reduce(ones(1), group=group)


@on_every_rank
def test_a_rank_that_never_joins_and_a_second_attempt(rank):
    with mock.patch.dict(os.environ, HCCL_CONNECT_TIMEOUT="4"), temporary_group() as group:
        dist.barrier()
        if rank != 2:
            with pytest.raises(dist.DistBackendError, match=r"broadcast failed: rank 2 did not join.*CONNECT_TIMEOUT"):
                dist.broadcast(ones(1), 0, group)
        dist.barrier()
        dist.reinit_process_group(group)
        dist.all_reduce(tensor := ones(1), group=group)
        same(tensor, [4])


@on_every_rank
def test_wait_has_its_own_timeout(rank):
    with temporary_group() as group:
        if rank == 0:
            work = dist.all_reduce(tensor := ones(1), group=group, async_op=True)
            with pytest.raises(dist.DistBackendError, match=r"all_reduce failed: timed out after 0\.01 s"):
                work.wait(datetime.timedelta(seconds=0.01))
        dist.barrier()
        work.wait() if rank == 0 else dist.all_reduce(tensor := ones(1), group=group)
        same(tensor, [4])


@pytest.mark.parametrize("connected", [False, True])
@on_every_rank
def test_aborting_a_group_ends_its_pending_calls(rank, connected):
    with temporary_group() as group:
        if connected:
            dist.barrier(group)
        if rank == 0:
            work = dist.all_reduce(ones(1), group=group, async_op=True)
            with pytest.raises(dist.DistBackendError, match="the timeout of wait"):
                work.wait(datetime.timedelta(seconds=0.2))
            group.abort()
            with pytest.raises(dist.DistBackendError, match="all_reduce failed: the group has been aborted"):
                work.is_completed()
        dist.barrier()


@pytest.mark.parametrize("error", [TimeoutError, SystemExit])
@on_every_rank
def test_a_call_that_a_signal_ends_leaves_no_values_for_the_next(rank, error):
    with temporary_group([0, 1]) as group:
        if rank < 2:
            dist.barrier(group)
        if rank == 0:
            before = signal.signal(signal.SIGALRM, mock.Mock(side_effect=error("the alarm")))
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            with pytest.raises(error, match="the alarm"):
                dist.all_reduce(ones(1), group=group)
            signal.signal(signal.SIGALRM, before)
        dist.barrier()
        if rank == 1:
            dist.all_reduce(ones(1), group=group)
        dist.barrier()
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="all_reduce failed: an earlier call was interrupted"):
                dist.all_reduce(ones(1), group=group)


@on_every_rank
def test_ranks_that_all_send_first_are_told_of_the_deadlock(rank):
    pattern = (
        rf"deadlock: rank {rank} waits to send to rank {rank ^ 1}, and rank {rank ^ 1} waits to send to rank {rank}"
    )
    with temporary_group() as group, pytest.raises(dist.DistBackendError, match=pattern):
        dist.send(ones(1), rank ^ 1, group)


@on_every_rank
def test_a_send_to_oneself_needs_its_receive(rank):
    with temporary_group() as group:
        sending, arrived = dist.isend(ones(1), rank, group), ones(1) * 0
        dist.irecv(arrived, rank, group).wait()
        sending.wait()
        same(arrived, [1])
        with pytest.raises(dist.DistBackendError, match=f"deadlock: rank {rank} waits to send to itself"):
            dist.isend(ones(1), rank, group).wait()


@on_every_rank
def test_a_chain_of_ranks_behind_a_slow_one_is_no_deadlock(rank):
    with temporary_group() as group:
        tensor = ones(1) * rank
        dist.recv(tensor, rank - 1, group) if rank else time.sleep(2)
        if rank < 3:
            dist.send(tensor, rank + 1, group)
        same(tensor, [0])
        dist.barrier()


DOOMED = """
import os, signal, sys, torch, torch.distributed as dist, torch_npu
rank = int(sys.argv[1])
dist.init_process_group("hccl", init_method=sys.argv[2], rank=rank, world_size=2)
tensor = torch.ones(1, device=f"npu:{rank}")
if sys.argv[3] == "connected":
    dist.all_reduce(tensor)
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
pending = dist.irecv(tensor.clone(), 1)
dist.all_reduce(tensor)
"""


@pytest.mark.parametrize(
    ("state", "cause"), [("connected", "lost the connection to rank 1"), ("new", "rank 1 has exited without joining")]
)
def test_a_killed_rank_ends_the_other_at_once(tmp_path, state, cause):
    """The group's timeout is 30 minutes, and the survivor has a receive pending."""
    with contextlib.ExitStack() as cleanup:
        ranks = []
        for rank in "01":
            command = [sys.executable, "-c", DOOMED, rank, f"file://{tmp_path}/store", state]
            ranks.append(subprocess.Popen(command, env=os.environ | LOOPBACK, stderr=subprocess.PIPE, text=True))
            cleanup.callback(ranks[-1].kill)
        errors = [process.communicate(timeout=200)[1] for process in ranks]
    assert [process.returncode for process in ranks] == [1, -signal.SIGKILL], errors
    assert f"HCCL all_reduce failed: {cause}" in errors[0]
