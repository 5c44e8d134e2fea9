"""`npu_fused_infer_attention_score`, its version 2, and the ops that prepare their `out` overloads for a graph."""

from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_npu._card.chips import A2_AND_LATER
from torch_npu._ops.attention.inference import NEEDS_VALUES, Plan
from torch_npu._ops.attention.inference_call import InferenceCall
from torch_npu._ops.attention.inference_operands import FLOAT8_WITHOUT_ROPE, PAGED_GROUP_SCALES
from torch_npu._ops.checks import require, require_shape
from torch_npu._ops.registry import fused

_MISSING = (FLOAT8_WITHOUT_ROPE, PAGED_GROUP_SCALES)

_version_1 = partial(fused, chips=A2_AND_LATER, missing=_MISSING, needs_values=NEEDS_VALUES)
_version_2 = partial(fused, chips=A2_AND_LATER, missing=(*_MISSING, "quant_scale_p"), needs_values=NEEDS_VALUES)


@_version_1(
    "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, "
    "Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, "
    "Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, "
    "Tensor? quant_offset2=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, "
    "Tensor? value_antiquant_offset=None, Tensor? block_table=None, Tensor? query_padding_size=None, "
    "Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, "
    "SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647, "
    'int next_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0, '
    "int inner_precise=0, int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0, "
    "int value_antiquant_mode=0, bool softmax_lse_flag=False) -> (Tensor, Tensor)",
)
class InferAttention(InferenceCall):
    @cached_property
    def plan(self) -> Plan | None:
        return Plan(self) if self.query.numel() and self.key.numel() else None

    def check(self) -> None:
        super().check()
        _ = self.plan

    def compute(self) -> Any:
        out, lse = self.empty_results()
        out.view(-1).view(torch.uint8).zero_()
        lse.fill_(-torch.inf)
        if self.plan:
            self.plan.run(out, lse)
        return out, lse


@_version_1(
    "npu_fused_infer_attention_score.out(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, "
    "Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, "
    "Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, Tensor? quant_scale2=None, "
    "Tensor? quant_offset2=None, Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, "
    "Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, "
    "Tensor? value_antiquant_offset=None, Tensor? block_table=None, Tensor? query_padding_size=None, "
    "Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, "
    "SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, Tensor? key_rope=None, "
    "Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, int pre_tokens=2147483647, "
    'int next_tokens=2147483647, str input_layout="BSH", int num_key_value_heads=0, int sparse_mode=0, '
    "int inner_precise=0, int block_size=0, int antiquant_mode=0, int key_antiquant_mode=0, "
    "int value_antiquant_mode=0, bool softmax_lse_flag=False, Tensor? workspace=None, Tensor[] out)"
    " -> (Tensor, Tensor)",
    writes=("out",),
)
class InferAttentionInto(InferAttention):
    workspace: Tensor | None
    out: list[Tensor]

    def check(self) -> None:
        require(len(self.out) == 2, "out", "be a list of 2 tensors", len(self.out))
        super().check()
        for index, (shape, dtype) in enumerate(self.result_types[: 1 + self.softmax_lse_flag]):
            target = self.out[index]
            require_shape(f"out[{index}]", target, tuple(shape))
            require(target.dtype == dtype, f"out[{index}]", f"have dtype {dtype}", target.dtype)

    def shapes(self) -> None:
        return None

    def compute(self) -> None:
        for target, result in zip(self.out, super().compute()[: 1 + self.softmax_lse_flag], strict=False):
            target.copy_(result)


@fused(
    "_npu_fused_infer_attention_score_get_max_workspace(Tensor query, Tensor key, Tensor value, *, "
    "Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, "
    "SymInt[]? actual_seq_lengths_kv=None, Tensor? dequant_scale1=None, Tensor? quant_scale1=None, "
    "Tensor? dequant_scale2=None, Tensor? quant_scale2=None, Tensor? quant_offset2=None, "
    "Tensor? antiquant_scale=None, Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, "
    "Tensor? key_antiquant_offset=None, Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, "
    "Tensor? block_table=None, Tensor? query_padding_size=None, Tensor? kv_padding_size=None, "
    "Tensor? key_shared_prefix=None, Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None, "
    "Tensor? query_rope=None, Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1, "
    'float scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, int antiquant_mode=0, "
    "int key_antiquant_mode=0, int value_antiquant_mode=0, bool softmax_lse_flag=False) -> Tensor",
    chips=A2_AND_LATER,
)
class Workspace(InferenceCall):
    def shapes(self) -> Tensor:
        return self.query.new_empty(0)

    compute = shapes  # the emulator needs none


@fused(
    '_npu_fused_infer_attention_score_infer_output(Tensor query, Tensor value, *, str input_layout="BSH", '
    "Tensor? quant_scale2=None, Tensor? block_table=None, int num_heads=1, int num_key_value_heads=0, "
    "bool softmax_lse_flag=False, Tensor? query_rope=None) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
)
class Outputs(InferenceCall):
    def compute(self) -> tuple[Tensor, ...]:
        return tuple(result.zero_() for result in self.empty_results())


