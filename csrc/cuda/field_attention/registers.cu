// field_attention on the tensor cores, for up to 64 fields and an even D.
//
// A warp has the scores of 16 queries in registers, a quad of lanes to a query. The backward computes them
// again. heads.h has the ways from and to memory.
#include "cuda/field_attention/registers.h"

#include <numbers>

#include "cuda/common/policy.h"
#include "cuda/field_attention/heads.h"

namespace fastctr::gpu::self_attention {

// This lane's n-th score of the query `quad_id() + 8 * half`.
template <int Tiles>
FASTCTR_DEVICE float& score_of(Sums (&scores)[Tiles], int half, int n) {
  return scores[n / 4].halves[n / 2 % 2][2 * half + n % 2];
}

// The keys past the last are left out after scaling, which may be by zero or turn the order round.
template <int Tiles>
FASTCTR_DEVICE void softmax(Sums (&scores)[Tiles], const Arguments& call) {
  constexpr int kOwn = 4 * Tiles;
  const float factor = call.scale * std::numbers::log2e_v<float>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float top = -INFINITY, total = 0;
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      float& score = score_of(scores, half, n);
      score = __fmul_rn(score, factor);  // never fused with the subtraction, so the largest gives exactly 1
      if (n >= kOwn - 4 && n / 2 * kSquare + n % 2 + 2 * quad_lane() >= call.fields) score = -INFINITY;
      top = n == 0 ? score : fmaxf(top, score);
    }
#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2) top = fmaxf(top, exchange(top, mask));
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      float& score = score_of(scores, half, n);
      score = fast_exp2(score - top);
      total = n == 0 ? score : total + score;
    }
    const float share = fast_reciprocal(lane_sum<4>(total));
#pragma unroll
    for (int n = 0; n < kOwn; ++n) score_of(scores, half, n) *= share;
  }
}

// From the gradient g of the weights w to that of q k^T, which is scale w (g - the sum of w g).
template <int Tiles>
FASTCTR_DEVICE void through_softmax(Sums (&grads)[Tiles], Sums (&weights)[Tiles], float scale) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float mean = 0;
#pragma unroll
    for (int n = 0; n < 4 * Tiles; ++n) mean += score_of(weights, half, n) * score_of(grads, half, n);
    mean = lane_sum<4>(mean);
#pragma unroll
    for (int n = 0; n < 4 * Tiles; ++n) {
      float& grad = score_of(grads, half, n);
      grad = (grad - mean) * score_of(weights, half, n) * scale;
    }
  }
}

template <class T, int Tiles>
FASTCTR_DEVICE Vec<Fragment<T>, Tiles> operands(const Sums (&sums)[Tiles]) {
  Vec<Fragment<T>, Tiles> strip;
#pragma unroll
  for (int j = 0; j < Tiles; ++j) strip[j] = sums[j].template operand<T>();
  return strip;
}

template <class Head>
struct HeadOutput {
  using T = typename Head::Element;
  using Math = Mma<T>;
  static constexpr int kThreads = Head::kWarps * kLanes;
  Arguments call;

  FASTCTR_DEVICE void operator()() const {
    if (Head::kHeads > 1 && Head::index() >= call.all_heads) return;
    const Head head(call);
    Sums weights[Head::kTiles];
    head.add_scores(weights, kQueries, kKeys);
    softmax(weights, call);
    head.write_product(0, operands<T>(weights), kValues);
  }
};

template <class Head>
struct HeadGradients {
  using T = typename Head::Element;
  using Math = Mma<T>;
  static constexpr int kThreads = Head::kWarps * kLanes;
  Arguments call;

  FASTCTR_DEVICE void operator()() const {
    if (Head::kHeads > 1 && Head::index() >= call.all_heads) return;
    const Head head(call);
    Sums weights[Head::kTiles], grads[Head::kTiles];
    head.add_scores(weights, kQueries, kKeys);
    softmax(weights, call);
    head.add_scores(grads, kGrad, kValues);
    through_softmax(grads, weights, call.scale);

    const auto weight_strip = operands<T>(weights), grad_strip = operands<T>(grads);
    head.share(grad_strip, weight_strip);
    head.write_product(kQueries, grad_strip, kKeys);
    head.write_product(kKeys, head.transposed(grad_strip, 0), kQueries);
    head.write_product(kValues, head.transposed(weight_strip, 1), kGrad);
  }
};

template <template <class> class Kernel, int Matrices>
bool try_launch(const FieldAttention& call, Input grad, Output result, Runtime& runtime) {
  const int64_t width = call.heads * call.dim;
  if (!fits_int(call.batch, call.heads) || !fits_int(call.fields + 4 * kFragment, 3 * width)) return false;
  return with_tiles(call.dtype, call.fields, runtime, [&]<class T, int Tiles>(Tag<T>, Constant<Tiles>) {
    const auto all_aligned = [&](int run) {
      const auto is_aligned = [&](Input view) {
        return aligned(view.sample<T>(0), view.stride | call.dim, run);
      };
      return is_aligned(call.qkv) && is_aligned(grad) && is_aligned(result);
    };
    if (!all_aligned(2)) return false;
    const Arguments arguments{call.qkv,
                              grad,
                              result,
                              static_cast<unsigned>(call.batch * call.heads),
                              static_cast<unsigned>(call.heads),
                              static_cast<int>(call.fields),
                              static_cast<int>(call.dim),
                              static_cast<int>(width),
                              all_aligned(kWidest<T>),
                              static_cast<float>(call.scale)};
    const auto start = [&]<class Head>(Tag<Head>) {
      const int64_t bytes = Head::shared_bytes(arguments.dim);
      if (bytes > shared_limit()) return false;
      launch(Kernel<Head>{arguments}, ceil_div(arguments.all_heads, Head::kHeads), runtime, bytes);
      return true;
    };
    if (Tiles == 1 && call.dim <= kFragment) return start(Tag<SmallHead<T, Matrices>>{});
    return start(Tag<StagedHead<T, Matrices, Tiles>>{});
  });
}

bool try_in_registers(const FieldAttentionForward& call, Runtime& runtime) {
  return try_launch<HeadOutput, 3>(call, {}, call.out, runtime);
}

bool try_in_registers(const FieldAttentionBackward& call, Runtime& runtime) {
  return try_launch<HeadGradients, 4>(call, call.grad, call.grad_qkv, runtime);
}

}  // namespace fastctr::gpu::self_attention
