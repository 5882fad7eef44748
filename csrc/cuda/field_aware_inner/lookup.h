// How field_aware_inner's kernels read the table: a field's slots, scaled and summed, for several samples.
#pragma once

#include "api/field_aware_inner.h"
#include "cuda/field_aware_inner/indices.h"

namespace fastctr::gpu {

constexpr int kInFlight = 4;  // samples, or lookups, whose loads a thread issues together

// The columns of a table, or of its gradient.
struct TableColumns {
  const void* packed;
  const int64_t* columns = nullptr;  // [F] addresses, if not packed
  int64_t dim, row_stride;

  template <class T>
  FASTCTR_DEVICE T* column(int j) const {
    return columns ? reinterpret_cast<T*>(columns[j]) : static_cast<T*>(const_cast<void*>(packed)) + j * dim;
  }
};

// The call, as the device can read it.
struct Lookup {
  int64_t batch, fields, slots;
  Input ids, values;
  TableColumns table;
  BySlots by_slots;
  const int64_t* starts = nullptr;    // [F+1], unless each field has one slot
  const int64_t* field_of = nullptr;  // [S], likewise, and only in the backward

  Lookup(const FieldAwareInner& call, Uploads& uploads)
      : batch(call.batch),
        fields(call.fields),
        slots(call.slots),
        ids(call.ids),
        values(call.values),
        table{call.columns[0], nullptr, call.dim, call.row_stride},
        by_slots(call.slots) {
    if (!call.packed) uploads.add(table.columns, call.columns, fields);
    if (slots > fields) uploads.add(starts, call.starts, fields + 1);
  }

  FASTCTR_DEVICE int field(int slot) const { return field_of ? static_cast<int>(field_of[slot]) : slot; }

  template <class T>
  FASTCTR_DEVICE Fetched<T> value(int64_t b, int slot) const {
    Fetched<T> value;
    if (values) value.fetch(values.sample<T>(b) + slot);
    return value;
  }
  template <class T>
  FASTCTR_DEVICE RealOf<T> factor(const Fetched<T>& value) const {
    return values ? value[0] : 1;
  }

  // e[k] = what field i of sample b[k] shows the field whose column is `column(k)`. A null column gives
  // zeros.
  template <class T, int Run, class Column>
  FASTCTR_DEVICE void gather(Vec<RealOf<T>, Run> (&e)[kInFlight], const int64_t (&b)[kInFlight], int i,
                             Column column) const {
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) e[k] = {};
    const int end = starts ? static_cast<int>(starts[i + 1]) : i + 1;
    int slot = starts ? static_cast<int>(starts[i]) : i;
#pragma unroll 1
    do {
      int64_t rows[kInFlight];
      Fetched<T> scales[kInFlight];
      Fetched<T, Run> vectors[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) rows[k] = ids.sample<int64_t>(b[k])[slot];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (!column(k)) continue;
        scales[k] = value<T>(b[k], slot);
        vectors[k].fetch(column(k) + rows[k] * table.row_stride);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int d = 0; d < Run; ++d) e[k][d] += factor(scales[k]) * vectors[k][d];
      }
    } while (++slot < end);
  }
};

}  // namespace fastctr::gpu
