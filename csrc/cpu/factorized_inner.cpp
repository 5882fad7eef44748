// y[(b,d), h] = the sum over f of x[b,f,d] theta[h,f], and out[b,h] = the sum over d of y^2.
//
// The lanes lie along H, so D may be anything, x is read where it is, and the sum over d runs down a column.
// Threads split the batch, and take a block of samples and a slab of H at a time. The backward computes y
// again:
//
//   dy = 2 grad y          [N,H], with a row for each (b,d) of the block
//   grad_theta^T = x dy    [F,N] [N,H]
//   grad_x^T = dy theta    [N,H] [H,F]
#include "api/factorized_inner.h"

#include "cpu/common/gemm.h"
#include "cpu/common/partials.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::factorized;

int64_t work_of(const FactorizedInner& call) { return call.batch * call.dim * call.fields * call.width; }

template <class T>
struct Plan {
  Blocks x;
  int64_t fields, dim, width;
  int64_t wide, ld;  // H in whole vectors, and the row length of a slab of y
  T* flipped;        // theta^T, [F,padded_ld(H)], with zeros past H

  Plan(const FactorizedInner& call, int64_t block_rows, Runtime& runtime)
      : x{call.dtype, call.batch, std::clamp<int64_t>(block_rows / call.dim, 1, call.batch), call.fields,
          call.dim},
        fields(call.fields),
        dim(call.dim),
        width(call.width),
        wide(round_up(width, kLanes<T>)),
        ld(padded_ld<T>(std::min(wide, kSlabColumns))),
        flipped(runtime.scratch<T>(fields * flipped_ld())) {
    zero(flipped + wide - kLanes<T>, flipped_ld(), fields, kLanes<T>);
    transpose({flipped, flipped_ld()}, {call.theta, fields, call.dtype}, width, fields);
  }

  int64_t flipped_ld() const { return padded_ld<T>(wide); }
  int64_t rows() const { return x.most * dim; }
  int64_t slabs() const { return ceil_div(width, kSlabColumns); }
  Range slab(int64_t index) const { return block_of(width, kSlabColumns, index); }

  // A block of x as [F,N], in `room` for F rows of padded_ld(N).
  Strided<T> gather(T* room, Input tensor, Range batch) const {
    const int64_t room_ld = padded_ld<T>(rows());
    const Source source = samples(tensor, x.dtype).at(batch.begin);
    copy_stack({room, room_ld}, source.rows_of(dim), fields, dim, {batch.size(), dim, source.ld});
    return {room, room_ld};
  }

  // A slab of y, from what `gather` gave.
  void project(T* y, Strided<T> block, Range batch, Range heads, Lookahead* ahead) const {
    gemm(batch.size() * dim, round_up(heads.size(), kLanes<T>), fields,
         transposed(block.data, block.row_stride), flipped + heads.begin, flipped_ld(), y, ld,
         {.ahead = ahead});
  }
};

// out[b] = the sum of the squares of sample b's rows of y.
template <class T>
void pool_squares(T* out, const T* y, int64_t ld, int64_t samples, int64_t dim, int64_t columns) {
  for (int64_t b = 0; b < samples; ++b, y += dim * ld, out += ld) {
    for (int64_t h = 0; h < columns; h += kLanes<T>) {
      Vec<T> total = {};
      for (int64_t d = 0; d < dim;) {
        Vec<T> sum = {};
        for (const int64_t end = std::min(dim, d + kSumBlock); d < end; ++d) {
          const Vec<T> v = load(y + d * ld + h);
          sum += v * v;
        }
        total += sum;
      }
      store(out + h, total);
    }
  }
}

// Turns y into dy.
template <class T>
void scale_by_gradient(T* y, const T* grad, int64_t ld, int64_t samples, int64_t dim, int64_t columns) {
  for (int64_t b = 0; b < samples; ++b, y += dim * ld, grad += ld) {
    for (int64_t h = 0; h < columns; h += kLanes<T>) {
      const Vec<T> factor = 2 * load(grad + h);
      for (int64_t d = 0; d < dim; ++d) store(y + d * ld + h, factor * load(y + d * ld + h));
    }
  }
}

