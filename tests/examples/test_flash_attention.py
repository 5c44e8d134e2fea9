import torch

from examples import flash_attention


def test_every_kind_of_batch_matches_eager_attention_on_the_cpu():
    with torch.autograd.profiler.profile() as profile:
        errors, same_tokens = flash_attention.compare("llama", torch.float16)
    assert same_tokens
    assert len(errors) == 5 and all(error < 0.01 for pair in errors.values() for error in pair)
    assert {"npu::npu_fusion_attention", "npu::npu_fusion_attention_grad"} <= {e.name for e in profile.function_events}
