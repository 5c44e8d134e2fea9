"""The changes made to torch itself, each with its reason.

Others are made only when a program asks for them: by `_dry_run/patches.py` in a dry run, by
`contrib/transfer_to_npu.py` and, once Triton is imported, by `_torch_npu_triton`. Kernels join the dispatcher in
`_aten/`, in `_hccl/kernels.py` and, for hazard checks on the host's ops, in `_core/csrc/hazards.cpp`.
"""

import contextlib
import functools
import importlib
import os
import sys
import warnings
from typing import Any

import torch
import wrapt
from torch.multiprocessing import reductions
from torch.utils.dlpack import DLDeviceType

from torch_npu import _C, _ops, distributed, npu, utils
from torch_npu._card import processes, runtime, settings
from torch_npu._core import native
from torch_npu._hccl import channel, group, kernels, registration, work
from torch_npu._watch import hazards, journaling, leftovers
from torch_npu.multiprocessing.reductions import _reduce_npu_tensor
from torch_npu.npu import _comm
from torch_npu.utils._module import cast_weight


@functools.cache
def apply() -> None:
    """Only the first call acts, as upstream's `_apply_all_patches`, which sglang calls again."""
    _name_the_backend()
    _load_fused_ops_on_demand()
    _add_hccl()
    _alias_submodules()
    _add_the_cards_names()
    _add_byte_mask_dropout()
    _print_through_the_host()
    _name_the_dlpack_device()
    _share_between_processes()
    _guard_the_host_cache()
    _keep_formats_in_checkpoints()
    _keep_formats_in_deep_copies()
    _support_data_parallel()
    _cast_weights_as_modules_move()
    _step_tensor_by_tensor_before_a2()
    _explain_a_late_import()
    # At once, since models are built before the device is first used. A bad value raises when it is.
    with contextlib.suppress(settings.SettingError):
        _start_dry_run()
    runtime.on_start(_start_dry_run)
    hazards.first_use_listeners.append(_see_reads_on_the_host)
    journaling.when_reporting(_notice_cuda_leftovers)
    runtime.when_started(_run_backward_on_the_calling_thread)
    runtime.when_started(processes.announce)
    # These modules take seconds to import, so their patches wait until the program does.
    wrapt.register_post_import_hook(_teach_dynamo_the_device, "torch._dynamo")
    wrapt.register_post_import_hook(_add_compile_backends, "torch._dynamo.backends.debugging")
    wrapt.register_post_import_hook(_scale_sharded_gradients, "torch.distributed.fsdp.sharded_grad_scaler")
    wrapt.register_post_import_hook(_admit_to_flex_attention, "torch.nn.attention.flex_attention")
    wrapt.register_post_import_hook(_import_torchvision_without_kernels, "torchvision.extension")
    wrapt.register_post_import_hook(_run_triton_on_the_npu, "triton")
    wrapt.register_post_import_hook(_teach_dynamo_triton, "torch._dynamo")
    wrapt.register_post_import_hook("_torch_npu_mindspeed:install", "mindspeed.op_builder")
    wrapt.register_post_import_hook(
        "_torch_npu_mindspeed.views:spare_our_kernels", "mindspeed.core.megatron_basic.requirements_basic"
    )


def _start_dry_run() -> None:
    """It has changes of its own, which no other run pays for."""
    if settings.wants_dry_run() and not native.is_dry_run():
        from torch_npu._dry_run import patches

        patches.start()


