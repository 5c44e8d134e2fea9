// The Python module. `native.pyi` documents it.
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/utils/pybind.h>

#include "core.h"

namespace py = pybind11;

// Declared here because its header brings in the whole of TorchScript.
namespace torch::jit {
TORCH_PYTHON_API py::object toPyObject(c10::IValue);
}

namespace npu {
namespace {

using namespace pybind11::literals;

// One object with a method for each callback, looked up at every call so that Python can replace them.
py::handle handlers;

template <typename Result = void, typename... Args>
Result call_python(const char* method, const Args&... args) {
  py::gil_scoped_acquire gil;
  const py::object result = handlers.attr(method)(args...);
  if constexpr (!std::is_void_v<Result>) return py::cast<Result>(result);
}

py::list to_python(Values values, const Plan* plan = nullptr) {
  py::list objects;
  for (size_t index = 0; index < values.size(); ++index) {
    const IValue& value = values[index];
    const ArgKind kind = plan && value.isInt() ? plan->args[index].kind : ArgKind::kOther;
    const bool is_dtype = kind == ArgKind::kDtype && uint64_t(value.toInt()) < uint64_t(at::ScalarType::Undefined);
    objects.append(
        is_dtype                             ? py::cast(value.toScalarType())
            : kind == ArgKind::kMemoryFormat ? py::cast(value.toMemoryFormat())
                                             : torch::jit::toPyObject(value));
  }
  return objects;
}

// Python hears of the error in flight, and may raise the card's in its place.
void tell_of_failure(const std::string& name, const Plan* plan, Values args) {
  if (!Py_IsInitialized()) return;
  py::gil_scoped_acquire gil;
  torch::translate_exception_to_python(std::current_exception());
  py::error_already_set error;
  call_python("failed", name, to_python(args, plan), error.value());
  try {
    throw;
  } catch (const c10::Error&) {
    // It goes on as it was, for the C++ code that catches it. A Python error can be restored only once.
  } catch (...) {
    throw error;
  }
}

void connect(py::object target) {
  handlers = target.release();
  Callbacks& table = callbacks();
  table.initialize = [] { call_python("initialize"); };
  table.device_count = [] { return call_python<int>("device_count"); };
  table.invalid_device = [](int index) { call_python("invalid_device", index); };
  table.host_memory_available = [] { return call_python<size_t>("host_memory_available"); };
  table.mixed_devices = [](const Plan& plan, size_t index, c10::Device first, c10::Device second) {
    call_python("mixed_devices", plan.name, plan.op.schema().arguments()[index].name(), first, second);
  };
  table.before = [](const Plan& plan, std::span<IValue> args) {
    py::gil_scoped_acquire gil;
    const auto chosen = call_python<py::object>("before", plan.name, to_python(Values(args.data(), args.size()), &plan));
    for (size_t index = 0; index < args.size(); ++index) {
      const ArgKind kind = plan.args[index].kind;
      if (kind == ArgKind::kDtype && THPDtype_Check(chosen.ptr())) args[index] = chosen.cast<at::ScalarType>();
      if (kind == ArgKind::kMemoryFormat && THPMemoryFormat_Check(chosen.ptr())) args[index] = chosen.cast<at::MemoryFormat>();
    }
  };
  table.after = [](const Plan& plan, Values args, Values results) {
    py::gil_scoped_acquire gil;
    call_python("after", plan.name, to_python(args, &plan), to_python(results));
  };
  table.failed = tell_of_failure;
  table.waits = [](const Plan& plan, Values args, DeviceIndex device, bool is_part) {
    py::gil_scoped_acquire gil;
    return call_python<bool>("waits", plan.name, to_python(args, &plan), int(device), is_part);
  };
  table.tape_for_call = [](const Plan& plan, Values args, DeviceIndex device) {
    py::gil_scoped_acquire gil;
    return call_python<std::shared_ptr<Tape>>("tape_for_call", plan.name, to_python(args, &plan), int(device));
  };
  table.stream_call = [](StreamCall call, DeviceIndex device, c10::StreamId stream, uintptr_t event) {
    call_python("stream_call", call, int(device), stream, event);
  };
  table.result_sizes = [](const Plan& plan, Values args) {
    py::gil_scoped_acquire gil;
    return call_python<std::optional<std::vector<size_t>>>("result_sizes", plan.name, to_python(args, &plan));
  };
}

uint64_t dtype_bits(const py::iterable& dtypes) {
  uint64_t bits = 0;
  for (const py::handle dtype : dtypes) bits |= dtype_bit(dtype.cast<at::ScalarType>());
  return bits;
}

const Tensor& dense_npu(const Tensor& tensor) {
  TORCH_CHECK(
      tensor.is_privateuseone() && tensor.has_storage() && tensor.storage().device_type() == kNpu &&
          !tensor._is_zerotensor() && !tensor.is_nested() && !tensor.is_quantized(),
      "Expected a dense npu tensor, but got ", tensor.toString(), " on ", tensor.device());
  return tensor;
}

void bind_process(py::module_& module) {
  module.def("install", [](py::object target) {
    connect(std::move(target));
    install_guard();
    install_hooks();
    install_allocators();
    install_primitives();
    install_autocast();
  });
  module.def("start", start);
  module.def("is_started", is_started);
  module.def("in_bad_fork", in_bad_fork);
  module.def("drain_autograd_threads", drain_autograd_threads, py::call_guard<py::gil_scoped_release>());
}

void bind_ops(py::module_& module) {
  py::class_<Trigger>(module, "Trigger", py::module_local())
      .def(py::init([](bool always, const py::iterable& dtypes, const py::iterable& mixed, int64_t min_rank,
                       bool internal_format, bool channels_last, bool host_tensor, bool two_devices) {
             return Trigger{always, dtype_bits(dtypes), dtype_bits(mixed), min_rank, internal_format, channels_last,
                            host_tensor, two_devices};
           }),
           py::kw_only(), "always"_a = false, "dtypes"_a = py::tuple(), "mixed"_a = py::tuple(), "min_rank"_a = INT64_MAX,
           "internal_format"_a = false, "channels_last"_a = false, "host_tensor"_a = false, "two_devices"_a = false);
  module.def("route_to_host", route_to_host, "name"_a, "any_device"_a = py::tuple(), "keep_layout"_a = false);
  module.def("route_in_place", route_in_place);
  module.def("route_large_attention", route_large_attention);
  module.def("route_remaining_ops", route_remaining_ops);
  module.def("detour", [](const std::string& name, const Trigger& when) { plan_of(name).detour = when; });
  module.def("route_as_whole", route_as_whole);
  module.def("refuse_tangents", refuse_tangents);
  module.def("set_autocast_policy", set_autocast_policy);
  module.def("multiply_looked_up", multiply_looked_up, py::call_guard<py::gil_scoped_release>());
  module.def("add_products", add_products, py::call_guard<py::gil_scoped_release>());
  module.def("device_of_running_call", [] { return int(device_of_running_call()); });
}

void bind_watching(py::module_& module) {
  py::enum_<Watching>(module, "Watching", py::module_local())
      .value("WAITS", kWaits).value("CAPTURE", kCapture).value("HAZARDS", kHazards).value("LEDGER", kLedger);
  py::enum_<StreamCall>(module, "StreamCall", py::module_local())
      .value("RECORD_EVENT", StreamCall::kRecordEvent).value("WAIT_EVENT", StreamCall::kWaitEvent)
      .value("QUERY_EVENT", StreamCall::kQueryEvent).value("QUERY_STREAM", StreamCall::kQueryStream)
      .value("SYNC_EVENT", StreamCall::kSyncEvent).value("SYNC_STREAM", StreamCall::kSyncStream)
      .value("SYNC_DEVICE", StreamCall::kSyncDevice).value("RESEED", StreamCall::kReseed);
  module.def("set_watching", [](Watching observer, bool is_on) { is_on ? watching |= observer : watching &= ~observer; });
  module.def("is_watching", [](Watching observer) { return is_watching(observer); });
  module.def("watch", watch, "name"_a, "before"_a, "after"_a, "may_wait"_a);
  module.def("watch_unknown_ops", watch_unknown_ops);
  module.def("declare_writes", [](const std::string& name, const std::vector<std::string>& arguments, const std::string& flag) {
    Plan& plan = plan_of(name);
    for (const std::string& argument : arguments)
      plan.args[plan.op.schema().argumentIndexWithName(argument).value()].written_undeclared = true;
    plan.writes_if = plan.op.schema().argumentIndexWithName(flag).value_or(-1);
  });
  module.def("set_beneath_watched_op", [](bool beneath) { return std::exchange(beneath_watched_op, beneath); });
  module.def("set_replaying", [](bool replaying) { return std::exchange(is_replaying, replaying); });
  module.def("is_replaying", [] { return is_replaying; });
  using Stream = std::pair<int, c10::StreamId>;
  static constexpr auto key = [](Stream stream) { return stream_key(stream.first, stream.second); };
  module.def("take_place", [](Stream stream) { take_place(key(stream)); });
  module.def("calls_seen", [](Stream by, Stream of) { return calls_seen(key(by), key(of)); });
}

void bind_tensors(py::module_& module) {
  module.def("twin", [](const Tensor& tensor) {
    usable_device(dense_npu(tensor).device().index());
    if (is_watching()) report_host_access(tensor);
    return make_twin(tensor);
  });
  module.def("twin_for_launch", [](const Tensor& tensor) { return make_twin(dense_npu(tensor)); });
  module.def("get_format", [](const Tensor& tensor) {
    const Block* block = tensor.has_storage() ? block_of(tensor_behind(tensor).storage()) : nullptr;
    return block ? block->format : base_format(tensor.dim());
  });
  module.def("get_base_sizes", [](const Tensor& tensor) {
    const Block* block = block_of(dense_npu(tensor_behind(tensor)).storage());
    return block ? std::vector(block->base_sizes.begin(), block->base_sizes.end()) : std::vector<int64_t>();
  });
  module.def("set_format", [](const Tensor& tensor, int format, const std::optional<std::vector<int64_t>>& base_sizes) {
    dense_npu(tensor).storage().mutable_data();
    Block* block = block_of(tensor.storage());
    TORCH_CHECK(block, "Cannot change the format of a tensor over borrowed memory; clone it first.");
    if (base_sizes) describe(*block, *base_sizes);
    block->format = format;
  }, "tensor"_a, "format"_a, "base_sizes"_a = py::none());
  module.def("share_bytes", [](const Tensor& tensor, const Tensor& source, size_t start) {
    const c10::Storage& owner = dense_npu(source).storage();
    const auto release = [](void* kept) { delete static_cast<c10::Storage*>(kept); };
    char* data = static_cast<char*>(owner.mutable_data()) + start;
    dense_npu(tensor).storage().set_data_ptr_noswap({data, new c10::Storage(owner), release, owner.device()});
  });
  module.def("default_generator", [](DeviceIndex device) { return default_generator(usable_device(device)); });
  module.def("draw", draw, "generator"_a);
  module.def("host_generator", host_generator);
}

void bind_graphs(py::module_& module) {
  py::class_<Tape, std::shared_ptr<Tape>>(module, "Tape", py::module_local())
      .def(py::init(&new_tape))
      .def_readwrite("runs_every_call", &Tape::runs_every_call)
      .def("size", &Tape::size)
      .def("undo", &Tape::undo, py::call_guard<py::gil_scoped_release>())
      .def("replay", &Tape::replay, py::call_guard<py::gil_scoped_release>());
}

}  // namespace
}  // namespace npu

#include "dry_run_bindings.h"
#include "hazard_bindings.h"
#include "ledger_bindings.h"
#include "memory_bindings.h"

PYBIND11_MODULE(npu_emu_core, module) {
  npu::bind_process(module);
  npu::bind_ops(module);
  npu::bind_watching(module);
  npu::bind_hazards(module);
  npu::bind_tensors(module);
  npu::bind_memory(module);
  npu::bind_ledger(module);
  npu::bind_dry_run(module);
  npu::bind_graphs(module);
}
