// pairwise_product with a matrix W for each pair (i,j), on the patches of patches.h:
//
//   y = x_i W            out = y * x_j
//   t = grad * x_j       grad_x_j += grad * y       grad_x_i += t W^T       grad_W = x_i^T t
//
// The rows of a patch are samples, and a strip is a patch's width of D. Nothing passes through shared memory.
#include "cuda/pairwise_product/by_pairs.h"

#include "cuda/common/policy.h"
#include "cuda/common/reduce.h"
#include "cuda/common/triangle.h"
#include "cuda/pairwise_product/patches.h"

namespace fastctr::gpu {

template <class Unit>
struct PairPatches {
  using Math = typename Unit::Math;
  using T = typename Unit::Element;
  using Sum = typename Unit::Sum;
  using Operand = typename Unit::Operand;
  using Source = patches::Band<Unit, const T>;
  using Target = patches::Band<Unit, T>;
  static constexpr int kThreads = 128, kWorkers = kThreads / Unit::kThreads, kSide = Unit::kSide;

  PairwiseProduct call;
  int fields = static_cast<int>(call.fields), dim = static_cast<int>(call.dim);
  int strips = static_cast<int>(ceil_div(dim, kSide));

  // A worker that takes a patch of samples in one strip of one field. A block has a single field, and the
  // blocks of the same samples are adjacent, so that they find x and the gradient in the cache.
  struct Place {
    int64_t first;
    int field, left;
  };

  int64_t blocks_for(int field_count) const {
    return ceil_div(call.batch, kWorkers * kSide) * field_count * strips;
  }

  FASTCTR_DEVICE Place place(unsigned field_count) const {
    const unsigned job = blockIdx.x / strips, group = job / field_count;
    const unsigned worker = (blockIdx.x - job * strips) * kWorkers + threadIdx.x / Unit::kThreads;
    return {(int64_t{group} * kWorkers + worker / strips) * kSide,
            static_cast<int>(job - group * field_count), static_cast<int>(worker % strips) * kSide};
  }

  FASTCTR_DEVICE Source samples(Input tensor, int64_t first) const {
    return {tensor.sample<T>(first), tensor.stride, call.batch - first, dim};
  }
  FASTCTR_DEVICE Target samples(Output tensor, int64_t first) const {
    return {tensor.sample<T>(first), tensor.stride, call.batch - first, dim};
  }

  // Where a field or a pair starts in its sample.
  FASTCTR_DEVICE int64_t start_of(int64_t index) const { return index * dim; }
  FASTCTR_DEVICE int64_t pair_of(int i, int j) const { return Triangle{fields, 1}.origin(i) + j; }

  FASTCTR_DEVICE Operand weight(int64_t pair, int top, int left) const {
    const Source rows(static_cast<const T*>(call.weight), dim, dim - top, dim);
    return Unit::operand(rows.read((pair * dim + top) * dim, left));
  }

  // A strip of y. `head` is the first strip of x_i, which is all of it for a small D.
  FASTCTR_DEVICE Sum project(const Source& x, const Operand& head, int i, int64_t pair, int left) const {
    Sum y = Unit::add_product({}, head, weight(pair, 0, left).transposed());
#pragma unroll 1
    for (int d = kSide; d < dim; d += kSide)
      y = Unit::add_product(y, Unit::operand(x.read(start_of(i), d)), weight(pair, d, left).transposed());
    return y;
  }

  // A strip of t.
  FASTCTR_DEVICE Operand scaled(const Source& grad, const Source& x, int j, int64_t pair, int left) const {
    const auto of_pair = grad.read(start_of(pair), left), later = x.read(start_of(j), left);
    return Unit::operand(of_pair.values() * later.values());
  }
};

// A worker takes all the pairs of a field i.
template <class Unit>
struct PatchProducts : PairPatches<Unit> {
  Output out;

  FASTCTR_DEVICE void operator()() const {
    const auto [first, i, left] = this->place(this->fields - 1);
    if (first >= this->call.batch) return;
    const auto x = this->samples(this->call.x, first);
    const auto target = this->samples(out, first);
    const auto head = Unit::operand(x.read(this->start_of(i), 0));
#pragma unroll 1
    for (int j = i + 1; j < this->fields; ++j) {
      const int64_t pair = this->pair_of(i, j);
      const auto later = x.read(this->start_of(j), left);
      const auto y = this->project(x, head, i, pair, left);
      target.write(this->start_of(pair), left, y * later.values());
    }
  }
};

// A worker takes the pairs of one field with each of the others.
template <class Unit>
struct PatchFieldGradient : PairPatches<Unit> {
  using Sum = typename Unit::Sum;
  Input grad;
  Output grad_x;

  FASTCTR_DEVICE void operator()() const {
    const auto [first, field, left] = this->place(this->fields);
    if (first >= this->call.batch) return;
    const auto x = this->samples(this->call.x, first), grads = this->samples(grad, first);
    Sum total;
#pragma unroll 1
    for (int i = 0; i < field; ++i) {
      const int64_t pair = this->pair_of(i, field);
      const auto of_pair = grads.read(this->start_of(pair), left);
      const Sum y = this->project(x, Unit::operand(x.read(this->start_of(i), 0)), i, pair, left);
      total = total + y * of_pair.values();
    }
#pragma unroll 1
    for (int j = field + 1; j < this->fields; ++j) {
      const int64_t pair = this->pair_of(field, j);
      Sum term;
#pragma unroll 1
      for (int e = 0; e < this->dim; e += Unit::kSide)
        term = Unit::add_product(term, this->scaled(grads, x, j, pair, e), this->weight(pair, left, e));
      total = total + term;
    }
    this->samples(grad_x, first).write(this->start_of(field), left, total);
  }
};

// A worker takes one patch of one matrix, and a share of the samples.
template <class Unit>
struct PatchWeightGradient : PairPatches<Unit> {
  using Base = PairPatches<Unit>;
  using Sum = typename Unit::Sum;
  using Real = RealOf<typename Unit::Element>;
  static constexpr int kSide = Unit::kSide, kBlockSamples = 128;  // are summed apart, to keep their digits

