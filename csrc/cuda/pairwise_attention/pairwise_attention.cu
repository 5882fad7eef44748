// AFM's attention pooling; api/pairwise_attention.h has the formula.
//
// forward.cu and backward.cu have the kernels for the usual shapes. Those here serve any shape and policy.
//
// A block is one warp, and takes a sample at a time as patches.h describes. The forward keeps the scores on
// chip and subtracts their maximum. The backward computes the hidden layer again, and each of its blocks
// leaves one partial sum of the parameters' gradients.
#include "api/pairwise_attention.h"

#include "cuda/common/reduce.h"
#include "cuda/pairwise_attention/patches.h"
#include "cuda/pairwise_attention/registers.h"

namespace fastctr {
namespace gpu::attention {

constexpr int64_t kBlocksAMultiprocessor = 32;

template <class Policy>
struct Forward {
  using Math = Policy;
  using Real = typename Math::Real;
  using Index = IndexOf<Math>;
  using Here = Patch<Index>;
  using Quad = Vec<Real, kQuad>;
  static constexpr int kBatch = Sample<Math>::kBatch;
  static constexpr int kThreads = kLanes, kMinBlocks = sizeof(Real) == 8 ? 8 : 16;

  PairwiseAttentionForward call;
  Layout<Math> layout;

  explicit Forward(const PairwiseAttentionForward& call) : call(call), layout(call) {}

  void start(Runtime& runtime) {
    const int64_t blocks =
        layout.workspace.place(std::min(call.batch, kBlocksAMultiprocessor * multiprocessors()), runtime);
    launch(*this, blocks, runtime, layout.workspace.shared_bytes());
  }

  FASTCTR_DEVICE void operator()() const {
    const Sample<Math> sample{call, layout};
    sample.stage_parameters();
    for (int64_t b = blockIdx.x; b < call.batch; b += gridDim.x) {
      sample.stage_x(b);
      __syncwarp();
      sample.each_patch([&](const Here& patch) { score(sample, patch); });
      __syncwarp();
      normalise(sample, b);
      __syncwarp();
      pool(sample, b);
      __syncwarp();
    }
  }

 private:
  FASTCTR_DEVICE void score(const Sample<Math>& sample, const Here& patch) const {
    sample.form_products(patch);
    patch.write_sums(sample.by_pair, layout.wide, [&](Real(&scores)[kHigh], int a) {
      Quad units[kHigh];
      sample.hidden(units, a);
      const Quad projection = sample.quad(sample.projection, a);
#pragma unroll
      for (int r = 0; r < kHigh; ++r) scores[r] += dot(units[r], projection);
    });
  }

  // Writes the softmax of the scores, and leaves it times `scale` in their place.
  FASTCTR_DEVICE void normalise(const Sample<Math>& sample, int64_t b) const {
    Real* scores = sample.by_pair;
    Real top = scores[0], total = 0;
#pragma unroll 4
    for (Index p = lane_id(); p < sample.pairs; p += kLanes) top = fmax(top, scores[p]);
#pragma unroll
    for (int mask = 1; mask < kLanes; mask *= 2) top = fmax(top, exchange(top, mask));
    __syncwarp();
#pragma unroll 2
    for (Index p = lane_id(); p < sample.pairs; p += kLanes) total += scores[p] = exp(scores[p] - top);
    const Real share = 1 / lane_sum(total);
    sample.each_batch([&](Index first) {
      Real scales[kBatch];
      sample.read_pairs(scales, call.scale, b, first, 1);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const Index p = first + k * kLanes;
        if (p >= sample.pairs) continue;
        const Real attention = scores[p] * share;
        sample.write(call.attention, b, p, attention);
        scores[p] = attention * scales[k];
      }
    });
  }

