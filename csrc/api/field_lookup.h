// The lookup of a CTR model, whose ids count from 0 within each field:
//
//   rows[b,s] = starts[s] + ids[b,s]
//   out[b,i]  = sum over the slots s of field i of values[b,s] * table[rows[b,s]]
//
// A row outside [starts[s], lasts[s]] throws std::out_of_range, and is never read. Only the CPU has this, in
// float32 and float64.
#pragma once

#include "api/call.h"

namespace fastctr {

struct FieldLookup {
  DType dtype;
  int64_t batch, fields, slots, width, table_rows;  // B, F, S, W, V
  Input table;                                      // [V,W]
  Input ids;                                        // [B,S], int64
  Input values;                                     // [B,S], optional
  const int64_t *starts, *lasts;                    // [S]
  const int64_t* first_slots;  // [F+1]: field i has those from first_slots[i] to the next
  int64_t* rows;               // [B,S]
  Output out;                  // [B,F,W]
};

FASTCTR_DECLARE_CALL(FieldLookup);

}  // namespace fastctr
