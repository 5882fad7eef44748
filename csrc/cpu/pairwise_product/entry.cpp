// The choice between pairwise_product's routes; routes.h describes them.
#include "cpu/pairwise_product/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

Route route_of(const PairwiseProduct& call) {
  using namespace tuning::product;
  if (call.kernel != PairwiseProduct::pair) return Route::pairwise_product_by_fields;
  const bool few = call.dim >= kLeastLargeDim && call.batch <= std::min(call.dim / 2, kMostFewSamples);
  return few ? Route::pairwise_product_few : Route::pairwise_product_by_pairs;
}

template <class T>
void forward(const PairwiseProductForward& call, Runtime& runtime) {
  const Route route = take(route_of(call));
  if (route == Route::pairwise_product_few) return forward_few<T>(call, runtime);
  if (route == Route::pairwise_product_by_pairs) return forward_by_pairs<T>(call, runtime);
  forward_by_fields<T>(call, runtime);
}

template <class T>
void backward(const PairwiseProductBackward& call, Runtime& runtime) {
  const Route route = take(route_of(call));
  if (route == Route::pairwise_product_few) return backward_few<T>(call, runtime);
  if (route == Route::pairwise_product_by_pairs) return backward_by_pairs<T>(call, runtime);
  backward_by_fields<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(PairwiseProductForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(PairwiseProductBackward, backward<Real<S>>)
