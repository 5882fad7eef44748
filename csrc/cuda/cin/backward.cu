// A CIN layer's backward on the tensor cores, a chunk of the columns at a time.
#include "cuda/cin/factor_gradient.h"
#include "cuda/cin/routes.h"
#include "cuda/cin/weight_gradient.h"
#include "cuda/common/reduce.h"

namespace fastctr::gpu {

template <class T, int Maps>
bool try_map_tile(const CinLayerBackward& call, Runtime& runtime) {
  using Factors = CinFactorGradient<T, Maps>;
  using Weights = CinWeightGradient<T, Maps>;
  const Terms terms = Terms::of(call);
  const ColumnTiles tiles = ColumnTiles::of(call);
  const int map_tiles = static_cast<int>(ceil_div(call.out_maps, Maps));
  Factors factors{call, terms, tiles, map_tiles};
  Weights weights{call.x, call.hidden, terms, tiles, map_tiles};
  if (std::max(shared_bytes<Factors>() + factors.table_bytes(), weights.shared_bytes()) > shared_limit())
    return false;

  // A chunk is a whole number of waves of two blocks on each multiprocessor.
  const int64_t tile_size = int64_t{map_tiles} * Maps * kTileColumns;
  const int64_t waves = std::max<int64_t>(1, kChunkBytes / (tile_size * int64_t{sizeof(T)}));
  const int64_t chunk = std::min(waves * 2 * multiprocessors(), tiles.count());
  weights.packed_grad = factors.packed_grad = runtime.scratch<T>(chunk * tile_size);
  if (call.grad_hidden || call.grad_x)
    factors.weight = Factors::Stream::pack(call, /*backward=*/true, runtime);
  const int64_t bias_parts = tiles.count() * Factors::kWarps;
  if (call.grad_bias) factors.bias_parts = runtime.scratch<float>(bias_parts * call.out_maps);

  // As many shares as fill the device once, but 256 columns are worth a part of their own.
  const int64_t blocks_a_share = int64_t{weights.term_tiles()} * map_tiles;
  const int64_t room = resident_blocks<Weights>(weights.shared_bytes()) / blocks_a_share;
  const int64_t part_size = map_tiles * Maps * weights.part_stride();
  weights.shares = static_cast<int>(std::clamp<int64_t>(room, 1, ceil_div(chunk, 2)));
  if (call.grad_weight) weights.parts = runtime.scratch<float>(weights.shares * part_size);

  for (int64_t first = 0; first < tiles.count(); first += chunk) {
    const int count = static_cast<int>(std::min(chunk, tiles.count() - first));
    factors.first_tile = weights.first_tile = first;
    weights.steps = 2 * count;
    launch(factors, count, runtime, factors.table_bytes());
    if (call.grad_weight) launch(weights, blocks_a_share * weights.shares, runtime, weights.shared_bytes());
  }
  if (call.grad_weight) {
    sum_parts<float>({weights.parts, DType::f32, weights.shares, part_size},
                     call.out_maps * weights.part_stride(),
                     FromPatches{call.grad_weight, call.dtype, terms, weights.part_stride()}, runtime);
  }
  if (call.grad_bias) {
    sum_parts<float>({factors.bias_parts, DType::f32, bias_parts, call.out_maps}, call.out_maps,
                     ToVector{call.grad_bias, call.dtype}, runtime);
  }
  return true;
}

template <class T>
bool try_tensor_cores(const CinLayerBackward& call, Runtime& runtime) {
  return with_map_tile<T>(call.out_maps,
                          [&]<int Maps>(Constant<Maps>) { return try_map_tile<T, Maps>(call, runtime); });
}

template bool try_tensor_cores<Half>(const CinLayerBackward&, Runtime&);
template bool try_tensor_cores<BFloat>(const CinLayerBackward&, Runtime&);
template bool try_tensor_cores<float>(const CinLayerBackward&, Runtime&);

}  // namespace fastctr::gpu
