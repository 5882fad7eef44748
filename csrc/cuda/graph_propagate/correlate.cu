// The gradients of both of graph_propagate's weights on the tensor cores, for an even D of up to 64.
//
// Each is the sum over the samples of left[b,f] right[b,f]^T. A warp takes one field of one weight and a
// share of the samples, and reads them straight into fragments, 16 at a time.
#include "cuda/common/fragment.h"
#include "cuda/common/policy.h"
#include "cuda/graph_propagate/fused.h"

namespace fastctr::gpu {

template <class T, int Tiles>
struct CorrelateFields {
  using Math = Mma<T>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes, kMinBlocks = Tiles <= 2 ? 4 : 2;
  Correlations call;

  FASTCTR_HOST_DEVICE int matrices() const { return call.count * call.fields; }

  FASTCTR_DEVICE void operator()() const {
    const int job = blockIdx.x * kWarps + warp_id(), share = job / matrices(), matrix = job % matrices();
    if (share >= call.shares) return;
    const Correlations::Factors factors = matrix < call.fields ? call.first : call.second;
    const int dim = call.dim, offset = matrix % call.fields * dim;
    Sums sums[Tiles][Tiles];
#pragma unroll(Tiles == 1 ? 4 : 1)
    for (int64_t b = share * kFragment; b < call.batch; b += call.shares * kFragment) {
      const auto samples = [&](Input source) {
        return PairedMatrix<const T>{source.sample<T>(b) + offset, at_most(kFragment, call.batch - b), dim,
                                     int(source.stride)};
      };
      Fragment<T> left[Tiles], right[Tiles];
#pragma unroll
      for (int i = 0; i < Tiles; ++i) {
        left[i] = samples(factors.left).interleaved(0, i * kFragment).rounded();
        right[i] = samples(factors.right).interleaved(0, i * kFragment).rounded();
      }
#pragma unroll
      for (int e = 0; e < Tiles * Tiles; ++e)
        multiply(sums[e / Tiles][e % Tiles], left[e / Tiles], right[e % Tiles]);
    }

    // The rows of the sums are interleaved too.
    float* part = call.parts + int64_t{job} * dim * dim;
#pragma unroll
    for (int e = 0; e < 4 * Tiles * Tiles; ++e) {
      const int i = e / 4 / Tiles, j = e / 4 % Tiles, q = e % 4;
      const int row = i * kFragment + 2 * quad_id() + q / 2,
                column = j * kFragment + 4 * quad_lane() + q % 2 * 2;
      if (row >= dim || column >= dim) continue;
      Vec<float, 2> pair{};
      if (call.add) pair = load<2>(part + row * dim + column);
      store_global<2>(part + row * dim + column,
                      {pair[0] + sums[i][j].halves[0][q], pair[1] + sums[i][j].halves[1][q]});
    }
  }
};

bool can_correlate(const Correlations& call, const Runtime& runtime) {
  const int64_t stride = std::max(
      {call.first.left.stride, call.first.right.stride, call.second.left.stride, call.second.right.stride});
  return fits_int(2 * kFragment, stride + 1) &&
         with_tiles(call.dtype, call.dim, runtime, [&]<class T>(Tag<T>, auto) {
           return are_paired<T>({call.first.left, call.first.right, call.second.left, call.second.right},
                                call.fields, call.dim);
         });
}

void correlate(const Correlations& call, Runtime& runtime) {
  with_tiles(call.dtype, call.dim, runtime, [&]<class T, int Tiles>(Tag<T>, Constant<Tiles>) {
    const CorrelateFields<T, Tiles> kernel{call};
    launch(kernel, ceil_div(int64_t{kernel.matrices()} * call.shares, kernel.kWarps), runtime);
    return true;
  });
}

}  // namespace fastctr::gpu
