// pairwise_attention's backward on the tensor cores, as warp_sample.h describes. With v the products of a
// pair, s the gradient of its score, and m = s for each hidden unit that is positive:
//
//   grad_projection = sum of m * hidden          grad_bias = projection * sum of m
//   grad_weight = projection * sum of m v^T      grad_v = scale * attention * grad + (projection * weight)^T
//   m
//
// The pairs are the columns of the hidden layer and of grad_v, so a lane has two j of each i, and a quad all
// that goes to x_i. Each block leaves one partial sum of the parameters' gradients.
#include "cuda/common/reduce.h"
#include "cuda/pairwise_attention/registers.h"
#include "cuda/pairwise_attention/warp_sample.h"

namespace fastctr::gpu::attention {

template <class T, int Deep, int Wide>
struct SampleBackward : WarpSample<T, Deep, Wide> {
  using Base = WarpSample<T, Deep, Wide>;
  using Base::kPitch;
  static constexpr int kMinBlocks = Deep * Wide * sizeof(T) <= 2 ? 4 : Deep == 1 ? 3 : 2;
  static constexpr int kGradPitch = Deep * kFragment + 4;

  struct alignas(8) PairTerms {
    float score, pooled;  // s, and scale * attention
  };

  PairwiseAttentionBackward call;
  float* parts = nullptr;  // [block][A D + 2 A]: the gradients of the weight, the bias and the projection

  // A warp keeps the terms band by band, as [i][eight j], with zeros where there is no pair.
  FASTCTR_HOST_DEVICE static int band_start(int left) { return left * (left + kSquare) / 2; }
  static FASTCTR_DEVICE int slot(int i, int j) {
    return band_start(j & -kSquare) + i * kSquare + j % kSquare;
  }

  FASTCTR_HOST_DEVICE int banded_fields() const { return (this->fields + kSquare - 1) & -kSquare; }
  FASTCTR_HOST_DEVICE int grad_x_size() const { return banded_fields() * kGradPitch; }
  FASTCTR_HOST_DEVICE int warp_bytes() const {
    return this->x_bytes() + grad_x_size() * sizeof(float) + band_start(banded_fields()) * sizeof(PairTerms);
  }
  // The slot of each pair follows the warps' arrays.
  int64_t shared_bytes() const {
    return Base::kWarps * warp_bytes() + this->pairs() * sizeof(unsigned short);
  }

  void start(int64_t blocks, Runtime& runtime) {
    const int64_t size = call.width * (call.dim + 2);
    if (call.grad_weight || call.grad_bias || call.grad_projection)
      parts = runtime.scratch<float>(blocks * size);
    launch(*this, blocks, runtime, shared_bytes());
    if (!parts) return;
    const ToVectors sink{call.dtype,
                         {call.grad_weight, call.grad_bias, call.grad_projection},
                         {call.width * call.dim, call.width, call.width}};
    sum_parts<float>({parts, DType::f32, blocks, size}, size, sink, runtime);
  }

  FASTCTR_DEVICE void operator()() const {
    T* x = reinterpret_cast<T*>(fastctr_shared + warp_id() * warp_bytes());
    float* grad_x = reinterpret_cast<float*>(x + this->padded_fields() * kPitch);
    auto* terms = reinterpret_cast<PairTerms*>(grad_x + grad_x_size());
    Layer layer;
    read_layer(layer);
    this->clear_x(x);
    for (int at = lane_id(); at < band_start(banded_fields()); at += kLanes) terms[at] = {};
    auto* slots = reinterpret_cast<unsigned short*>(fastctr_shared + Base::kWarps * warp_bytes());
    for (int i = warp_id(); i < this->fields; i += Base::kWarps) {
      for (int j = i + 1 + lane_id(); j < this->fields; j += kLanes) slots[this->origin(i) + j] = slot(i, j);
    }
    __syncthreads();
#pragma unroll 1
    for (int64_t b = this->warp(); b < call.batch; b += this->warps()) {
      float grad[2 * Deep];  // of this lane's rows
#pragma unroll
      for (int q = 0; q < 2 * Deep; ++q)
        grad[q] = Base::element(call.grad.sample<T>(b), q * kSquare + quad_id(), this->dim);
      this->fetch_x(x, call.x.sample<T>(b));
      for (int at = 4 * lane_id(); at < grad_x_size(); at += 4 * kLanes) store<4>(grad_x + at, {});
      project_grad(terms, x, b);
      __syncwarp();
      through_softmax(terms, slots, b);
      __syncwarp();
      if (!call.grad_x && !parts) continue;
#pragma unroll 1
      for (int left = 0; left < this->fields; left += kSquare)
        through_band(layer, grad_x, terms, x, grad, left);
      if (call.grad_x) write_grad_x(grad_x, b);
    }
#pragma unroll 1
    for (int turn = 0; parts && turn < Base::kWarps; ++turn) {
      if (warp_id() == turn) write_part(layer, /*add=*/turn > 0);
      __syncthreads();
    }
  }

