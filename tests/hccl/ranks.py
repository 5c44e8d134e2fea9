"""A pool of rank processes that runs the bodies of many tests, since each process costs seconds to start."""

import contextlib
import datetime
import functools
import importlib
import inspect
import multiprocessing.connection
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

from tests.loopback import LOOPBACK

SIZE = 4
_PATIENCE_SECONDS = 240
_SLOW_IMPORTS = [
    "pytest",
    "torch_npu",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "transformers.trainer",
    "transformers.models.llama.modeling_llama",
]


class Pool:
    def __init__(self):
        self._pipes, self._processes = [], []

    def run(self, function, *args):
        """Calls `function(rank, *args)` on every rank. A failure ends the pool, and the next call starts another."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, args))
        waiting = list(self._pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE_SECONDS)
            errors = [self._receive(pipe) for pipe in ready] if ready else ["The ranks hang."]
            if any(errors):
                self.close(kill=True)
                pytest.fail("\n".join(filter(None, errors)), pytrace=False)
            waiting = [pipe for pipe in waiting if pipe not in ready]

    def close(self, kill=False):
        for pipe, process in zip(self._pipes, self._processes, strict=True):
            process.kill() if kill else pipe.send(None)
        for process in self._processes:
            process.join()
        codes = [process.exitcode for process in self._processes]
        self._pipes, self._processes = [], []
        assert kill or not any(codes), codes

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _receive(self, pipe):
        try:
            return pipe.recv()
        except EOFError:
            return f"Rank {self._pipes.index(pipe)} died."


def _serve(rank, folder, pipe):
    os.environ.update(LOOPBACK, NPU_EMU_DEVICES=str(SIZE), LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(SIZE))
    torch.set_num_threads(1)
    importlib.import_module("torch_npu")
    torch.npu.set_device(rank)
    # With no backend named, so that every test also shows hccl to be the default.
    timeout = datetime.timedelta(seconds=_PATIENCE_SECONDS)
    dist.init_process_group(init_method=f"file://{folder}/store", rank=rank, world_size=SIZE, timeout=timeout)
    while request := pipe.recv():
        module, name, args = request
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).body(rank, *args)
            pipe.send("")
        except BaseException:
            pipe.send(f"Rank {rank}: {traceback.format_exc()}")


def on_every_rank(body):
    """Makes a test of `body(rank)`. Its other parameters are fixtures or parameters, and must pickle."""
    names = body.__code__.co_varnames[1 : body.__code__.co_argcount]

    @functools.wraps(body)
    def test(pool, **given):
        pool.run(test, *(given[name] for name in names))

    kind = inspect.Parameter.KEYWORD_ONLY
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ("pool", *names)])
    test.body = body
    return pytest.mark.xdist_group("hccl")(test)


@contextlib.contextmanager
def temporary_group(ranks=None, **options):
    group = dist.new_group(ranks, **options)
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("npu"))


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def same(actual, expected):
    assert actual.device == torch.device("npu", torch.npu.current_device())
    expected = expected if isinstance(expected, torch.Tensor) else torch.tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)
