// A CIN layer's forward on the tensor cores: maps^T = P^T W^T.
//
// A block takes a tile of the columns and one of the maps. It keeps x in shared memory, and a slab of
// `hidden`. P exists only in registers: a lane multiplies the two k that it holds for a whole band by each f
// in turn. The maps leave through shared memory, where the block also pools them.
#include "cuda/cin/columns.h"
#include "cuda/cin/routes.h"
#include "cuda/cin/weights.h"

namespace fastctr::gpu {

template <class T, int Maps>
struct CinMaps {
  using Math = Mma<T>;
  using Stream = WeightStream<T, Maps>;
  static constexpr int kThreads = 128, kMinBlocks = Maps == 128 ? 2 : Maps == 64 ? 3 : 4;
  static constexpr int kGroups = Maps == 128 ? 2 : 1;  // of 32 columns, for a warp
  static constexpr int kAcross = 4 / kGroups, kMapFragments = Maps / kGroups / kFragment;
  static constexpr int kSlab = 32, kStride = kColumnStride<T>, kOutStride = kTileColumns + kWidest<T>;

  struct Operands {  // the lines of x follow
    typename Stream::Stages weight;
    T slab[kSlab * kStride];
  };
  using WarpSums = Sums[2 * kGroups][kMapFragments];

  CinLayerForward call;
  Terms terms;
  ColumnTiles tiles;
  int map_tiles;
  const typename Stream::Halves* weight;

  int64_t shared_bytes() const {
    return std::max<int64_t>(sizeof(Operands) + int64_t{terms.x_rows()} * kStride * sizeof(T),
                             Maps * kOutStride * sizeof(T));
  }

  FASTCTR_DEVICE void operator()() const {
    const unsigned tile = blockIdx.x / map_tiles, map_tile = blockIdx.x % map_tiles;
    const WarpColumns<T, 32> columns(tiles, tile, 32 * warp_id());
    WarpSums sums;
    accumulate(sums, columns, map_tile);

    const RowRange rows{int(map_tile) * Maps, at_most(Maps, call.out_maps - map_tile * Maps), 0};
    T* out = &shared<T>();
    __syncthreads();
    stage(out, sums, rows);
    __syncthreads();
    if (call.maps) columns.write(call.maps, out + 32 * warp_id(), kOutStride, rows);
    if (!call.pooled) return;
    if (tiles.dim % kWidest<T> == 0) return pool<kWidest<T>>(out, tile, rows);
    tiles.dim % 2 == 0 ? pool<2>(out, tile, rows) : pool<1>(out, tile, rows);
  }

 private:
  static FASTCTR_DEVICE int left() { return warp_id() % kAcross * kGroups * 32; }
  static FASTCTR_DEVICE int first_fragment() { return warp_id() / kAcross * kMapFragments; }

  FASTCTR_DEVICE void accumulate(WarpSums& sums, const WarpColumns<T, 32>& columns, int map_tile) const {
    Operands& memory = shared<Operands>();
    T* x = reinterpret_cast<T*>(&memory + 1);
    Stream stream(memory.weight, weight + map_tile * terms.patches(), terms.patches());
    columns.fetch(x + 32 * warp_id(), kStride, call.x, {0, terms.fields, terms.x_rows()});
#pragma unroll 1
    for (int k = 0; k < terms.in_maps; k += Patch::kHigh) {
      if (k == 0 || (k % kSlab == 0 && !terms.symmetric)) {
        if (k > 0) __syncthreads();
        const RowRange rows{k, min(kSlab, terms.in_maps - k), kSlab};
        if (!terms.symmetric) columns.fetch(memory.slab + 32 * warp_id(), kStride, call.hidden, rows);
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncthreads();
      }
      const T* band = (terms.symmetric ? x + k * kStride : memory.slab + k % kSlab * kStride) + left();
      Square<T> hidden[kGroups][4];
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        read_lane_columns(hidden[group], band + 32 * group, kStride);
#pragma unroll 1
      for (int f = terms.band_start(k).f; f < terms.fields; f += Patch::kWide) {
        const auto& patch = stream.next();
        const T* own = x + f * kStride + left() + 4 * quad_id();
        step(sums, hidden, own, patch.at[0] + first_fragment());
        // In a tile of few maps, half a patch is worth a branch.
        if (Maps == 32 && f + 2 >= terms.fields) break;
        step(sums, hidden, own + 2 * kStride, patch.at[1] + first_fragment());
      }
    }
  }

