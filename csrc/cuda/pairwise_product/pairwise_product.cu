// FiBiNET's products; api/pairwise_product.h has the formula. by_pairs.cu is for a matrix for each pair.
//
// With any other kind of weight, each field is projected once, by the products of product.h:
//
//   u_i = x_i W_i        out = u_i * x_j
//   du_i = the sum over j of grad * x_j        grad_x_j = the sum over i of grad * u_i, plus du_j W_j^T
//   grad_W_i = x_i^T du_i
//
// In the kernels here a thread takes a run of one field of one sample, and walks over the other fields.
#include "api/pairwise_product.h"

#include "cuda/common/dense.h"
#include "cuda/common/reduce.h"
#include "cuda/common/triangle.h"
#include "cuda/pairwise_product/by_pairs.h"

namespace fastctr {
namespace gpu {

template <class T, int Run>
struct FieldRuns {
  static constexpr int kThreads = 128;
  using Sum = Vec<RealOf<T>, Run>;

  PairwiseProduct call;
  Input u;

  struct Place {
    int64_t b, field, column;
  };

  int64_t blocks() const { return ceil_div(call.batch * call.fields * (call.dim / Run), kThreads); }

  FASTCTR_DEVICE Place place() const {
    const int64_t element = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Run;
    const int64_t line = element / call.dim, b = line / call.fields;
    return {b, line - b * call.fields, element - line * call.dim};
  }

  // The run at a place in another field or in a pair.
  FASTCTR_DEVICE Fetched<T, Run> read(Input tensor, const Place& own, int64_t index) const {
    Fetched<T, Run> run;
    run.fetch(tensor.sample<T>(own.b) + index * call.dim + own.column);
    return run;
  }
  FASTCTR_DEVICE void write(Output tensor, const Place& own, int64_t index, const Sum& run) const {
    store_global(tensor.sample<T>(own.b) + index * call.dim + own.column, narrow<T>(run));
  }

  FASTCTR_DEVICE int64_t pair_of(int64_t i, int64_t j) const {
    return Triangle{call.fields, 1}.origin(i) + j;
  }
};

// A thread's field is j, so that adjacent threads write adjacent pairs.
template <class T, int Run>
struct RunProducts : FieldRuns<T, Run> {
  Output out;

  FASTCTR_DEVICE void operator()() const {
    const auto own = this->place();
    if (own.b >= this->call.batch) return;
    const auto later = this->read(this->call.x, own, own.field);
#pragma unroll 4
    for (int64_t i = 0; i < own.field; ++i) {
      const auto earlier = this->read(this->u, own, i);
      typename FieldRuns<T, Run>::Sum product;
#pragma unroll
      for (int e = 0; e < Run; ++e) product[e] = earlier[e] * later[e];
      this->write(out, own, this->pair_of(i, own.field), product);
    }
  }
};

// Either result is optional. With no weight there is no du, and its sum is a part of grad_x.
template <class T, int Run>
struct RunGradients : FieldRuns<T, Run> {
  using Base = FieldRuns<T, Run>;
  using Sum = typename Base::Sum;
  Input grad;
  Output grad_x, du;

  FASTCTR_DEVICE void operator()() const {
    const auto own = this->place();
    if (own.b >= this->call.batch) return;
    const Sum as_earlier = sum_over(own, this->call.x, own.field + 1, this->call.fields);
    if (du) this->write(du, own, own.field, as_earlier);
    if (!grad_x) return;
    Sum total = sum_over(own, this->u, 0, own.field);
#pragma unroll
    for (int e = 0; e < Run; ++e) total[e] += du ? 0 : as_earlier[e];
    this->write(grad_x, own, own.field, total);
  }

