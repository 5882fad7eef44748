#include "ops/op.h"

#include <torch/csrc/stable/ops.h>

#include <cstring>
#include <new>

#include "ops/huge_pages.h"

namespace fastctr {
namespace {

using torch::headeronly::ScalarType;

constexpr size_t kMaxRank = 5;
constexpr std::align_val_t kScratchAlignment{64};

std::string dtype_name(const Tensor& tensor) {
  static constexpr std::pair<ScalarType, const char*> kNames[] = {{ScalarType::Half, "float16"},
                                                                  {ScalarType::BFloat16, "bfloat16"},
                                                                  {ScalarType::Float, "float32"},
                                                                  {ScalarType::Double, "float64"},
                                                                  {ScalarType::Bool, "bool"},
                                                                  {ScalarType::Byte, "uint8"},
                                                                  {ScalarType::Char, "int8"},
                                                                  {ScalarType::Short, "int16"},
                                                                  {ScalarType::Int, "int32"},
                                                                  {ScalarType::Long, "int64"},
                                                                  {ScalarType::ComplexFloat, "complex64"},
                                                                  {ScalarType::ComplexDouble, "complex128"}};
  for (const auto& [type, name] : kNames) {
    if (tensor.scalar_type() == type) return name;
  }
  return torch::headeronly::toString(tensor.scalar_type());
}

std::string device_name(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another device";
}

template <class Items, class Format>
std::string join(const Items& items, Format format) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + format(item);
  return text;
}

// Whether the axes from `first` on are laid out without gaps.
bool dense_from(const Tensor& tensor, int64_t first) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t expected = 1;
  for (int64_t axis = std::ssize(sizes) - 1; axis >= first; --axis) {
    if (sizes[axis] != 1 && strides[axis] != expected) return false;
    expected *= sizes[axis];
  }
  return true;
}

}  // namespace

Op::Op(const char* name, const char* lead_name, const Tensor& lead, bool allow_tf32)
    : name_(name), lead_name_(lead_name), lead_(lead) {
  tf32 = allow_tf32;
  sizes_.fill(kUnset);
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(lead.get(), &torch_dtype_));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(lead.get(), &device_type_));
  device_index_ = lead.get_device_index();
  if (torch_dtype_ == aoti_torch_dtype_float32()) {
    dtype_ = DType::f32;
  } else if (torch_dtype_ == aoti_torch_dtype_bfloat16()) {
    dtype_ = DType::bf16;
  } else if (torch_dtype_ == aoti_torch_dtype_float16()) {
    dtype_ = DType::f16;
  } else if (torch_dtype_ == aoti_torch_dtype_float64()) {
    dtype_ = DType::f64;
  } else {
    fail(std::string(lead_name) + " must be float16, bfloat16, float32 or float64, got " + dtype_name(lead));
  }
  if (lead.is_cuda()) guard_.emplace(device_index_);
}

void Op::fail(const std::string& message) const { throw std::invalid_argument(name_ + (": " + message)); }

// The stable ABI cannot throw torch's own error, so fastctr/ops/_errors.py knows this one by its words.
// Tools that search for a batch size look for "CUDA out of memory.".
void Op::out_of_memory() const {
  const std::string kind = lead_.is_cuda() ? "CUDA" : "CPU";
  throw std::runtime_error(name_ + (": " + kind) + " out of memory. Could not allocate a tensor on " +
                           device_name(lead_));
}

Tensors Op::outputs(const Wanted& wanted) {
  Tensors chosen;
  for (size_t n = 0; n < outputs_.size(); ++n) {
    if (wanted[n]) chosen.push_back(outputs_[n]);
  }
  return chosen;
}

void Op::require_count(const char* name, size_t count, size_t expected) const {
  if (count == expected) return;
  fail(name + (" must have " + std::to_string(expected)) + " entries, got " + std::to_string(count));
}

void Op::check(std::string_view name, const Tensor& tensor, std::string_view shape, Kind kind) {
  const auto mismatch = [&](const std::string& expected, const std::string& got) {
    fail(std::string(name) + " must be " + expected + ", got " + got);
  };
  if (tensor.is_cpu() != lead_.is_cpu() || tensor.get_device_index() != device_index_) {
    mismatch("on " + device_name(lead_) + " like " + lead_name_, device_name(tensor));
  }
  if (kind == indices) {
    // The Python wrapper has widened int32.
    if (tensor.scalar_type() != ScalarType::Long) mismatch("int32 or int64", dtype_name(tensor));
  } else if (kind == wide_numbers && size_of(dtype_) == 2) {
    if (tensor.scalar_type() != ScalarType::Float) mismatch("float32", dtype_name(tensor));
  } else if (tensor.scalar_type() != lead_.scalar_type()) {
    mismatch(dtype_name(lead_) + " like " + lead_name_, dtype_name(tensor));
  }

  const auto sizes = tensor.sizes();
  const auto known = sizes_;
  bool fits = sizes.size() == shape.size();
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    if ((*this)[shape[axis]] == kUnset) set(shape[axis], sizes[axis]);
    fits = (*this)[shape[axis]] == sizes[axis];
  }
  if (fits) return;
  const auto spell = [&](char axis) {
    const int64_t size = is_digit(axis) ? kUnset : known[axis - 'A'];
    return axis + (size == kUnset ? "" : "=" + std::to_string(size));
  };
  mismatch("[" + join(shape, spell) + "]",
           "[" + join(sizes, [](int64_t n) { return std::to_string(n); }) + "]");
}

