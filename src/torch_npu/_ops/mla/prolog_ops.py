"""The versions of the MLA prolog, which differ in their arguments and in what they return."""

from typing import Any

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.checks import limit, limit_dtype, require, require_choice, require_shape, running_op
from torch_npu._ops.mla.prolog import CLIPPING, Results, empty_results, run
from torch_npu._ops.mla.prolog_call import INT8, PER_CHANNEL, PER_TENSOR, PLAIN, QUERY_WEIGHT_ONLY, PrologCall
from torch_npu._ops.registry import fused

# The early versions list the 950 among their chips, so that its refusal is in upstream's words.
_HAS_EARLY_VERSIONS = PerChip(True, A5=False)
_SLOTS = "cache indices in range"
_V3_NEEDS_VALUES = f"{_SLOTS}, lengths that fit, and k_nope_clip_alpha"


@fused(
    "npu_mla_prolog_v3(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, Tensor weight_dkv_kr, "
    "Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos, Tensor(a!) kv_cache, "
    "Tensor(b!) kr_cache, *, Tensor? cache_index=None, Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, "
    "Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, "
    "Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, Tensor? actual_seq_len=None, "
    "Tensor? k_nope_clip_alpha=None, float rmsnorm_epsilon_cq=1e-05, float rmsnorm_epsilon_ckv=1e-05, "
    'str cache_mode="PA_BSND", bool query_norm_flag=False, int weight_quant_mode=0, int kv_cache_quant_mode=0, '
    "int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, int tile_size=128, "
    "float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, int? weight_dq_dtype=None, "
    "int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? kv_cache_dtype=None) -> (Tensor, Tensor, "
    "Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(CLIPPING,),
    needs_values=_V3_NEEDS_VALUES,
)
class PrologV3(PrologCall):
    def shapes(self) -> tuple[Tensor, ...]:
        return tuple(empty_results(self))

    def compute(self) -> tuple[Tensor, ...]:
        return tuple(run(self))


@fused(
    "npu_mla_prolog_v3_functional(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, "
    "Tensor weight_dkv_kr, Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos, "
    "Tensor kv_cache, Tensor kr_cache, *, Tensor? cache_index=None, Tensor? dequant_scale_x=None, "
    "Tensor? dequant_scale_w_dq=None, Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, "
    "Tensor? quant_scale_ckv=None, Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, "
    "Tensor? actual_seq_len=None, Tensor? k_nope_clip_alpha=None, float rmsnorm_epsilon_cq=1e-05, "
    'float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND", bool query_norm_flag=False, int weight_quant_mode=0, '
    "int kv_cache_quant_mode=0, int query_quant_mode=0, int ckvkr_repo_mode=0, int quant_scale_repo_mode=0, "
    "int tile_size=128, float qc_qr_scale=1.0, float kc_scale=1.0, int? token_x_dtype=None, "
    "int? weight_dq_dtype=None, int? weight_uq_qr_dtype=None, int? weight_dkv_kr_dtype=None, int? kv_cache_dtype=None)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    chips=A2_AND_LATER,
    missing=(CLIPPING,),
    needs_values=_V3_NEEDS_VALUES,
)
class PrologV3Functional(PrologCall):
    def shapes(self) -> tuple[Tensor, ...]:
        return *empty_results(self), *(cache.new_empty(cache.shape) for cache in (self.kv_cache, self.kr_cache))

    def compute(self) -> tuple[Tensor, ...]:
        kv_cache, kr_cache = (x.clone(memory_format=torch.contiguous_format) for x in (self.kv_cache, self.kr_cache))
        return *run(self.replace(kv_cache=kv_cache, kr_cache=kr_cache)), kv_cache, kr_cache