  // out = the sum over i of x_i * (the sum over j of weight[i,j] x_j)
  FASTCTR_DEVICE void pool(const Sample<Math>& sample, int64_t b) const {
#pragma unroll 1
    for (int d = 0; d < layout.deep; d += kFragment) {
      Real out[kQuad] = {}, inner[kHigh][kQuad] = {};
      sample.each_patch([&](const Here& patch) {
        const Quad xj = sample.field(patch.j(), d), weights = patch.read(sample.by_pair);
#pragma unroll
        for (int e = 0; e < kHigh * kQuad; ++e)
          inner[e / kQuad][e % kQuad] += weights[e / kQuad] * xj[e % kQuad];
        if (patch.left + kWide < layout.fields) return;
#pragma unroll
        for (int r = 0; r < kHigh; ++r) {
          const Quad xi = sample.field(patch.i(r), d);
#pragma unroll
          for (int e = 0; e < kQuad; ++e) out[e] += xi[e] * inner[r][e], inner[r][e] = 0;
        }
      });
      share_sums<kWide>(out);
      const int column = d + Here::column() + Here::across() / 2;
      if (Here::across() % 2 == 0 && column < call.dim) sample.write(call.out, b, column, out[0]);
    }
  }
};

template <class Policy>
struct Backward {
  using Math = Policy;
  using Real = typename Math::Real;
  using Operand = typename Math::Operand;
  using Index = IndexOf<Math>;
  using Here = Patch<Index>;
  using Quad = Vec<Real, kQuad>;
  static constexpr int kBatch = Sample<Math>::kBatch;
  static constexpr int kThreads = kLanes, kMinBlocks = Math::kTensorCores ? 12 : 8;
  static constexpr int kPatchesASum = 64;  // then the parameters' sums move on to the block's part

  PairwiseAttentionBackward call;
  Layout<Math> layout;
  int64_t grad_at, grad_x_at, grad_scores_at, grad_hidden_at, sums_at;
  Real* parts = nullptr;  // [blocks, A D + 2 A]: the gradients of the weight, the bias and the projection

  explicit Backward(const PairwiseAttentionBackward& call) : call(call), layout(call) {
    Workspace& workspace = layout.workspace;
    grad_at = workspace.reserve<Real>(layout.deep);
    grad_x_at = workspace.reserve<Real>(call.grad_x ? call.fields * (layout.deep + kPad) : 0);
    grad_scores_at = workspace.reserve<Real>(layout.pairs);
    grad_hidden_at = workspace.reserve<Operand>(int64_t{kLanes} * layout.operand_stride(layout.wide));
    sums_at = workspace.reserve<Real>(for_parameters() ? int64_t{layout.wide} * sums_stride() : 0);
  }

  void start(Runtime& runtime) {
    const int64_t size = for_parameters() ? call.width * (call.dim + 2) : 0;
    const int64_t most = std::min(call.batch, kBlocksAMultiprocessor * multiprocessors());
    const int64_t blocks = layout.workspace.place(affordable(most, size * sizeof(Real)), runtime);
    if (size) parts = runtime.scratch<Real>(blocks * size);
    launch(*this, blocks, runtime, layout.workspace.shared_bytes());
    if (!size) return;
    const ToVectors sink{call.dtype,
                         {call.grad_weight, call.grad_bias, call.grad_projection},
                         {call.width * call.dim, call.width, call.width}};
    sum_parts<Real>({parts, kDType<Real>, blocks, size}, size, sink, runtime);
  }

  FASTCTR_DEVICE void operator()() const {
    const Arrays sample{{call, layout}, *this};
    sample.stage_parameters();
    if (parts) clear(sample.sums, Index{layout.wide} * sums_stride());
    int64_t patches = 0;
    for (int64_t b = blockIdx.x; b < call.batch; b += gridDim.x) {
      sample.stage_x(b);
      sample.stage_vector(sample.grad, call.grad, b, call.dim);
      if (call.grad_x) clear(sample.grad_x, Index{layout.fields} * sample.x_stride);
      __syncwarp();
      sample.each_patch([&](const Here& patch) { project_grad(sample, patch); });
      __syncwarp();
      through_softmax(sample, b);
      __syncwarp();
      if (!call.grad_x && !parts) continue;
      sample.each_patch([&](const Here& patch) {
        if (parts && patches > 0 && patches % kPatchesASum == 0) flush(sample, patches > kPatchesASum);
        ++patches;
        through_hidden(sample, patch);
        if (call.grad_weight) add_to_grad_weight(sample);
        if (call.grad_x) add_to_grad_x(sample, patch);
        __syncwarp();
      });
      if (call.grad_x) write_grad_x(sample, b);
      __syncwarp();
    }
    if (parts) flush(sample, patches > kPatchesASum);
  }

 private:
  // `by_pair` holds attention * scale.
  struct Arrays : Sample<Math> {
    const Backward& kernel;
    const int hidden_stride = this->layout.operand_stride(this->layout.wide);
    Real* const grad = this->template array<Real>(kernel.grad_at);                      // [D]
    Real* const grad_x = this->template array<Real>(kernel.grad_x_at);                  // [F,x_stride]
    Real* const grad_scores = this->template array<Real>(kernel.grad_scores_at);        // [P]
    Operand* const grad_hidden = this->template array<Operand>(kernel.grad_hidden_at);  // [32,hidden_stride]
    // [A,sums_stride]: a unit's gradients of the weight, of the bias and of the projection
    Real* const sums = this->template array<Real>(kernel.sums_at);
  };

