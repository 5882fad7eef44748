// out = the upper triangle of x x^T, and grad_x = (G + G^T) x with G the triangle's gradient.
//
// Threads split the batch. What lies in the lanes depends on the route:
//
//   across   samples, for a small D: see cpu/common/products.h
//   dots     D, in the forward: a dot product for each pair
//   within   D, in the backward: one product with the square G + G^T
#include "api/pairwise_inner.h"

#include "cpu/common/products.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::inner;

Pairs pairs_of(const PairwiseInner& call) {
  return {call.fields, call.fields, call.diagonal ? Pairs::upper : Pairs::strictly_upper};
}

int64_t work_of(const PairwiseInner& call) { return call.batch * call.fields * call.fields * call.dim; }

// x and the triangle, in blocks of up to `most` samples.
struct Shapes {
  Blocks x, triangle;

  Shapes(const PairwiseInner& call, int64_t most)
      : x{call.dtype, call.batch, std::clamp<int64_t>(most, 1, call.batch), call.fields, call.dim},
        triangle{call.dtype, call.batch, x.most, 1, pairs_of(call).count()} {}
};

template <class T>
void forward_across(const PairwiseInnerForward& call, Runtime& runtime) {
  constexpr int N = kLanes<T>;
  const Pairs pairs = pairs_of(call);
  const Shapes shapes(call, N);
  const LaneLayout layout{call.dim, call.dim * N, N};
  const Workers workers(runtime, shapes.x.count(), work_of(call));
  const auto xs = workers.scratch<T>(shapes.x.length() * N), zs = workers.scratch<T>(pairs.count() * N);
  const StagedOutput<T> outs(workers, call.out, shapes.triangle);
  workers.split([&](Range blocks, int64_t worker) {
    T *x = xs[worker], *z = zs[worker];
    Lookahead ahead;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = shapes.x.block(block);
      ahead.start(shapes.x.block(block + 1));
      ahead.add(call.x, call.dtype, shapes.x.length());
      to_lanes(x, samples(call.x, call.dtype), batch, shapes.x.length());
      for (int64_t band = 0; band < ceil_div(call.fields, kDotRows); ++band) {
        const Range rows = block_of(call.fields, kDotRows, band), terms = pairs.terms(rows);
        ahead.advance(terms.size());
        form_products(pairs, rows, layout, x, x, z + terms.begin * N, N, N);
      }
      const View<T> out = outs.open(batch, worker);
      transpose({out.data, out.stride}, {z, N}, pairs.count(), batch.size());
      outs.close(batch, worker);
    }
  });
}

template <class T>
void backward_across(const PairwiseInnerBackward& call, Runtime& runtime) {
  constexpr int N = kLanes<T>;
  const Pairs pairs = pairs_of(call);
  const Shapes shapes(call, N);
  const int64_t size = shapes.x.length();
  const LaneLayout layout{call.dim, call.dim * N, N};
  const Workers workers(runtime, shapes.x.count(), work_of(call));
  const auto xs = workers.scratch<T>(size * N), dxs = workers.scratch<T>(size * N);
  const auto dzs = workers.scratch<T>(pairs.count() * N);
  const StagedOutput<T> grad_xs(workers, call.grad_x, shapes.x);
  workers.split([&](Range blocks, int64_t worker) {
    T *x = xs[worker], *dx = dxs[worker], *dz = dzs[worker];
    Lookahead ahead;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = shapes.x.block(block);
      ahead.start(shapes.x.block(block + 1));
      ahead.add(call.x, call.dtype, size);
      ahead.add(call.grad, call.dtype, pairs.count());
      to_lanes(x, samples(call.x, call.dtype), batch, size);
      to_lanes(dz, samples(call.grad, call.dtype), batch, pairs.count());
      std::fill_n(dx, size * N, T{});
      unform_products(pairs, {0, call.fields}, layout, x, x, dz, N, N, dx, dx, &ahead);
      const View<T> grad_x = grad_xs.open(batch, worker);
      transpose({grad_x.data, grad_x.stride}, {dx, N}, size, batch.size());
      grad_xs.close(batch, worker);
    }
  });
}

