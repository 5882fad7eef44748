// out[b,p] = <e[i][j], e[j][i]> for the pairs p = (i,j), where field i shows field j the vector
//
//   e[i][j] = sum over the slots s of field i of values[b,s] * table[ids[b,s], j]
//
// The kernels check `ids` and `pairs`, since only they can read them, and never follow a bad one: the CPU's
// throw std::out_of_range, and CUDA's trip a device assertion.
#pragma once

#include "api/call.h"

namespace fastctr {

// `starts` and `columns` are arrays in host memory. Everything else is on the device.
struct FieldAwareInner {
  DType dtype;
  int64_t batch, fields, slots, dim, rows, pair_count;  // B, F, S, D, V, P
  const int64_t* starts;                                // [F+1]: field i has slots starts[i] to starts[i+1]
  const void* const* columns;                           // [F]: table[v,j] is at columns[j] + v * row_stride
  int64_t row_stride;
  bool packed;           // the columns are those of one [V,F,D] tensor: columns[j] = columns[0] + j * D
  Input ids;             // [B,S], int64
  Input values;          // [B,S], optional
  const int64_t* pairs;  // [2,P], in any order, i = j and repeats allowed; null means all i < j, row-major
};

struct FieldAwareInnerForward : FieldAwareInner {
  Output out;  // [B,P]
};

// The lookups b * S + s come sorted by id, so each row of the table's gradient is the sum over one run of
// them, with no conflict between threads and in one order. The CPU's kernel can also do without,
// where the gradient's rows are the ids: `order` and `targets` are then null. It writes every row itself.
struct FieldAwareInnerBackward : FieldAwareInner {
  Input grad;              // [B,P]
  const int64_t* order;    // [B*S]: the lookups, sorted by id and then by position
  const int64_t* targets;  // [B*S]: the row of the gradient for each of `order`; equal where the ids are
  int64_t grad_rows;
  void* const* grad_columns;  // [F], in host memory, packed like `columns`; optional. On CUDA, zeroed.
  int64_t grad_row_stride;
  Output grad_values;  // [B,S], optional
};

FASTCTR_DECLARE_CALL(FieldAwareInnerForward);
FASTCTR_DECLARE_CALL(FieldAwareInnerBackward);

}  // namespace fastctr
