// y = theta x, and out = the sum over d of y^2. With dy = 2 grad y: grad_x = theta^T dy, grad_theta = dy x^T.
//
// The columns of x and y are (sample, d), in blocks that threads share out. The backward computes y again.
#include "api/factorized_inner.h"

#include "cpu/common/columns.h"
#include "cpu/common/partials.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

constexpr int64_t kBlockColumns = 128;
constexpr int64_t kSlabRows = 48;  // of y at a time, to keep it in L1

int64_t work_of(const FactorizedInner& call) { return call.batch * call.dim * call.fields * call.width; }

template <class T>
void forward(const FactorizedInnerForward& call, Runtime& runtime) {
  const Columns<T> plan(call.dtype, call.batch, call.dim, false, kBlockColumns);
  const int64_t fields = call.fields, ld = plan.ld;
  const T* theta = real_parameter<T>(runtime, call.theta, call.dtype, call.width * fields);
  const Workers workers(runtime, plan.blocks(), work_of(call));
  const auto xs = workers.scratch<T>(fields * ld),
             ys = workers.scratch<T>(kSlabRows * ld + plan.spare_size(kSlabRows));
  workers.deal([&](int64_t block, int64_t worker) {
    const Range batch = plan.batch(block);
    const int64_t columns = round_up(plan.columns(batch), kLanes<T>);
    T *x = xs[worker], *y = ys[worker];
    plan.load(x, call.x, {0, fields}, batch);
    for (int64_t slab = 0; slab < ceil_div(call.width, kSlabRows); ++slab) {
      const Range rows = block_of(call.width, kSlabRows, slab);
      gemm<T>(rows.size(), columns, fields, {theta + rows.begin * fields, fields}, x, ld, y, ld);
      plan.template pool<true>(call.out, y, rows, batch, y + kSlabRows * ld);
    }
  });
}

template <class T>
void backward(const FactorizedInnerBackward& call, Runtime& runtime) {
  const Columns<T> plan(call.dtype, call.batch, call.dim, false, kBlockColumns);
  const int64_t fields = call.fields, width = call.width, ld = plan.ld, wide = round_up(fields, kLanes<T>);
  const T* theta = real_parameter<T>(runtime, call.theta, call.dtype, width * fields);
  const Partials<T> partials(runtime, call.grad_theta ? width * wide : 0, plan.blocks(), Budget::whole_parts,
                             /*least_blocks=*/plan.blocks() >= 8 ? 2 : 1);
  const Workers workers(runtime, partials.parts(), 3 * work_of(call));
  const int64_t slab_rows = std::min({width, kSumBlock, std::max(kSlabRows, kSumBlock * kSumBlock / ld)});
  const auto xs = workers.scratch<T>(fields * ld), dxs = workers.scratch<T>(fields * ld);
  const auto ys = workers.scratch<T>(slab_rows * ld), dys = workers.scratch<T>(slab_rows * ld);
  const auto flippeds = workers.scratch<T>(ld * wide),
             spares = workers.scratch<T>(plan.spare_size(slab_rows));

  workers.deal([&](int64_t part, int64_t worker) {
    T *x = xs[worker], *dx = dxs[worker], *y = ys[worker], *dy = dys[worker], *flipped = flippeds[worker];
    const Range blocks = partials.blocks(part);
    zero(flipped + fields, wide, plan.block_samples * call.dim, wide - fields);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = plan.batch(block);
      const int64_t columns = round_up(plan.columns(batch), kLanes<T>);
      plan.load(x, call.x, {0, fields}, batch);
      if (call.grad_theta) transpose({flipped, wide}, {x, ld}, fields, plan.columns(batch));
      for_vectors<T>(fields, columns, ld, [x](int64_t at) { store(x + at, 2 * load(x + at)); });
      for (int64_t slab = 0; slab < ceil_div(width, slab_rows); ++slab) {
        const Range rows = block_of(width, slab_rows, slab);
        const T* factors = theta + rows.begin * fields;
        gemm<T>(rows.size(), columns, fields, {factors, fields}, x, ld, y, ld);
        plan.spread(dy, call.grad, rows, batch, spares[worker], y);
        if (call.grad_x)
          gemm(fields, columns, rows.size(), transposed(factors, fields), dy, ld, dx, ld, slab > 0);
        if (!call.grad_theta) continue;
        gemm<T>(rows.size(), wide, plan.columns(batch), {dy, ld}, flipped, wide,
                partials[part] + rows.begin * wide, wide, block > blocks.begin);
      }
      if (call.grad_x) plan.store(call.grad_x, dx, {0, fields}, batch);
    }
  });
  if (call.grad_theta) copy({call.grad_theta, fields, call.dtype}, {partials.total(), wide}, width, fields);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FactorizedInnerForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(FactorizedInnerBackward, backward<Real<S>>)
