"""The card's layouts, as views in the engine's order. Letters: Batch, Sequence, heads (N), width (D), H = N * D, and
T for the tokens of all sequences end to end."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

from torch import Tensor

from torch_npu._ops.checks import require, require_rank

COPIES = 8  # of each row's maximum and sum, in the statistics that training ops return


def as_bnsd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    """`heads` is used only to split H. A layout with no B gives one batch."""
    if layout.endswith("H"):
        tensor, layout = tensor.unflatten(-1, (heads, tensor.shape[-1] // heads)), layout.replace("H", "ND")
    if "B" not in layout:
        tensor, layout = tensor.unsqueeze(0), "B" + layout.replace("T", "S")
    return tensor.permute([layout.index(axis) for axis in "BNSD"])


def require_3d_or_4d(argument: str, tensor: Tensor | None) -> None:
    if tensor is not None and (rank := tensor.dim()) not in (3, 4):
        text = f"The shapes of the input {argument} should be 3 or 4 dimensional, but got {rank}-dimensional"
        require(False, argument, "have 3 or 4 dimensions", tensor.shape, upstream=text)


def require_heads(argument: str, tensor: Tensor, layout: str, heads: int) -> None:
    require_rank(argument, tensor, len(layout))
    if not (tensor.shape[-1] % heads == 0 if "H" in layout else tensor.shape[layout.index("N")] == heads):
        require(False, argument, f"hold {heads} heads in layout {layout}", tensor.shape)


def checked_bnsd(argument: str, tensor: Tensor, layout: str, heads: int) -> Tensor:
    require_heads(argument, tensor, layout, heads)
    return as_bnsd(tensor, layout, heads)


def shape_in(layout: str, batch: int, heads: int, length: int, width: int) -> list[int]:
    sizes = {"B": batch, "N": heads, "S": length, "T": length, "D": width, "H": heads * width}
    return [sizes[axis] for axis in layout]


def spans_ending_at(argument: str, ends: Sequence[int], tokens: int) -> list[slice]:
    """The sequences of a T layout, from the running sums of their lengths."""
    spans = [slice(start, stop) for start, stop in pairwise([0, *ends])]
    require(all(span.start <= span.stop for span in spans), argument, "be running sums, which never fall", list(ends))
    require(not ends or ends[-1] <= tokens, argument, f"end within the {tokens} tokens given", list(ends))
    return spans


def spans_of(lengths: Iterable[int]) -> list[slice]:
    """Sequences of these lengths, end to end."""
    return [slice(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]


def pieces_of(span: slice, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step))


def length_of(span: slice) -> int:
    length: int = span.stop - span.start
    return length
