"""Writing new tokens into a paged cache."""

from typing import Any

from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._ops.cache import pages
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, not_emulated, require, require_choice
from torch_npu._ops.registry import fused

# Upstream gives the shapes of these, but not what the card computes from them.
_COMPRESSION = ("compress_lens", "compress_seq_offsets", "seq_lens")
_SLOTS = "slots in range"


@fused(
    "npu_scatter_pa_cache.value(Tensor key, Tensor slot_mapping, *, Tensor? compress_lens=None,"
    " Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, Tensor(a!) key_cache) -> Tensor(a!)",
    writes=("key_cache",),
    missing=_COMPRESSION,
    needs_values=_SLOTS,
)
class ScatterKeys(FusedCall):
    key: Tensor
    key_cache: Tensor
    slot_mapping: Tensor
    compress_lens: Tensor | None
    compress_seq_offsets: Tensor | None
    seq_lens: Tensor | None

    def pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {"key": (self.key, self.key_cache)}

    def is_nz(self) -> bool:
        return False

    def check(self) -> None:
        for name in _COMPRESSION:
            if getattr(self, name) is not None:
                not_emulated(name)
        self.check_mode()
        limit(self.key.itemsize <= 4, "key", "have elements of at most 4 bytes", self.key.dtype)
        pages.check_store("slot_mapping", self.slot_mapping, nz=self.is_nz(), **self.pairs())

    def check_mode(self) -> None:
        pass

    def shapes(self) -> Any:
        return None

    def compute(self) -> Any:
        pages.write("slot_mapping", self.slot_mapping, nz=self.is_nz(), **self.pairs())


@fused(
    "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,"
    " Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None,"
    " str? cache_mode='PA_NZ') -> ()",
    chips=A2_AND_LATER,
    missing=_COMPRESSION,
    needs_values=_SLOTS,
)
class ScatterKeysAndValues(ScatterKeys):
    value: Tensor
    value_cache: Tensor
    cache_mode: str | None

    def pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {"key": (self.key, self.key_cache), "value": (self.value, self.value_cache)}

    def is_nz(self) -> bool:
        return self.cache_mode == "PA_NZ"

    def check_mode(self) -> None:
        key, shape = self.key, self.key_cache.shape
        require_choice("cache_mode", self.cache_mode, ("PA_NZ", "Norm", None))
        limit_dtype("value", self.value, [key.dtype])
        if self.is_nz() and key.dim() == 3 and shape[2:] == key.shape[1:] and key.shape[2] * key.itemsize != 32:
            require(False, "cache_mode", f"be 'Norm' for a cache of shape {list(shape)}", "PA_NZ")
        if key.dim() == self.value.dim() == 3:
            limit(key.shape[1] == self.value.shape[1], "value", "have as many heads as key", self.value.shape)


@fused(
    "npu_scatter_pa_kv_cache_functional(Tensor key, Tensor value, Tensor key_cache, Tensor value_cache,"
    " Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None,"
    " str? cache_mode='PA_NZ') -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=_COMPRESSION,
    needs_values=_SLOTS,
)
class ScatterIntoCopies(ScatterKeysAndValues):
    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(cache.new_empty(cache.shape) for cache in (self.key_cache, self.value_cache))

    def compute(self) -> tuple[Tensor, Tensor]:
        keys, values = self.key_cache.clone(), self.value_cache.clone()
        ScatterKeysAndValues.compute(self.replace(key_cache=keys, value_cache=values))
        return keys, values


@fused(
    "_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()",
    namespace="atb",
    needs_values=_SLOTS,
)
@fused(
    "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,"
    " Tensor slot_indices) -> ()",
    namespace="atb",
    needs_values=_SLOTS,
)
class ReshapeAndCache(FusedCall):
    key: Tensor
    key_cache: Tensor
    slot_indices: Tensor
    value: Tensor | None = None
    value_cache: Tensor | None = None

    def _pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        pairs = {"key": (self.key, self.key_cache)}
        if self.value is not None and self.value_cache is not None:
            pairs["value"] = self.value, self.value_cache
        return pairs

    def _is_nz(self) -> bool:
        return all(pages.has_nz_format(cache) for _, cache in self._pairs().values())

    def check(self) -> None:
        require((self.value is None) == (self.value_cache is None), "value and value_cache", "be tensors", None)
        pages.check_store("slot_indices", self.slot_indices, nz=self._is_nz(), **self._pairs())

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        pages.write("slot_indices", self.slot_indices, nz=self._is_nz(), **self._pairs())
