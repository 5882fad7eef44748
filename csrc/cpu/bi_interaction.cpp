// out = sum over i < j of x_i * x_j, and grad_x_i = grad * (the sum of the other fields).
//
// Bound by memory: x is read once in each direction. Threads split the batch, and the lanes lie along D, two
// vectors at a time. Both directions work from running sums, since (sum^2 - sum of squares) / 2 and sum - x_i
// cancel when one field is much the largest.
#include "api/bi_interaction.h"

#include "cpu/common/kernel.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// Calls visit(f, t, field, the sum of the fields before it) for both vectors t of `count` fields that are
// `stride` apart, and end_run() between runs of kSumRun fields.
template <int N, class S, class Visit, class EndRun>
FASTCTR_INLINE void scan(const S* x, int64_t second, int64_t count, int64_t stride, const Visit& visit,
                         const EndRun& end_run) {
  using V = Vec<Real<S>, N>;
  V run[2] = {};
  const auto step = [&](int64_t f, const auto& before) FASTCTR_LAMBDA {
    unroll<2>([&](int t) FASTCTR_LAMBDA {
      const V field = load<N>(x + f * stride + t * second);
      visit(f, t, field, before(t));
      run[t] += field;
    });
  };
  int64_t f = 0;
  for (; f < std::min(count, kSumRun); ++f) step(f, [&](int t) FASTCTR_LAMBDA { return run[t]; });
  Cascade<V> earlier[2];
  while (f < count) {
    end_run();
    unroll<2>([&](int t) FASTCTR_LAMBDA { earlier[t].add(run[t]), run[t] = V{}; });
    const V base[2] = {earlier[0].total(), earlier[1].total()};
    for (const int64_t end = std::min(count, f + kSumRun); f < end; ++f)
      step(f, [&](int t) FASTCTR_LAMBDA { return base[t] + run[t]; });
  }
}

Workers workers_for(const BiInteraction& call, Runtime& runtime) {
  return Workers(runtime, call.batch, 2 * call.batch * call.fields * call.dim);
}

// fn<N>(b, d, second) for each sample, and each two vectors along D.
template <class S, class Fn>
void for_each_strip(Range batch, int64_t dim, Fn fn) {
  with_width<kLanes<Real<S>>>(dim, [=]<int N>() {
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      cover_pairs<N>(
          dim, [&](int64_t d, int64_t second) FASTCTR_LAMBDA { fn.template operator()<N>(b, d, second); });
    }
  });
}

template <class S>
void forward(const BiInteractionForward& call, Runtime& runtime) {
  workers_for(call, runtime).split([&](Range batch, int64_t) {
    for_each_strip<S>(batch, call.dim, [call]<int N>(int64_t b, int64_t d, int64_t second) FASTCTR_LAMBDA {
      using V = Vec<Real<S>, N>;
      const S* x = call.x.sample<S>(b) + d;
      Cascade<V> pairs[2];
      V run[2] = {};
      // Each field times the sum up to the one before it, so that the first is never multiplied by zero.
      scan<N>(
          x, second, call.fields - 1, call.dim,
          [&](int64_t f, int t, V field, V before)
              FASTCTR_LAMBDA { run[t] += (before + field) * load<N>(x + (f + 1) * call.dim + t * second); },
          [&]() FASTCTR_LAMBDA {
            unroll<2>([&](int t) FASTCTR_LAMBDA { pairs[t].add(run[t]), run[t] = V{}; });
          });
      unroll<2>([&](int t) FASTCTR_LAMBDA {
        store(call.out.sample<S>(b) + d + t * second, pairs[t].total() + run[t]);
      });
    });
  });
}

template <class S>
void backward(const BiInteractionBackward& call, Runtime& runtime) {
  using T = Real<S>;
  const Workers workers = workers_for(call, runtime);
  const bool streams =
      std::is_same_v<S, T> && call.dim % kLine<T> == 0 && worth_streaming<T>(call.grad_x, call.batch);
  const auto scratch = workers.scratch<T>(call.fields * 2 * kLanes<T>);
  workers.split([&](Range batch, int64_t worker) {
    for_each_strip<S>(batch, call.dim,
                      [call, streams, later = scratch[worker]]<int N>(int64_t b, int64_t d, int64_t second)
                          FASTCTR_LAMBDA {
                            using V = Vec<T, N>;
                            const int64_t last = call.fields - 1;
                            const S *x = call.x.sample<S>(b) + d, *grad = call.grad.sample<S>(b) + d;
                            S* grad_x = call.grad_x.sample<S>(b) + d;
                            const V g[2] = {load<N>(grad), load<N>(grad + second)};
                            // The processor does not foresee a scan down through memory, so that one fetches
                            // the next sample.
                            const S* ahead = b + 1 < call.batch ? call.x.sample<S>(b + 1) + d : x;
                            scan<N>(
                                x + last * call.dim, second, call.fields, -call.dim,
                                [&](int64_t f, int t, V, V after) FASTCTR_LAMBDA {
                                  store(later + (2 * (last - f) + t) * N, after);
                                  if (t == 0) __builtin_prefetch(ahead + f * call.dim);
                                },
                                [] {});
                            scan<N>(
                                x, second, call.fields, call.dim,
                                [&](int64_t f, int t, V, V before) FASTCTR_LAMBDA {
                                  const V result = g[t] * (before + load<N>(later + (2 * f + t) * N));
                                  S* cell = grad_x + f * call.dim + t * second;
                                  streams ? stream(cell, result) : store(cell, result);
                                },
                                [] {});
                          });
  });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(BiInteractionForward, forward<S>)
FASTCTR_CPU_KERNEL(BiInteractionBackward, backward<S>)
