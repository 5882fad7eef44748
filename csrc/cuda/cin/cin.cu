// One CIN layer (api/cin.h): the choice among the routes of routes.h.
#include "api/cin.h"

#include "cuda/cin/columns.h"
#include "cuda/cin/routes.h"
#include "cuda/common/policy.h"

namespace fastctr {
namespace gpu {

// The tensor cores' kernels index a sample, and the padded weight, with 32 bits.
static bool is_small(const CinLayer& call) {
  constexpr int64_t kPadding = 128;
  const int64_t k = call.in_maps + kPadding, f = call.fields + kPadding, h = call.out_maps + kPadding;
  return fits_int(std::max({k, f, h}), call.dim + kPadding) && fits_int(k, f) && fits_int(h, k * f);
}

// Pooling first saves a factor of D in operations, and costs a pass of dQ through memory. With few maps and a
// short D, the operations are the cheaper.
static bool gains_little_by_pooling_first(const CinLayer& call) {
  constexpr int64_t kMostMaps = 32, kLongestDim = 16;
  return call.out_maps <= kMostMaps && call.dim <= kLongestDim && ColumnTiles::of(call).samples > 0;
}

template <class Call>
static void choose_route(const Call& call, Runtime& runtime) {
  const bool pools_first = call.pools_first() && call.dim > 1;
  const bool done =
      is_small(call) && with_tensor_cores(call.dtype, runtime, [&]<class T>(Tag<T>) {
        if ((!pools_first || gains_little_by_pooling_first(call)) && try_tensor_cores<T>(call, runtime))
          return true;
        return pools_first && try_pooled_tensor_cores<T>(call, runtime);
      });
  if (!done) pools_first ? pooled_on_fma(call, runtime) : on_fma(call, runtime);
}

}  // namespace gpu

// Where D is 1, the pooled maps are the maps.
template <>
void run(const CinLayerForward& call, Runtime& runtime) {
  CinLayerForward layer = call;
  if (call.dim == 1 && !call.maps) std::swap(layer.maps, layer.pooled);
  gpu::choose_route(layer, runtime);
}

template <>
void run(const CinLayerBackward& call, Runtime& runtime) {
  CinLayerBackward layer = call;
  if (call.dim == 1 && !call.grad_maps) std::swap(layer.grad_maps, layer.grad_pooled);
  gpu::choose_route(layer, runtime);
}

}  // namespace fastctr