  // Sixteen terms: the band's k by the two f whose lines start at `x`.
  static FASTCTR_DEVICE void step(WarpSums& sums, const Square<T> (&hidden)[kGroups][4], const T* x,
                                  const StoredFragment<T>* weights) {
    Fragment<T> products[2 * kGroups];
#pragma unroll
    for (int e = 0; e < 2 * kGroups; ++e) {
      const int group = e / 2, f = e % 2;
      const Vec<T, 4> factors = load<4>(x + f * kStride + 32 * group);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        products[2 * group + c / 2].at[c % 2][f] = hidden[group][c] * Square<T>::both(factors[c]);
      }
    }
#pragma unroll
    for (int j = 0; j < kMapFragments; ++j) {
      const Fragment<T> weight = weights[j].read();
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) multiply(sums[i][j], products[i], weight);
    }
  }

  FASTCTR_DEVICE void stage(T* out, const WarpSums& sums, RowRange rows) const {
    const int first = first_fragment() * kFragment + 2 * quad_lane();
    const auto row_of = [&](int e) { return first + e / 2 * kSquare + e % 2; };
    Fetched<T> biases[4 * kMapFragments];
#pragma unroll
    for (int e = 0; e < 4 * kMapFragments; ++e) {
      biases[e] = fetch_if(call.bias && row_of(e) < rows.count,
                           static_cast<const T*>(call.bias) + rows.top + row_of(e));
    }
    const float least = call.relu ? 0 : -INFINITY;
#pragma unroll
    for (int e = 0; e < 4 * kMapFragments; ++e) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        Vec<float, 4> values;
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          const float value =
              sums[2 * group + c / 2][e / 4].halves[e / 2 % 2][c % 2 * 2 + e % 2] + biases[e][0];
          values[c] = value < least ? least : value;
        }
        store(out + row_of(e) * kOutStride + left() + 32 * group + 4 * quad_id(), narrow<T>(values));
      }
    }
  }

  // A warp takes eight maps of four samples at a time, which lie in different banks.
  template <int Run>
  FASTCTR_DEVICE void pool(const T* out, int64_t tile, RowRange rows) const {
    const int samples = at_most(tiles.samples, call.batch - tile * tiles.samples);
#pragma unroll 1
    for (int s = lane_id() / 8; s < samples; s += 4) {
      T* pooled = call.pooled.sample<T>(tile * tiles.samples + s) + rows.top;
      const int first = 8 * warp_id() + lane_id() % 8;
      float totals[Maps / 32] = {};
#pragma unroll 2
      for (int d = s * tiles.dim; d < (s + 1) * tiles.dim; d += Run) {
#pragma unroll
        for (int i = 0; i < Maps / 32; ++i) {
          Fetched<T, Run> run;
          run.fetch(out + (first + 32 * i) * kOutStride + d);
#pragma unroll
          for (int e = 0; e < Run; ++e) totals[i] += run[e];
        }
      }
#pragma unroll
      for (int i = 0; i < Maps / 32; ++i) {
        if (first + 32 * i < rows.count) pooled[first + 32 * i] = narrow<T>(totals[i]);
      }
    }
  }
};

template <class T>
bool try_tensor_cores(const CinLayerForward& call, Runtime& runtime) {
  return with_map_tile<T>(call.out_maps, [&]<int Maps>(Constant<Maps>) {
    using Kernel = CinMaps<T, Maps>;
    Kernel kernel{call, Terms::of(call), ColumnTiles::of(call), int(ceil_div(call.out_maps, Maps))};
    if (kernel.shared_bytes() > shared_limit()) return false;
    if (!kernel.tiles.samples) kernel.call.pooled = {};
    kernel.weight = Kernel::Stream::pack(call, /*backward=*/false, runtime);
    launch(kernel, kernel.tiles.count() * kernel.map_tiles, runtime, kernel.shared_bytes());
    if (call.pooled && !kernel.call.pooled) pool_maps(call, runtime);
    return true;
  });
}

template bool try_tensor_cores<Half>(const CinLayerForward&, Runtime&);
template bool try_tensor_cores<BFloat>(const CinLayerForward&, Runtime&);
template bool try_tensor_cores<float>(const CinLayerForward&, Runtime&);

}  // namespace fastctr::gpu
