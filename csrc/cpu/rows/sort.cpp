// The rows of a sparse gradient in order, at a fraction of the cost of torch's sort and unique.
#include "api/rows.h"
#include "cpu/common/sort_ids.h"
#include "cpu/rows/groups.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

void sort_rows(const SortRows& call, Runtime& runtime) {
  check_rows("sort_rows_", call.rows, call.count, call.table_rows);
  const int64_t* sorted = sort_ids(call.rows, call.count, runtime);
  std::copy_n(sorted + call.count, call.count, call.order);
  for (int64_t n = 0, target = 0; n < call.count; ++n) {
    target += n > 0 && sorted[n] != sorted[n - 1];
    call.targets[n] = target;
    call.distinct[target] = sorted[n];
  }
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(SortRows, sort_rows)
