// The choice between pairwise_product's routes; routes.h describes them.
#include "cpu/pairwise_product/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

Route route_of(const PairwiseProduct& call) {
  return call.kernel == PairwiseProduct::pair ? Route::pairwise_product_by_pairs
                                              : Route::pairwise_product_by_fields;
}

template <class T>
void forward(const PairwiseProductForward& call, Runtime& runtime) {
  if (take(route_of(call)) == Route::pairwise_product_by_pairs) return forward_by_pairs<T>(call, runtime);
  forward_by_fields<T>(call, runtime);
}

template <class T>
void backward(const PairwiseProductBackward& call, Runtime& runtime) {
  if (take(route_of(call)) == Route::pairwise_product_by_pairs) return backward_by_pairs<T>(call, runtime);
  backward_by_fields<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(PairwiseProductForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(PairwiseProductBackward, backward<Real<S>>)