def _name_the_backend() -> None:
    """PyTorch's own hooks: the device type `npu`, `torch.npu`, and `.npu()` and `.is_npu` on tensors and modules."""
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", npu)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def _load_fused_ops_on_demand() -> None:
    """They are registered at first need. TorchScript looks a saved op up in C++, where no hook can step in."""

    class Namespace(torch._ops._OpNamespace):
        __module__ = "torch._ops"  # its ops inherit this, and `torch.fx` prints them by it

        def __getattr__(self, name: str) -> Any:
            is_known = name.startswith("__") or torch._C._jit_get_schemas_for_operator(f"{self.name}::{name}")
            # `Library.define` asks whether a name is new.
            if not is_known and sys._getframe(1).f_globals is not vars(torch.library):
                _ops.load()
            return super().__getattr__(name)

    for namespace in (torch.ops.npu, torch.ops.atb, torch.ops.npu_emu):
        namespace.__class__ = Namespace
    load_script = torch.jit.load

    @functools.wraps(load_script)
    def load(*args: Any, **kwargs: Any) -> Any:
        _ops.load()
        return load_script(*args, **kwargs)

    torch.jit.load = load
    runtime.on_start(_ops.load, is_first=True)


def _alias_submodules() -> None:
    """Otherwise `import torch.npu.streams` would load a second copy, with its own classes and state."""
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_npu.npu."):
            sys.modules[name.replace("torch_npu.", "torch.", 1)] = module


def _add_the_cards_names() -> None:
    """What upstream adds to PyTorch's own lists: a version, `.npu()` on lazy modules, a name in old checkpoints."""
    torch.version.cann = utils.get_cann_version()  # type: ignore[attr-defined]
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(torch.Tensor.npu)  # type: ignore[attr-defined]
    torch.serialization.add_safe_globals([utils.storage._rebuild_npu_tensor])


def _add_byte_mask_dropout() -> None:
    """Upstream puts these two of `contrib` in `torch.nn`, deprecated. `contrib` is imported only when one is called."""

    def add(owner: Any, package: str, name: str) -> None:
        def forward(*args: Any, **kwargs: Any) -> Any:
            warnings.warn(f"{owner.__name__}.{name} is deprecated. Use {package}.{name}.", stacklevel=2)
            return getattr(importlib.import_module(package), name)(*args, **kwargs)

        forward.__name__ = forward.__qualname__ = name
        setattr(owner, name, forward)

    add(torch.nn, "torch_npu.contrib.module", "DropoutWithByteMask")
    add(torch.nn.functional, "torch_npu.contrib.function", "dropout_with_byte_mask")