 private:
  struct Layer {
    Fragment<T> weight[Wide][Deep], scaled_transpose[Deep][Wide];
    float bias[2 * Wide];  // this and the last two: of this lane's rows
    Sums weight_sums[Wide][Deep];
    float bias_sums[2 * Wide] = {}, projection_sums[2 * Wide] = {};
  };

  FASTCTR_DEVICE void read_layer(Layer& layer) const {
    this->read_weight(layer.weight, call.weight);
#pragma unroll
    for (int e = 0; e < Deep * Wide; ++e) {
      layer.scaled_transpose[e / Wide][e % Wide] = gather<T>([&](int row, int depth) {
        const int a = e % Wide * kFragment + depth;
        return Base::element(call.projection, a, this->width) *
               this->weight_at(call.weight, a, e / Wide * kFragment + row);
      });
    }
#pragma unroll
    for (int q = 0; q < 2 * Wide; ++q)
      layer.bias[q] = Base::element(call.bias, q * kSquare + quad_id(), this->width);
  }

  // score = grad . (x_i * x_j), for now
  FASTCTR_DEVICE void project_grad(PairTerms* terms, const T* x, int64_t b) const {
    typename Base::Band grad;
#pragma unroll
    for (int q = 0; q < 2 * Deep; ++q) {
      const auto at = [&](int e) {
        return narrow<T>(Base::element(call.grad.sample<T>(b), q * kSquare + 2 * quad_lane() + e, this->dim));
      };
      grad[q] = Square<T>::of(at(0), at(1));
    }
#pragma unroll 1
    for (int top = 0; top < this->fields - 1; top += kFragment) {
      Fragment<T> weighted[Deep];
#pragma unroll
      for (int d = 0; d < Deep; ++d) {
        weighted[d] = read_rows(x + top * kPitch + d * kFragment, kPitch);
#pragma unroll
        for (int q = 0; q < 4; ++q)
          weighted[d].at[q / 2][q % 2] = weighted[d].at[q / 2][q % 2] * grad[2 * d + q % 2];
      }
#pragma unroll 1
      for (int left = top; left < this->fields; left += kFragment) {
        Sums sums;
#pragma unroll
        for (int d = 0; d < Deep; ++d)
          multiply(sums, weighted[d],
                   read_rows<Role::right>(x + left * kPitch + d * kFragment, kPitch).rounded());
        sums.each([&](int row, int column, float sum) {
          const int i = top + row, j = left + column;
          if (i < j && j < this->fields) terms[slot(i, j)].score = sum;
        });
      }
    }
  }

  // With g the whole gradient of the attention a, s = a (g - the sum of a g).
  FASTCTR_DEVICE void through_softmax(PairTerms* terms, const unsigned short* slots, int64_t b) const {
    constexpr int kAtOnce = 8;
    const int pairs = this->pairs();
    float mean = 0;
#pragma unroll 1
    for (int first = lane_id(); first < pairs; first += kAtOnce * kLanes) {
      Fetched<T> attention[kAtOnce], scales[kAtOnce], direct[kAtOnce];
      const auto fetch = [&](Fetched<T>(&values)[kAtOnce], Input source) {
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) {
          values[k] = fetch_if(first + k * kLanes < pairs, source.sample<T>(b) + first + k * kLanes);
        }
      };
      fetch(attention, call.attention);
      if (call.scale) fetch(scales, call.scale);
      if (call.grad_attention) fetch(direct, call.grad_attention);
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const int p = first + k * kLanes;
        if (p >= pairs) break;
        const float product = terms[slots[p]].score,
                    whole = (call.scale ? scales[k][0] : 1) * product + direct[k][0];
        if (call.grad_scale) call.grad_scale.sample<T>(b)[p] = narrow<T>(attention[k][0] * product);
        terms[slots[p]] = {whole, attention[k][0]};
        mean += attention[k][0] * whole;
      }
    }
    mean = lane_sum(mean);
#pragma unroll 4
    for (int p = lane_id(); p < pairs; p += kLanes) {
      const auto [whole, attention] = terms[slots[p]];
      terms[slots[p]] = {attention * (whole - mean),
                         call.scale ? attention * widen(call.scale.sample<T>(b)[p]) : attention};
    }
  }

  // All the pairs whose j is one of the eight from `left` on.
  FASTCTR_DEVICE void through_band(Layer& layer, float* grad_x, const PairTerms* terms, const T* x,
                                   const float (&grad)[2 * Deep], int left) const {
    const int j = left + 2 * quad_lane(), end = min(left + kSquare, this->fields) - 1;
    typename Base::Band band;
    Base::read_squares(band, x + (left + quad_id()) * kPitch);
    float x_j[2 * Deep][2], grad_j[2 * Deep][2] = {};
#pragma unroll
    for (int e = 0; e < 4 * Deep; ++e)
      x_j[e / 2][e % 2] = widen(x[(j + e % 2) * kPitch + e / 2 * kSquare + quad_id()]);

#pragma unroll 1
    for (int i = 0; i < end; i += 2) {
      const PairTerms* line = terms + band_start(left) + i * kSquare + 2 * quad_lane();
      const Vec<PairTerms, 2> upper = load<2>(line), lower = load<2>(line + kSquare);
      const PairTerms own[4] = {upper[0], upper[1], lower[0], lower[1]};  // [i][j]
      Fragment<T> products[Deep];
      Base::form(products, x, i, band);
#pragma unroll
      for (int e = 0; e < 4 * Deep; ++e) {  // x_i * x_i is no pair, and might overflow
        if (i + e % 2 == left + quad_id()) products[e / 4].at[e % 2][e / 2 % 2] = {};
      }
      Sums grad_v[Deep];
#pragma unroll
      for (int e = 0; e < 8 * Deep; ++e) {
        grad_v[e / 8].halves[e / 4 % 2][e % 4] =
            own[e / 4 % 2 * 2 + e % 2].pooled * grad[e / 8 * 2 + e % 4 / 2];
      }
      through_hidden(layer, grad_v, products, own);

#pragma unroll
      for (int d = 0; d < Deep; ++d) {
        float grad_i[4] = {};  // [i][eight of D]
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int q = 2 * d + e % 4 / 2;
          const float term = grad_v[d].halves[e / 4][e % 4];
          grad_i[e / 2] += term * x_j[q][e % 2];
          grad_j[q][e % 2] += term * widen(x[(i + e / 4) * kPitch + q * kSquare + quad_id()]);
        }
        share_sums<4>(grad_i);
        grad_x[(i + quad_lane() / 2) * kGradPitch + d * kFragment + quad_lane() % 2 * kSquare + quad_id()] +=
            grad_i[0];
      }
    }
    __syncwarp();
