// The choice between pairwise_attention's routes; routes.h describes them.
#include "cpu/pairwise_attention/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

template <class T>
Route route_of(const PairwiseAttention& call) {
  using namespace tuning::attention;
  const bool enough = call.batch >= (call.fields <= kFewFields ? 1 : kLeastVectors) * kLanes<T>;
  const bool fits = call.fields <= kMostFields && call.fields * call.dim <= kMostSampleElements &&
                    call.width * call.dim <= kMostWeightElements;
  const bool short_sums = std::max(call.dim, call.width) <= kSumBlock;
  return enough && fits && short_sums ? Route::pairwise_attention_across : Route::pairwise_attention_within;
}

template <class T>
void forward(const PairwiseAttentionForward& call, Runtime& runtime) {
  if (take(route_of<T>(call)) == Route::pairwise_attention_across) return forward_across<T>(call, runtime);
  forward_within<T>(call, runtime);
}

template <class T>
void backward(const PairwiseAttentionBackward& call, Runtime& runtime) {
  if (take(route_of<T>(call)) == Route::pairwise_attention_across) return backward_across<T>(call, runtime);
  backward_within<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(PairwiseAttentionForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(PairwiseAttentionBackward, backward<Real<S>>)
