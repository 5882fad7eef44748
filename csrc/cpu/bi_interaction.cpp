// out = sum over i < j of x_i * x_j, and grad_x_i = grad * (the sum of the other fields).
//
// Bound by memory: x is read once in each direction. Threads split the batch, and the lanes lie along D, two
// vectors at a time. Both directions work from running sums, since (sum^2 - sum of squares) / 2 and sum - x_i
// cancel when one field is much the largest.
#include "api/bi_interaction.h"

#include "cpu/common/staged.h"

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
    unroll<2>([&](int t) FASTCTR_LAMBDA { earlier[t].add(drain(run[t])); });
    const V base[2] = {earlier[0].total(), earlier[1].total()};
    for (const int64_t end = std::min(count, f + kSumRun); f < end; ++f)
      step(f, [&](int t) FASTCTR_LAMBDA { return base[t] + run[t]; });
  }
}

Workers workers_for(const BiInteraction& call, Runtime& runtime) {
  return Workers(runtime, call.batch, 2 * call.batch * call.fields * call.dim);
}

// Two vectors of columns, which go down the fields together: of one sample, or where D is a single vector, of
// two. The second is `along` elements and `across` samples from the first. They may overlap.
struct Strip {
  int64_t b, d, along, across;

  int64_t second(int64_t sample_stride) const { return along + across * sample_stride; }
};

// fn<N>(strip), for strips that cover some samples.
template <class T, class Fn>
void for_each_strip(Range batch, int64_t dim, Fn fn) {
  with_width<kLanes<T>>(dim, [=]<int N>() {
    for (int64_t b = batch.begin, across; b < batch.end; b += 1 + across) {
      across = dim == N && b + 1 < batch.end;
      cover_pairs<N>(dim, [&](int64_t d, int64_t along)
                              FASTCTR_LAMBDA { fn.template operator()<N>(Strip{b, d, along, across}); });
    }
  });
}

template <int N, class S>
FASTCTR_INLINE void forward_strip(const BiInteractionForward& call, Strip strip) {
  using V = Vec<Real<S>, N>;
  const S* x = call.x.sample<S>(strip.b) + strip.d;
  const int64_t second = strip.second(call.x.stride), dim = call.dim;
  Cascade<V> pairs[2];
  V run[2] = {};
  // Each field times the sum up to the one before it, so that the first is never multiplied by zero.
  const auto add_next = [&](int64_t f, int t, V field, V before) FASTCTR_LAMBDA {
    run[t] += (before + field) * load<N>(x + (f + 1) * dim + t * second);
  };
  scan<N>(x, second, call.fields - 1, dim, add_next,
          [&]() FASTCTR_LAMBDA { unroll<2>([&](int t) FASTCTR_LAMBDA { pairs[t].add(drain(run[t])); }); });
  S* out = call.out.sample<S>(strip.b) + strip.d;
  unroll<2>([&](int t) FASTCTR_LAMBDA {
    store(out + t * strip.second(call.out.stride), pairs[t].total() + run[t]);
  });
}

template <class S>
void forward(const BiInteractionForward& call, Runtime& runtime) {
  workers_for(call, runtime).split([&](Range batch, int64_t) {
    for_each_strip<Real<S>>(batch, call.dim,
                            [call]<int N>(Strip strip) FASTCTR_LAMBDA { forward_strip<N, S>(call, strip); });
  });
}

// One scan from the last field keeps the sum after each in `later`, and one from the first adds the sum
// before it. `grad_x` is where the strip's sample goes, and `streams` whether past the caches.
template <int N, class S>
FASTCTR_INLINE void backward_strip(const BiInteractionBackward& call, Strip strip, Real<S>* later,
                                   View<S> grad_x, bool streams) {
  using V = Vec<Real<S>, N>;
  const int64_t last = call.fields - 1, dim = call.dim, second = strip.second(call.x.stride);
  const S *x = call.x.sample<S>(strip.b) + strip.d, *grad = call.grad.sample<S>(strip.b) + strip.d;
  const V g[2] = {load<N>(grad), load<N>(grad + strip.second(call.grad.stride))};
  // The processor does not foresee a scan down through memory, so that one fetches the samples that come
  // next.
  const S* ahead = strip.b + 1 + 2 * strip.across < call.batch ? x + (1 + strip.across) * call.x.stride : x;
  const auto keep = [&](int64_t f, int t, V, V after) FASTCTR_LAMBDA {
    store(later + (2 * (last - f) + t) * N, after);
    __builtin_prefetch(ahead + f * dim + t * second);
  };
  scan<N>(x + last * dim, second, last + 1, -dim, keep, [] {});
  const auto finish = [&, to = grad_x.data + strip.d, other = strip.second(grad_x.stride)](
                          int64_t f, int t, V, V before) FASTCTR_LAMBDA {
    const V result = g[t] * (before + load<N>(later + (2 * f + t) * N));
    S* cell = to + f * dim + t * other;
    streams ? stream(cell, result) : store(cell, result);
  };
  scan<N>(x, second, last + 1, dim, finish, [] {});
}

template <class S>
void backward(const BiInteractionBackward& call, Runtime& runtime) {
  using T = Real<S>;
  const Workers workers = workers_for(call, runtime);
  const int64_t length = call.fields * call.dim;
  const int64_t most = round_up(ceil_div(tuning::bi::kBlockElements, length), 2);
  const bool large =
      std::is_same_v<S, T> && worth_streaming<T>(call.grad_x, {call.dtype, call.batch, most, 1, length});
  // A strip of whole cache lines is streamed as it is. Other sizes go through a block in scratch.
  const bool streams =
      large && call.dim % kLine<T> == 0 && reinterpret_cast<uintptr_t>(call.grad_x.data) % 64 == 0;
  const bool staged = large && !streams && length <= tuning::bi::kMostStagedSample;
  const auto laters = workers.scratch<T>(call.fields * 2 * kLanes<T>);
  const auto blocks = workers.scratch<S>(staged ? most * length : 0);
  workers.split([&](Range mine, int64_t worker) {
    for (int64_t first = mine.begin; first < mine.end; first += most) {
      const Range batch{first, std::min(mine.end, first + most)};
      const View<S> block = staged ? View<S>{blocks[worker], length}
                                   : View<S>{call.grad_x.sample<S>(first), call.grad_x.stride};
      for_each_strip<T>(batch, call.dim, [=, later = laters[worker]]<int N>(Strip strip) FASTCTR_LAMBDA {
        backward_strip<N, S>(call, strip, later, block.from(strip.b - first), streams);
      });
      if constexpr (std::is_same_v<S, T>) {
        if (staged) stream_copy(call.grad_x.sample<T>(first), block.data, batch.size() * length);
      }
    }
  });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(BiInteractionForward, forward<S>)
FASTCTR_CPU_KERNEL(BiInteractionBackward, backward<S>)
