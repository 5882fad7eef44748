// FFM's pair products with their lookup; api/field_aware_inner.h has the formula.
//
// Bound by the gather, with the lanes along D and nothing staged. The forward splits the batch, and fetches
// the next sample's rows while it works on this one's. The backward splits the lookups, sorted by id: a row
// of the gradient is summed by one thread, in cache, and written once.
#include "api/field_aware_inner.h"

#include <numeric>
#include <stdexcept>
#include <string>

#include "cpu/move.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

constexpr int64_t kTaskLookups = 256;

void check_range(const char* name, const int64_t* data, int64_t stride, int64_t rows, int64_t columns,
                 int64_t limit) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const int64_t value = data[i * stride + j];
      if (value >= 0 && value < limit) continue;
      throw std::out_of_range("field_aware_inner: " + std::string(name) + "[" + std::to_string(i) + ", " +
                              std::to_string(j) + "] must be in [0, " + std::to_string(limit) + "), got " +
                              std::to_string(value));
    }
  }
}

// The pairs as [2,P], once they and the ids are known to be in range.
const int64_t* checked_pairs(const FieldAwareInner& call, Runtime& runtime) {
  check_range("ids", call.ids.sample<int64_t>(0), call.ids.stride, call.batch, call.slots, call.rows);
  if (call.pairs) {
    check_range("pairs", call.pairs, call.pair_count, 2, call.pair_count, call.fields);
    return call.pairs;
  }
  int64_t* pairs = runtime.scratch<int64_t>(2 * call.pair_count);
  for (int64_t i = 0, p = 0; i < call.fields; ++i) {
    for (int64_t j = i + 1; j < call.fields; ++j, ++p) pairs[p] = i, pairs[call.pair_count + p] = j;
  }
  return pairs;
}

// Reads the vectors of one sample, N elements at a time. Plain means one slot a field and no values.
template <class S, int N, bool Plain>
struct Reader {
  using V = Vec<Real<S>, N>;

  const int64_t *starts, *ids;
  const void* const* columns;
  const S* values;
  int64_t row_stride;

  Reader(const FieldAwareInner& call, int64_t b)
      : starts(call.starts),
        ids(call.ids.sample<int64_t>(b)),
        columns(call.columns),
        values(call.values.sample<S>(b)),
        row_stride(call.row_stride) {}

  FASTCTR_INLINE const S* address(int64_t slot, int64_t j) const {
    return static_cast<const S*>(columns[j]) + ids[slot] * row_stride;
  }
  FASTCTR_INLINE Real<S> value(int64_t slot) const {
    return !Plain && values ? load<1>(values + slot)[0] : 1;
  }

  // e[i][j], from element d on.
  FASTCTR_INLINE V operator()(int64_t i, int64_t j, int64_t d) const {
    if constexpr (Plain) return load<N>(address(i, j) + d);
    V sum = {};
    for (int64_t slot = starts[i]; slot < starts[i + 1]; ++slot)
      sum += value(slot) * load<N>(address(slot, j) + d);
    return sum;
  }
};

// Calls fn.operator()<Reader>() with the Reader that suits the call.
template <class S, class Fn>
void with_reader(const FieldAwareInner& call, const Fn& fn) {
  if (call.dim < 4) return fn.template operator()<Reader<S, 1, false>>();
  with_width<std::max(4, kLanes<Real<S>>), 4>(call.dim, [&]<int N>() {
    if (call.slots == call.fields && !call.values) return fn.template operator()<Reader<S, N, true>>();
    fn.template operator()<Reader<S, N, false>>();
  });
}

// The lanes of the sum of term(d) over D. A ragged end is read as the last N elements, less those counted.
template <class V, class Term>
FASTCTR_INLINE V sum_over_dim(int64_t dim, const Term& term) {
  constexpr int N = kWidth<V>;
  const int64_t whole = dim - dim % N;
  V sum = term(0);
  for (int64_t d = N; d < whole; d += N) sum += term(d);
  if (whole < dim) sum += last_lanes<V>(dim - whole) ? term(dim - N) : V{};
  return sum;
}

template <class S, class Read>
void forward_sample(const FieldAwareInnerForward& call, const int64_t* pairs, int64_t b, int64_t next,
                    Real<S>* out) {
  using V = typename Read::V;
  const Read e(call, b), ahead(call, next);
  const int64_t count = call.pair_count, dim = call.dim;
  // A share of the next sample's rows for each four pairs, unless the pairs use little of them.
  const int64_t row_bytes = call.fields * dim * sizeof(S), lines = ceil_div(row_bytes, 64) + 1;
  const int64_t fetches =
      call.packed && 4 * count >= call.fields * call.fields ? ceil_div(4 * call.slots * lines, count) : 0;
  for (int64_t first = 0, slot = 0, line = 0; first < count; first += 4) {
    for (int64_t n = 0; n < fetches && slot < call.slots; ++n) {
      __builtin_prefetch(
          reinterpret_cast<const char*>(ahead.address(slot, 0)) + std::min(64 * line, row_bytes - 1), 0, 2);
      if (++line == lines) line = 0, ++slot;
    }
    V sum[4];
    unroll<4>([&](int q) FASTCTR_LAMBDA {
      const int64_t p = std::min(first + q, count - 1), i = pairs[p], j = pairs[count + p];
      sum[q] = sum_over_dim<V>(dim, [&](int64_t d) FASTCTR_LAMBDA { return e(i, j, d) * e(j, i, d); });
    });
    store(out + first, sum_lanes(sum[0], sum[1], sum[2], sum[3]));
  }
}