@fused(
    "npu_mla_prolog_v2(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, Tensor weight_dkv_kr, "
    "Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos, Tensor cache_index, "
    "Tensor kv_cache, Tensor kr_cache, *, Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, "
    "Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, "
    "Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, float rmsnorm_epsilon_cq=1e-05, "
    'float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND") -> (Tensor, Tensor, Tensor, Tensor, Tensor)',
    writes=("kv_cache", "kr_cache"),
    returned_at=2,
    chips=A2_AND_LATER,
    needs_values=_SLOTS,
)
class PrologV2(PrologCall):
    """Before v3, the dtypes and the scales that are given imply the modes, and the sizes are DeepSeek-V3's."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if self.token_x.dtype == torch.int8:
            weights, cache = INT8, PER_TENSOR
        elif self.weight_uq_qr.dtype == torch.int8:
            weights, cache = QUERY_WEIGHT_ONLY, PER_CHANNEL
        else:
            weights, cache = PLAIN, 0
        self.given_scale = scale = self.quant_scale_ckv
        self.weight_quant_mode, self.kv_cache_quant_mode = weights, 0 if scale is None else cache
        self.query_quant_mode = int(self.quantises_query)
        if scale is not None and self.quantises_query:  # it has a place for each channel, and the card reads the first
            self.quant_scale_ckv = scale.flatten()[:1]

    def check(self) -> None:
        text = f"{running_op.get()} not support on this soc version, please use npu_mla_prolog_v3"
        limit(_HAS_EARLY_VERSIONS.here, "this op", "run on an A2 or A3", "a 950", Code.NOT_SUPPORT, upstream=text)
        self.check_ranks()
        x, cache = self.token_x, self.kv_cache
        require_choice("cache_mode", self.cache_mode, ("PA_BSND", "PA_NZ"))
        if self.quantises_query:
            require_shape("quant_scale_ckv", self.given_scale, (1, self.weight_uk.shape[2]))
        limit(self.weight_dq.shape == (7168, 1536), "weight_dq", "have shape [7168, 1536]", self.weight_dq.shape)
        limit(self.weight_uk.shape[1] == 128, "weight_uk", "have shape [heads, 128, 512]", self.weight_uk.shape)
        limit(x.dim() == 2 or x.shape[1] <= 16, "token_x", "have sequences of at most 16 tokens", x.shape)
        limit(len(x) <= 2**20, "token_x", f"have at most {2**20} tokens", x.shape)
        limit(cache.shape[1:2] in ((16,), (128,)), "kv_cache", "have a block size of 16 or 128", cache.shape)
        super().check()

    def returned(self, results: Results) -> tuple[Tensor, ...]:
        scale = results.query_scale
        return results.query, results.query_rope, scale if scale.dim() == 3 else scale.new_zeros(1)

    def shapes(self) -> tuple[Tensor, ...]:
        return self.returned(empty_results(self))

    def compute(self) -> tuple[Tensor, ...]:
        return self.returned(run(self))


@fused(
    "npu_mla_prolog(Tensor token_x, Tensor weight_dq, Tensor weight_uq_qr, Tensor weight_uk, Tensor weight_dkv_kr, "
    "Tensor rmsnorm_gamma_cq, Tensor rmsnorm_gamma_ckv, Tensor rope_sin, Tensor rope_cos, Tensor cache_index, "
    "Tensor kv_cache, Tensor kr_cache, *, Tensor? dequant_scale_x=None, Tensor? dequant_scale_w_dq=None, "
    "Tensor? dequant_scale_w_uq_qr=None, Tensor? dequant_scale_w_dkv_kr=None, Tensor? quant_scale_ckv=None, "
    "Tensor? quant_scale_ckr=None, Tensor? smooth_scales_cq=None, float rmsnorm_epsilon_cq=1e-05, "
    'float rmsnorm_epsilon_ckv=1e-05, str cache_mode="PA_BSND") -> (Tensor, Tensor, Tensor, Tensor)',
    writes=("kv_cache", "kr_cache"),
    returned_at=2,
    chips=A2_AND_LATER,
    needs_values=_SLOTS,
)
class Prolog(PrologV2):
    def check(self) -> None:
        limit_dtype("token_x", self.token_x, [torch.bfloat16])
        require(not self.quantises_query, "quant_scale_ckv", "be None with an int8 token_x before v2", "a tensor")
        super().check()

    def returned(self, results: Results) -> tuple[Tensor, ...]:
        return results[:2]