template <class T>
void forward(const FactorizedInnerForward& call, Runtime& runtime) {
  const Plan<T> plan(call, kForwardRows, runtime);
  const Workers workers(runtime, plan.x.count(), work_of(call));
  const auto xs = workers.scratch<T>(plan.fields * padded_ld<T>(plan.rows()));
  const auto ys = workers.scratch<T>(plan.rows() * plan.ld), outs = workers.scratch<T>(plan.x.most * plan.ld);
  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    Lookahead ahead;
    for (; hand; hand.advance()) {
      const Range batch = plan.x.block(hand.task);
      ahead.start(plan.x.block(hand.next));
      ahead.add(call.x, call.dtype, plan.x.length());
      const Strided<T> x = plan.gather(xs[worker], call.x, batch);
      for (int64_t slab = 0; slab < plan.slabs(); ++slab) {
        const Range heads = plan.slab(slab);
        plan.project(ys[worker], x, batch, heads, &ahead);
        pool_squares(outs[worker], ys[worker], plan.ld, batch.size(), plan.dim, heads.size());
        copy(samples(call.out, call.dtype).at(batch.begin, heads.begin), {outs[worker], plan.ld},
             batch.size(), heads.size());
      }
    }
  });
}

template <class T>
void backward(const FactorizedInnerBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, kBackwardRows, runtime);
  const int64_t fields = plan.fields, dim = plan.dim, ld = plan.ld, ldx = round_up(fields, kLanes<T>);
  const T* theta =
      call.grad_x ? padded_parameter<T>(runtime, call.theta, call.dtype, plan.width, fields) : nullptr;
  const Partials<T> partials(runtime, call.grad_theta ? fields * plan.wide : 0, plan.x.count(),
                             Budget::whole_parts, kLeastBlocks);
  const Workers workers(runtime, partials.parts(), 3 * work_of(call));
  const auto xs = workers.scratch<T>(fields * padded_ld<T>(plan.rows())),
             dxs = workers.scratch<T>(plan.rows() * ldx);
  const auto ys = workers.scratch<T>(plan.rows() * ld), grads = workers.scratch<T>(plan.x.most * ld);
  const StagedOutput<T> grad_xs(workers, call.grad_x, plan.x);

  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    T *y = ys[worker], *dx = dxs[worker], *grad = grads[worker];
    std::fill_n(grad, plan.x.most * ld, T{});
    Lookahead ahead;
    partials.for_blocks(hand, [&](const auto& step) {
      const Range batch = plan.x.block(step.block);
      const int64_t rows = batch.size() * dim;
      ahead.start(plan.x.block(step.next));
      ahead.add(call.x, call.dtype, plan.x.length());
      ahead.add(call.grad, call.dtype, plan.width);
      const Strided<T> x = plan.gather(xs[worker], call.x, batch);
      for (int64_t slab = 0; slab < plan.slabs(); ++slab) {
        const Range heads = plan.slab(slab);
        plan.project(y, x, batch, heads, &ahead);
        copy({grad, ld}, samples(call.grad, call.dtype).at(batch.begin, heads.begin), batch.size(),
             heads.size());
        scale_by_gradient(y, grad, ld, batch.size(), dim, heads.size());
        if (call.grad_theta) {
          gemm(fields, round_up(heads.size(), kLanes<T>), rows, x, y, ld, partials[step.part] + heads.begin,
               plan.wide, {.add = step.add, .ahead = &ahead});
        }
        if (call.grad_x) {
          gemm<T>(rows, ldx, heads.size(), {y, ld}, theta + heads.begin * ldx, ldx, dx, ldx,
                  {.add = slab > 0, .ahead = &ahead});
        }
      }
      if (!call.grad_x) return;
      const View<T> grad_x = grad_xs.open(batch, worker);
      transpose_stack({grad_x.data, dim}, {dx, ldx}, dim, fields, {batch.size(), grad_x.stride, dim * ldx});
      grad_xs.close(batch, worker);
    });
  });
  if (call.grad_theta)
    transpose({call.grad_theta, fields, call.dtype}, {partials.total(), plan.wide}, fields, plan.width);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FactorizedInnerForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(FactorizedInnerBackward, backward<Real<S>>)
