// Adam on the listed rows of a table; api/lazy_adam.h has the formula.
//
// A hash table chains the repeats of each row, which costs far less than sorting them. Threads then split the
// distinct rows, with the lanes along a row. The work is three scattered reads and writes a row, so the rows
// are fetched well ahead.
#include "api/lazy_adam.h"

#include <bit>
#include <cmath>
#include <stdexcept>
#include <string>

#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// The places in `rows` of each distinct row: one of `firsts`, then along `next` until kEnd.
struct Chains {
  static constexpr int64_t kEnd = -1;

  int64_t *firsts, *next, count = 0;

  Chains(const LazyAdam& call, Runtime& runtime)
      : firsts(runtime.scratch<int64_t>(call.count)), next(runtime.scratch<int64_t>(call.count)) {
    const int bits = std::bit_width(static_cast<uint64_t>(call.count + call.count / 2));
    const uint64_t mask = (uint64_t{1} << bits) - 1;
    int64_t* latest = runtime.scratch<int64_t>(mask + 1);  // the last place so far of a bucket's row
    std::fill_n(latest, mask + 1, kEnd);
    for (int64_t n = 0; n < call.count; ++n) {
      const int64_t row = call.rows[n];
      if (row < 0 || row >= call.table_rows) {
        throw std::out_of_range("lazy_adam_: rows must be in [0, " + std::to_string(call.table_rows) +
                                "), got " + std::to_string(row));
      }
      uint64_t bucket = static_cast<uint64_t>(row) * 0x9e3779b97f4a7c15u >> (64 - bits);
      while (latest[bucket] != kEnd && call.rows[latest[bucket]] != row) bucket = (bucket + 1) & mask;
      (latest[bucket] == kEnd ? firsts[count++] : next[latest[bucket]]) = n;
      latest[bucket] = n;
      next[n] = kEnd;
    }
  }
};

template <class V>
FASTCTR_INLINE V square_root(V v) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 64) {
    constexpr int kHalf = kWidth<V> / 2;
    return concat(square_root(shuffle<kHalf>(v, v, [](int i) { return i; })),
                  square_root(shuffle<kHalf>(v, v, [](int i) { return kHalf + i; })));
  }
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_sqrt_ps(v);
  if constexpr (std::is_same_v<V, Vec<float, 4>>) return _mm_sqrt_ps(v);
#endif
  for (int i = 0; i < kWidth<V>; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

template <class S>
void update_rows(const LazyAdam& call, const Chains& chains, Range mine) {
  using T = Real<S>;
  const LazyAdam::Correction correction = call.correction();
  const T step_size = correction.step_size, gain1 = 1 - call.beta1, gain2 = 1 - call.beta2;
  const T root_scale = correction.root_scale, eps = call.eps;
  const DType moment_dtype = call.dtype == DType::f64 ? DType::f64 : DType::f32;
  const int64_t width = call.width, ahead = ceil_div(8, ceil_div(width, kLine<S>));
  for (int64_t k = mine.begin; k < mine.end; ++k) {
    const int64_t coming = call.rows[chains.firsts[std::min(k + ahead, mine.end - 1)]];
    prefetch(samples(call.table, call.dtype).at(coming), 1, width);
    for (const Output& moment : {call.mean, call.square})
      prefetch(samples(moment, moment_dtype).at(coming), 1, width);

    const int64_t first = chains.firsts[k], row = call.rows[first];
    S* table = call.table.sample<S>(row);
    T *means = call.mean.sample<T>(row), *squares = call.square.sample<T>(row);
    int64_t d = 0;
    const auto advance = [&]<int N>() FASTCTR_LAMBDA {
      for (; d + N <= width; d += N) {
        Cascade<Vec<T, N>> sum;
        for (int64_t n = first; n != Chains::kEnd; n = chains.next[n])
          sum.add(load<N>(call.grad.sample<S>(n) + d));
        const Vec<T, N> g = sum.total();
        Vec<T, N> mean = load<N>(means + d), square = load<N>(squares + d);
        mean += gain1 * (g - mean);
        square += gain2 * (g * g - square);
        store(means + d, mean);
        store(squares + d, square);
        store(table + d, load<N>(table + d) - step_size * mean / (square_root(square) * root_scale + eps));
      }
    };
    advance.template operator()<kLanes<T>>();
    if constexpr (kLanes<T> > 4) advance.template operator()<4>();
    advance.template operator()<1>();
  }
}

template <class S>
void update(const LazyAdam& call, Runtime& runtime) {
  const Chains chains(call, runtime);
  Workers(runtime, chains.count, 16 * chains.count * (call.width + kLine<S>)).split([&](Range mine, int64_t) {
    update_rows<S>(call, chains, mine);
  });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(LazyAdam, update<S>)
