// field_aware_inner's result; lookups.h has the scheme. Threads split the batch. Four pairs go together, so
// that their lanes are added up in one step.
#include <functional>

#include "cpu/common/staged.h"
#include "cpu/field_aware_inner/lookups.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// Both of these may write three results past the end of `out`.
template <int N, class S>
void forward_all_pairs(const FieldAwareInner& call, const Sample<S>& sample, Real<S>* out) {
  using V = Vec<Real<S>, N>;
  const int64_t fields = call.fields, dim = call.dim, *offsets = sample.offsets, *coming = sample.coming;
  const auto* columns = reinterpret_cast<const S* const*>(call.columns);
  constexpr bool kFetchesByVector = N > 4;  // shorter vectors are too little work for a fetch each
  const auto fresh = last_lanes<V>(dim - N);
  for (int64_t i = 0, done = 0, slot = 0; i + 1 < fields; ++i) {
    Real<S>* row = out + done - (i + 1);  // indexed by j
    done += fields - 1 - i;
    if (kFetchesByVector) sample.fetch_ends({i, i + 1}, {0, fields});
    for (; !kFetchesByVector && call.packed && slot * call.pair_count < done * fields; ++slot)
      sample.fetch_rows({slot, slot + 1}, {0, fields});
    const S* column = columns[i];
    const int64_t offset = offsets[i], coming_offset = coming[i];
    // Four pairs from j on. `field` keeps them inside the sample, and `over_dim` adds up the vectors of one.
    const auto four = [&](int64_t j, const auto& field, const auto& over_dim) FASTCTR_LAMBDA {
      V sum[4];
      unroll<4>([&](int q) FASTCTR_LAMBDA {
        const int64_t k = field(j + q);
        sum[q] = over_dim([&](int64_t d) FASTCTR_LAMBDA {
          if (kFetchesByVector) {
            prefetch(columns[k] + coming_offset + d);
            prefetch(column + coming[k] + d);
          }
          return load<N>(columns[k] + offset + d) * load<N>(column + offsets[k] + d);
        });
      });
      store(row + j, sum_lanes(sum[0], sum[1], sum[2], sum[3]));
    };
    const auto clamped = [&](int64_t j) FASTCTR_LAMBDA { return std::min(j, fields - 1); };
    int64_t j = i + 1;
    if (dim == N) {
      const auto one_vector = [](const auto& term) FASTCTR_LAMBDA { return term(0); };
      for (; j + 4 <= fields; j += 4) four(j, std::identity{}, one_vector);
      if (j < fields) four(j, clamped, one_vector);
    } else if (dim <= 2 * N) {
      for (; j < fields; j += 4)
        four(j, clamped,
             [&](const auto& term) FASTCTR_LAMBDA { return term(0) + (fresh ? term(dim - N) : V{}); });
    } else if constexpr (N == 1 ||
                         N >= kLanes<Real<S>>) {  // a D of more than two narrower vectors has wider ones
      for (; j < fields; j += 4)
        four(j, clamped, [&](const auto& term) FASTCTR_LAMBDA { return lane_sums<V>(dim, term); });
    }
    for (j = i + 1; call.values && j < fields; ++j) row[j] *= sample.values[i] * sample.values[j];
  }
}

template <int N, class S>
void forward_listed_pairs(const FieldAwareInner& call, const int64_t* pairs, const Sample<S>& sample,
                          Real<S>* out) {
  using V = Vec<Real<S>, N>;
  const int64_t count = call.pair_count;
  for (int64_t first = 0, slot = worth_fetching(call) ? 0 : call.slots; first < count; first += 4) {
    for (; slot < call.slots && slot * count < (first + 4) * call.slots; ++slot)  // evenly over the pairs
      sample.fetch_rows({slot, slot + 1}, {0, call.fields});
    V sum[4];
    for (int q = 0; q < 4; ++q) {
      const int64_t p = std::min(first + q, count - 1), i = pairs[p], j = pairs[count + p];
      sum[q] = lane_sums<V>(call.dim, [&](int64_t d) FASTCTR_LAMBDA {
        return sample.template shown<N>(i, j, d) * sample.template shown<N>(j, i, d);
      });
    }
    store(out + first, sum_lanes(sum[0], sum[1], sum[2], sum[3]));
  }
}

template <class S>
void forward(const FieldAwareInnerForward& call, Runtime& runtime) {
  using T = Real<S>;
  const int64_t* pairs = checked_pairs(call, runtime);
  const bool all_pairs = take(route_of(call)) == Route::field_aware_inner_all_pairs;
  const int64_t most =
      std::clamp<int64_t>(tuning::field_aware::kBlockResults / call.pair_count, 1, call.batch);
  const Blocks shape{call.dtype, call.batch, most, 1, call.pair_count};
  const Workers workers(runtime, call.batch, 8 * call.batch * call.pair_count * call.dim);
  const Samples<S> samples(call, workers);
  const auto outs = workers.scratch<T>(most * call.pair_count + 3);
  workers.split([&](Range mine, int64_t worker) {
    const Sample<S> sample = samples[worker];
    for (int64_t first = mine.begin; first < mine.end; first += most) {
      const Range batch{first, std::min(mine.end, first + most)};
      for (int64_t b = batch.begin; b < batch.end; ++b) {
        T* out = outs[worker] + (b - first) * call.pair_count;
        sample.read(b, std::min(b + 1, mine.end - 1));
        with_lanes<T>(call.dim, [&]<int N>() {
          if (all_pairs) return forward_all_pairs<N>(call, sample, out);
          forward_listed_pairs<N>(call, pairs, sample, out);
        });
      }
      write_block(call.out, shape, batch, outs[worker]);
    }
  });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FieldAwareInnerForward, forward<S>)
