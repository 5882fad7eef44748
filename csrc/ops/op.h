// What every binding shares: argument checks, allocation, and the Runtime that kernels see.
//
// A forward op returns its result, then whatever its backward needs. A backward op takes the incoming
// gradient, the forward's arguments, those saved tensors and `wanted`, a flag for each tensor argument in
// order, and returns the wanted gradients alone. fastctr/ops/_dispatch.py relies on this. An op's
// Python side may add to `saved`; its binding then says what.
//
// AOTInductor passes an empty list as None, so a forward's list that may be empty is optional in its schema.
//
// The bindings are compiled once for each backend. FASTCTR_KEY is its dispatch key, and the one library built
// with FASTCTR_SCHEMAS defines the schemas.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "api/call.h"

namespace fastctr {

using torch::stable::Tensor;
using Tensors = std::vector<Tensor>;
using Wanted = std::vector<bool>;

// Whether the kernels run on the host. A tensor cannot tell: the CUDA emulator's are on the CPU too.
#ifdef FASTCTR_SCHEMAS
inline constexpr bool kOnHost = true;
#else
inline constexpr bool kOnHost = false;
#endif

// One invocation of an op. Shapes are spelled with a capital letter an axis, as in "BFD". The first tensor to
// use a letter sets its size, and later ones must agree. A digit is an axis of that size.
class Op final : public Runtime {
 public:
  // An argument has the op's dtype; or that dtype with 16 bits widened to float32; or is int64.
  enum Kind { numbers, wide_numbers, indices };
  enum Fill { unfilled, zeroed };

  // `lead` sets the dtype and the device.
  Op(const char* name, const char* lead_name, const Tensor& lead, bool allow_tf32 = false);

  DType dtype() const { return dtype_; }
  int64_t operator[](char axis) const { return is_digit(axis) ? axis - '0' : sizes_[axis - 'A']; }
  void set(char axis, int64_t size) {
    sizes_[axis - 'A'] = size;
    empty_ |= size == 0;
  }
  void forget(char axis) { set(axis, kUnset); }

  // Check an argument and give its data, copied only if its layout demands it.
  Input input(std::string_view name, const Tensor& tensor, std::string_view shape, Kind kind = numbers);
  const void* parameter(std::string_view name, const Tensor& tensor, std::string_view shape,
                        Kind kind = numbers);
  // The same for a matrix that the kernel changes, which must be contiguous.
  Output in_place(std::string_view name, const Tensor& tensor, std::string_view shape, Kind kind = numbers);

  // Allocate a contiguous tensor: one that the op returns, or one that lives as long as the caller keeps it.
  Output output(std::string_view shape, Fill fill = unfilled);
  Output output_if(bool wanted, std::string_view shape) { return wanted ? output(shape) : Output{}; }
  Tensor temporary(std::string_view shape, Fill fill = unfilled);
  Tensors outputs() { return std::move(outputs_); }
  Tensors outputs(const Wanted& wanted);  // for a kernel that forms them all, wanted or not

  // A pointer or a view, moved on by some elements. Null stays null.
  template <class Void>
  Void* skip(Void* data, int64_t elements) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return data ? static_cast<Byte*>(data) + elements * size_of(dtype_) : nullptr;
  }
  template <class View>
  View skip(View view, int64_t elements) const {
    return {skip(view.data, elements), view.stride};
  }

  // Kernels never see an empty tensor. Once an axis has size zero, the outputs are zeros instead.
  template <class Call>
  void run(const Call& call) {
    if (!empty_) fastctr::run(call, *this);
    scratch_.clear();
    small_scratch_.clear();
  }

  void require_count(const char* name, size_t count, size_t expected) const;
  [[noreturn]] void fail(const std::string& message) const;
  [[noreturn]] void out_of_memory() const;

  int64_t threads() const override;
  void parallel_for(int64_t count, Job job, void* context) const override;
  void* stream() const override;

 private:
  static constexpr int64_t kUnset = -1;
  static bool is_digit(char axis) { return axis <= '9'; }

  void* allocate(int64_t bytes) override;
  void check(std::string_view name, const Tensor& tensor, std::string_view shape, Kind kind);
  Tensor empty(const int64_t* sizes, int64_t rank, int32_t dtype) const;
  void zero(Tensor& tensor) const;
  const Tensor& contiguous_copy(const Tensor& tensor);

  const char* name_;
  const char* lead_name_;
  const Tensor& lead_;
  DType dtype_;
  int32_t torch_dtype_, device_type_, device_index_;
  bool empty_ = false;
  std::array<int64_t, 26> sizes_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Tensors copies_, outputs_, scratch_;

  struct Free {
    void operator()(void* block) const;
  };
  std::vector<std::unique_ptr<void, Free>> small_scratch_;
};

// The data of a contiguous tensor that an Op allocated.
Output data_of(const Tensor& tensor);

}  // namespace fastctr

// Registers `forward` and `backward` as fastctr::name and fastctr::name_backward.
#define FASTCTR_REGISTER(name, arguments, forward, backward) \
  FASTCTR_DEFINE_SCHEMAS(name, arguments)                    \
  STABLE_TORCH_LIBRARY_IMPL(fastctr, FASTCTR_KEY, library) { \
    library.impl(name, TORCH_BOX(&forward));                 \
    library.impl(name "_backward", TORCH_BOX(&backward));    \
  }

#ifdef FASTCTR_SCHEMAS
#define FASTCTR_DEFINE_SCHEMAS(name, arguments)                                                           \
  STABLE_TORCH_LIBRARY_FRAGMENT(fastctr, library) {                                                       \
    library.def(name "(" arguments ") -> Tensor[]");                                                      \
    library.def(name "_backward(Tensor grad, " arguments ", Tensor[] saved, bool[] wanted) -> Tensor[]"); \
  }
#else
#define FASTCTR_DEFINE_SCHEMAS(name, arguments)
#endif