const Tensor& Op::contiguous_copy(const Tensor& tensor) {
  try {
    return copies_.emplace_back(torch::stable::contiguous(tensor));
  } catch (const std::runtime_error&) {
    out_of_memory();
  }
}

Input Op::input(std::string_view name, const Tensor& tensor, std::string_view shape, Kind kind) {
  check(name, tensor, shape, kind);
  const Tensor& dense = dense_from(tensor, 1) ? tensor : contiguous_copy(tensor);
  return {dense.const_data_ptr(), (*this)[shape[0]] > 1 ? dense.stride(0) : dense.numel()};
}

const void* Op::parameter(std::string_view name, const Tensor& tensor, std::string_view shape, Kind kind) {
  check(name, tensor, shape, kind);
  return (dense_from(tensor, 0) ? tensor : contiguous_copy(tensor)).const_data_ptr();
}

Output Op::in_place(std::string_view name, const Tensor& tensor, std::string_view shape, Kind kind) {
  check(name, tensor, shape, kind);
  if (!tensor.is_contiguous()) fail(std::string(name) + " must be contiguous");
  return {tensor.mutable_data_ptr(), (*this)[shape[1]]};
}

Tensor Op::empty(const int64_t* sizes, int64_t rank, int32_t dtype) const {
  std::array<int64_t, kMaxRank> strides;
  for (int64_t axis = rank - 1, stride = 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(rank, sizes, strides.data(), dtype, device_type_, device_index_, &handle) !=
      AOTI_TORCH_SUCCESS) {
    out_of_memory();
  }
  Tensor tensor(handle);
  if (tensor.is_cpu()) {
    prefer_huge_pages(reinterpret_cast<uintptr_t>(tensor.data_ptr()), tensor.numel() * tensor.element_size());
  }
  return tensor;
}

// Unlike torch's loop, memset does not first read the lines that it overwrites.
void Op::zero(Tensor& tensor) const {
  if (!kOnHost) return void(torch::stable::zero_(tensor));
  constexpr int64_t kChunk = 256 << 10;
  struct Bytes {
    char* data;
    int64_t size;
  } bytes{static_cast<char*>(tensor.mutable_data_ptr()),
          static_cast<int64_t>(tensor.numel() * tensor.element_size())};
  const Job job = [](int64_t begin, int64_t end, void* context) {
    const auto [data, size] = *static_cast<Bytes*>(context);
    std::memset(data + begin * kChunk, 0, std::min(end * kChunk, size) - begin * kChunk);
  };
  parallel_for(ceil_div(bytes.size, kChunk), job, &bytes);
}

Tensor Op::temporary(std::string_view shape, Fill fill) {
  std::array<int64_t, kMaxRank> sizes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    sizes.at(axis) = (*this)[shape[axis]];
  }
  Tensor tensor = empty(sizes.data(), std::ssize(shape), torch_dtype_);
  if (empty_ || fill == zeroed) zero(tensor);
  return tensor;
}

Output Op::output(std::string_view shape, Fill fill) {
  return data_of(outputs_.emplace_back(temporary(shape, fill)));
}

Output data_of(const Tensor& tensor) { return {tensor.mutable_data_ptr(), tensor.stride(0)}; }

void Op::Free::operator()(void* block) const { ::operator delete(block, kScratchAlignment); }

// For one sample, making a tensor of each small array would take longer than the kernel.
void* Op::allocate(int64_t bytes) {
  if (kOnHost && bytes <= 64 << 10) {
    std::unique_ptr<void, Free> block(::operator new(bytes, kScratchAlignment));
    return small_scratch_.emplace_back(std::move(block)).get();
  }
  return scratch_.emplace_back(empty(&bytes, 1, aoti_torch_dtype_uint8())).mutable_data_ptr();
}

int64_t Op::threads() const { return torch::stable::get_num_threads(); }

void Op::parallel_for(int64_t count, Job job, void* context) const {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, job, context));
}

void* Op::stream() const {
  void* stream = nullptr;
#ifdef USE_CUDA
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index_, &stream));
#endif
  return stream;
}

}  // namespace fastctr
