// A generator with the card's state, a seed and an offset. Each random op draws from a host generator made of the two.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "core.h"

namespace npu {
namespace {

struct Generator final : c10::GeneratorImpl {
  explicit Generator(DeviceIndex device)
      : GeneratorImpl({kNpu, device}, c10::DispatchKeySet(DispatchKey::PrivateUse1)) {}

  uint64_t current_seed() const override { return state[0]; }
  uint64_t get_offset() const override { return state[1]; }

  void set_current_seed(uint64_t seed) override {
    report_seed(seed);
    state[0] = seed;
    state[1] = 0;
  }

  void report_seed(uint64_t seed) const {
    const DeviceIndex index = device().index();
    if (is_watching(kCapture) && seed != state[0]) report_stream_call(StreamCall::kReseed, index, current_stream(index).id());
  }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state[1] = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(state)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state, sizeof(state));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    // Old checkpoints hold the seed alone.
    TORCH_CHECK(
        bytes.numel() == sizeof(state) || bytes.numel() == sizeof(state[0]), "RNG state is wrong size: an npu's has ",
        sizeof(state), " bytes, and this one has ", bytes.numel());
    uint64_t given[2] = {};
    std::memcpy(given, bytes.data(), bytes.numel());
    report_seed(given[0]);
    set_offset(given[1]);
    state[0] = given[0];
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->state, state, sizeof(state));
    return copy;
  }

  uint64_t state[2] = {c10::default_rng_seed_val, 0};
};

// The finalizer of SplitMix64.
constexpr uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

at::Generator new_generator(DeviceIndex device) {
  return at::make_generator<Generator>(device);
}

const at::Generator& default_generator(DeviceIndex device) {
  static const auto* generators = [] {
    auto* made = new std::vector<at::Generator>;
    for (int index = 0; index < kMaxDevices; ++index) made->emplace_back(new_generator(index)).seed();
    return made;
  }();
  return (*generators)[device];
}

std::pair<uint64_t, uint64_t> draw(const at::Generator& generator) {
  constexpr uint64_t kIncrement = 12;
  TORCH_CHECK(
      generator.device().type() == kNpu, "Expected a 'npu' device type for generator but found '",
      generator.device().type(), "'");
  auto* impl = generator.get<Generator>();
  std::lock_guard lock(impl->mutex_);
  return {impl->state[0], std::exchange(impl->state[1], impl->state[1] + kIncrement)};
}

at::Generator host_generator(uint64_t seed, uint64_t offset) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  uint64_t key = scramble(scramble(seed + kGoldenRatio) + offset);
  at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(key);
  // Seeding uses 32 bits, so two of 65,000 ops would draw alike. Fill the whole state instead.
  auto* impl = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = impl->engine();
  at::mt19937_data_pod data = engine.data();
  for (uint32_t& word : data.state_) word = scramble(key += kGoldenRatio);
  engine.set_data(data);
  impl->set_engine(engine);
  return generator;
}

}  // namespace npu
