// `tables` is one [V,F,D] tensor, or F of [V,D].
//
// The backward's `saved` is empty for a dense gradient. For a sparse one the caller makes it: `order` and
// `targets` as in api/field_aware_inner.h, and the id of each row that the gradient is to have. A row
// that no target names stays zero.
#include "api/field_aware_inner.h"

#include <algorithm>

#include "ops/op.h"
#include "ops/sort.h"

namespace fastctr {
namespace {

using Optional = std::optional<Tensor>;
using Slots = std::optional<std::vector<int64_t>>;

const Tensor& first_of(const Tensors& tables) {
  if (tables.empty()) throw std::invalid_argument("field_aware_inner: table must not be an empty list");
  return tables[0];
}

// The start of each field's column in a packed table.
template <class Void>
std::vector<Void*> unpack(const Op& op, Void* table) {
  std::vector<Void*> columns;
  for (int64_t j = 0; j < op['F']; ++j) columns.push_back(op.skip(table, j * op['D']));
  return columns;
}

// A checked call, with the host arrays that it points to.
struct Lookup {
  std::vector<const void*> columns;
  std::vector<int64_t> starts{0};
  FieldAwareInner call;

  Lookup(Op& op, const Tensors& tables, bool packed, const Tensor& ids, const Optional& values,
         const Optional& pairs, const Slots& slots) {
    int64_t row_stride;
    if (packed) {
      op.require_count("tables", tables.size(), 1);
      const Input table = op.input("table", tables[0], "VFD");
      columns = unpack(op, table.data);
      row_stride = table.stride;
    } else {
      op.set('F', std::ssize(tables));
      for (const Tensor& table : tables) {
        columns.push_back(op.parameter("table[" + std::to_string(columns.size()) + "]", table, "VD"));
      }
      row_stride = op['D'];
    }
    if (tables[0].numel() == 0) op.fail("table must not be empty");

    const bool has_slots = slots && !slots->empty();
    if (has_slots) op.require_count("slots", slots->size(), op['F']);
    for (int64_t i = 0; i < op['F']; ++i) {
      const int64_t count = has_slots ? (*slots)[i] : 1;
      if (count < 1) op.fail("slots must be at least 1 each, got " + std::to_string(count));
      starts.push_back(starts.back() + count);
    }
    op.set('S', starts.back());
    const Input rows = op.input("ids", ids, "BS", Op::indices);
    const Input scales = values ? op.input("values", *values, "BS") : Input{};

    op.set('T', 2);
    if (!pairs) op.set('P', op['F'] * (op['F'] - 1) / 2);
    const auto* chosen =
        pairs ? static_cast<const int64_t*>(op.parameter("pairs", *pairs, "TP", Op::indices)) : nullptr;
    call = {op.dtype(),    op['B'],        op['F'],    op['S'], op['D'], op['V'], op['P'],
            starts.data(), columns.data(), row_stride, packed,  rows,    scales,  chosen};
  }
};

Tensors forward(const Tensors& tables, bool packed, const Tensor& ids, const Optional& values,
                const Optional& pairs, const Slots& slots, bool /*sparse*/) {
  Op op("field_aware_inner", "table", first_of(tables));
  const Lookup lookup(op, tables, packed, ids, values, pairs, slots);
  op.run(FieldAwareInnerForward{lookup.call, op.output("BP")});
  return op.outputs();
}

Tensors backward(const Tensor& grad, const Tensors& tables, bool packed, const Tensor& ids,
                 const Optional& values, const Optional& pairs, const Slots& slots, bool sparse,
                 const Tensors& saved, const Wanted& wanted) {
  Op op("field_aware_inner_backward", "table", first_of(tables));
  op.require_count("saved", saved.size(), sparse ? 3 : 0);
  op.require_count("wanted", wanted.size(), tables.size() + 1 + values.has_value() + pairs.has_value());
  const Lookup lookup(op, tables, packed, ids, values, pairs, slots);
  FieldAwareInnerBackward call{lookup.call, op.input("grad", grad, "BP")};
  op.set('N', op['B'] * op['S']);
  const Tensors sorted = sparse || kOnHost ? saved : sort_indices(op, ids);
  if (!sorted.empty()) {
    call.order = static_cast<const int64_t*>(op.parameter("saved", sorted[0], "N", Op::indices));
    call.targets = static_cast<const int64_t*>(op.parameter("saved", sorted[1], "N", Op::indices));
  }
  op.set('R', call.grad_rows = sparse ? saved[2].numel() : op['V']);

  // The kernel fills all the columns or none, so a frozen table in a list of trained ones gets a temporary.
  std::vector<void*> columns;
  Tensors unwanted;
  const Op::Fill fill = kOnHost ? Op::unfilled : Op::zeroed;
  if (std::count(wanted.begin(), wanted.begin() + tables.size(), true)) {
    if (packed) columns = unpack(op, op.output("RFD", fill).data);
    for (size_t j = 0; !packed && j < tables.size(); ++j) {
      columns.push_back(
          (wanted[j] ? op.output("RD", fill) : data_of(unwanted.emplace_back(op.temporary("RD")))).data);
    }
    call.grad_columns = columns.data();
    call.grad_row_stride = packed ? op['F'] * op['D'] : op['D'];
  }
  call.grad_values = op.output_if(values && wanted[tables.size() + 1], "BS");
  op.run(call);
  return op.outputs();
}

}  // namespace

FASTCTR_REGISTER(
    "field_aware_inner",
    "Tensor[] tables, bool packed, Tensor ids, Tensor? values, Tensor? pairs, int[]? slots, bool sparse",
    forward, backward)

}  // namespace fastctr
