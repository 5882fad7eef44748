// sum[b] = sum over f of x[b,f], split as in fields.h. The rest of the op is a CIN layer.
#include "api/outer_projection.h"

#include "cuda/common/fields.h"

namespace fastctr {
namespace gpu {

template <class T, int Run, int Slices>
struct SumFields {
  using Walk = FieldWalk<T, Run, Slices>;
  static constexpr int kThreads = Walk::kThreads, kMinBlocks = Walk::kMinBlocks;
  FieldSum call;

  FASTCTR_DEVICE void operator()() const {
    const Walk walk(call.batch, call.fields, call.dim);
    const auto sum = walk.sum(call.x);
    if (walk.leads()) walk.write(call.sum.sample<T>(walk.b) + walk.column, sum);
  }
};

}  // namespace gpu

template <>
void run(const FieldSum& call, Runtime& runtime) {
  gpu::walk_fields<gpu::SumFields>(call, {call.x, call.sum}, runtime);
}

}  // namespace fastctr
