// What the core's files share. Globals are leaked on purpose: tensors may die after static destructors have run.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace npu {

using at::Tensor;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;
using Values = c10::ArrayRef<IValue>;

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 16;

// The device whose kernels do the work.
constexpr auto kHost = c10::DeviceType::CPU;
constexpr auto kHostKey = DispatchKey::CPU;
// Python functions over host tensors are registered under this otherwise unused key.
constexpr auto kPythonKernelKey = DispatchKey::PrivateUse3;
// And kernels that work on npu tensors, through other ops, under this one.
constexpr auto kWholeKey = DispatchKey::PrivateUse2;

}  // namespace npu

#include "memory.h"

namespace npu {

// ---- state.cpp

struct Plan;
class Tape;
enum class StreamCall;
struct Hazard;

// Calls into Python, all off the hot path. `_watch/callbacks.py` documents them.
struct Callbacks {
  std::function<void()> initialize;
  std::function<int()> device_count;
  std::function<void(int)> invalid_device;
  std::function<void(const Plan&, size_t, c10::Device, c10::Device)> mixed_devices;
  std::function<void(const Plan&, std::span<IValue>)> before;
  std::function<void(const Plan&, Values, Values)> after;
  std::function<std::optional<std::vector<size_t>>(const Plan&, Values)> result_sizes;
  std::function<size_t()> host_memory_available;
  std::function<void(const std::string&, const Plan*, Values)> failed;  // in a `catch` block; it may throw another error
  std::function<bool(const Plan&, Values, DeviceIndex, bool)> waits;
  std::function<bool(void*)> is_own_code;
  std::function<int(const std::string&)> number_site;
  std::function<void(const Hazard&)> hazard;
  std::function<std::shared_ptr<Tape>(const Plan&, Values, DeviceIndex)> tape_for_call;
  std::function<void(StreamCall, DeviceIndex, c10::StreamId, uintptr_t)> stream_call;
};

Callbacks& callbacks();
// Each device's allocator must be open.
void start(int device_count);
bool is_started();
bool in_bad_fork();
int device_count();
// Starts the devices if need be, and resolves -1 to the current one.
DeviceIndex usable_device(DeviceIndex index);
void drain_autograd_threads();

// ---- guard.cpp, hooks.cpp

DeviceIndex current_device();
c10::Stream current_stream(DeviceIndex device);
void install_guard();
void install_hooks();

// ---- generator.cpp

at::Generator new_generator(DeviceIndex device);
const at::Generator& default_generator(DeviceIndex device);
// The seed and offset for one random op; moves the generator on.
std::pair<uint64_t, uint64_t> draw(const at::Generator& generator);
at::Generator host_generator(uint64_t seed, uint64_t offset);

// ---- twin.cpp

Tensor tensor_over(c10::Storage storage, DispatchKey key, const Tensor& like);
Tensor make_twin(const Tensor& tensor);
// Carries what a kernel did to a twin's shape or storage over to its tensor.
void write_back(const Tensor& tensor, const Tensor& twin);
Tensor adopt(Tensor result, DeviceIndex device, bool keep_layout);

// ---- plan.cpp

constexpr uint64_t dtype_bit(at::ScalarType dtype) {
  return uint64_t{1} << int(dtype);
}

// What one pass over a call's arguments finds.
struct Summary {
  uint64_t dtypes = 0;
  int64_t rank = 0;
  bool internal_format = false, channels_last = false, host_tensor = false, two_devices = false, subclass = false;
  DeviceIndex device = -1;
};

// A cheap test that tells whether Python needs to look at a call.
struct Trigger {
  bool always = false;
  uint64_t dtypes = 0, mixed = 0;
  int64_t min_rank = INT64_MAX;
  bool internal_format = false, channels_last = false, host_tensor = false, two_devices = false;