class _Version2(InferenceCall):
    actual_seq_qlen: list[int] | None
    actual_seq_kvlen: list[int] | None
    dequant_scale_key: Tensor | None
    dequant_offset_key: Tensor | None
    dequant_scale_value: Tensor | None
    dequant_offset_value: Tensor | None
    key_quant_mode: int
    value_quant_mode: int
    quant_scale_out: Tensor | None
    quant_offset_out: Tensor | None
    num_query_heads: int
    softmax_scale: float
    return_softmax_lse: bool
    # The card does not read the first of these, and the others repeat a tensor's own dtype.
    dequant_scale_key_rope: Tensor | None
    query_rope_dtype: int | None
    key_rope_dtype: int | None
    key_shared_prefix_dtype: int | None
    value_shared_prefix_dtype: int | None
    dequant_scale_query_dtype: int | None
    dequant_scale_key_dtype: int | None
    dequant_scale_value_dtype: int | None
    dequant_scale_key_rope_dtype: int | None

    limits_prompts_with_scaled_keys = True
    names: ClassVar = {
        "actual_seq_lengths": "actual_seq_qlen",
        "actual_seq_lengths_kv": "actual_seq_kvlen",
        "key_antiquant_scale": "dequant_scale_key",
        "key_antiquant_offset": "dequant_offset_key",
        "value_antiquant_scale": "dequant_scale_value",
        "value_antiquant_offset": "dequant_offset_value",
        "key_antiquant_mode": "key_quant_mode",
        "value_antiquant_mode": "value_quant_mode",
        "quant_scale2": "quant_scale_out",
        "quant_offset2": "quant_offset_out",
        "num_heads": "num_query_heads",
        "scale": "softmax_scale",
        "softmax_lse_flag": "return_softmax_lse",
    }


@_version_2(
    "npu_fused_infer_attention_score_v2(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, "
    "SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None, "
    "Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, "
    "Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, "
    "Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int num_query_heads=1, "
    "int num_key_value_heads=0, float softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, "
    'str input_layout="BSH", int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, '
    "int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, int? query_dtype=None, "
    "int? key_dtype=None, int? value_dtype=None, int? query_rope_dtype=None, int? key_rope_dtype=None, "
    "int? key_shared_prefix_dtype=None, int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, "
    "int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, "
    "int? out_dtype=None) -> (Tensor, Tensor)",
)
class InferAttentionV2(_Version2, InferAttention):
    pass


@_version_2(
    "npu_fused_infer_attention_score_v2.out(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, "
    "SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None, "
    "Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, "
    "Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, "
    "Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None, int num_query_heads=1, "
    "int num_key_value_heads=0, float softmax_scale=1.0, int pre_tokens=2147483647, int next_tokens=2147483647, "
    'str input_layout="BSH", int sparse_mode=0, int block_size=0, int query_quant_mode=0, int key_quant_mode=0, '
    "int value_quant_mode=0, int inner_precise=0, bool return_softmax_lse=False, int? query_dtype=None, "
    "int? key_dtype=None, int? value_dtype=None, int? query_rope_dtype=None, int? key_rope_dtype=None, "
    "int? key_shared_prefix_dtype=None, int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, "
    "int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, "
    "int? out_dtype=None, Tensor? workspace=None, Tensor[] out) -> (Tensor, Tensor)",
    writes=("out",),
)
class InferAttentionV2Into(_Version2, InferAttentionInto):
    pass


@fused(
    "_npu_fused_infer_attention_score_v2_get_max_workspace(Tensor query, Tensor key, Tensor value, *, "
    "Tensor? query_rope=None, Tensor? key_rope=None, Tensor? pse_shift=None, Tensor? atten_mask=None, "
    "SymInt[]? actual_seq_qlen=None, SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, "
    "Tensor? dequant_scale_query=None, Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None, "
    "Tensor? dequant_scale_value=None, Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, "
    "Tensor? quant_scale_out=None, Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, "
    "Tensor? learnable_sink=None, int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0, "
    'int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", int sparse_mode=0, '
    "int block_size=0, int query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0, int inner_precise=0, "
    "bool return_softmax_lse=False, int? query_dtype=None, int? key_dtype=None, int? value_dtype=None, "
    "int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None, "
    "int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, int? dequant_scale_key_dtype=None, "
    "int? dequant_scale_value_dtype=None, int? dequant_scale_key_rope_dtype=None, int? out_dtype=None) -> Tensor",
    chips=A2_AND_LATER,
)
class WorkspaceV2(_Version2, Workspace):
    pass


@fused(
    "_npu_fused_infer_attention_score_v2_infer_output(Tensor query, Tensor value, *, int? query_dtype=None, "
    'int? value_dtype=None, str input_layout="BSH", Tensor? quant_scale_out=None, Tensor? block_table=None, '
    "int num_query_heads=1, int num_key_value_heads=0, bool return_softmax_lse=False, Tensor? query_rope=None, "
    "int? out_dtype=None) -> (Tensor, Tensor)",
    chips=A2_AND_LATER,
)
class OutputsV2(_Version2, Outputs):
    pass
