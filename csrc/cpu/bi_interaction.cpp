// out = sum over i < j of x_i * x_j, and grad_x_i = grad * (sum of x - x_i).
//
// Bound by memory: x is read once in each direction. Threads split the batch, and the lanes lie along D, two
// vectors at a time. The forward adds up (sum of the earlier fields) * x_j, which has none of the
// cancellation of (sum^2 - sum of squares) / 2.
#include "api/bi_interaction.h"

#include "cpu/kernel.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// The sum of the fields and of their pairwise products, for the vectors at x and x + second.
template <int N, class S>
struct Sums {
  Vec<Real<S>, N> fields[2] = {}, pairs[2] = {};

  FASTCTR_INLINE Sums(const S* x, int64_t second, int64_t count, int64_t dim) {
    for (int64_t first = 0; first < count; first += kSumBlock) {
      Vec<Real<S>, N> sum[2] = {}, products[2] = {};
      unroll<2>([&](int t) FASTCTR_LAMBDA { sum[t] = load<N>(x + first * dim + t * second); });
      for (int64_t f = first + 1; f < std::min(count, first + kSumBlock); ++f) {
        unroll<2>([&](int t) FASTCTR_LAMBDA {
          const auto v = load<N>(x + f * dim + t * second);
          products[t] += sum[t] * v;
          sum[t] += v;
        });
      }
      unroll<2>([&](int t) FASTCTR_LAMBDA {
        pairs[t] += first ? products[t] + fields[t] * sum[t] : products[t];
        fields[t] += sum[t];
      });
    }
  }
};

// fn<N>(b, d, second) for each sample, and each two vectors along D.
template <class S, class Fn>
void for_each_strip(const BiInteraction& call, Runtime& runtime, const Fn& fn) {
  Workers(runtime, call.batch, 2 * call.batch * call.fields * call.dim).split([&](Range batch, int64_t) {
    with_width<kLanes<Real<S>>>(call.dim, [fn, batch, dim = call.dim]<int N>() {
      for (int64_t b = batch.begin; b < batch.end; ++b) {
        cover_pairs<N>(
            dim, [&](int64_t d, int64_t second) FASTCTR_LAMBDA { fn.template operator()<N>(b, d, second); });
      }
    });
  });
}

template <class S>
void forward(const BiInteractionForward& call, Runtime& runtime) {
  for_each_strip<S>(call, runtime, [call]<int N>(int64_t b, int64_t d, int64_t second) FASTCTR_LAMBDA {
    const Sums<N, S> sums(call.x.sample<S>(b) + d, second, call.fields, call.dim);
    unroll<2>([&](int t) FASTCTR_LAMBDA { store(call.out.sample<S>(b) + d + t * second, sums.pairs[t]); });
  });
}

template <class S>
void backward(const BiInteractionBackward& call, Runtime& runtime) {
  for_each_strip<S>(call, runtime, [call]<int N>(int64_t b, int64_t d, int64_t second) FASTCTR_LAMBDA {
    const S *x = call.x.sample<S>(b) + d, *grad = call.grad.sample<S>(b) + d;
    S* grad_x = call.grad_x.sample<S>(b) + d;
    const Sums<N, S> sums(x, second, call.fields, call.dim);
    const Vec<Real<S>, N> g[2] = {load<N>(grad), load<N>(grad + second)};
    for (int64_t at = 0; at < call.fields * call.dim; at += call.dim) {
      unroll<2>([&](int t) FASTCTR_LAMBDA {
        store(grad_x + at + t * second, g[t] * (sums.fields[t] - load<N>(x + at + t * second)));
      });
    }
  });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(BiInteractionForward, forward<S>)
FASTCTR_CPU_KERNEL(BiInteractionBackward, backward<S>)
