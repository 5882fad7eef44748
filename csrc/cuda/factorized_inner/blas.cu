// factorized_inner in exact float32, with its products on cuBLAS.
//
// A chunk of the batch is laid out as one matrix of [F][samples * D], and y as [samples * D][H]. The backward
// computes y again.
#include "cuda/common/reduce.h"
#include "cuda/factorized_inner/routes.h"

namespace fastctr::gpu {

// Copies a tensor of [samples,F,D] to the matrix, or the matrix back to one. A thread takes an element.
struct MoveColumns {
  static constexpr int kThreads = 256;
  unsigned samples, fields, dim;
  float* matrix;
  Input source;
  Output target;

  int64_t blocks() const { return ceil_div(int64_t{samples} * fields * dim, kThreads); }

  FASTCTR_DEVICE void operator()() const {
    const unsigned index = blockIdx.x * kThreads + threadIdx.x;
    const unsigned b = index / (fields * dim), offset = index % (fields * dim);
    if (b >= samples) return;
    float& cell = matrix[(offset / dim * samples + b) * dim + offset % dim];
    if (source) {
      cell = source.sample<float>(b)[offset];
    } else {
      target.sample<float>(b)[offset] = cell;
    }
  }
};

// A thread takes one head of one sample, along D. The forward sums the squares of y, and the backward turns
// it into dy = 2 grad y.
struct AlongColumns {
  static constexpr int kThreads = 256;
  unsigned samples, width, dim;
  float* y;
  Input grad;
  Output out;

  int64_t blocks() const { return ceil_div(int64_t{samples} * width, kThreads); }

  FASTCTR_DEVICE void operator()() const {
    const unsigned index = blockIdx.x * kThreads + threadIdx.x, b = index / width, h = index % width;
    if (b >= samples) return;
    constexpr unsigned kAtOnce = 8;
    float* own = y + b * dim * width + h;
    const float scale = grad ? 2 * grad.sample<float>(b)[h] : 0;
    float total = 0;
    for (unsigned first = 0; first < dim; first += kAtOnce) {
      float values[kAtOnce], squares = 0;
#pragma unroll
      for (unsigned e = 0; e < kAtOnce; ++e) values[e] = first + e < dim ? own[(first + e) * width] : 0;
#pragma unroll
      for (unsigned e = 0; e < kAtOnce; ++e) {
        squares += values[e] * values[e];
        if (grad && first + e < dim) own[(first + e) * width] = scale * values[e];
      }
      total += squares;
    }
    if (out) out.sample<float>(b)[h] = total;
  }
};

class BlasChunks {
  static constexpr int64_t kBytesAMultiprocessor = 384 << 10;  // of the matrix and y together

 public:
  // Below these sizes the launches would cost more than they gain. Above them a chunk could outgrow 32 bits,
  // or a sum over D lose digits.
  static bool suits(const FactorizedInner& call, const Runtime& runtime) {
    constexpr int64_t kLeastColumns = 8192, kLeastFactors = 256, kLongestDim = 1024, kMostRows = 1 << 16;
    return call.dtype == DType::f32 && !runtime.tf32 && call.batch * call.dim >= kLeastColumns &&
           call.fields * call.width >= kLeastFactors && call.dim <= kLongestDim &&
           call.fields + call.width <= kMostRows;
  }

  BlasChunks(const FactorizedInner& call, Runtime& runtime) : call_(call), runtime_(runtime) {
    const int64_t bytes = call.batch * call.dim * (call.fields + call.width) * int64_t{sizeof(float)};
    chunk_ = ceil_div(call.batch, ceil_div(bytes, kBytesAMultiprocessor * multiprocessors()));
    matrix_ = runtime.scratch<float>(chunk_ * call.dim * call.fields);
    y_ = runtime.scratch<float>(chunk_ * call.dim * call.width);
  }

  void forward(Output out) {
    for (first_ = 0; first_ < call_.batch; first_ += chunk_) project({}, part(out));
  }

  void backward(const FactorizedInnerBackward& call) {
    const int64_t chunks = ceil_div(call.batch, chunk_), size = call.width * call.fields;
    float* parts = call.grad_theta ? runtime_.scratch<float>(chunks * size) : nullptr;
    for (first_ = 0; first_ < call.batch; first_ += chunk_) {
      project(part(call.grad), {});
      if (parts) call.blas->multiply(parts + first_ / chunk_ * size, y().transposed(), matrix().transposed());
      if (!call.grad_x) continue;
      call.blas->multiply(matrix_, theta().transposed(), y().transposed());
      move({}, part(call.grad_x));
    }
    if (parts)
      sum_parts<float>({parts, DType::f32, chunks, size}, size, ToVector{call.grad_theta, call.dtype},
                       runtime_);
  }

 private:
  unsigned samples() const { return static_cast<unsigned>(std::min(chunk_, call_.batch - first_)); }
  Blas::Matrix theta() const { return {static_cast<const float*>(call_.theta), call_.width, call_.fields}; }
  Blas::Matrix matrix() const { return {matrix_, call_.fields, samples() * call_.dim}; }
  Blas::Matrix y() const { return {y_, samples() * call_.dim, call_.width}; }

  template <class View>
  View part(View view) const {
    return {view.template sample<float>(first_), view.stride};
  }

  void move(Input source, Output target) {
    const MoveColumns kernel{samples(), unsigned(call_.fields), unsigned(call_.dim), matrix_, source, target};
    launch(kernel, kernel.blocks(), runtime_);
  }

  void project(Input grad, Output out) {
    move(part(call_.x), {});
    call_.blas->multiply(y_, matrix().transposed(), theta().transposed());
    const AlongColumns kernel{samples(), unsigned(call_.width), unsigned(call_.dim), y_, grad, out};
    launch(kernel, kernel.blocks(), runtime_);
  }

  const FactorizedInner& call_;
  Runtime& runtime_;
  int64_t chunk_, first_ = 0;
  float *matrix_, *y_;
};

bool try_blas(const FactorizedInnerForward& call, Runtime& runtime) {
  if (!BlasChunks::suits(call, runtime)) return false;
  BlasChunks(call, runtime).forward(call.out);
  return true;
}

bool try_blas(const FactorizedInnerBackward& call, Runtime& runtime) {
  if (!BlasChunks::suits(call, runtime)) return false;
  BlasChunks(call, runtime).backward(call);
  return true;
}

}  // namespace fastctr::gpu
