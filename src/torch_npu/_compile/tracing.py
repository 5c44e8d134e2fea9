"""What Dynamo needs to know to trace a program that uses `torch.npu`."""

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.device_interface import DeviceInterface
from torch._dynamo.variables import TorchInGraphFunctionVariable

from torch_npu import npu
from torch_npu._core import dispatch
from torch_npu._watch.callbacks import Callbacks

# Their answers do not change under a running program, or are read once as they are for CUDA.
CONSTANT_FUNCTIONS = (
    npu.current_device,
    npu.device_count,
    npu.get_device_name,
    npu.get_soc_version,
    npu.is_available,
    npu.is_bf16_supported,
)
IN_GRAPH_FUNCTIONS = {"torch_npu.npu.stream": TorchInGraphFunctionVariable}


def hide_the_devices_python() -> None:
    """Where Dynamo runs a function eagerly, it would compile the Python of our kernels and rules as the program's."""
    callbacks = (getattr(Callbacks, name) for name in vars(Callbacks) if not name.startswith("_"))
    for function in (dispatch.run_kernel, *callbacks):
        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


class NpuInterface(DeviceInterface):
    device = npu.device
    Event = npu.Event
    Stream = npu.Stream

    class Worker(DeviceInterface.Worker):
        set_device = staticmethod(npu.set_device)
        current_device = staticmethod(npu.current_device)
        get_device_properties = staticmethod(npu.get_device_properties)  # type: ignore[assignment]


for _name in (
    "current_device",
    "current_stream",
    "device_count",
    "get_device_properties",
    "is_available",
    "is_bf16_supported",
    "memory_allocated",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
):
    setattr(NpuInterface, _name, staticmethod(getattr(npu, _name)))
