// What sparse training does with listed rows on the CPU. None of these has a backward.
#include "api/rows.h"

#include "ops/op.h"

#ifdef FASTCTR_SCHEMAS

namespace fastctr {
namespace {

AddRows describe(Op& op, const Tensor& table, const Tensor& rows, const Tensor& grad) {
  const Output weights = op.in_place("table", table, "VW");
  const auto* listed = static_cast<const int64_t*>(op.parameter("rows", rows, "N", Op::indices));
  const Input gradients = op.input("grad", grad, "NW");
  return {op.dtype(), op['V'], op['W'], op['N'], weights, listed, gradients};
}

void add_rows(const Tensor& table, const Tensor& rows, const Tensor& grad) {
  Op op("add_rows_", "table", table);
  op.run(describe(op, table, rows, grad));
}

void row_adagrad(const Tensor& table, const Tensor& sums, const Tensor& rows, const Tensor& grad, double lr) {
  Op op("row_adagrad_", "table", table);
  op.run(RowAdagrad{describe(op, table, rows, grad), op.in_place("sums", sums, "VW", Op::wide_numbers), lr});
}

// `sorted` is [3,N], for the three results. Of `table`, only its length matters.
void sort_rows(const Tensor& table, const Tensor& rows, const Tensor& sorted) {
  Op op("sort_rows_", "table", table);
  const auto* listed = static_cast<const int64_t*>(op.parameter("rows", rows, "N", Op::indices));
  op.set('T', 3);
  auto* results = static_cast<int64_t*>(op.in_place("sorted", sorted, "TN", Op::indices).data);
  const int64_t count = op['N'];
  op.run(SortRows{op.dtype(), table.size(0), count, listed, results, results + count, results + 2 * count});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastctr, library) {
  library.def("add_rows_(Tensor(a!) table, Tensor rows, Tensor grad) -> ()");
  library.def("row_adagrad_(Tensor(a!) table, Tensor(b!) sums, Tensor rows, Tensor grad, float lr) -> ()");
  library.def("sort_rows_(Tensor table, Tensor rows, Tensor(a!) sorted) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fastctr, CPU, library) {
  library.impl("add_rows_", TORCH_BOX(&add_rows));
  library.impl("row_adagrad_", TORCH_BOX(&row_adagrad));
  library.impl("sort_rows_", TORCH_BOX(&sort_rows));
}

}  // namespace fastctr

#endif