  Input grad;
  Real* parts;  // [share][P][D][D]
  int64_t shares;

  FASTCTR_HOST_DEVICE int64_t pairs() const { return int64_t{this->fields} * (this->fields - 1) / 2; }
  FASTCTR_HOST_DEVICE int64_t patches_a_matrix() const { return int64_t{this->strips} * this->strips; }

  FASTCTR_DEVICE void operator()() const {
    const int64_t worker = int64_t{blockIdx.x} * Base::kWorkers + threadIdx.x / Unit::kThreads;
    const int64_t matrix = worker / patches_a_matrix(), share = matrix / pairs(), pair = matrix % pairs();
    if (share >= shares) return;
    const int dim = this->dim, top = worker / this->strips % this->strips * kSide;
    const int left = worker % this->strips * kSide;
    int i = 0;
    while (this->pair_of(i, this->fields - 1) < pair) ++i;
    const int j = static_cast<int>(pair - this->pair_of(i, 0));

    const int64_t all_steps = ceil_div(this->call.batch, kSide),
                  end = all_steps * (share + 1) / shares * kSide;
    Sum total;
#pragma unroll 1
    for (int64_t block = all_steps * share / shares * kSide; block < end; block += kBlockSamples) {
      Sum sum;
#pragma unroll 1
      for (int64_t first = block; first < min(end, block + kBlockSamples); first += kSide) {
        const auto x = this->samples(this->call.x, first);
        const auto earlier = x.read(this->start_of(i), top);
        const auto t = this->scaled(this->samples(grad, first), x, j, pair, left);
        sum = Unit::add_product(sum, Unit::operand(earlier).transposed(), t.transposed());
      }
      total = total + sum;
    }
    patches::Band<Unit, Real>(parts, dim, dim - top, dim).write((matrix * dim + top) * dim, left, total);
  }
};

// Calls `body` with the fastest kind of patch that the dtype and the alignment of all the tensors allow.
template <class Body>
void with_patches(const PairwiseProduct& call, Input products, Input grad_x, const Runtime& runtime,
                  Body body) {
  const auto attempt = [&]<class Unit>(Unit unit) {
    using T = typename Unit::Element;
    for (const Input& tensor : {call.x, Input{call.weight}, products, grad_x}) {
      if (!aligned(tensor.sample<T>(0), tensor.stride | call.dim, Unit::kRun)) return false;
    }
    body(unit);
    return true;
  };
  const auto on_tensor_cores = [&]<class T>(Tag<T>) {
    return attempt(patches::OfWarps<T, 4>{}) || attempt(patches::OfWarps<T, 2>{});
  };
  if (with_tensor_cores(call.dtype, runtime, on_tensor_cores)) return;
  if (call.dtype == DType::f32) {
    if (attempt(patches::OfThreads<float, 4>{}) || attempt(patches::OfThreads<float, 2>{})) return;
  }
  with_type(call.dtype, [&]<class T>(Tag<T>) { body(patches::OfThreads<T, 1>{}); });
}

template <class Unit>
void run_weight_gradient(const PairwiseProductBackward& call, Runtime& runtime) {
  constexpr int64_t kThreadsAMultiprocessor = 1024;
  using Kernel = PatchWeightGradient<Unit>;
  using Real = typename Kernel::Real;
  Kernel kernel{{call}, call.grad};
  const int64_t size = kernel.pairs() * call.dim * call.dim,
                workers = kernel.pairs() * kernel.patches_a_matrix();
  const int64_t room = kThreadsAMultiprocessor * multiprocessors() / (workers * Unit::kThreads);
  kernel.shares = std::clamp<int64_t>(room, 1, ceil_div(call.batch, Kernel::kBlockSamples));
  kernel.parts = runtime.scratch<Real>(kernel.shares * size);
  launch(kernel, ceil_div(kernel.shares * workers, Kernel::kWorkers), runtime);
  sum_parts<Real>({kernel.parts, kDType<Real>, kernel.shares, size}, size,
                  ToVector{call.grad_weight, call.dtype}, runtime);
}

void run_by_pairs(const PairwiseProductForward& call, Runtime& runtime) {
  with_patches(call, call.out, {}, runtime, [&]<class Unit>(Unit) {
    const PatchProducts<Unit> kernel{{call}, call.out};
    launch(kernel, kernel.blocks_for(kernel.fields - 1), runtime);
  });
}

void run_by_pairs(const PairwiseProductBackward& call, Runtime& runtime) {
  with_patches(call, call.grad, call.grad_x, runtime, [&]<class Unit>(Unit) {
    if (call.grad_x) {
      const PatchFieldGradient<Unit> kernel{{call}, call.grad, call.grad_x};
      launch(kernel, kernel.blocks_for(kernel.fields), runtime);
    }
    if (call.grad_weight) run_weight_gradient<Unit>(call, runtime);
  });
}

}  // namespace fastctr::gpu
