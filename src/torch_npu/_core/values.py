"""The tensors among an op's arguments or results."""

from collections.abc import Iterator

from torch import Tensor


def tensors_in(*values: object) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)