  bool fires(const Summary& call) const {
    const uint64_t met = call.dtypes & mixed;
    return always || (call.dtypes & dtypes) || (met & (met - 1)) || call.rank >= min_rank ||
        (internal_format && call.internal_format) || (channels_last && call.channels_last) ||
        (host_tensor && call.host_tensor) || (two_devices && call.two_devices);
  }
};

enum class ArgKind : uint8_t { kOther, kTensor, kTensorList, kDevice, kGenerator, kDtype, kMemoryFormat, kPinMemory };

struct ArgPlan {
  ArgKind kind;
  bool written;
  bool any_device = false;
  bool written_undeclared = false;
  bool is_only_written = false;  // what it held does not reach the results
  bool is_indexed = false;       // another argument says which of its elements are touched
};

// All that is known of an operator before it is called. Readable from any thread without the GIL.
struct Plan {
  explicit Plan(const c10::OperatorHandle& op);

  c10::OperatorHandle op;
  std::string name;
  std::vector<ArgPlan> args;
  std::vector<int> returned_arg;  // for each result, the argument that it is, or -1
  int writes_if = -1;  // the flag among the arguments that turns the undeclared writes on
  bool is_aten, is_copy, is_launch, is_empty;
  bool steers_host;  // its first argument's values become a number or a shape
  bool gives_value = name == "aten::_local_scalar_dense";
  bool is_one_kernel = false;  // on the card, whatever it is made of here
  bool has_kernel = false;  // one of ours, which honours the triggers
  bool keep_layout = false;
  Trigger detour, before, after, may_wait;
};

c10::OperatorHandle find_op(const std::string& name);
Plan& plan_of(const std::string& name);
void note_tensor(Summary& summary, const Tensor& tensor);
Summary summarize(const Plan& plan, Values args);

template <typename Visit>
void for_each_tensor(const IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const IValue& item : value.toListRef())
      if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}

}  // namespace npu

#include "dry_run.h"
#include "watch.h"

namespace npu {

// ---- host_call.cpp

// Twins need no autograd, and the program's own CPU autocast is not meant for them.
constexpr auto kSkippedOnHost = c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set;

class HostCall;

struct RunningCall {
  DeviceIndex device;
  HostCall* boxed;  // null for a direct call, which keeps no arguments to vet
};

// Thrown out of a direct call that may not fit the device.
struct NeedsVetting {};

extern thread_local const RunningCall* running_call;

void host_call(const Plan& plan, Stack* stack);
DeviceIndex device_of_running_call();
// The npu tensor behind a twin in the running call; any other tensor stands for itself.
Tensor tensor_behind(const Tensor& twin);
// Raises, before the host allocates `bytes`, if the running call's results will not fit the device.
void vet_allocation(size_t bytes);
// The card's kernel for the running call takes this much beside its results, until it ends.
void need_workspace(size_t bytes);

// ---- kernels.cpp

// Runs the op's own composite kernel on the npu tensors, once the rules have seen the call.
void call_composite(const Plan& plan, DispatchKey composite, Stack* stack);
void route_to_host(const std::string& name, const std::vector<std::string>& any_device, bool keep_layout);
void route_in_place(const std::string& name);
void route_remaining_ops();
// Attention whose memory matters goes to its Python kernel.
void route_large_attention();
void route_as_whole(const std::string& name, bool above_autograd);
void refuse_tangents(const std::string& name);
bool watch(const std::string& name, const Trigger& before, const Trigger& after, const std::optional<Trigger>& may_wait);
void watch_unknown_ops(const Trigger& before);

// ---- tape.cpp

class Tape {
 public:
  virtual ~Tape() = default;
  virtual size_t size() = 0;
  // The card runs nothing during capture, so what the calls wrote is put back and their results are blanked.
  virtual void undo() = 0;
  virtual void replay(size_t begin, size_t end) = 0;

  // Calls are run while they are recorded, for the sake of later ones. Without this, only those that make results are.
  bool runs_every_call = true;
};

std::shared_ptr<Tape> new_tape();

// ---- one_pass.cpp

void multiply_looked_up(const Tensor& out, const Tensor& table, const Tensor& keys, const Tensor& factors);
void add_products(const Tensor& out, const Tensor& x, const Tensor& a, const Tensor& y, const Tensor& b);

// ---- primitives.cpp, autocast.cpp

void install_primitives();
void set_autocast_policy(const std::string& name, const std::string& policy);
void install_autocast();

}  // namespace npu
