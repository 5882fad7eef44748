// Self-attention over the fields; api/field_attention.h has the formula.
//
// registers.cu has the kernels for the tensor cores. Those here serve any shape and dtype on FMA, as team.h
// describes. The backward computes the weights again.
#include "api/field_attention.h"

#include <numbers>

#include "cuda/field_attention/team.h"

namespace fastctr {
namespace gpu::self_attention {

FASTCTR_DEVICE float power_of_two(float exponent) { return fast_exp2(exponent); }
FASTCTR_DEVICE double power_of_two(double exponent) { return exp2(exponent); }

// Fills up the last quad of a line of `count` scores with ones that get no weight, and gives the largest.
template <class Real, class Index>
FASTCTR_DEVICE Real pad_and_find_largest(Real* line, Index count) {
#pragma unroll
  for (int e = 0; e < kQuad - 1; ++e) {
    if (e < (-count & (kQuad - 1))) line[count + e] = -INFINITY;
  }
  Real largest = -INFINITY;
#pragma unroll 1
  for (Index j = 0; j < count; j += kQuad) {
    const auto scores = load<kQuad>(line + j);
    largest = fmax(largest, fmax(fmax(scores[0], scores[1]), fmax(scores[2], scores[3])));
  }
  return largest;
}

// One thread turns a line of scores, in base two, into the weights w. The backward also goes from their
// gradient g to that of q k^T, which is scale w (g - the sum of w g).
template <bool Backward, class Real, class Index>
FASTCTR_DEVICE void softmax(Real* line, Real* grads, Index count, Real scale) {
  const Real largest = pad_and_find_largest(line, count);
  const auto totals = sum_in_blocks<Real, 2>(count, [&](Vec<Real, 2>& sums, Index j) {
    auto powers = load<kQuad>(line + j);
#pragma unroll
    for (int e = 0; e < kQuad; ++e) powers[e] = power_of_two(powers[e] - largest);
    if constexpr (Backward) sums[1] += dot(powers, load<kQuad>(grads + j));
    sums[0] += (powers[0] + powers[1]) + (powers[2] + powers[3]);
    store(line + j, powers);
  });
  const Real share = 1 / totals[0], mean = totals[1] * share;
#pragma unroll 1
  for (Index j = 0; j < count; j += kQuad) {
    auto weights = load<kQuad>(line + j);
#pragma unroll
    for (int e = 0; e < kQuad; ++e) weights[e] *= share;
    if constexpr (Backward) {
      auto grad = load<kQuad>(grads + j);
#pragma unroll
      for (int e = 0; e < kQuad; ++e) grad[e] = (grad[e] - mean) * weights[e] * scale;
      store(grads + j, grad);
    }
    store(line + j, weights);
  }
}

// The forward, or with the gradient as a fourth matrix the backward.
template <class Real, bool InShared, int Matrices>
struct AttendInStrips {
  using Layout = Teams<Real, InShared, Matrices>;
  using Team = HeadTeam<Layout>;
  using Index = typename Layout::Index;
  using Tile = typename Team::Tile;
  using Rows = typename Team::template Side<Depth::inner>;
  using Columns = typename Team::template Side<Depth::outer>;
  static constexpr int kThreads = kTeamsThreads;

  Layout layout;
  Real scale = static_cast<Real>(layout.call.scale);
  Real scale_in_base_two = static_cast<Real>(layout.call.scale * std::numbers::log2e);

  FASTCTR_DEVICE void operator()() const {
    const int64_t heads = layout.heads_a_block();
#pragma unroll 1
    for (int64_t first = blockIdx.x * heads; first < layout.all_heads(); first += gridDim.x * heads) {
      const Team team(layout, first);
      team.stage();
      __syncthreads();
#pragma unroll 1
      for (Index top = 0; top < team.fields; top += kStrip) {
        attend(team, top, min(Index{kStrip}, team.fields - top));
        __syncthreads();
      }
    }
  }

