// The forward alone: the table's gradient is the incoming one under the `rows` that this fills in.
#include "api/field_lookup.h"

#include "ops/op.h"

#ifdef FASTCTR_SCHEMAS

namespace fastctr {
namespace {

Tensors field_lookup(const Tensor& table, const Tensor& ids, const std::optional<Tensor>& values,
                     const Tensor& starts, const Tensor& lasts, const std::vector<int64_t>& slots,
                     const Tensor& rows) {
  Op op("field_lookup", "table", table);
  if (size_of(op.dtype()) == 2) op.fail("table must be float32 or float64");
  std::vector<int64_t> first_slots{0};
  for (const int64_t count : slots) {
    if (count < 1) op.fail("slots must be at least 1 each, got " + std::to_string(count));
    first_slots.push_back(first_slots.back() + count);
  }
  op.set('F', std::ssize(slots));
  op.set('S', first_slots.back());
  const auto bounds = [&](const char* name, const Tensor& tensor) {
    return static_cast<const int64_t*>(op.parameter(name, tensor, "S", Op::indices));
  };
  const Input weights = op.input("table", table, "VW"), listed = op.input("ids", ids, "BS", Op::indices);
  if (table.numel() == 0) op.fail("table must not be empty");
  op.run(FieldLookup{op.dtype(), op['B'], op['F'], op['S'], op['W'], op['V'], weights, listed,
                     values ? op.input("values", *values, "BS") : Input{}, bounds("starts", starts),
                     bounds("lasts", lasts), first_slots.data(),
                     static_cast<int64_t*>(op.in_place("rows", rows, "BS", Op::indices).data),
                     op.output("BFW")});
  return op.outputs();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(fastctr, library) {
  library.def(
      "field_lookup(Tensor table, Tensor ids, Tensor? values, Tensor starts, Tensor lasts, int[] slots, "
      "Tensor(a!) rows) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(fastctr, CPU, library) { library.impl("field_lookup", TORCH_BOX(&field_lookup)); }

}  // namespace fastctr

#endif
