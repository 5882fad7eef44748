// The sum over the fields. Bound by memory; threads split the batch. cpu/cin/plan.h does the rest of the op.
#include "api/outer_projection.h"

#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

template <class T>
void field_sum(const FieldSum& call, Runtime& runtime) {
  const Source x = samples(call.x, call.dtype);
  Workers(runtime, call.batch, call.batch * call.fields * call.dim).split([&](Range batch, int64_t) {
    sum_rows(samples(call.sum, call.dtype).at(batch.begin), x.at(batch.begin).rows_of(call.dim), call.fields,
             call.dim, batch.size(), x.ld);
  });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FieldSum, field_sum<Real<S>>)
