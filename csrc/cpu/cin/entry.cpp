// The choice among the routes of a CIN layer; plan.h has the scheme.
#include "cpu/cin/plan.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::cin;

template <class Call>
bool has_long_rows(const Call& call) {
  const bool long_enough = call.dim >= std::max(kLeastLongRow, kLongRowFactor * call.fields);
  return call.pools_first() && call.hidden && long_enough && call.in_maps * call.fields <= kMostLongRowTerms;
}

template <class T>
Route route_of(const CinLayerForward& call) {
  if (call.batch * (pools_first(call) ? 1 : call.dim) < kLeastForwardColumns<T>)
    return Route::cin_forward_few;
  return has_long_rows(call) ? Route::cin_forward_long_rows : Route::cin_forward_blocks;
}

Route route_of(const CinLayerBackward& call) {
  const int64_t lines = call.batch * call.dim, columns = call.pools_first() ? call.batch : lines;
  const bool short_sum = call.out_maps <= kLeastChunkMaps * kSumBlock;  // dz is a running sum over the chunks
  const bool few = columns <= kMostFewColumns && lines <= kMostFewLines;
  const bool quadratic_form = !call.hidden && call.dim == 1 && columns >= kLeastFoldColumns;  // folding wins
  if (few && short_sum && !quadratic_form) return Route::cin_backward_few;
  return has_long_rows(call) ? Route::cin_backward_long_rows : Route::cin_backward_blocks;
}

template <class T>
void forward(const CinLayerForward& call, Runtime& runtime) {
  const Route route = take(route_of<T>(call));
  if (route == Route::cin_forward_few) return forward_few<T>(call, runtime);
  if (route == Route::cin_forward_long_rows) return forward_long_rows<T>(call, runtime);
  forward_blocks<T>(call, runtime);
}

template <class T>
void backward(const CinLayerBackward& call, Runtime& runtime) {
  const Route route = take(route_of(call));
  if (route == Route::cin_backward_few) return backward_few<T>(call, runtime);
  if (route == Route::cin_backward_long_rows) return backward_long_rows<T>(call, runtime);
  backward_blocks<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(CinLayerForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(CinLayerBackward, backward<Real<S>>)
