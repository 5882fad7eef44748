// pairwise_attention's forward on the tensor cores, as warp_sample.h describes. The pairs are the rows of the
// hidden layer, so a quad holds all the terms of a score.
#include "cuda/pairwise_attention/registers.h"
#include "cuda/pairwise_attention/warp_sample.h"

namespace fastctr::gpu::attention {

template <class T, int Deep, int Wide>
struct SampleForward : WarpSample<T, Deep, Wide> {
  using Base = WarpSample<T, Deep, Wide>;
  using Base::kPitch;
  static constexpr int kMinBlocks = Deep * Wide * sizeof(T) <= 4 ? 4 : 3;

  PairwiseAttentionForward call;

  FASTCTR_HOST_DEVICE int warp_bytes() const {
    return this->x_bytes() + ((this->pairs() + 3) & -4) * sizeof(float);
  }
  int64_t shared_bytes() const { return Base::kWarps * warp_bytes(); }
  void start(int64_t blocks, Runtime& runtime) { launch(*this, blocks, runtime, shared_bytes()); }

  FASTCTR_DEVICE void operator()() const {
    T* x = reinterpret_cast<T*>(fastctr_shared + warp_id() * warp_bytes());
    float* by_pair = reinterpret_cast<float*>(x + this->padded_fields() * kPitch);
    Layer layer;
    this->read_weight(layer.weight, call.weight);
#pragma unroll
    for (int e = 0; e < 4 * Wide; ++e) {
      const int a = e / 2 * kSquare + 2 * quad_lane() + e % 2;
      layer.bias[e] = Base::element(call.bias, a, this->width);
      layer.projection[e] = Base::element(call.projection, a, this->width);
    }
    this->clear_x(x);
#pragma unroll 1
    for (int64_t b = this->warp(); b < call.batch; b += this->warps()) {
      this->fetch_x(x, call.x.sample<T>(b));
      score(by_pair, x, layer);
      __syncwarp();
      const float share = normalise(by_pair, b);
      __syncwarp();
      pool(by_pair, x, share, b);
    }
  }

 private:
  struct Layer {
    Fragment<T> weight[Wide][Deep];
    float bias[4 * Wide], projection[4 * Wide];  // of this lane's columns
  };

  // Two tiles at a time, which leaves each lane one of their scores.
  FASTCTR_DEVICE void score(float* scores, const T* x, const Layer& layer) const {
#pragma unroll 1
    for (int left = 0; left < this->fields; left += kSquare) {
      const int j = left + quad_id(), end = min(left + kSquare, this->fields) - 1;
      typename Base::Band band;
      Base::read_squares(band, x + j * kPitch);
#pragma unroll 1
      for (int top = 0; top < end; top += 4) {
        float sums[4] = {};
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          Fragment<T> products[Deep];
          Base::form(products, x, top + 2 * tile, band);
#pragma unroll
          for (int w = 0; w < Wide; ++w) {
            Sums hidden;
#pragma unroll
            for (int e = 0; e < 8; ++e) hidden.halves[e / 4][e % 4] = layer.bias[4 * w + e / 4 * 2 + e % 2];
#pragma unroll
            for (int d = 0; d < Deep; ++d) multiply(hidden, products[d], layer.weight[w][d]);
#pragma unroll
            for (int e = 0; e < 8; ++e) {
              const float unit = hidden.halves[e / 4][e % 4];
              if (!(unit < 0))
                sums[2 * tile + e % 4 / 2] += unit * layer.projection[4 * w + e / 4 * 2 + e % 2];
            }
          }
        }
        share_sums<4>(sums);
        const int i = top + quad_lane();
        if (i < j && j < this->fields) scores[this->origin(i) + j] = sums[0];
      }
    }
  }

  // Writes the softmax of the scores. In their place it leaves the exponentials times `scale`, and it gives
  // the factor that those still lack.
  FASTCTR_DEVICE float normalise(float* scores, int64_t b) const {
    const int pairs = this->pairs();
    float top = -INFINITY, total = 0;
#pragma unroll 4
    for (int p = lane_id(); p < pairs; p += kLanes) top = fmaxf(top, scores[p]);
#pragma unroll
    for (int mask = 1; mask < kLanes; mask *= 2) top = fmaxf(top, exchange(top, mask));
#pragma unroll 4
    for (int p = lane_id(); p < pairs; p += kLanes) {
      scores[p] = expf(scores[p] - top);
      total += scores[p];
    }
    const float share = 1 / lane_sum(total);
    T* attention = call.attention.sample<T>(b);
#pragma unroll 4
    for (int p = lane_id(); p < pairs; p += kLanes) attention[p] = narrow<T>(scores[p] * share);
    if (call.scale) {
#pragma unroll 4
      for (int p = lane_id(); p < pairs; p += kLanes) scores[p] *= widen(call.scale.sample<T>(b)[p]);
    }
    return share;
  }

  // out = the sum over i of x_i * (the sum over j of weights[i,j] x_j)
  FASTCTR_DEVICE void pool(const float* weights, const T* x, float share, int64_t b) const {
    float out[4 * Deep] = {};
#pragma unroll 1
    for (int top = 0; top < this->fields - 1; top += kFragment) {
      Sums inner[Deep];
#pragma unroll 1
      for (int left = top; left < this->fields; left += kFragment) {
        const auto upper = gather<T>([&](int row, int depth) {
          const int i = top + row, j = left + depth;
          return i < j && j < this->fields ? weights[this->origin(i) + j] : 0;
        });
#pragma unroll
        for (int d = 0; d < Deep; ++d) {
          multiply(inner[d], upper, read_columns(x + left * kPitch + d * kFragment, kPitch).rounded());
        }
      }
#pragma unroll
      for (int d = 0; d < Deep; ++d) {
        const Fragment<T> own = read_rows(x + top * kPitch + d * kFragment, kPitch);
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          out[4 * d + e / 4 * 2 + e % 2] +=
              inner[d].halves[e / 4][e % 4] * widen(own.at[e % 4 / 2][e / 4][e % 2]);
        }
      }
    }
    share_sums<kSquare, 4>(out);
    const int e = quad_id() * Deep / 2, d = e / 2 * kSquare + 2 * quad_lane() + e % 2;
    if ((Deep == 2 || quad_id() % 2 == 0) && d < this->dim)
      call.out.sample<T>(b)[d] = narrow<T>(out[0] * share);
  }
};

bool try_in_registers(const PairwiseAttentionForward& call, Runtime& runtime) {
  return try_warp_samples<SampleForward>(call, {}, runtime);
}

}  // namespace fastctr::gpu::attention
