"""The masks of ATB's attention ops: whole matrices, fixed triangles, and ALiBi's distances."""

import torch
from torch import Tensor

from torch_npu._card.per_chip import PerChip
from torch_npu._card.units import ceil_div
from torch_npu._ops.attention.biases import AlibiSlopes
from torch_npu._ops.attention.layouts import length_of
from torch_npu._ops.attention.scoring import Scoring, Window
from torch_npu._ops.attention.sparse_modes import COMPRESSED_SIZE, is_causal_triangle
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, require, require_rank, require_shape, required

FRACTAL = 16
# The values of `mask_type`.
NORM, ALIBI, NORM_COMPRESS, ALIBI_COMPRESS, ALIBI_COMPRESS_SQRT, ALIBI_LEFT_ALIGN = range(1, 7)
DISTANCES = (ALIBI_COMPRESS, ALIBI_COMPRESS_SQRT)
OTHER_ALIBI = "compressed ALiBi masks other than the 256 by 256 distances"
_ALIBI_SIDE = 256
_SMALL_TRIANGLE_SIDE = 128
_TAKES_STRIPS = PerChip(False, INFERENCE_310P=True, FIRST_910=True)


def is_fractal(tensor: Tensor) -> bool:
    """Older chips take caches and masks cut into strips of 16 columns: [batch, strips, rows, 16]."""
    return tensor.dim() == 4 and tensor.shape[3] == FRACTAL and _TAKES_STRIPS.here


def require_cover(mask: Tensor, number: int, rows: slice, keys: int) -> None:
    require_rank("mask", mask, 2, 3, 4)
    fits = mask.dim() == 2 or len(mask) == 1 or number < len(mask)
    require(fits, "mask", "have one matrix, or one for each sequence", mask.shape)
    columns = mask.shape[1] * FRACTAL if is_fractal(mask) else mask.shape[-1]
    require(mask.shape[-2] >= rows.stop and columns >= keys, "mask", f"cover {keys} keys for every query", mask.shape)


def cut(mask: Tensor, number: int, rows: slice, keys: int) -> Tensor:
    """Part of the mask of a sequence, as [1, heads or 1, rows, keys]."""
    matrices = mask[None] if mask.dim() == 2 else mask
    own = matrices[number if len(matrices) > 1 else 0]
    if is_fractal(mask):
        own, rows = own[: ceil_div(keys, FRACTAL), rows].transpose(0, 1).flatten(1), slice(0, length_of(rows))
    part = own[..., rows, :keys]
    return part[(None,) * (4 - part.dim())]


def check_triangle(mask: Tensor) -> None:
    """The card cuts the tiles that cross the diagonal from it."""
    side = _SMALL_TRIANGLE_SIDE if mask.shape[-2:-1] == (_SMALL_TRIANGLE_SIDE,) else COMPRESSED_SIZE
    require_shape("mask", mask, (1, side // FRACTAL, side, FRACTAL) if is_fractal(mask) else (side, side))


def limit_triangle_values(mask: Tensor) -> None:
    triangle = is_causal_triangle(cut(mask, 0, slice(0, _SMALL_TRIANGLE_SIDE), _SMALL_TRIANGLE_SIDE))
    limit(triangle, "mask", "hide exactly what is above its diagonal", "other values")


def check_distances(mask: Tensor, slopes: Tensor | None, heads: int) -> None:
    require_shape("slopes", required("slopes", slopes, "with a compressed ALiBi mask"), (heads,))
    limit_dtype("slopes", slopes, [torch.float32])
    if mask.shape != (_ALIBI_SIDE, _ALIBI_SIDE):
        not_emulated(OTHER_ALIBI)


def require_distance_values(mask: Tensor, mask_type: int) -> None:
    distances = torch.arange(_ALIBI_SIDE, dtype=torch.float32, device="cpu")
    expected = distances.sqrt() if mask_type == ALIBI_COMPRESS_SQRT else distances
    if not (torch.allclose(mask[:, 0].float(), expected, rtol=2**-7) and (mask[0, 1:] > _ALIBI_SIDE).all()):
        not_emulated(OTHER_ALIBI)


def causal(scale: float, rows: slice, keys: int, mask_type: int, slopes: Tensor | None) -> Scoring:
    """The last query sees the last key. ALiBi's slopes are negative here, and multiply the distances."""
    diagonal, bias = keys - length_of(rows), None
    if slopes is not None and mask_type in DISTANCES:
        bias = AlibiSlopes(-slopes[None].float(), diagonal, mask_type == ALIBI_COMPRESS_SQRT)
    return Scoring(scale, Window(last=diagonal), bias=bias)
