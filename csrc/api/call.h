// The contract between the bindings (ops/) and a backend (cpu/ or cuda/). No torch here.
//
// A binding describes one kernel call in a plain struct and passes it to `run`. Each backend specialises
// `run` for every struct in this folder, and the linker joins the bindings to one backend.
//
// A kernel may assume that no size is zero, that all tensors of a call have its `dtype`, and that outputs
// overlap nothing. Pointers are aligned to their element and no further. Outputs arrive uninitialised, and an
// optional one that is null is not wanted.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define FASTCTR_HOST_DEVICE __host__ __device__
#else
#define FASTCTR_HOST_DEVICE
#endif

namespace fastctr {

using std::int64_t;

enum class DType { f16, bf16, f32, f64 };

constexpr int64_t size_of(DType dtype) { return dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2; }

FASTCTR_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FASTCTR_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A tensor whose first axis is the batch. Each sample is dense, and samples are `stride` elements apart.
// The stride can be anything from zero to past 2^31.
struct Input {
  const void* data = nullptr;
  int64_t stride = 0;

  FASTCTR_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  template <class T>
  FASTCTR_HOST_DEVICE const T* sample(int64_t b) const {
    return static_cast<const T*>(data) + b * stride;
  }
};

struct Output {
  void* data = nullptr;
  int64_t stride = 0;

  FASTCTR_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  FASTCTR_HOST_DEVICE operator Input() const { return {data, stride}; }
  template <class T>
  FASTCTR_HOST_DEVICE T* sample(int64_t b) const {
    return static_cast<T*>(data) + b * stride;
  }
};

// What a kernel may ask of the framework that calls it.
class Runtime {
 public:
  using Job = void (*)(int64_t begin, int64_t end, void* context);

  // Uninitialised memory on the call's device, aligned to 64 bytes, that lives until `run` returns.
  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

  // CPU: the size of the thread pool, and `job` over parts of [0, count) on it. A job must not throw.
  virtual int64_t threads() const = 0;
  virtual void parallel_for(int64_t count, Job job, void* context) const = 0;

  // CUDA: the cudaStream_t to launch on. The call's device is already current.
  virtual void* stream() const = 0;

  // CUDA: whether float32 products may be rounded to TF32.
  bool tf32 = false;

 protected:
  ~Runtime() = default;
  virtual void* allocate(int64_t bytes) = 0;
};

template <class Call>
void run(const Call& call, Runtime& runtime);

#define FASTCTR_DECLARE_CALL(Call) \
  template <>                      \
  void run<Call>(const Call& call, Runtime& runtime)

}  // namespace fastctr
