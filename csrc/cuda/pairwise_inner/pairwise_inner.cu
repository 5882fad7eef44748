// out[b] = the upper triangle of x[b] x[b]^T
// grad_x[b] = S x[b], with S the symmetric matrix that has grad[b] on both sides of its diagonal
//
// registers.h has the kernels for the usual shapes. Those here serve any shape and policy: products of
// product.h in which a warp takes a 32 x 32 tile of one sample. Neither the square nor S ever reaches global
// memory.
#include "api/pairwise_inner.h"

#include "cuda/common/policy.h"
#include "cuda/common/product.h"
#include "cuda/common/triangle.h"
#include "cuda/pairwise_inner/registers.h"

namespace fastctr {
namespace gpu {

struct Gram {
  static constexpr Depth kOrderA = Depth::inner, kOrderB = Depth::inner;
  static constexpr bool kGram = true;

  Matrices x;
  Output out;
  Triangle pairs;

  template <class Threads, class Panel>
  FASTCTR_DEVICE void fetch_a(Panel& panel, int64_t b, Span rows, Span depth) const {
    fetch<Threads>(panel, x, b, rows, depth);
  }
  template <class Threads, class Panel>
  FASTCTR_DEVICE void fetch_b(Panel& panel, int64_t b, Span columns, Span depth) const {
    fetch<Threads>(panel, x, b, columns, depth);
  }

  template <class Real>
  FASTCTR_DEVICE void finish(Piece<Real>& piece, int64_t b, Span rows, Span columns) const {
    const int64_t j = columns.first + lane_id();
    const int count = pairs.rows_above(rows, j);
    with_storage<Real>(x.dtype, [&]<class T>(Tag<T>) {
      T* to = out.sample<T>(b) + pairs.origin(rows.first) + j;
      int advance = static_cast<int>(pairs.advance(rows.first));
#pragma unroll 4
      for (int r = 0; r < count; ++r, to += advance--) *to = narrow<T>(piece.at[r][lane_id()]);
    });
  }
};

struct GramGradient {
  static constexpr Depth kOrderA = Depth::inner, kOrderB = Depth::outer;
  static constexpr bool kGram = false;

  Matrices x;
  Input grad;
  OutputMatrices grad_x;
  Triangle pairs;

  // A tile of S and its mirror image come from the same tile of the triangle, which is read along its rows.
  template <class Threads, class Panel>
  FASTCTR_DEVICE void fetch_a(Panel& panel, int64_t b, Span rows, Span depth) const {
    using Operand = typename Panel::Operand;
    constexpr int kInFlight = 8;
    const bool upper = rows.first <= depth.first, lower = rows.first >= depth.first;
    const Span near = upper ? rows : depth;
    const int lane = lane_id();
    const int64_t j = (upper ? depth : rows).first + lane;
    const int count = pairs.rows_above(near, j), last = upper && lower ? lane : kPiece;
    with_storage<Operand>(x.dtype, [&]<class T>(Tag<T>) {
      const T* from = grad.sample<T>(b) + pairs.origin(near.first) + j;
      int advance = static_cast<int>(pairs.advance(near.first));
#pragma unroll 1
      for (int first = 0; first < near.count; first += kInFlight) {
        Fetched<T> values[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i, from += advance--) {
          if (first + i < count) values[i].fetch(from);
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int r = first + i;
          if (upper && r <= last) *panel.at(r, lane) = convert<Operand>(values[i].raw());
          if (lower && r < last) *panel.at(lane, r) = convert<Operand>(values[i].raw());
        }
      }
    });
  }

  template <class Threads, class Panel>
  FASTCTR_DEVICE void fetch_b(Panel& panel, int64_t b, Span columns, Span depth) const {
    fetch<Threads>(panel, x, b, columns, depth);
  }

  // A pair (i, i) counts twice. Its second share is added here, since doubling it in S could overflow
  // float16.
  template <class Real>
  FASTCTR_DEVICE void finish(Piece<Real>& piece, int64_t b, Span rows, Span columns) const {
    if (pairs.gap == 0) {
      if (lane_id() < columns.count) {
        with_storage<Real>(x.dtype, [&]<class T>(Tag<T>) {
          const T* from = static_cast<const T*>(x.data) + b * x.batch_stride + columns.first + lane_id();
#pragma unroll 2
          for (int r = 0; r < rows.count; ++r) {
            const int64_t i = rows.first + r;
            piece.at[r][lane_id()] +=
                widen(grad.sample<T>(b)[pairs.origin(i) + i]) * widen(from[i * x.line_stride]);
          }
        });
      }
      __syncwarp();
    }
    write(grad_x, b, rows, columns, piece, /*add=*/false);
  }
};

static Matrices fields_of(const PairwiseInner& call) {
  return {call.x.data, call.dtype, call.x.stride, call.dim};
}
static Triangle pairs_of(const PairwiseInner& call) { return {call.fields, call.diagonal ? 0 : 1}; }

// Launches a kernel of registers.h, if one suits the call. `paired` are the tensors of [B,F,D].
template <template <class, int> class Kernel, class... Tensors>
bool try_in_registers(const PairwiseInner& call, std::initializer_list<Input> paired, Runtime& runtime,
                      Tensors... tensors) {
  return with_tiles</*MostTf32Tiles=*/3>(
      call.dtype, call.fields, runtime, [&]<class T, int Tiles>(Tag<T>, Constant<Tiles>) {
        if (!are_paired<T>(paired, call.fields, call.dim)) return false;
        const Kernel<T, Tiles> kernel{
            {int(call.fields), int(call.dim), pairs_of(call).gap}, call.batch, tensors...};
        launch(kernel, ceil_div(call.batch, kernel.kWarps), runtime);
        return true;
      });
}

}  // namespace gpu

template <>
void run(const PairwiseInnerForward& call, Runtime& runtime) {
  using namespace gpu;
  if (try_in_registers<SampleGram>(call, {call.x}, runtime, call.x, call.out)) return;
  with_math(call.dtype, runtime, [&]<class Math>(Math) {
    multiply<Math, PerWarp>(Gram{fields_of(call), call.out, pairs_of(call)},
                            {call.batch, call.fields, call.fields, call.dim}, runtime);
  });
}

template <>
void run(const PairwiseInnerBackward& call, Runtime& runtime) {
  using namespace gpu;
  if (try_in_registers<SampleGramGradient>(call, {call.x, call.grad_x}, runtime, call.x, call.grad,
                                           call.grad_x))
    return;
  const OutputMatrices grad_x{call.grad_x.data, call.dtype, call.grad_x.stride, call.dim};
  with_math(call.dtype, runtime, [&]<class Math>(Math) {
    multiply<Math, PerWarp>(GramGradient{fields_of(call), call.grad, grad_x, pairs_of(call)},
                            {call.batch, call.fields, call.dim, call.fields}, runtime);
  });
}

}  // namespace fastctr