def _is_dense_npu(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "npu" and tensor.layout is torch.strided and not tensor.is_nested


def _print_through_the_host() -> None:
    """Formatting runs float64 and masking ops, which must not trip the card's rules or use its memory."""
    format_values = torch._tensor_str._tensor_str

    @functools.wraps(format_values)
    def _tensor_str(self: torch.Tensor, indent: int) -> str:
        holds_its_values = (
            type(self).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not self._is_zerotensor()
        )
        return format_values(native.twin(self) if holds_its_values and _is_dense_npu(self) else self, indent)

    torch._tensor_str._tensor_str = _tensor_str


def _name_the_dlpack_device() -> None:
    """`torch.from_dlpack` asks this method first, and it knows the backend only by the name it had before renaming."""
    original = torch.Tensor.__dlpack_device__

    @functools.wraps(original)
    def __dlpack_device__(self: torch.Tensor) -> Any:
        return (DLDeviceType.kDLExtDev, self.device.index) if self.device.type == "npu" else original(self)

    torch.Tensor.__dlpack_device__ = __dlpack_device__  # type: ignore[method-assign]


def _share_between_processes() -> None:
    """PyTorch has no hook for this, and would treat an npu storage as the CPU's. Callers also use these by name."""
    reduce_others, reduce_other_storage = reductions.reduce_tensor, reductions.reduce_storage

    @functools.wraps(reduce_others)
    def reduce_tensor(tensor: torch.Tensor) -> Any:
        # The original refuses a tensor that is not a leaf.
        return _reduce_npu_tensor(tensor) if _is_dense_npu(tensor) and tensor.is_leaf else reduce_others(tensor)

    @functools.wraps(reduce_other_storage)
    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        if storage.device.type == "npu":
            raise RuntimeError("Cannot pickle NPU storage; try pickling a NPU tensor instead")
        return reduce_other_storage(storage)

    reductions.reduce_tensor, reductions.reduce_storage = reduce_tensor, reduce_storage
    reductions.init_reductions()


def _guard_the_host_cache() -> None:
    """`torch.accelerator.empty_host_cache` follows a null pointer when pinned memory has no caching allocator."""
    torch._C._accelerator_emptyHostCache = npu.host_empty_cache


def _support_data_parallel() -> None:
    """`nn.DataParallel` picks the npu by itself, then calls these, which only CUDA builds have. Upstream adds them."""
    vars(torch._C).update({function.__name__: function for function in _comm.FUNCTIONS})


def _cast_weights_as_modules_move() -> None:
    """Where internal formats are allowed, upstream's `to` and `npu` give some layers' weights one."""
    cls: Any = torch.nn.Module
    move, move_to_npu = cls.to, cls.npu

    @functools.wraps(move)
    def to(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        cast_weight(move(self, *args, **kwargs), torch._C._nn._parse_to(*args, **kwargs)[0])
        return self

    @functools.wraps(move_to_npu)
    def to_npu(self: torch.nn.Module, device: Any = None) -> Any:
        move_to_npu(self, device)
        cast_weight(self, torch.device("npu", device) if isinstance(device, int) else device or "npu")
        return self

    cls.to, cls.npu, cls.cast_weight = to, to_npu, cast_weight


def _step_tensor_by_tensor_before_a2() -> None:
    """Upstream's optimizers choose the `_foreach_` ops, which take no internal formats, only from A2 on."""
    module: Any = sys.modules["torch.optim.optimizer"]
    original = module._get_foreach_kernels_supported_devices

    def devices() -> list[str]:
        lacks_them = native.is_started() and not runtime.chip().is_a2_or_later
        return [device for device in original() if not (lacks_them and device == "npu")]

    module._get_foreach_kernels_supported_devices = devices


def _keep_formats_in_checkpoints() -> None:
    """The card stores a tensor's format in this metadata. PyTorch's hook for it needs TorchScript's C++ headers."""
    get_metadata, set_metadata = torch._utils.get_tensor_metadata, torch._utils.set_tensor_metadata

    @functools.wraps(get_metadata)
    def get_tensor_metadata(tensor: torch.Tensor) -> dict[str, bool]:
        return get_metadata(tensor) | (utils.storage._describe_format(tensor) if _is_dense_npu(tensor) else {})

    @functools.wraps(set_metadata)
    def set_tensor_metadata(tensor: torch.Tensor, metadata: dict[str, bool]) -> None:
        set_metadata(tensor, metadata)
        if _is_dense_npu(tensor):
            utils.storage._restore_format(tensor, metadata)

    torch._utils.get_tensor_metadata, torch._utils.set_tensor_metadata = get_tensor_metadata, set_tensor_metadata


def _keep_formats_in_deep_copies() -> None:
    """`copy.deepcopy` of a tensor clones its storage as plain bytes; the card's copy keeps the format."""
    clone_bytes = torch.UntypedStorage.clone

    @functools.wraps(clone_bytes)
    def clone(self: torch.UntypedStorage) -> torch.UntypedStorage:
        copy = clone_bytes(self)
        if self.device.type == "npu" and self.resizable():
            source, target = map(_C._tensor_construct_from_storage, (self, copy))
            native.set_format(target, native.get_format(source), native.get_base_sizes(source))
        return copy

    torch.UntypedStorage.clone = clone  # type: ignore[assignment]


def _explain_a_late_import() -> None:
    """Autograd counts the devices at its first backward, and later fails an internal assert on any that it missed."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
        return
    original = torch.autograd._engine_run_backward

    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            if "device_ready_queues_" not in str(error):
                raise
            raise RuntimeError(
                "Autograd started before the npu existed. Import torch_npu before the first backward, "
                "or unset TORCH_DEVICE_BACKEND_AUTOLOAD."
            ) from None

    torch.autograd._engine_run_backward = run_backward


def _see_reads_on_the_host() -> None:
    """For hazard checks only: these two reach a tensor's bytes without the dispatcher."""
    from torch_npu._watch import arrays

    to_list, to_array = torch.Tensor.tolist, torch.Tensor.numpy

    @functools.wraps(to_list)
    def tolist(self: torch.Tensor) -> Any:
        if not torch.compiler.is_compiling():
            native.note_host_read(self, "Tensor.tolist")
        return to_list(self)

    @functools.wraps(to_array)
    def numpy(self: torch.Tensor, **options: bool) -> Any:
        array = to_array(self, **options)
        is_suspect = not torch.compiler.is_compiling() and self.is_cpu and native.may_hold_poison(self)
        return arrays.watching(array, self) if is_suspect else array

    torch.Tensor.tolist, torch.Tensor.numpy = tolist, numpy  # type: ignore[method-assign, assignment]


def _notice_cuda_leftovers() -> None:
    """These two go wrong with no call to the device."""
    torch.amp.custom_fwd = leftovers.watching_custom_fwd(torch.amp.custom_fwd)
    torch.autocast.__init__ = leftovers.watching_autocast(torch.autocast.__init__)  # type: ignore[method-assign]


def _run_backward_on_the_calling_thread() -> None:
    """As for the CPU. An autograd worker would get an OpenMP team and a heap of its own, which slow every kernel."""
    torch.autograd.set_multithreading_enabled(False)


def _teach_dynamo_the_device(dynamo: Any) -> None:
    """Inductor has no npu, so its npu graphs go to our backend."""
    from torch_npu._compile import backend, tracing

    dynamo.device_interface.register_interface_for_device("npu", tracing.NpuInterface)
    dynamo.trace_rules.torch_name_rule_map.append(tracing.IN_GRAPH_FUNCTIONS)
    dynamo.trace_rules.clear_lru_cache()
    for function in tracing.CONSTANT_FUNCTIONS:
        dynamo.assume_constant_result(function)
    tracing.hide_the_devices_python()
    inductor = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        if backend.uses_npu(graph):
            leftovers.note_inductor()
            return backend.compile_graph(graph, inputs)
        return inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]


def _add_compile_backends(debugging: Any) -> None:
    """Upstream's backends, and `aot_eager` with the layouts of its npu graphs mended."""
    from torch_npu._compile import backend

    for name, compile_graph in backend.BY_NAME.items():
        debugging.register_backend(compile_graph, name)
    run_graph = debugging.boxed_nop

    def boxed_nop(graph: Any, example_inputs: Any) -> Any:
        if backend.uses_npu(graph):
            backend.keep_traced_layouts(graph)
        return run_graph(graph, example_inputs)

    debugging.boxed_nop = boxed_nop


def _import_torchvision_without_kernels(extension: Any) -> None:
    """PyPI's torchvision cannot load its kernels beside a CPU build of torch, and then trips over these two names.

    vllm-ascend imports it for every model. Calling one of its kernels still raises torchvision's own error.
    """
    if not extension._has_ops():
        for name in ("torchvision::nms", "torchvision::qnms"):
            torch.library.define(name, "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


def _scale_sharded_gradients(module: Any) -> None:
    """FSDP's scaler is CUDA's by default, and without CUDA it turns itself off. Upstream replaces it too."""
    module.ShardedGradScaler = npu.amp.grad_scaler._combine_with_sharding(module.ShardedGradScaler)


def _admit_to_flex_attention(module: Any) -> None:
    """It has a fixed list of devices, and autocast only for those. Upstream adds the npu to both."""
    validate_others, autocast = module._validate_device, torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    operators = torch.ops.higher_order

    def validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "npu":
            validate_others(query, key, value)

    def below_autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(autocast)):
            return operator(*args, **kwargs)

    def forward(*args: Any, **kwargs: Any) -> Any:
        narrowed = torch.amp.autocast_mode._cast(args[:3], "npu", torch.get_autocast_dtype("npu"))
        return below_autocast(operators.flex_attention, *narrowed, *args[3:], **kwargs)

    module._validate_device = validate_device
    operators.flex_attention.py_impl(autocast)(forward)
    backward = operators.flex_attention_backward
    backward.py_impl(autocast)(functools.partial(below_autocast, backward))


def _run_triton_on_the_npu(triton: Any) -> None:
    """Triton imports its Ascend backend by itself, except from a source tree, which has no entry points."""
    import _torch_npu_triton  # noqa: F401


def _teach_dynamo_triton(dynamo: Any) -> None:
    """Dynamo puts Triton kernels in its graphs only for the devices on a fixed list."""
    wrapt.register_post_import_hook("_torch_npu_triton.tracing:install", "triton")


def _add_hccl() -> None:
    """The backend, and the two names that upstream adds to `torch.distributed`."""
    registration.register()
    vars(torch.distributed).update(
        is_hccl_available=distributed.is_hccl_available, reinit_process_group=distributed.reinit_process_group
    )
    _reach_hccl_groups()
    _reach_hccl_works()
    _synchronize_hccl_with_the_device()
    group.first_use_listeners.append(_differentiate_all_gather_on_hccl)


def _reach_hccl_groups() -> None:
    """These methods call a backend's C++ half, which for hccl is an empty shell."""
    cls: Any = torch.distributed.ProcessGroup
    register = cls._register_backend

    def register_backend(self: Any, device: torch.device, backend_type: Any, backend: Any = None) -> None:
        register(self, device, backend_type, backend)
        if kernels.as_hccl(backend):
            # With no backend named, PyTorch makes Gloo the default though the group has none, and DDP fails.
            self._set_default_backend(backend_type)

    def forward(name: str) -> None:
        original = getattr(cls, name)

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if backend := kernels.backend_of(self):
                if not name.endswith("coalescing"):
                    getattr(backend, name)()
                elif torch.device(*args, *kwargs.values()).type == "npu":
                    return getattr(backend, name)()
            return original(self, *args, **kwargs)

        # By the name of the calling function, pybind11 knows not to treat it as a Python subclass's override.
        method.__code__ = method.__code__.replace(co_name=name)
        setattr(cls, name, method)

    cls._register_backend = register_backend
    for name in ("_start_coalescing", "_end_coalescing", "shutdown", "abort"):
        forward(name)


def _reach_hccl_works() -> None:
    """PyTorch's handle for a work written in Python forwards only `wait` and `get_future`."""

    def forward(name: str) -> None:
        original = getattr(torch.distributed.Work, name)

        def method(self: torch.distributed.Work) -> Any:
            return getattr(inner, name)() if (inner := work.behind(self)) else original(self)

        method.__code__ = method.__code__.replace(co_name=name)
        setattr(torch.distributed.Work, name, method)

    for name in ("is_completed", "is_success", "exception", "result"):
        forward(name)


def _synchronize_hccl_with_the_device() -> None:
    """Asynchronous collectives are the only work that outlives its call. Every `synchronize` comes through here."""
    original = torch._C._accelerator_synchronizeDevice

    def synchronize(device_index: int) -> None:
        original(device_index)
        channel.synchronize()

    torch._C._accelerator_synchronizeDevice = synchronize


def _differentiate_all_gather_on_hccl() -> None:
    """PyTorch's backward of `_all_gather_base` refuses backends that it does not know by name."""
    from torch.distributed.nn.functional import _AllGatherBase

    original = _AllGatherBase.backward

    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        if grad.device.type != "npu":
            return original(ctx, grad)
        share = grad.new_empty(len(grad) // torch.distributed.get_world_size(ctx.group), *grad.shape[1:])
        torch.distributed.reduce_scatter(share, list(grad.contiguous().split(len(share))), group=ctx.group)
        return None, share, None

    _AllGatherBase.backward = staticmethod(backward)  # type: ignore[method-assign]