  FASTCTR_HOST_DEVICE int sums_stride() const { return layout.deep + kPad; }
  bool for_parameters() const { return call.grad_weight || call.grad_bias || call.grad_projection; }

  static FASTCTR_DEVICE void clear(Real* array, Index size) {
#pragma unroll 1
    for (Index at = lane_id() * kQuad; at < size; at += kLanes * kQuad) store(array + at, Quad{});
  }

  // grad_scores[p] = grad . (x_i * x_j), for now
  FASTCTR_DEVICE void project_grad(const Arrays& sample, const Here& patch) const {
    patch.write_sums(sample.grad_scores, layout.deep, [&](Real(&sums)[kHigh], int d) {
      Quad weighted = sample.field(patch.j(), d);
      const Quad grad = sample.quad(sample.grad, d);
#pragma unroll
      for (int e = 0; e < kQuad; ++e) weighted[e] *= grad[e];
#pragma unroll
      for (int r = 0; r < kHigh; ++r) sums[r] += dot(sample.field(patch.i(r), d), weighted);
    });
  }

  // With g the whole gradient of the attention a, grad_scores = a (g - the sum of a g).
  FASTCTR_DEVICE void through_softmax(const Arrays& sample, int64_t b) const {
    Real mean = 0;
    sample.each_batch([&](Index first) {
      Real attention[kBatch], scales[kBatch], direct[kBatch], sum = 0;
      sample.read_pairs(attention, call.attention, b, first);
      sample.read_pairs(scales, call.scale, b, first, 1);
      sample.read_pairs(direct, call.grad_attention, b, first);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const Index p = first + k * kLanes;
        if (p >= sample.pairs) continue;
        const Real product = sample.grad_scores[p], whole = scales[k] * product + direct[k];
        if (call.grad_scale) sample.write(call.grad_scale, b, p, attention[k] * product);
        sample.by_pair[p] = attention[k];
        sample.grad_scores[p] = whole;
        sum += attention[k] * whole;
      }
      mean += sum;
    });
    mean = lane_sum(mean);
    sample.each_batch([&](Index first) {
      Real scales[kBatch];
      sample.read_pairs(scales, call.scale, b, first, 1);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const Index p = first + k * kLanes;
        if (p >= sample.pairs) continue;
        const Real attention = sample.by_pair[p];
        sample.grad_scores[p] = attention * (sample.grad_scores[p] - mean);
        sample.by_pair[p] = attention * scales[k];
      }
    });
  }

  // grad_hidden = grad_score * projection where a unit is on, and the patch's share of the vectors'
  // gradients.
  FASTCTR_DEVICE void through_hidden(const Arrays& sample, const Here& patch) const {
    sample.form_products(patch);
    const Quad grad_scores = patch.read(sample.grad_scores);
#pragma unroll 1
    for (int a = 0; a < layout.wide; a += kFragment) {
      Quad units[kHigh];
      sample.hidden(units, a);
      const Quad projection = sample.quad(sample.projection, a);
      Real sums[2 * kQuad] = {};  // for each unit, the bias's and the projection's
#pragma unroll
      for (int r = 0; r < kHigh; ++r) {
        Vec<Operand, kQuad> row;
#pragma unroll
        for (int e = 0; e < kQuad; ++e) {
          const Real grad = units[r][e] <= 0 ? 0 : grad_scores[r] * projection[e];
          row[e] = Math::operand(grad);
          sums[2 * e] += grad;
          sums[2 * e + 1] += grad_scores[r] * units[r][e];
        }
        store(sample.grad_hidden + Index{Here::row(r)} * sample.hidden_stride + a + Here::column(), row);
      }
      if (!call.grad_bias && !call.grad_projection) continue;
      share_sums<kWide>(sums);
      const Index unit = a + Here::column() + Here::across() / 2;
      sample.sums[unit * sums_stride() + layout.deep + Here::across() % 2] += sums[0];
    }
  }

  // grad_weight += grad_hidden^T products
  FASTCTR_DEVICE void add_to_grad_weight(const Arrays& sample) const {
    using Transposed = Side<Math, Depth::outer>;
    __syncwarp();
#pragma unroll 1
    for (int a = 0; a < layout.wide; a += kFragment) {
#pragma unroll 1
      for (int d = 0; d < layout.deep; d += kFragment) {
        Real* target = sample.sums + Index{a} * sums_stride() + d;
        typename Math::Sum sum[1];
        Math::read_sum(sum[0], target, sums_stride());
        accumulate<Math>(sum, Transposed{sample.grad_hidden + a, sample.hidden_stride},
                         Transposed{sample.products + d, sample.stride}, kLanes);
        Math::write(target, sums_stride(), sum[0]);
      }
    }
  }

  // A pair's product has the gradient grad_hidden weight + attention scale grad. That goes to x_i times x_j,
  // and to x_j times x_i.
  FASTCTR_DEVICE void add_to_grad_x(const Arrays& sample, const Here& patch) const {
    const Quad weights = patch.read(sample.by_pair);
#pragma unroll 1
    for (int d = 0; d < layout.deep; d += kFragment) {
      sample.template multiply<Depth::outer>({sample.grad_hidden, sample.hidden_stride},
                                             {sample.weight + d, sample.stride}, layout.wide);
      const Quad grad = sample.quad(sample.grad, d), xj = sample.field(patch.j(), d);
      Real for_i[kHigh * kQuad];
      Quad for_j{};
#pragma unroll
      for (int r = 0; r < kHigh; ++r) {
        const Quad through = sample.from_piece(r), xi = sample.field(patch.i(r), d);
#pragma unroll
        for (int e = 0; e < kQuad; ++e) {
          const Real grad_product = through[e] + weights[r] * grad[e];
          for_i[r * kQuad + e] = grad_product * xj[e];
          for_j[e] += grad_product * xi[e];
        }
      }
      share_sums<kWide>(for_i);
      Real* columns = sample.grad_x + d + Here::column();
      if (patch.has_j()) add_to(columns + patch.j() * sample.x_stride, for_j);
      __syncwarp();  // a field can be both an i and a j of the patch
      if (const Index i = patch.top + Here::across() / 2; i < layout.fields)
        add_to(columns + i * sample.x_stride + Here::across() % 2 * 2, Vec<Real, 2>{{for_i[0], for_i[1]}});
    }
  }

  template <int N>
  static FASTCTR_DEVICE void add_to(Real* target, const Vec<Real, N>& more) {
    auto sum = load<N>(target);
#pragma unroll
    for (int e = 0; e < N; ++e) sum[e] += more[e];
    store(target, sum);
  }

  FASTCTR_DEVICE void write_grad_x(const Arrays& sample, int64_t b) const {
    const Index dim = static_cast<Index>(call.dim);
#pragma unroll 1
    for (int d = lane_id() % kFragment; d < dim; d += kFragment) {
#pragma unroll 4
      for (Index f = lane_id() / kFragment; f < layout.fields; f += kLanes / kFragment)
        sample.write(call.grad_x, b, f * dim + d, sample.grad_x[f * sample.x_stride + d]);
    }
  }

  // Moves the sums to the block's part, or adds them to it.
  FASTCTR_DEVICE void flush(const Arrays& sample, bool add) const {
    const Index dim = static_cast<Index>(call.dim), width = static_cast<Index>(call.width);
    Real* part = parts + blockIdx.x * call.width * (call.dim + 2);
#pragma unroll 1
    for (Index at = lane_id(); at < width * (dim + 2); at += kLanes) {
      const Index past = at - width * dim;  // the weight's gradient
      const Index a = past < 0 ? at / dim : past < width ? past : past - width;
      Real& sum = sample.sums[a * sums_stride() + (past < 0 ? at - a * dim : layout.deep + (past >= width))];
      part[at] = add ? part[at] + sum : sum;
      sum = 0;
    }
    __syncwarp();
  }
};

// The tensor cores take a shape only if its workspace fits in shared memory.
template <template <class> class Kernel, class Call>
void start(const Call& call, Runtime& runtime) {
  if (try_in_registers(call, runtime)) return;
  with_math(call.dtype, runtime, [&]<class Math>(Math) {
    Kernel<Math> kernel(call);
    if (!Math::kTensorCores || kernel.layout.workspace.fits()) return kernel.start(runtime);
    Kernel<Fma<float>>(call).start(runtime);
  });
}

}  // namespace gpu::attention

template <>
void run(const PairwiseAttentionForward& call, Runtime& runtime) {
  gpu::attention::start<gpu::attention::Forward>(call, runtime);
}

template <>
void run(const PairwiseAttentionBackward& call, Runtime& runtime) {
  gpu::attention::start<gpu::attention::Backward>(call, runtime);
}

}  // namespace fastctr
