"""ATB's MLA preprocessing, of which upstream gives the shapes and limits but not the maths."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_A3
from torch_npu._card.dtypes import HALF
from torch_npu._ops.attention.atb_call import CACHE_MODES, named_mode
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import limit, limit_dtype, require_rank, require_shape, required
from torch_npu._ops.registry import fused

_REASON = (
    "Upstream names its steps, but not the order of the columns of its weights or the direction of its scales, and its "
    "tests compare it only with itself. npu_mla_prolog_v3 does the same job."
)


@fused(
    "npu_mla_preprocess(Tensor input, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor descale0, Tensor gamma1, "
    "Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk, Tensor kv_cache, "
    "Tensor kv_cache_rope, Tensor slotmapping, *, Tensor? quant_scale0=None, Tensor? quant_offset0=None, "
    "Tensor? bias0=None, Tensor? quant_scale1=None, Tensor? quant_offset1=None, Tensor? bias1=None, "
    "Tensor? ctkv_scale=None, Tensor? q_nope_scale=None, str? cache_mode=None, str? quant_mode=None) -> (Tensor, "
    "Tensor, Tensor, Tensor)",
    namespace="atb",
    chips=A2_A3,
    refused=_REASON,
)
class Preprocess(FusedCall):
    input: Tensor
    gamma0: Tensor
    beta0: Tensor
    wdqkv: Tensor
    descale0: Tensor
    gamma1: Tensor
    beta1: Tensor
    wuq: Tensor
    descale1: Tensor
    gamma2: Tensor
    cos: Tensor
    sin: Tensor
    wuk: Tensor
    kv_cache: Tensor
    kv_cache_rope: Tensor
    slotmapping: Tensor
    quant_scale0: Tensor | None
    quant_offset0: Tensor | None
    bias0: Tensor | None
    quant_scale1: Tensor | None
    quant_offset1: Tensor | None
    bias1: Tensor | None
    ctkv_scale: Tensor | None
    q_nope_scale: Tensor | None
    cache_mode: str | None
    quant_mode: str | None

    def check(self) -> None:
        cache_mode = named_mode("cache_mode", self.cache_mode, CACHE_MODES)
        quant_modes = ("per_token_quant_symm", "per_tensor_quant_asymm")
        if named_mode("quant_mode", self.quant_mode, quant_modes) == quant_modes[1]:
            for name in ("quant_scale0", "quant_offset0", "quant_scale1", "quant_offset1"):
                require_shape(name, required(name, getattr(self, name), f"with {quant_modes[1]}"), (1,))
        require_rank("input", self.input, 2)
        require_rank("wuk", self.wuk, 3, 4)
        require_rank("kv_cache", self.kv_cache, 4)
        tokens, dtype = len(self.input), self.input.dtype
        limit_dtype("input", self.input, HALF)
        limit(tokens <= 1024, "input", "have at most 1024 tokens", tokens)
        shapes = {"input": (tokens, 7168), "cos": (tokens, 64), "sin": (tokens, 64), "gamma2": (512,)}
        shapes |= {"gamma0": (7168,), "beta0": (7168,), "gamma1": (1536,), "beta1": (1536,)}
        for name, shape in shapes.items():
            require_shape(name, getattr(self, name), shape)
            limit_dtype(name, getattr(self, name), [dtype])
        require_shape("slotmapping", self.slotmapping, (tokens,))
        limit_dtype("slotmapping", self.slotmapping, [torch.int32])
        size = self.kv_cache.shape[1 if cache_mode == "krope_ctkv" else 2]
        fits = size == 128 if cache_mode == "int8_nzcache" else size <= 128 or size == 256
        limit(fits, "kv_cache", "have a block size of 128, or without int8 of 256 or less than 128", size)

    def shapes(self) -> Any:
        sizes, caches = (self.input.shape[0], self.wuk.shape[0]), (self.kv_cache, self.kv_cache_rope)
        latent, rope = (cache.new_empty(cache.shape) for cache in caches)
        return latent.new_empty(*sizes, 512), latent, self.input.new_empty(*sizes, 64), rope


@fused(
    "npu_mla_preprocess.out(Tensor input, Tensor gamma0, Tensor beta0, Tensor wdqkv, Tensor descale0, Tensor gamma1, "
    "Tensor beta1, Tensor wuq, Tensor descale1, Tensor gamma2, Tensor cos, Tensor sin, Tensor wuk, Tensor kv_cache, "
    "Tensor kv_cache_rope, Tensor slotmapping, *, Tensor? quant_scale0=None, Tensor? quant_offset0=None, "
    "Tensor? bias0=None, Tensor? quant_scale1=None, Tensor? quant_offset1=None, Tensor? bias1=None, "
    "Tensor? ctkv_scale=None, Tensor? q_nope_scale=None, str? cache_mode=None, str? quant_mode=None, "
    "Tensor(a!) q_out0, Tensor(b!) kv_cache_out0, Tensor(c!) q_out1, Tensor(d!) kv_cache_out1) -> (Tensor(a!), "
    "Tensor(b!), Tensor(c!), Tensor(d!))",
    namespace="atb",
    writes=("q_out0", "kv_cache_out0", "q_out1", "kv_cache_out1"),
    chips=A2_A3,
    refused=_REASON,
)
class PreprocessInto(Preprocess):
    q_out0: Tensor
    kv_cache_out0: Tensor
    q_out1: Tensor
    kv_cache_out1: Tensor

    def shapes(self) -> None:
        return None
