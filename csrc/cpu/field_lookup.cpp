// Ids to rows, and the rows' weighted sums by field; api/field_lookup.h has the formula.
//
// Threads split the batch, with the lanes along a row. It is bound by the latency of scattered reads, so a
// sample's ids are checked, and its rows fetched, while an earlier sample is summed.
#include "api/field_lookup.h"

#include <stdexcept>

#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

FASTCTR_INLINE bool in_field(const FieldLookup& call, int64_t id, int64_t slot) {
  return static_cast<uint64_t>(id) <= static_cast<uint64_t>(call.lasts[slot] - call.starts[slot]);
}

// Fills in the rows of sample b, and starts to fetch them. Returns whether all its ids are in range.
template <class T>
FASTCTR_INLINE bool find_rows(const FieldLookup& call, int64_t b) {
  const int64_t* ids = call.ids.sample<int64_t>(b);
  int64_t* rows = call.rows + b * call.slots;
  for (int64_t s = 0; s < call.slots; ++s) {
    const int64_t id = ids[s], start = call.starts[s];
    if (!in_field(call, id, s)) return false;
    rows[s] = start + id;
    prefetch_row(call.table.sample<T>(start + id), call.width);
  }
  return true;
}

template <class T, int N>
FASTCTR_INLINE void sum_fields(const FieldLookup& call, int64_t b) {
  const int64_t* rows = call.rows + b * call.slots;
  const T* values = call.values.sample<T>(b);
  T* out = call.out.sample<T>(b);
  const auto term = [&](int64_t s, int64_t d) FASTCTR_LAMBDA {
    const auto row = load<N>(call.table.sample<T>(rows[s]) + d);
    return values ? load<1>(values + s)[0] * row : row;
  };
  for (int64_t i = 0; i < call.fields; ++i, out += call.width) {
    const int64_t first = call.first_slots[i], end = call.first_slots[i + 1];
    cover<N>(call.width, [&](int64_t d) FASTCTR_LAMBDA {
      if (end - first == 1) return store(out + d, term(first, d));
      store(out + d, sum_in_runs<Vec<T, N>>(end - first,
                                            [&](int64_t s) FASTCTR_LAMBDA { return term(first + s, d); }));
    });
  }
}

// Returns whether all the ids were in range.
template <class T, int N>
bool look_up(const FieldLookup call, Range batch) {
  const int64_t ahead = ceil_div(tuning::rows::kLookupsAhead, call.slots);
  for (int64_t b = batch.begin - ahead; b < batch.end; ++b) {
    if (b + ahead < batch.end && !find_rows<T>(call, b + ahead)) return false;
    if (b >= batch.begin) sum_fields<T, N>(call, b);
  }
  return true;
}

template <class T>
void forward(const FieldLookup& call, Runtime& runtime) {
  for (int64_t s = 0; s < call.slots; ++s) {
    if (call.starts[s] >= 0 && call.starts[s] <= call.lasts[s] && call.lasts[s] < call.table_rows) continue;
    throw std::invalid_argument("field_lookup: each field's rows must lie in the table");
  }
  std::atomic<bool> in_range{true};
  Workers(runtime, call.batch, 2 * call.batch * call.slots * (call.width + kLine<T>))
      .split([&](Range batch, int64_t) {
        with_width<kLanes<T>>(call.width, [&]<int N>() {
          if (!look_up<T, N>(call, batch)) in_range = false;
        });
      });
  if (!in_range) throw std::out_of_range("field_lookup: an id must be in [0, the size of its field)");
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FieldLookup, forward<Real<S>>)
