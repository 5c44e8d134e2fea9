"""The tables of rules, most of which tools/derive_tables.py makes, and how a rule cites upstream."""

import enum
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch


class Route(enum.Enum):
    ACLNN = "aclnn"  # CANN's prebuilt kernels
    ACLOP = "aclop"  # its older kernels, which take internal formats and are compiled on demand
    BOTH = "both"
    CPU = "cpu"


class Kernel(NamedTuple):
    route: Route
    function: str  # as the card's errors and warnings name the op
    api: str  # the aclnn call; empty if the kernel only calls other ops
    any_format: bool
    checks_devices: bool  # its generated wrapper does, before the kernel


def in_pytorch(file: str) -> str:
    return f"Ascend/pytorch, torch_npu/csrc/{file}"


def in_op_plugin(file: str) -> str:
    return f"Ascend/op-plugin, {file}"


def in_kernel(name: str) -> str:
    return in_op_plugin(f"op_plugin/ops/opapi/{name}KernelNpuOpApi.cpp")


@functools.cache
def kernels() -> dict[str, Kernel]:
    """By op and overload, such as `add.Tensor`. An op that is missing is a view, a factory or made of other ops."""
    installed = set(torch._C._dispatch_get_all_op_names())
    return {
        op: Kernel(Route(route), function, api, formats == "any", bool(devices))
        for op, route, function, api, formats, devices in rows("kernels.tsv")
        if f"aten::{op}" in installed
    }


@functools.cache
def computing_ops() -> tuple[str, ...]:
    """The ops for which the card runs a kernel of its own."""
    return tuple(op for op, kernel in kernels().items() if kernel.api or kernel.route is Route.ACLOP)


def family_of(op: str) -> str:
    """`add` for `add_.Tensor`."""
    return op.partition(".")[0].removesuffix("_")


def overloads(names: str) -> list[str]:
    """The card's kernels among `names`. `add` is every overload, in place too; `add.out` and `add.` are one each."""
    found = []
    for name in names.split():
        found += [name.removesuffix(".")] if "." in name else _families().get(name, [])
    return [op for op in found if op in kernels() and kernels()[op].route is not Route.CPU]


def rows(table: str) -> Iterator[list[str]]:
    """A table's cells, line by line. A lone `-` is an empty cell."""
    lines = Path(__file__).with_name(table).read_text(encoding="utf-8").splitlines()
    return ([cell.removeprefix("-") for cell in line.split("\t")] for line in lines if not line.startswith("#"))


@functools.cache
def _families() -> dict[str, list[str]]:
    families = defaultdict(list)
    for op in kernels():
        families[family_of(op)].append(op)
    return families
