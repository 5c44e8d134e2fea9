"""The arguments of an MLA prolog, and the card's limits on them."""

import torch
from torch import Tensor

from torch_npu._card.chips import ONLY_950
from torch_npu._card.errors import Code
from torch_npu._card.per_chip import PerChip
from torch_npu._ops.cache.pages import has_nz_format
from torch_npu._ops.call import FusedCall
from torch_npu._ops.checks import (
    limit,
    limit_chip,
    limit_dtype,
    note,
    one_of,
    require,
    require_choice,
    require_rank,
    require_shape,
    required,
)
from torch_npu._ops.mla.caches import check_caches, require_block_count
from torch_npu._ops.quant import mx
from torch_npu._ops.quant.dtypes import DType, kind_of, require_kind

PLAIN, QUERY_WEIGHT_ONLY, INT8, MXFP8, FP8, HIFLOAT8 = range(6)  # weight_quant_mode
PER_TENSOR, PER_CHANNEL, PER_TILE = 1, 2, 3  # kv_cache_quant_mode

_TAKES_MXFP8 = PerChip(False, A5=True)
_KINDS = (DType.bfloat16, DType.int8, DType.int8, DType.float8_e4m3fn, DType.float8_e4m3fn, DType.hifloat8)
_MX_SCALES = (
    "torch_npu supports the float8_e8m0 only in version later than v2.7., dequant_scale_x, dequant_scale_w_dq, "
    "dequant_scale_w_uq_qr, dequant_scale_w_dkv_kr Dtype in weight_quant_mode=3 must be torch.float8_e8m0fnu"
)
_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)