#pragma unroll
    for (int e = 0; e < 4 * Deep; ++e)
      grad_x[(j + e % 2) * kGradPitch + e / 2 * kSquare + quad_id()] += grad_j[e / 2][e % 2];
    __syncwarp();
  }

  static FASTCTR_DEVICE void through_hidden(Layer& layer, Sums (&grad_v)[Deep],
                                            const Fragment<T> (&products)[Deep], const PairTerms (&own)[4]) {
    Fragment<T> by_pairs[Deep];
#pragma unroll
    for (int d = 0; d < Deep; ++d) by_pairs[d] = products[d].transposed();
#pragma unroll
    for (int w = 0; w < Wide; ++w) {
      Sums hidden, masked;
#pragma unroll
      for (int e = 0; e < 8; ++e) hidden.halves[e / 4][e % 4] = layer.bias[2 * w + e % 4 / 2];
#pragma unroll
      for (int d = 0; d < Deep; ++d) multiply(hidden, layer.weight[w][d], products[d]);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float unit = hidden.halves[e / 4][e % 4], m = unit <= 0 ? 0 : own[e / 4 * 2 + e % 2].score;
        masked.halves[e / 4][e % 4] = m;
        layer.bias_sums[2 * w + e % 4 / 2] += m;
        layer.projection_sums[2 * w + e % 4 / 2] += m * unit;
      }
      const Fragment<T> by_units = masked.operand<T>(), transposed = by_units.transposed();
#pragma unroll
      for (int d = 0; d < Deep; ++d) {
        multiply(layer.weight_sums[w][d], by_units, by_pairs[d]);
        multiply(grad_v[d], layer.scaled_transpose[d][w], transposed);
      }
    }
  }

  FASTCTR_DEVICE void write_grad_x(const float* grad_x, int64_t b) const {
    constexpr int kAcross = Deep * kFragment / 2;
    const int d = lane_id() % kAcross * 2;
    if (d >= this->dim) return;
#pragma unroll 2
    for (int f = lane_id() / kAcross; f < this->fields; f += kLanes / kAcross) {
      store_global(call.grad_x.sample<T>(b) + f * this->dim + d,
                   narrow<T>(load<2>(grad_x + f * kGradPitch + d)));
    }
  }

  FASTCTR_DEVICE void write_part(const Layer& layer, bool add) const {
    const int dim = this->dim, width = this->width;
    float* part = parts + int64_t{blockIdx.x} * width * (dim + 2);
    const auto put = [&](int at, float sum) { part[at] = add ? part[at] + sum : sum; };
#pragma unroll
    for (int q = 0; q < 2 * Wide; ++q) {
      const int a = q * kSquare + quad_id();
      const float projection = Base::element(call.projection, a, width);
      const float bias_sum = lane_sum<4>(layer.bias_sums[q]),
                  projection_sum = lane_sum<4>(layer.projection_sums[q]);
      if (a >= width) continue;
      if (quad_lane() < 2)
        put(width * (dim + quad_lane()) + a, quad_lane() ? projection_sum : projection * bias_sum);
#pragma unroll
      for (int e = 0; e < 4 * Deep; ++e) {
        const int d = e / 2 * kSquare + 2 * quad_lane() + e % 2;
        if (d < dim)
          put(a * dim + d, projection * layer.weight_sums[q / 2][e / 4].halves[e / 2 % 2][q % 2 * 2 + e % 2]);
      }
    }
  }
};

bool try_in_registers(const PairwiseAttentionBackward& call, Runtime& runtime) {
  return try_warp_samples<SampleBackward>(call, call.grad_x, runtime);
}

}  // namespace fastctr::gpu::attention
