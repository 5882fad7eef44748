// out = the upper triangle of x x^T, and grad_x = (G + G^T) x with G the triangle's gradient.
//
// Threads split the batch. For a small D, a panel of samples is transposed into the lanes
// (cpu/common/products.h). For a large D, or too few samples, the lanes lie along D within a sample, with
// `dots` forward and `gemm` backward.
#include "api/pairwise_inner.h"

#include "cpu/common/padded.h"
#include "cpu/common/products.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

Pairs pairs_of(const PairwiseInner& call) {
  return {call.fields, call.fields, call.diagonal ? Pairs::upper : Pairs::strictly_upper};
}

int64_t work_of(const PairwiseInner& call) { return call.batch * call.fields * call.fields * call.dim; }

// The fields are limited so that a panel's products stay in L2, and its sums short.
template <class T>
bool across_samples(const PairwiseInner& call, int64_t dim_limit) {
  return call.dim < dim_limit && call.batch >= kLanes<T> && call.fields <= 128;
}

// The same share of some samples as `part` is of `whole`. Fetched between the products, what the transposes
// will need arrives while the processor is busy.
void fetch_share(Source tensor, Range batch, int64_t length, Range part, int64_t whole) {
  const int64_t begin = batch.size() * part.begin / whole, end = batch.size() * part.end / whole;
  prefetch(tensor.at(batch.begin + begin), end - begin, length);
}

template <class T>
void forward_across(const PairwiseInnerForward& call, Runtime& runtime) {
  const Pairs pairs = pairs_of(call);
  const int64_t size = call.fields * call.dim;
  const LaneLayout layout{call.dim, call.dim * kPanel<T>, kPanel<T>};
  const Workers workers(runtime, ceil_div(call.batch, kPanel<T>), work_of(call));
  const auto xs = workers.scratch<T>(size * kPanel<T>), zs = workers.scratch<T>(pairs.count() * kPanel<T>);
  workers.split([&](Range panels, int64_t worker) {
    T *x = xs[worker], *z = zs[worker];
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Range batch = block_of(call.batch, kPanel<T>, panel);
      to_lanes(x, samples(call.x, call.dtype), batch, size);
      const Range next = block_of(call.batch, kPanel<T>, std::min(panel + 1, panels.end - 1));
      for (int64_t strip = 0; strip < ceil_div(call.fields, 3); ++strip) {
        const Range rows = block_of(call.fields, 3, strip), terms = pairs.terms(rows);
        fetch_share(samples(call.out, call.dtype), batch, pairs.count(), terms, pairs.count());
        fetch_share(samples(call.x, call.dtype), next, size, terms, pairs.count());
        form_products(pairs, rows, layout, x, x, z + terms.begin * kPanel<T>, kPanel<T>);
      }
      from_lanes(samples(call.out, call.dtype), z, batch, pairs.count());
    }
  });
}

template <class T>
void backward_across(const PairwiseInnerBackward& call, Runtime& runtime) {
  const Pairs pairs = pairs_of(call);
  const int64_t size = call.fields * call.dim;
  const LaneLayout layout{call.dim, call.dim * kPanel<T>, kPanel<T>};
  const Workers workers(runtime, ceil_div(call.batch, kPanel<T>), work_of(call));
  const auto xs = workers.scratch<T>(2 * size * kPanel<T>),
             dzs = workers.scratch<T>(pairs.count() * kPanel<T>);
  workers.split([&](Range panels, int64_t worker) {
    T *x = xs[worker], *dx = x + size * kPanel<T>, *dz = dzs[worker];
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Range batch = block_of(call.batch, kPanel<T>, panel);
      to_lanes(x, samples(call.x, call.dtype), batch, size);
      to_lanes(dz, samples(call.grad, call.dtype), batch, pairs.count());
      std::fill_n(dx, size * kPanel<T>, T{});
      const Range next = block_of(call.batch, kPanel<T>, std::min(panel + 1, panels.end - 1));
      for (int64_t d = 0; d < call.dim; d += 2) {
        const Range depth = block_of(call.dim, 2, d / 2);
        const int64_t at = d * kPanel<T>;
        fetch_share(samples(call.grad_x, call.dtype), batch, size, depth, call.dim);
        fetch_share(samples(call.x, call.dtype), next, size, depth, call.dim);
        fetch_share(samples(call.grad, call.dtype), next, pairs.count(), depth, call.dim);
        unform_products(pairs, {0, call.fields}, {depth.size(), layout.row_stride, kPanel<T>}, x + at, x + at,
                        dz, dx + at, dx + at);
      }
      from_lanes(samples(call.grad_x, call.dtype), dx, batch, size);
    }
  });
}