class PrologCall(FusedCall):
    """As `npu_mla_prolog_v3` takes them."""

    token_x: Tensor
    weight_dq: Tensor
    weight_uq_qr: Tensor
    weight_uk: Tensor
    weight_dkv_kr: Tensor
    rmsnorm_gamma_cq: Tensor
    rmsnorm_gamma_ckv: Tensor
    rope_sin: Tensor
    rope_cos: Tensor
    kv_cache: Tensor
    kr_cache: Tensor
    cache_index: Tensor | None
    dequant_scale_x: Tensor | None
    dequant_scale_w_dq: Tensor | None
    dequant_scale_w_uq_qr: Tensor | None
    dequant_scale_w_dkv_kr: Tensor | None
    quant_scale_ckv: Tensor | None
    quant_scale_ckr: Tensor | None
    smooth_scales_cq: Tensor | None
    rmsnorm_epsilon_cq: float
    rmsnorm_epsilon_ckv: float
    cache_mode: str
    weight_quant_mode: int
    kv_cache_quant_mode: int
    query_quant_mode: int
    actual_seq_len: Tensor | None = None
    k_nope_clip_alpha: Tensor | None = None
    query_norm_flag: bool = False
    ckvkr_repo_mode: int = 0
    quant_scale_repo_mode: int = 0
    tile_size: int = 128
    qc_qr_scale: float = 1.0
    kc_scale: float = 1.0
    token_x_dtype: int | None = None
    weight_dq_dtype: int | None = None
    weight_uq_qr_dtype: int | None = None
    weight_dkv_kr_dtype: int | None = None
    kv_cache_dtype: int | None = None

    @property
    def kind(self) -> DType:
        """The element type of whatever this call quantises."""
        return _KINDS[self.weight_quant_mode]

    @property
    def quantises_tokens(self) -> bool:
        return self.weight_quant_mode >= INT8

    @property
    def quantises_query(self) -> bool:
        return self.quantises_tokens and self.kv_cache_quant_mode == PER_TENSOR

    def check_ranks(self) -> None:
        for name, ranks in (("token_x", (2, 3)), ("weight_uk", (3,))):
            if (tensor := getattr(self, name)).dim() not in ranks:
                text = f"{name} dim num should be {one_of(ranks)}, but the actual value is {tensor.dim()}"
                require(False, name, f"have {one_of(ranks)} dimensions", tensor.shape, upstream=text)
        if (got := self.rope_sin.dim()) != (rank := self.token_x.dim()):
            text = f"when token_x dim num is {rank}, rope_sin dim num should be {rank}, but the actual value is {got}"
            require(False, "rope_sin", f"have {rank} dimensions", self.rope_sin.shape, upstream=text)
        require_rank("weight_dq", self.weight_dq, 2)

    def check(self) -> None:
        self.check_ranks()
        self._check_modes()
        self._check_shapes()
        self._check_dtypes()
        self._check_scales()
        self._check_caches()

    def _check_caches(self) -> None:
        latent, rotary, tokens = self.weight_uk.shape[2], self.rope_sin.shape[-1], self.token_x.shape[:-1]
        pairs = {"kv": (latent, self.kv_cache), "kr": (rotary, self.kr_cache)}
        if self.kv_cache_quant_mode == PER_TILE:
            require(latent % self.tile_size == 0, "tile_size", f"divide {latent}", self.tile_size)
            pairs = {"kv": (latent + 2 * rotary + 4 * (latent // self.tile_size), self.kv_cache)}
        mode = f"with cache_mode {self.cache_mode}"
        if not self.cache_mode.startswith("PA"):
            limit(self.cache_index is None, "cache_index", f"be None {mode}", "a tensor")
            for name, (width, cache) in pairs.items():
                require_shape(f"{name}_cache", cache, (*tokens, 1, width))
            return
        index = required("cache_index", self.cache_index, mode)
        require_rank("kv_cache", self.kv_cache, 4)
        size = self.kv_cache.shape[1]
        fits = size % 16 == 0 and size <= 1024
        limit(fits, "kv_cache", "have a block size that is a multiple of 16, up to 1024", size)
        limit_dtype("cache_index", index, [torch.int64])
        if "BLK" not in self.cache_mode:
            require_shape("cache_index", index, tokens)
        elif len(tokens) == 2:
            require_block_count("cache_index", index, [tokens[1]] * tokens[0], self.kv_cache)
        else:
            ends = required("actual_seq_len", self.actual_seq_len, f"{mode} and a 2-D token_x")
            require_rank("actual_seq_len", ends, 1)
        check_caches(nz=self.cache_mode.endswith("NZ"), **pairs)

    def _check_modes(self) -> None:
        weights, cache = self.weight_quant_mode, self.kv_cache_quant_mode
        require_choice("weight_quant_mode", weights, range(len(_KINDS)))
        if weights == MXFP8 and not _TAKES_MXFP8.here:
            text = "When weight_quant_mode is 3, not support on this soc version."
            limit(False, "weight_quant_mode 3", "run on the 950", weights, Code.NOT_SUPPORT, upstream=text)
        elif weights > INT8:
            limit_chip(ONLY_950, f"weight_quant_mode {weights}")
        caches = (0,) if weights == PLAIN else (0, PER_TENSOR if self.quantises_tokens else PER_CHANNEL, PER_TILE)
        require_choice(f"kv_cache_quant_mode, with weight_quant_mode {weights},", cache, caches)
        implied = {"query_quant_mode": PER_TENSOR, "ckvkr_repo_mode": PER_TILE, "quant_scale_repo_mode": PER_TILE}
        for name, mode in implied.items():
            require_choice(f"{name}, with kv_cache_quant_mode {cache},", getattr(self, name), [int(cache == mode)])
        unpaged = "TND" if self.token_x.dim() == 2 else "BSND"
        others = () if cache == PER_TILE else ("PA_NZ", "PA_BLK_NZ")
        require_choice("cache_mode", self.cache_mode, ("PA_BSND", "PA_BLK_BSND", *others, unpaged))
        if cache == PER_TILE:
            require_choice("tile_size", self.tile_size, [128])

    def _check_shapes(self) -> None:
        (*tokens, hidden), rank = self.token_x.shape, self.weight_dq.shape[1]
        (heads, width, latent), rotary = self.weight_uk.shape, self.rope_sin.shape[-1]
        shapes = {
            "weight_dq": (hidden, rank),
            "weight_uq_qr": (rank, heads * (width + rotary)),
            "weight_dkv_kr": (hidden, latent + rotary),
            "rmsnorm_gamma_cq": (rank,),
            "rmsnorm_gamma_ckv": (latent,),
            "rope_sin": (*tokens, rotary),
            "rope_cos": (*tokens, rotary),
        }
        for name, shape in shapes.items():
            require_shape(name, getattr(self, name), shape)
        require(rotary and rotary % 2 == 0, "rope_sin", "have an even last dimension", self.rope_sin.shape)
        limit(len(tokens) == 1 or tokens[0] <= 65536, "token_x", "have at most 65536 sequences", self.token_x.shape)
        limit(hidden in _HIDDEN_SIZES, "token_x", f"have a hidden size among {_HIDDEN_SIZES}", hidden)
        limit(rank in (1536, 2048), "weight_dq", "have 1536 or 2048 columns", rank)
        fits = heads in (1, 2, 4, 8, 16, 32, 64, 128) and width in (128, 192) and latent == 512
        limit(fits, "weight_uk", "have shape [a power of two up to 128, 128 or 192, 512]", self.weight_uk.shape)
        limit(rotary == 64, "rope_sin", "have a last dimension of 64", self.rope_sin.shape)

    def _check_dtypes(self) -> None:
        declared = self.token_x_dtype, self.weight_dq_dtype, self.weight_uq_qr_dtype, self.weight_dkv_kr_dtype
        if self.weight_quant_mode == HIFLOAT8 and self.token_x.dtype == torch.uint8 and None in declared:
            text = (
                "when weight_quant_mode is 5 and input dtype is hifloat8, "
                "token_x_dtype,weight_dq_dtype,weight_uq_qr_dtype,weight_dkv_kr_dtype cannot be null."
            )
            require(False, "the dtypes of token_x and the weights", "be given", declared, upstream=text)
        quantised = {
            "token_x": self.quantises_tokens,
            "weight_dq": self.quantises_tokens,
            "weight_uq_qr": True,
            "weight_dkv_kr": self.quantises_tokens,
            "kv_cache": self.kv_cache_quant_mode != 0,
        }
        for name, is_quantised in quantised.items():
            tensor, needed = getattr(self, name), self.kind if is_quantised else DType.bfloat16
            require_kind(
                f"{name}, in these quant modes,", kind_of(name, tensor, getattr(self, f"{name}_dtype")), [needed]
            )
            if name.startswith("weight") and not has_nz_format(tensor):
                note(
                    f"The card takes {name} only in the FRACTAL_NZ format.",
                    f"Pass torch_npu.npu_format_cast({name}, 29).",
                )
        if self.kv_cache_quant_mode != PER_TILE:
            needed = DType.int8 if self.kv_cache_quant_mode == PER_CHANNEL else DType.bfloat16
            require_kind("kr_cache, in these quant modes,", kind_of("kr_cache", self.kr_cache), [needed])
        for name in ("weight_uk", "rmsnorm_gamma_cq", "rmsnorm_gamma_ckv", "rope_sin", "rope_cos"):
            limit_dtype(name, getattr(self, name), [torch.bfloat16])
        limit_dtype("actual_seq_len", self.actual_seq_len, [torch.int32])

    def _check_scales(self) -> None:
        weights, cache = self.weight_quant_mode, self.kv_cache_quant_mode
        tokens, hidden = self.token_x.shape[:-1].numel(), self.token_x.shape[-1]

        def by_column(weight: Tensor) -> tuple[int, ...]:
            return (weight.shape[1], weight.shape[0] // mx.BLOCK) if weights == MXFP8 else (1, weight.shape[1])

        # When each scale applies, and its shape.
        scales = {
            "dequant_scale_x": (self.quantises_tokens, (tokens, hidden // mx.BLOCK if weights == MXFP8 else 1)),
            "dequant_scale_w_dq": (self.quantises_tokens, by_column(self.weight_dq)),
            "dequant_scale_w_uq_qr": (weights != PLAIN, by_column(self.weight_uq_qr)),
            "dequant_scale_w_dkv_kr": (self.quantises_tokens, by_column(self.weight_dkv_kr)),
            "quant_scale_ckv": (0 < cache < PER_TILE, (1,) if cache == PER_TENSOR else (1, self.weight_uk.shape[2])),
            "quant_scale_ckr": (cache == PER_CHANNEL, (1, self.rope_sin.shape[-1])),
            "smooth_scales_cq": (weights not in (PLAIN, MXFP8), (1, self.weight_dq.shape[1])),
            "k_nope_clip_alpha": (cache == PER_TILE, (1,)),
        }
        for name, (applies, shape) in scales.items():
            scale = getattr(self, name)
            if not applies:
                require(scale is None, name, "be None in these quant modes", "a tensor")
            elif scale is None:
                require(name in ("smooth_scales_cq", "k_nope_clip_alpha"), name, "be given in these quant modes", None)
            else:
                require_shape(name, scale, shape)
                dtype = torch.float8_e8m0fnu if weights == MXFP8 and name.startswith("dequant") else torch.float32
                text = _MX_SCALES if dtype == torch.float8_e8m0fnu else ""
                require(scale.dtype == dtype, name, f"have dtype {one_of([dtype])}", scale.dtype, upstream=text)
