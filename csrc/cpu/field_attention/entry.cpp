// The choice between field_attention's routes; routes.h describes them.
#include "cpu/field_attention/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

template <class T>
Route route_of(const FieldAttention& call) {
  using namespace tuning::field_attention;
  const bool fits = call.fields <= kMostAcrossFields && call.dim <= kMostAcrossDim;
  const bool small = call.dim <= kSmallDim || call.fields <= kFewFields;
  return call.batch >= kLeastAcrossSamples<T> && fits && small ? Route::field_attention_across
                                                               : Route::field_attention_within;
}

template <class T>
void forward(const FieldAttentionForward& call, Runtime& runtime) {
  if (take(route_of<T>(call)) == Route::field_attention_across) return forward_across<T>(call, runtime);
  forward_within<T>(call, runtime);
}

template <class T>
void backward(const FieldAttentionBackward& call, Runtime& runtime) {
  if (take(route_of<T>(call)) == Route::field_attention_across) return backward_across<T>(call, runtime);
  backward_within<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FieldAttentionForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(FieldAttentionBackward, backward<Real<S>>)