template <class T>
void forward_within(const PairwiseInnerForward& call, Runtime& runtime) {
  const Pairs pairs = pairs_of(call);
  const int64_t fields = call.fields, dim = call.dim;
  const Workers workers(runtime, call.batch, work_of(call));
  const auto spares = workers.scratch<T>(spare_for<T>(call.dtype, fields * dim));
  const auto strips = workers.scratch<T>(kDotRows * fields);
  workers.split([&](Range batch, int64_t worker) {
    T* strip = strips[worker];
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      const T* x = as_real(samples(call.x, call.dtype).at(b), fields * dim, spares[worker]);
      const Target out = samples(call.out, call.dtype).at(b);
      for (int64_t i = 0; pairs.first(i) < fields; i += kDotRows) {
        const int64_t rows = std::min<int64_t>(kDotRows, fields - pairs.first(i)), j = pairs.first(i);
        if (b + 1 < batch.end) prefetch(samples(call.x, call.dtype).at(b + 1, i * dim), 1, rows * dim);
        dots(rows, fields - j, dim, x + i * dim, dim, x + j * dim, dim, strip + j, fields);
        for (int64_t r = 0; r < rows; ++r) {
          copy(out.at(0, pairs.start(i + r)), {strip + r * fields + j + r, 0}, 1, fields - j - r);
        }
      }
    }
  });
}

template <class T>
void backward_within(const PairwiseInnerBackward& call, Runtime& runtime) {
  const Pairs pairs = pairs_of(call);
  const int64_t fields = call.fields, dim = call.dim, wide = round_up(dim, kLanes<T>);
  const int64_t ld = round_up(fields + kLanes<T>, 4), square_size = round_up(fields, 4) * ld;
  const int64_t packed_size = pairs.count() + kLanes<T>;
  const Workers workers(runtime, call.batch, work_of(call));
  const auto squares = workers.scratch<T>(square_size), packeds = workers.scratch<T>(packed_size);
  const Padded<T> xs(workers, call.dtype, 1, fields, dim),
      grad_xs(workers, call.dtype, 1, fields, dim, call.grad_x, call.batch);
  workers.split([&](Range batch, int64_t worker) {
    T *square = squares[worker], *packed = packeds[worker];
    std::fill_n(square, square_size, T{});
    std::fill_n(packed + pairs.count(), kLanes<T>, T{});
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      const Range one{b, b + 1};
      copy({packed, 0}, samples(call.grad, call.dtype).at(b), 1, pairs.count());
      if (b + 1 < batch.end) prefetch(samples(call.grad, call.dtype).at(b + 1), 1, pairs.count());
      symmetrise<T>(pairs, packed, square, ld, /*diagonal_factor=*/2);
      const T* x = xs.read(call.x, one, worker).data;
      T* grad_x = grad_xs.open(call.grad_x, one, worker).data;
      // A panel at a time, each with a share of the next sample's reads.
      for (int64_t panel = 0, panels = ceil_div(wide, kPanel<T>); panel < panels; ++panel) {
        const Range columns = block_of(wide, kPanel<T>, panel), ahead = share(fields * dim, panels, panel);
        if (b + 1 < batch.end) prefetch(samples(call.x, call.dtype).at(b + 1, ahead.begin), 1, ahead.size());
        gemm<T>(fields, columns.size(), fields, {square, ld}, x + columns.begin, wide, grad_x + columns.begin,
                wide);
      }
      grad_xs.close(call.grad_x, one, worker);
    }
  });
}

template <class T>
void forward(const PairwiseInnerForward& call, Runtime& runtime) {
  across_samples<T>(call, 4 * kLanes<T> + 1) ? forward_across<T>(call, runtime)
                                             : forward_within<T>(call, runtime);
}

template <class T>
void backward(const PairwiseInnerBackward& call, Runtime& runtime) {
  across_samples<T>(call, kPanel<T>) ? backward_across<T>(call, runtime) : backward_within<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(PairwiseInnerForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(PairwiseInnerBackward, backward<Real<S>>)