 private:
  FASTCTR_DEVICE void attend(const Team& team, Index top, Index rows) const {
    const Index keys = static_cast<Index>(layout.call.fields);
    Real *weights = team.scores(0), *grads = team.scores(1);
    team.score(weights, kQueries, kKeys, top, rows, scale_in_base_two);
    if constexpr (Layout::kBackward) team.score(grads, kGrad, kValues, top, rows, 1);
    __syncthreads();
    team.each(rows, [&](Index row) {
      const Index at = row * team.score_pitch;
      softmax<Layout::kBackward>(weights + at, grads + at, keys, scale);
    });
    __syncthreads();
    if constexpr (Layout::kBackward) {
      sum_over_keys(team, grads, kKeys, top, rows);
      sum_over_queries(team, kKeys, grads, kQueries, top, rows);
      sum_over_queries(team, kValues, weights, kGrad, top, rows);
    } else {
      sum_over_keys(team, weights, kValues, top, rows);
    }
  }

  // The strip of the output, or of the queries' gradient, = scores matrix
  static FASTCTR_DEVICE void sum_over_keys(const Team& team, const Real* scores, Matrix matrix, Index top,
                                           Index rows) {
    team.multiply(Rows{scores, team.score_pitch, rows}, Columns{team.line(matrix, 0), team.pitch, team.dim},
                  team.fields, [&](Index down, Index across, const Tile& tile) {
                    team.write(0, top + down, rows / kQuad, across * kQuad, tile);
                  });
  }

  // The gradient of `target` += scores^T (the strip of matrix)
  static FASTCTR_DEVICE void sum_over_queries(const Team& team, Matrix target, const Real* scores,
                                              Matrix matrix, Index top, Index rows) {
    const auto add = [&](Index down, Index across, Tile tile) {
      const Index field = down * kQuad, d = across * kQuad;
      Real* carried = team.carried(target) + field * team.pitch + d;
      if (top > 0) {
#pragma unroll
        for (int r = 0; r < kQuad; ++r) {
          const auto before = load<kQuad>(carried + r * team.pitch);
#pragma unroll
          for (int e = 0; e < kQuad; ++e) tile[r * kQuad + e] += before[e];
        }
      }
      if (top + rows == team.fields) return team.write(target, field, 1, d, tile);
#pragma unroll
      for (int r = 0; r < kQuad; ++r) store(carried + r * team.pitch, Team::row_of(tile, r));
    };
    team.multiply(Columns{scores, team.score_pitch, team.fields},
                  Columns{team.line(matrix, top), team.pitch, team.dim}, rows, add);
  }
};

// Gives false, having done nothing, if `InShared` promises too much.
template <class Real, bool InShared, int Matrices>
bool try_in_strips(const FieldAttention& call, Input grad, Output result, Runtime& runtime) {
  const auto is_wide = [&](Input view) {
    return aligned(view.sample<float>(0), view.stride | call.dim, kQuad);
  };
  Teams<Real, InShared, Matrices> layout{call, grad, result,
                                         is_wide(call.qkv) && is_wide(grad) && is_wide(result)};
  layout.choose_team();
  if (InShared && !(layout.workspace.fits() && fits_int(3 * layout.fields, call.heads * layout.dim)))
    return false;
  const int64_t most = at_most(INT32_MAX, ceil_div(layout.all_heads(), layout.heads_a_block()));
  const int64_t blocks = layout.workspace.place(most, runtime);
  launch(AttendInStrips<Real, InShared, Matrices>{layout}, blocks, runtime, layout.workspace.shared_bytes());
  return true;
}

template <int Matrices>
void run_in_strips(const FieldAttention& call, Input grad, Output result, Runtime& runtime) {
  if (call.dtype == DType::f64) {
    try_in_strips<double, false, Matrices>(call, grad, result, runtime);
  } else if (!try_in_strips<float, true, Matrices>(call, grad, result, runtime)) {
    try_in_strips<float, false, Matrices>(call, grad, result, runtime);
  }
}

}  // namespace gpu::self_attention

template <>
void run(const FieldAttentionForward& call, Runtime& runtime) {
  using namespace gpu::self_attention;
  if (!try_in_registers(call, runtime)) run_in_strips<3>(call, {}, call.out, runtime);
}

template <>
void run(const FieldAttentionBackward& call, Runtime& runtime) {
  using namespace gpu::self_attention;
  if (!try_in_registers(call, runtime)) run_in_strips<4>(call, call.grad, call.grad_qkv, runtime);
}

}  // namespace fastctr
