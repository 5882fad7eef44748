// What both directions of field_aware_inner share; api/field_aware_inner.h has the formula.
//
// The op is bound by its gather. The lanes lie along D, and nothing is staged. A coming sample's rows are
// fetched during the work on this one's: on the route for all pairs from the innermost loops, a line at a
// time, since a whole row at once would stall the core until most of it had arrived.
#pragma once

#include <stdexcept>
#include <string>

#include "api/field_aware_inner.h"
#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {

inline void check_range(const char* name, const int64_t* data, int64_t stride, int64_t rows, int64_t columns,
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
inline const int64_t* checked_pairs(const FieldAwareInner& call, Runtime& runtime) {
  check_range("ids", call.ids.sample<int64_t>(0), call.ids.stride, call.batch, call.slots, call.rows);
  if (call.pairs) {
    check_range("pairs", call.pairs, call.pair_count, 2, call.pair_count, call.fields);
    return call.pairs;
  }
  int64_t* pairs = runtime.scratch<int64_t>(2 * call.pair_count);
  for (int64_t i = 0, p = 0; i < call.fields; ++i) {
    for (int64_t j = i + 1; j < call.fields; ++j, ++p) {
      pairs[p] = i;
      pairs[call.pair_count + p] = j;
    }
  }
  return pairs;
}

// With all pairs and one slot a field, loops can count where they would look up, which at a small D is most
// of their work.
inline Route route_of(const FieldAwareInner& call) {
  return !call.pairs && call.slots == call.fields ? Route::field_aware_inner_all_pairs
                                                  : Route::field_aware_inner_listed_pairs;
}

// Whether runs of a row are worth fetching ahead: they are in one piece, and the pairs use most of them.
inline bool worth_fetching(const FieldAwareInner& call) {
  return call.packed && tuning::field_aware::kFetchDivisor * call.pair_count >= call.fields * call.fields;
}

// A sample's lookups, and those of a coming one.
template <class S>
class Sample {
 public:
  using T = Real<S>;

  // The arrays are room for a number a slot.
  Sample(const FieldAwareInner& call, int64_t* offsets, int64_t* coming, T* values)
      : offsets(offsets), coming(coming), values(values), call_(call) {
    std::fill_n(values, call.slots, T{1});
  }

  int64_t *const offsets, *const coming;  // of each slot's row, in any column of the table
  T* const values;

  void read(int64_t b, int64_t later) const {
    const int64_t *ids = call_.ids.sample<int64_t>(b), *later_ids = call_.ids.sample<int64_t>(later);
    for (int64_t slot = 0, slots = call_.slots, row_stride = call_.row_stride; slot < slots; ++slot) {
      offsets[slot] = ids[slot] * row_stride;
      coming[slot] = later_ids[slot] * row_stride;
    }
    if (call_.values) copy({values, 0}, samples(call_.values, call_.dtype).at(b), 1, call_.slots);
  }

  FASTCTR_INLINE const S* column(int64_t j) const { return static_cast<const S*>(call_.columns[j]); }

  // Fetches the columns `fields` of the coming sample's rows for some slots: all their lines, or the two at
  // their ends, which a loop that fetches by the vector can miss.
  FASTCTR_INLINE void fetch_rows(Range slots, Range fields) const {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot)
      prefetch_row(column(fields.begin) + coming[slot], fields.size() * call_.dim);
  }
  FASTCTR_INLINE void fetch_ends(Range slots, Range fields) const {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      prefetch(column(fields.begin) + coming[slot]);
      prefetch(column(fields.end - 1) + coming[slot] + call_.dim - 1);
    }
  }

  // N elements of e[i][j], from d on.
  template <int N>
  FASTCTR_INLINE Vec<T, N> shown(int64_t i, int64_t j, int64_t d) const {
    Vec<T, N> sum = {};
    for (int64_t slot = call_.starts[i]; slot < call_.starts[i + 1]; ++slot)
      sum += values[slot] * load<N>(column(j) + offsets[slot] + d);
    return sum;
  }

 private:
  const FieldAwareInner& call_;
};

// A Sample for each worker.
template <class S>
class Samples {
 public:
  Samples(const FieldAwareInner& call, const Workers& workers)
      : call_(call),
        offsets_(workers.scratch<int64_t>(call.slots)),
        comings_(workers.scratch<int64_t>(call.slots)),
        values_(workers.scratch<Real<S>>(call.slots)) {}

  Sample<S> operator[](int64_t worker) const {
    return {call_, offsets_[worker], comings_[worker], values_[worker]};
  }

 private:
  const FieldAwareInner& call_;
  Arrays<int64_t> offsets_, comings_;
  Arrays<Real<S>> values_;
};

// Calls fn.operator()<N>() with the widest vector that D fills, of which two lanes would gain too little.
template <class T, class Fn>
void with_lanes(int64_t dim, const Fn& fn) {
  if (dim < 4) return fn.template operator()<1>();
  with_width<std::max(4, kLanes<T>), 4>(dim, fn);
}

}  // namespace fastctr::cpu::FASTCTR_ISA