 private:
  // The sum, over some other fields, of their run of `factors` times the gradient of their pair with this
  // one.
  FASTCTR_DEVICE Sum sum_over(const typename Base::Place& own, Input factors, int64_t begin,
                              int64_t end) const {
    Sum sum{};
#pragma unroll 4
    for (int64_t other = begin; other < end; ++other) {
      const auto of_pair = this->read(grad, own, this->pair_of(min(other, own.field), max(other, own.field)));
      const auto factor = this->read(factors, own, other);
#pragma unroll
      for (int e = 0; e < Run; ++e) sum[e] += of_pair[e] * factor[e];
    }
    return sum;
  }
};

// Launches Kernel<T, Run>{{call, u}, tensors...} with the longest run, up to this one, that all the tensors
// allow.
template <template <class, int> class Kernel, class T, int Run, class... Tensors>
void launch_longest_run(const PairwiseProduct& call, Input u, Runtime& runtime, Tensors... tensors) {
  if constexpr (Run > 1) {
    for (const Input& tensor : {call.x, u, Input(tensors)...}) {
      if (!aligned(tensor.sample<T>(0), tensor.stride | call.dim, Run))
        return launch_longest_run<Kernel, T, (Run > 2 ? 2 : 1)>(call, u, runtime, tensors...);
    }
  }
  const Kernel<T, Run> kernel{{call, u}, tensors...};
  launch(kernel, kernel.blocks(), runtime);
}

// The products with the weight, one for each field but the last.
class FieldProjections {
 public:
  FieldProjections(const PairwiseProduct& call, Runtime& runtime) : call_(call), runtime_(runtime) {}

  Output temporary() const {
    const int64_t size = call_.fields * call_.dim;
    return {runtime_.scratch<char>(call_.batch * size * size_of(call_.dtype)), size};
  }

  // u, which is x itself if there is no weight.
  Input project() const {
    if (!call_.weight) return call_.x;
    const Output u = temporary();
    transform<RowsByColumns>(call_.x, u, /*add=*/false);
    return u;
  }

  // to_i = from_i W_i, or with each weight transposed.
  template <class Problem>
  void transform(Input from, Output to, bool add) const {
    const int64_t dim = call_.dim;
    const Matrices weights{call_.weight, call_.dtype, shared() ? 0 : dim * dim, dim};
    const Problem problem{fields(from), weights, {to.data, call_.dtype, dim, to.stride}, add};
    with_math(call_.dtype, runtime_, [&]<class Math>(Math) {
      multiply<Math, PerWarp>(problem, {call_.fields - 1, call_.batch, dim, dim}, runtime_);
    });
  }

  // The samples go in as many parts as fill the device once. A shared weight takes each field as a part too.
  void weight_gradient(Input du, void* grad_weight) const {
    with_math(call_.dtype, runtime_, [&]<class Math>(Math) {
      using Real = typename Math::Real;
      const int64_t dim = call_.dim, products = call_.fields - 1;
      const int64_t split = split_for_warps<Math>(products, dim, dim, call_.batch);
      const int64_t members = ceil_div(call_.batch, split) * products;
      Real* parts = runtime_.scratch<Real>(members * dim * dim);
      const ColumnsByColumns problem{fields(call_.x), fields(du), {parts, kDType<Real>, dim * dim, dim}};
      multiply<Math, PerWarp>(problem, {members, dim, dim, call_.batch, split, products}, runtime_);
      const int64_t matrices = shared() ? 1 : products, size = matrices * dim * dim;
      sum_parts<Real>({parts, kDType<Real>, members / matrices, size}, size,
                      ToVector{grad_weight, call_.dtype}, runtime_);
    });
  }

 private:
  bool shared() const { return call_.kernel == PairwiseProduct::shared; }
  Matrices fields(Input view) const { return {view.data, call_.dtype, call_.dim, view.stride}; }

  const PairwiseProduct& call_;
  Runtime& runtime_;
};

}  // namespace gpu

template <>
void run(const PairwiseProductForward& call, Runtime& runtime) {
  if (call.kernel == call.pair) return gpu::run_by_pairs(call, runtime);
  const Input u = gpu::FieldProjections(call, runtime).project();
  gpu::with_type(call.dtype, [&]<class T>(gpu::Tag<T>) {
    gpu::launch_longest_run<gpu::RunProducts, T, gpu::kWidest<T>>(call, u, runtime, call.out);
  });
}

template <>
void run(const PairwiseProductBackward& call, Runtime& runtime) {
  if (call.kernel == call.pair) return gpu::run_by_pairs(call, runtime);
  const gpu::FieldProjections projections(call, runtime);
  const Input u = call.grad_x ? projections.project() : Input{};
  const Output du = call.weight ? projections.temporary() : Output{};
  gpu::with_type(call.dtype, [&]<class T>(gpu::Tag<T>) {
    gpu::launch_longest_run<gpu::RunGradients, T, gpu::kWidest<T>>(call, u, runtime, call.grad, call.grad_x,
                                                                   du);
  });
  if (du && call.grad_x) projections.transform<gpu::RowsByRows>(du, call.grad_x, /*add=*/true);
  if (call.grad_weight) projections.weight_gradient(du, call.grad_weight);
}

}  // namespace fastctr