template <class S>
void forward(const FieldAwareInnerForward& call, Runtime& runtime) {
  const int64_t* pairs = checked_pairs(call, runtime);
  const Workers workers(runtime, call.batch, 8 * call.batch * call.pair_count * call.dim);
  const auto outs = workers.scratch<Real<S>>(round_up(call.pair_count, 4));
  workers.split([&](Range batch, int64_t worker) {
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      with_reader<S>(call, [&]<class Read>() {
        forward_sample<S, Read>(call, pairs, b, std::min(b + 1, batch.end - 1), outs[worker]);
      });
      copy(samples(call.out, call.dtype).at(b), {outs[worker], 0}, 1, call.pair_count);
    }
  });
}

// For each field, the fields that it is paired with and in which pair; and the field of each slot.
struct Links {
  struct Link {
    int64_t field, pair;
  };
  Link* links;
  int64_t *starts, *field_of;

  Links(const FieldAwareInner& call, const int64_t* pairs, Runtime& runtime)
      : links(runtime.scratch<Link>(2 * call.pair_count)),
        starts(runtime.scratch<int64_t>(call.fields + 2 + call.slots)),
        field_of(starts + call.fields + 2) {
    const int64_t count = call.pair_count;
    std::fill_n(starts, call.fields + 2, 0);
    for (int64_t end = 0; end < 2 * count; ++end) ++starts[pairs[end] + 2];
    std::partial_sum(starts, starts + call.fields + 2, starts);
    for (int64_t p = 0; p < count; ++p) {
      links[starts[pairs[p] + 1]++] = {pairs[count + p], p};
      links[starts[pairs[count + p] + 1]++] = {pairs[p], p};
    }
    for (int64_t i = 0; i < call.fields; ++i)
      std::fill(field_of + call.starts[i], field_of + call.starts[i + 1], i);
  }
};

// One row of the gradient, from its run of lookups. In `sums`, two arrays of [F,D] with D in whole vectors,
// each vector has a place of its own, since the last may overlap the one before it.
template <class S, class Read>
void backward_row(const FieldAwareInnerBackward& call, const Links& links, Range run, Real<S>* sums) {
  using V = typename Read::V;
  using T = Real<S>;
  constexpr int N = kWidth<V>;
  const int64_t dim = call.dim, wide = round_up(dim, N), size = round_up(call.fields * wide, kLanes<T>);
  T* const total = sums;
  for (int64_t n = run.begin; n < run.end; ++n) {
    if ((n - run.begin) % kSumBlock == 0)
      std::fill_n(sums = n == run.begin ? total : total + size, size, T{});
    const int64_t b = call.order[n] / call.slots, slot = call.order[n] % call.slots, i = links.field_of[slot];
    const Read e(call, b);
    const S* grad = call.grad.sample<S>(b);
    const Links::Link *begin = links.links + links.starts[i], *end = links.links + links.starts[i + 1];
    for (int64_t place = 0; call.grad_columns && place < wide; place += N) {
      const int64_t d = std::min(place, dim - N);
      const T value = e.value(slot);
      for (const Links::Link* link = begin; link < end; ++link) {
        T* sum = sums + link->field * wide + place;
        store(sum, load<N>(sum) + value * load<1>(grad + link->pair)[0] * e(link->field, i, d));
      }
    }
    if (call.grad_values) {
      V sum = {};
      for (const Links::Link* link = begin; link < end; ++link) {
        const S* own = e.address(slot, link->field);
        sum += load<1>(grad + link->pair)[0] * sum_over_dim<V>(dim, [&](int64_t d) FASTCTR_LAMBDA {
                 return load<N>(own + d) * e(link->field, i, d);
               });
      }
      store(call.grad_values.sample<S>(b) + slot, fold<1>(sum));
    }
    if (sums != total && (n + 1 == run.end || (n + 1 - run.begin) % kSumBlock == 0))
      add_to(total, sums, size);
  }
  const int64_t at = call.targets[run.begin] * call.grad_row_stride;
  for (int64_t j = 0; call.grad_columns && j < call.fields; ++j) {
    S* row = static_cast<S*>(call.grad_columns[j]) + at;
    for (int64_t place = 0; place < wide; place += N)
      store(row + std::min(place, dim - N), load<N>(total + j * wide + place));
  }
}

template <class S>
void backward(const FieldAwareInnerBackward& call, Runtime& runtime) {
  using T = Real<S>;
  const int64_t lookups = call.batch * call.slots;
  const Links links(call, checked_pairs(call, runtime), runtime);
  check_range("order", call.order, 0, 1, lookups, lookups);
  check_range("targets", call.targets, 0, 1, lookups, call.grad_rows);
  const Workers workers(runtime, ceil_div(lookups, kTaskLookups),
                        16 * call.batch * call.pair_count * call.dim);
  const auto sums = workers.scratch<T>(2 * round_up(2 * call.fields * call.dim, kLanes<T>));
  workers.deal([&](int64_t task, int64_t worker) {
    // The runs that start among this task's lookups, to their ends.
    const Range mine = block_of(lookups, kTaskLookups, task);
    for (int64_t n = mine.begin; n < mine.end; ++n) {
      if (n > 0 && call.targets[n - 1] == call.targets[n]) continue;
      Range run{n, n + 1};
      while (run.end < lookups && call.targets[run.end] == call.targets[n]) ++run.end;
      with_reader<S>(call, [&]<class Read>() { backward_row<S, Read>(call, links, run, sums[worker]); });
    }
  });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FieldAwareInnerForward, forward<S>)
FASTCTR_CPU_KERNEL(FieldAwareInnerBackward, backward<S>)
