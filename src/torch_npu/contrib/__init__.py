"""Upstream's contributed layers and functions. `transfer_to_npu` acts when it is imported, so this never imports it."""

from torch_npu.contrib import function, module
from torch_npu.contrib.function import (
    matmul_transpose,
    npu_batched_multiclass_nms,
    npu_bbox_coder_decode_xywh2xyxy,
    npu_bbox_coder_encode_xyxy2xywh,
    npu_bbox_coder_encode_yolo,
    npu_ciou,
    npu_diou,
    npu_fast_condition_index_put,
    npu_fused_attention,
    npu_fused_attention_with_layernorm,
    npu_giou,
    npu_iou,
    npu_multiclass_nms,
    npu_ptiou,
    npu_single_level_responsible_flags,
    roll,
)
from torch_npu.contrib.module import (
    BiLSTM,
    ChannelShuffle,
    DCNv2,
    FastBatchNorm1d,
    FastBatchNorm2d,
    FastBatchNorm3d,
    FastSyncBatchNorm,
    Focus,
    FusedColorJitter,
    LabelSmoothingCrossEntropy,
    LinearA8W8Quant,
    LinearQuant,
    LinearWeightQuant,
    Mish,
    ModulatedDeformConv,
    MultiheadAttention,
    NpuCachedDropout,
    NpuDropPath,
    NpuFairseqDropout,
    Prefetcher,
    PSROIPool,
    ROIAlign,
    SiLU,
    Swish,
)

# As upstream's, the list names `fuse_add_softmax_dropout`, which is not here, so `import *` fails as on the card.
_UNLISTED = {"DropoutWithByteMask", "QuantConv2d", "dropout_with_byte_mask"}
__all__ = sorted({*function.__all__, *module.__all__} - _UNLISTED)
