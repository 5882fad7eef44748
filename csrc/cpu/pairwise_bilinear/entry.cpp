// The choice between pairwise_bilinear's routes; plan.h has the scheme.
#include "cpu/pairwise_bilinear/plan.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::bilinear;

template <class T>
Route route_of(const PairwiseBilinearForward& call) {
  return call.batch < kLeastBlockSamples<T> ? Route::pairwise_bilinear_forward_few
                                            : Route::pairwise_bilinear_forward_blocks;
}

template <class T>
Route route_of(const PairwiseBilinearBackward& call) {
  const bool few =
      call.batch < kLeastBlockSamples<T> || (call.batch <= kMostFewSamples && call.dim >= kLeastLargeDim);
  return few && call.kernel == PairwiseBilinear::full ? Route::pairwise_bilinear_backward_few
                                                      : Route::pairwise_bilinear_backward_blocks;
}

template <class T>
void forward(const PairwiseBilinearForward& call, Runtime& runtime) {
  if (take(route_of<T>(call)) == Route::pairwise_bilinear_forward_few) return forward_few<T>(call, runtime);
  forward_blocks<T>(call, runtime);
}

template <class T>
void backward(const PairwiseBilinearBackward& call, Runtime& runtime) {
  if (take(route_of<T>(call)) == Route::pairwise_bilinear_backward_few) return backward_few<T>(call, runtime);
  if (call.grad_x) backward_blocks<T>(call, runtime);
  if (call.grad_weight) weight_gradient<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(PairwiseBilinearForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(PairwiseBilinearBackward, backward<Real<S>>)