template <class T>
void forward_dots(const PairwiseInnerForward& call, Runtime& runtime) {
  constexpr int N = kLanes<T>;
  const Pairs pairs = pairs_of(call);
  const int64_t fields = call.fields, dim = call.dim;
  const Shapes shapes(call, 1);
  const Workers workers(runtime, call.batch, work_of(call));
  const auto spares = workers.scratch<T>(spare_for<T>(call.dtype, fields * dim));
  const auto bands = workers.scratch<T>(kDotRows * fields + N),
             triangles = workers.scratch<T>(pairs.count() + N);
  workers.split([&](Range batch, int64_t worker) {
    T *band = bands[worker], *triangle = triangles[worker];
    Lookahead ahead;
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      ahead.start(shapes.x.block(b + 1));
      ahead.add(call.x, call.dtype, fields * dim);
      const T* x = as_real(samples(call.x, call.dtype).at(b), fields * dim, spares[worker]);
      for (int64_t i = 0; pairs.first(i) < fields; i += kDotRows) {
        const int64_t j = pairs.first(i), length = fields - j, rows = std::min<int64_t>(kDotRows, length);
        ahead.advance(length);
        dots(rows, length, dim, x + i * dim, dim, x + j * dim, dim, band, fields);
        for (int64_t r = 0; r < rows; ++r) {
          for (int64_t n = 0; n < length - r; n += N)
            store(triangle + pairs.start(i + r) + n, load(band + r * fields + r + n));
        }
      }
      write_block(call.out, shapes.triangle, {b, b + 1}, triangle);
    }
  });
}

template <class T>
void backward_within(const PairwiseInnerBackward& call, Runtime& runtime) {
  const Pairs pairs = pairs_of(call);
  const int64_t fields = call.fields, dim = call.dim;
  const int64_t ld = round_up(fields + std::max(kLanes<T>, 4), 4), square_size = round_up(fields, 4) * ld;
  const Shapes shapes(call, kBlockElements / (square_size + 2 * fields * dim));
  const int64_t most = shapes.x.most;
  const Workers workers(runtime, shapes.x.count(), work_of(call));
  const auto squares = workers.scratch<T>(most * square_size);
  const auto triangles = workers.scratch<T>(most * pairs.count() + kLanes<T>);
  const StagedInput<T> xs(workers, call.x, shapes.x);
  const StagedOutput<T> grad_xs(workers, call.grad_x, shapes.x);
  workers.split([&](Range blocks, int64_t worker) {
    T *square = squares[worker], *triangle = triangles[worker];
    std::fill_n(square, most * square_size, T{});
    std::fill_n(triangle, most * pairs.count() + kLanes<T>, T{});
    Lookahead ahead;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = shapes.x.block(block);
      ahead.start(shapes.x.block(block + 1));
      ahead.add(call.grad, call.dtype, pairs.count());
      ahead.add(call.x, call.dtype, fields * dim);
      copy({triangle, pairs.count()}, samples(call.grad, call.dtype).at(batch.begin), batch.size(),
           pairs.count());
      for (int64_t b = 0; b < batch.size(); ++b)
        symmetrise<T>(pairs, triangle + b * pairs.count(), square + b * square_size, ld,
                      /*diagonal_factor=*/2);
      const View<const T> x = xs.read(batch, worker);
      const View<T> grad_x = grad_xs.open(batch, worker);
      gemm<T>(fields, dim, fields, transposed<T>(square, ld), x.data, dim, grad_x.data, dim,
              {.repeat = {batch.size(), square_size, x.stride, grad_x.stride}, .ahead = &ahead});
      grad_xs.close(batch, worker);
    }
  });
}

template <class T>
bool goes_across(const PairwiseInner& call, int64_t most_dim) {
  return call.batch >= kLeastAcrossSamples<T> && call.dim <= most_dim && call.fields <= kMostAcrossFields;
}

template <class T>
Route route_of(const PairwiseInnerForward& call) {
  return goes_across<T>(call, kMostForwardAcrossDim) ? Route::pairwise_inner_forward_across
                                                     : Route::pairwise_inner_forward_dots;
}

template <class T>
Route route_of(const PairwiseInnerBackward& call) {
  return goes_across<T>(call, kMostBackwardAcrossDim) ? Route::pairwise_inner_backward_across
                                                      : Route::pairwise_inner_backward_within;
}

template <class T>
void forward(const PairwiseInnerForward& call, Runtime& runtime) {
  if (take(route_of<T>(call)) == Route::pairwise_inner_forward_across)
    return forward_across<T>(call, runtime);
  forward_dots<T>(call, runtime);
}

template <class T>
void backward(const PairwiseInnerBackward& call, Runtime& runtime) {
  if (take(route_of<T>(call)) == Route::pairwise_inner_backward_across)
    return backward_across<T>(call, runtime);
  backward_within<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(PairwiseInnerForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(PairwiseInnerBackward, backward<Real<S>>)
