// out[b] = sum over i < j of x[b,i] * x[b,j]
// grad_x[b,i] = grad[b] * (sum over f of x[b,f] - x[b,i])
//
// Work is split as in fields.h. Up to 40 fields, the backward keeps x in registers and reads it once.
#include "api/bi_interaction.h"

#include "cuda/common/fields.h"

namespace fastctr {
namespace gpu {

// The sum of some fields and of their pairs' products. Merging these avoids the cancellation in the square of
// the sum less the sum of squares.
template <class Real>
struct PairSum {
  Real sum = 0, pairs = 0;

  FASTCTR_DEVICE void add(Real field) {
    pairs += sum * field;
    sum += field;
  }
  FASTCTR_DEVICE void merge(PairSum other) {
    pairs += other.pairs + sum * other.sum;
    sum += other.sum;
  }
};

template <class T, int Run, int Slices>
struct BiForward {
  using Walk = FieldWalk<T, Run, Slices>;
  using Real = RealOf<T>;
  static constexpr int kThreads = Walk::kThreads, kMinBlocks = Walk::kMinBlocks;
  BiInteractionForward call;

  FASTCTR_DEVICE void operator()() const {
    const Walk walk(call.batch, call.fields, call.dim);
    PairSum<Real> total[Run];
    for (int64_t first = 0; walk.has_round(first); first += Walk::kRound) {
      typename Walk::Values values;
      PairSum<Real> round[Run];
      walk.read(values, call.x, first);
      walk.each(first, [&](int i) {
#pragma unroll
        for (int e = 0; e < Run; ++e) round[e].add(values[i][e]);
      });
#pragma unroll
      for (int e = 0; e < Run; ++e) total[e].merge(round[e]);
    }
    Vec<Real, Run> out;
#pragma unroll
    for (int e = 0; e < Run; ++e) {
#pragma unroll
      for (int mask = Walk::kRunsAWarp; mask < kLanes; mask *= 2) {
        total[e].merge({exchange(total[e].sum, mask), exchange(total[e].pairs, mask)});
      }
      out[e] = call.fields > 1 ? total[e].pairs : 0;  // a lone field is in no pair, even if it is infinite
    }
    if (walk.leads()) walk.write(call.out.sample<T>(walk.b) + walk.column, out);
  }
};

// The sum of some fields, with the largest kept apart. Taking that one from the whole sum would cancel.
template <class Real>
struct SplitSum {
  Real largest = 0, rest = 0;

  FASTCTR_DEVICE void add(Real field) {
    const bool larger = fabs(field) > fabs(largest);
    rest += larger ? largest : field;
    largest = larger ? field : largest;
  }
  FASTCTR_DEVICE void merge(SplitSum other) {
    add(other.largest);
    rest += other.rest;
  }
  FASTCTR_DEVICE Real without(Real field) const { return field == largest ? rest : largest + rest - field; }
};

template <class T, int Run, int Slices>
struct BiBackward {
  using Walk = FieldWalk<T, Run, Slices>;
  static constexpr int kThreads = Walk::kThreads, kMinBlocks = Walk::kMinBlocks;
  BiInteractionBackward call;

  FASTCTR_DEVICE void operator()() const {
    const Walk walk(call.batch, call.fields, call.dim);
    Fetched<T, Run> grad;
    if (walk.fields > 0) grad.fetch(call.grad.sample<T>(walk.b) + walk.column);
    typename Walk::Values values;
    SplitSum<RealOf<T>> sum[Run];
    const int64_t last = Slices == 1 ? 0 : (ceil_div(walk.fields, Walk::kRound) - 1) * Walk::kRound;
    for (int64_t first = last; first >= 0; first -= Walk::kRound) {
      walk.read(values, call.x, first);  // the last round read is the first written
#pragma unroll
      for (int e = 0; e < Run; ++e) {
        SplitSum<RealOf<T>> round;
#pragma unroll
        for (const auto& field : values) round.add(field[e]);
        sum[e].merge(round);
      }
    }
#pragma unroll
    for (int e = 0; e < Run; ++e) {
#pragma unroll
      for (int mask = Walk::kRunsAWarp; mask < kLanes; mask *= 2) {
        sum[e].merge({exchange(sum[e].largest, mask), exchange(sum[e].rest, mask)});
      }
    }
    for (int64_t first = 0; walk.has_round(first); first += Walk::kRound) {
      if (first > 0) walk.read(values, call.x, first);
      auto to = walk.template cursor<T>(call.grad_x, first);
      walk.each(first, [&](int i) {
        Vec<RealOf<T>, Run> result;
#pragma unroll
        for (int e = 0; e < Run; ++e) result[e] = grad[e] * sum[e].without(values[i][e]);
        walk.write(to.next(), result);
      });
    }
  }
};

}  // namespace gpu

template <>
void run(const BiInteractionForward& call, Runtime& runtime) {
  gpu::walk_fields<gpu::BiForward>(call, {call.x, call.out}, runtime);
}

template <>
void run(const BiInteractionBackward& call, Runtime& runtime) {
  gpu::walk_fields<gpu::BiBackward>(call, {call.x, call.grad, call.grad_x}, runtime);
}

}  // namespace fastctr
