// The choice between graph_propagate's routes; routes.h has the scheme.
#include "cpu/graph_propagate/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

Route route_of(const GraphPropagate& call) {
  using namespace tuning::graph;
  const bool large = call.dim >= kLeastLargeDim && call.fields * call.dim * call.dim >= kLeastLargeWeight;
  // By fields, a weight's gradient is one running sum over the blocks, which limits their number.
  const bool short_sum = call.batch <= kSharedSamples * kSumBlock;
  return large && short_sum ? Route::graph_propagate_by_fields : Route::graph_propagate_by_samples;
}

template <class T>
void forward(const GraphPropagateForward& call, Runtime& runtime) {
  if (take(route_of(call)) == Route::graph_propagate_by_fields) return forward_by_fields<T>(call, runtime);
  forward_by_samples<T>(call, runtime);
}

template <class T>
void backward(const GraphPropagateBackward& call, Runtime& runtime) {
  if (take(route_of(call)) == Route::graph_propagate_by_fields) return backward_by_fields<T>(call, runtime);
  backward_by_samples<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(GraphPropagateForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(GraphPropagateBackward, backward<Real<S>>)
