// Two bfloat16 formulas that round once. With PyTorch's kernels that takes more passes than the eager code they replace.
#include <ATen/TensorIterator.h>

#include <bit>

#include "core.h"

namespace npu {
namespace {

using c10::BFloat16;

// Without FMA, so that every CPU gives the same bits. Clang cannot clone a template.
template <class Formula, class... Input>
#if defined(__x86_64__) && !defined(__clang__)
[[gnu::target_clones("avx2", "default")]]
#endif
void compute_row(Formula formula, int64_t count, uint16_t* to, const Input*... from) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = formula(from[i]...);
}

// The inputs broadcast to `out`, and have the types that `formula` takes.
template <class... Input, class Formula, size_t... I>
void compute_each(const Tensor& out, const std::array<Tensor, sizeof...(I)>& inputs, Formula formula, std::index_sequence<I...>) {
  TORCH_CHECK(out.is_cpu() && out.scalar_type() == at::kBFloat16);
  TORCH_CHECK(((inputs[I].scalar_type() == c10::CppTypeToScalarType<Input>::value) && ...));
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).resize_outputs(false).add_output(out);
  (config.add_const_input(inputs[I]), ...);
  config.build().for_each([formula](char** data, const int64_t* steps, int64_t count) {
    char* const to = data[0];
    const char* const from[] = {data[I + 1]...};
    if (steps[0] == sizeof(BFloat16) && ((steps[I + 1] == sizeof(Input)) && ...)) {
      compute_row(formula, count, reinterpret_cast<uint16_t*>(to), reinterpret_cast<const Input*>(from[I])...);
    } else {
      for (int64_t i = 0; i < count; ++i)
        *reinterpret_cast<uint16_t*>(to + i * steps[0]) =
            formula(*reinterpret_cast<const Input*>(from[I] + i * steps[I + 1])...);
    }
  });
}

// Bits in place of c10's class, whose branch for NaN keeps a loop from being vectorised.
inline float from_bits(uint16_t bits) {
  return std::bit_cast<float>(uint32_t(bits) << 16);
}

inline uint16_t to_bits(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + (int32_t(bits & 0x7FFFFFFF) > 0x7F800000 ? 0 : 0x7FFF + (bits >> 16 & 1))) >> 16;
}

Tensor as_bits(const Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kBFloat16);
  return tensor.view(at::kUInt16);
}

}  // namespace

void multiply_looked_up(const Tensor& out, const Tensor& table, const Tensor& keys, const Tensor& factors) {
  TORCH_CHECK(table.is_cpu() && table.is_contiguous() && table.numel() == 1 << 16);
  const auto formula = [entries = table.const_data_ptr<float>()](uint16_t key, uint16_t factor) {
    return to_bits(entries[key] * from_bits(factor));
  };
  compute_each<uint16_t, uint16_t>(out, {as_bits(keys), as_bits(factors)}, formula, std::make_index_sequence<2>());
}

void add_products(const Tensor& out, const Tensor& x, const Tensor& a, const Tensor& y, const Tensor& b) {
  const auto formula = [](uint16_t x, float a, uint16_t y, float b) { return to_bits(from_bits(x) * a + from_bits(y) * b); };
  compute_each<uint16_t, float, uint16_t, float>(out, {as_bits(x), a, as_bits(y), b}, formula, std::make_index_sequence<4>());
}

}  // namespace npu
