"""Attention over selected keys that are stored quantised."""

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER, ONLY_950
from torch_npu._card.dtypes import HALF
from torch_npu._ops.checks import limit, limit_chip, require
from torch_npu._ops.quant.codec import decode
from torch_npu._ops.quant.dtypes import DType, kind_of, limit_kind, require_kind
from torch_npu._ops.registry import fused
from torch_npu._ops.sparse_attention.selected import LATENT, ROPE, SelectedAttention, joined
from torch_npu._ops.sparse_attention.sequences import NEEDS_VALUES, take

_TILE = 128
_SIZES = [LATENT, ROPE * 2, LATENT // _TILE * 4]  # in bytes
_ONLY_CHOICES = {
    "key_quant_mode": 2,
    "value_quant_mode": 2,
    "quant_scale_repo_mode": 1,
    "tile_size": _TILE,
    "rope_head_dim": ROPE,
}


@fused(
    "npu_kv_quant_sparse_flash_attention(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, "
    "float scale_value, int key_quant_mode, int value_quant_mode, *, Tensor? key_dequant_scale=None, "
    "Tensor? value_dequant_scale=None, Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, "
    'Tensor? actual_seq_lengths_kv=None, int sparse_block_size=1, str layout_query="BSND", str layout_kv="BSND", '
    "int sparse_mode=3, int pre_tokens=9223372036854775807, int next_tokens=9223372036854775807, "
    "int attention_mode=0, int quant_scale_repo_mode=1, int tile_size=128, int rope_head_dim=64, int? key_dtype=None, "
    "int? value_dtype=None, Tensor? sinks=None) -> Tensor",
    chips=A2_AND_LATER,
    needs_values=NEEDS_VALUES,
)
class QuantisedSparseAttention(SelectedAttention):
    """Each key is bytes: the latent's codes, the rotary part, a scale for each tile. The latent is also the value."""

    key_quant_mode: int
    value_quant_mode: int
    key_dequant_scale: Tensor | None
    value_dequant_scale: Tensor | None
    quant_scale_repo_mode: int
    tile_size: int
    rope_head_dim: int
    key_dtype: int | None
    value_dtype: int | None

    largest_block = 16

    def check(self) -> None:
        super().check()
        query, key, indices = self.query, self.key, self.sparse_indices
        kind = quantised_kind("key", key, self.key_dtype)
        limit_kind("value", quantised_kind("value", self.value, self.value_dtype), [kind])
        require(query.dtype in HALF, "query", "have dtype float16 or bfloat16", query.dtype)
        fits = self.value.shape[:-1] == key.shape[:-1]
        limit(fits, "value", f"hold the key's tokens, {list(key.shape[:-1])}", self.value.shape)
        for name, choice in _ONLY_CHOICES.items():
            require(getattr(self, name) == choice, name, f"be {choice}", getattr(self, name))
        for name in ("key_dequant_scale", "value_dequant_scale"):
            limit(getattr(self, name) is None, name, "be None, since the scales are stored in key", "a tensor")
        require(query.shape[-1] == LATENT + ROPE, "query", f"have a head size of {LATENT + ROPE}", query.shape)
        require(key.shape[-1] == sum(_SIZES), "key", f"have a head size of {sum(_SIZES)}", key.shape)
        if kind is DType.hifloat8:
            limit(indices.shape[-1] == 2048, "sparse_indices", "list 2048 keys with hifloat8", indices.shape)
        self.token_layout.limit_strides(key=key)

    def shapes(self) -> Tensor:
        self.token_layout.check_ranks(self.query, self.key)
        return self.query.new_empty(*self.query.shape[:-1], self.query.shape[-1] - self.rope_head_dim)

    def compute(self) -> Tensor:
        key, dtype, kind = self.key, self.query.dtype, kind_of("key", self.key, self.key_dtype)

        def read(slots: Tensor) -> tuple[Tensor, Tensor]:
            codes, rope, scales = take(key.view(torch.uint8), slots).contiguous().split(_SIZES, -1)
            tiles = decode(codes.view(key.dtype), kind).unflatten(-1, (-1, _TILE))
            latent = (tiles * scales.view(torch.float32)[..., None]).flatten(-2).to(dtype)
            return joined(latent, rope.view(dtype)), latent

        return self.attend(self.query, read, LATENT)[0]


def quantised_kind(name: str, tensor: Tensor, declared: int | None) -> DType:
    kind = kind_of(name, tensor, declared)
    if declared is not None and kind is not DType.hifloat8:
        text = (
            f"The {name}_dtype is only used to support hifloat8, and should be default when the dtype of {name} "
            "tensor is not hifloat8."
        )
        limit(False, f"{name}_dtype", "be None or hifloat8", kind, None, upstream=text)
    require_kind(name, kind, (DType.int8, DType.float8_e4m3fn, DType.hifloat8))
    if kind is not DType.int8:
        limit_chip(ONLY_950, f"a {kind} {name}")
    return kind
