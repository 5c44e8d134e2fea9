"""vllm-ascend calls this as each worker starts."""


def _register_atb_extensions() -> None:
    """There is no library to load: the ATB ops are registered with the other fused ops."""
