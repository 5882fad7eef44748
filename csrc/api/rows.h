// The calls on listed rows of a table that only the CPU has. A row may be listed many times, in any order,
// and g is the sum of the gradients listed for it. One out of range throws std::out_of_range, and nothing
// changes.
#pragma once

#include "api/call.h"

namespace fastctr {

// table += g
struct AddRows {
  DType dtype;
  int64_t table_rows, width, count;  // V, W, N
  Output table;                      // [V,W]
  const int64_t* rows;               // [N]
  Input grad;                        // [N,W]
};

// sums += g^2;  table -= lr g / sqrt(sums)
struct RowAdagrad : AddRows {
  Output sums;  // [V,W], in float32 where `dtype` has 16 bits
  double lr;
};

// A stable sort, and the distinct rows.
struct SortRows {
  DType dtype;  // of no account
  int64_t table_rows, count;
  const int64_t* rows;  // [N]
  int64_t* order;       // [N]: the places in `rows`, by row and then by place
  int64_t* targets;     // [N]: for each of `order`, the place of its row in `distinct`
  int64_t* distinct;    // [N], of which the first targets[N-1] + 1 are written
};

FASTCTR_DECLARE_CALL(AddRows);
FASTCTR_DECLARE_CALL(RowAdagrad);
FASTCTR_DECLARE_CALL(SortRows);

}  // namespace fastctr
