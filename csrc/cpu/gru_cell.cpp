// A GRU's step with its matrix products; api/gru_cell.h has the formula. With g the result's gradient:
//
//   d_n = g (1 - z) (1 - n^2)        d_z = g (h - n) z (1 - z)        d_r = d_n h_n r (1 - r)
//   of_x = [d_r; d_z; d_n]           grad_x = weight_x^T of_x          grad_weight_x = of_x x^T
//   of_h = [d_r; d_z; d_n r]         grad_h = weight_h^T of_h + g z    grad_weight_h = of_h h^T
//
// Threads split the batch, and the gates exist for one block at a time. The lanes lie along N, and in scratch
// each row and each gate is filled up to whole vectors with zeros.
#include "api/gru_cell.h"

#include <tuple>

#include "cpu/common/exp.h"
#include "cpu/common/first_lanes.h"
#include "cpu/common/gemm.h"
#include "cpu/common/partials.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::gru;

constexpr int kGates = 3;

template <class T, int N>
FASTCTR_INLINE void sigmoid(Vec<T> (&x)[N]) {
  Vec<T> power[N];
  unroll<N>([&](int i) FASTCTR_LAMBDA { power[i] = x[i] < 0 ? x[i] : -x[i]; });
  exp_nonpositive(power);
  unroll<N>([&](int i)
                FASTCTR_LAMBDA { x[i] = (x[i] < 0 ? power[i] : splat<kLanes<T>>(T{1})) / (1 + power[i]); });
}

// Near zero, where 1 - e^(-2|x|) would cancel, it takes the series.
template <int N>
FASTCTR_INLINE void tanh(Vec<float> (&x)[N]) {
  Vec<float> power[N];
  unroll<N>([&](int i) FASTCTR_LAMBDA { power[i] = x[i] < 0 ? 2 * x[i] : -2 * x[i]; });
  exp_nonpositive(power);
  unroll<N>([&](int i) FASTCTR_LAMBDA {
    const Vec<float> s = x[i] * x[i], size = (1 - power[i]) / (1 + power[i]);
    const Vec<float> series =
        x[i] + x[i] * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
    x[i] = s < 0.09f ? series : x[i] < 0 ? -size : size;
  });
}

template <int N>
FASTCTR_INLINE void tanh(Vec<double> (&x)[N]) {
  for (Vec<double>& v : x) {
    for (int i = 0; i < kLanes<double>; ++i) v[i] = std::tanh(v[i]);
  }
}

template <class T>
struct Plan {
  int64_t width, wide, ld;  // N, N in whole vectors, and the row length of all three gates
  Blocks blocks;

  Plan(const GruCell& call, int64_t samples)
      : width(call.width),
        wide(round_up(width, kLanes<T>)),
        ld(padded_ld<T>(kGates * wide)),
        blocks{call.dtype, call.batch, std::min(call.batch, samples), 1, width} {}

  int64_t work() const { return blocks.batch * 2 * kGates * width * width; }

  // The transpose of a weight, [N,ld], and then its bias as one more row.
  const T* transposed_with_bias(const void* weight, const void* bias, Runtime& runtime) const {
    T* packed = runtime.scratch<T>((width + 1) * ld);
    std::fill_n(packed, (width + 1) * ld, T{});
    transpose_stack({packed, ld}, {static_cast<const T*>(weight), width}, width, width,
                    {kGates, wide, width * width});
    copy({packed + width * ld, wide}, {static_cast<const T*>(bias), width}, kGates, width);
    return packed;
  }

  // A weight as [3 wide,wide].
  const T* padded(const void* weight, Runtime& runtime) const {
    if (width == wide) return static_cast<const T*>(weight);
    T* packed = runtime.scratch<T>(kGates * wide * wide);
    std::fill_n(packed, kGates * wide * wide, T{});
    copy_stack({packed, wide}, {static_cast<const T*>(weight), width}, width, width,
               {kGates, wide * wide, width * width});
    return packed;
  }

  // fn(column, lanes) for each vector of a tensor's row.
  template <class Fn>
  FASTCTR_INLINE void for_columns(const Fn& fn) const {
    int64_t c = 0;
    for (; c + kLanes<T> <= width; c += kLanes<T>) fn(c, FirstLanes<T>(kLanes<T>));
    if (c < width) fn(c, FirstLanes<T>(width - c));
  }
};

// The gates of `Count` samples from b on, given both products with no bias.
template <int Count, class T>
void apply_gates(const GruCellForward call, const Plan<T> plan, int64_t b, const T* of_x, const T* of_h,
                 const T* bias_x, const T* bias_h) {
  plan.for_columns([&](int64_t c, FirstLanes<T> lanes) FASTCTR_LAMBDA {
    const auto term = [&](const T* product, const T* bias, int i, int gate) FASTCTR_LAMBDA {
      return load(product + i * plan.ld + gate * plan.wide + c) + load(bias + gate * plan.wide + c);
    };
    Vec<T> r[Count], z[Count], n[Count];
    unroll<Count>([&](int i) FASTCTR_LAMBDA { r[i] = term(of_x, bias_x, i, 0) + term(of_h, bias_h, i, 0); });
    sigmoid<T>(r);
    unroll<Count>([&](int i) FASTCTR_LAMBDA { z[i] = term(of_x, bias_x, i, 1) + term(of_h, bias_h, i, 1); });
    sigmoid<T>(z);
    unroll<Count>([&](int i)
                      FASTCTR_LAMBDA { n[i] = term(of_x, bias_x, i, 2) + r[i] * term(of_h, bias_h, i, 2); });
    tanh(n);
    unroll<Count>([&](int i) FASTCTR_LAMBDA {
      const Vec<T> h = lanes.load(call.h.sample<T>(b + i) + c);
      lanes.store(call.out.sample<T>(b + i) + c, n[i] + z[i] * (h - n[i]));
      if (!call.saved[0]) return;
      const Vec<T> kept[] = {r[i], z[i], n[i], term(of_h, bias_h, i, 2)};
      unroll<4>([&](int k) FASTCTR_LAMBDA { lanes.store(call.saved[k].sample<T>(b + i) + c, kept[k]); });
    });
  });
}

template <class T>
void forward(const GruCellForward& call, Runtime& runtime) {
  constexpr int kAtOnce = std::is_same_v<T, float> ? kExponentials : 1;
  const Plan<T> plan(call, kForwardSamples);
  const int64_t width = plan.width, ld = plan.ld;
  const T* weight_x = plan.transposed_with_bias(call.weight_x, call.bias_x, runtime);
  const T* weight_h = plan.transposed_with_bias(call.weight_h, call.bias_h, runtime);
  const Workers workers(runtime, plan.blocks.count(), plan.work());
  const auto of_xs = workers.scratch<T>(plan.blocks.most * ld),
             of_hs = workers.scratch<T>(plan.blocks.most * ld);
  workers.split([&](Range blocks, int64_t worker) {
    T *of_x = of_xs[worker], *of_h = of_hs[worker];
    Lookahead ahead;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = plan.blocks.block(block);
      ahead.start(plan.blocks.block(block + 1));
      for (Input written : {call.out, call.saved[0], call.saved[1], call.saved[2], call.saved[3]})
        ahead.add_samples(written, call.dtype, width, batch);
      for (Input read : {call.x, call.h}) ahead.add(read, call.dtype, width);
      for (auto [product, factor, weight] : {std::tuple{of_x, call.x, weight_x}, {of_h, call.h, weight_h}}) {
        gemm<T>(batch.size(), kGates * plan.wide, width,
                {factor.template sample<T>(batch.begin), factor.stride}, weight, ld, product, ld,
                {.ahead = &ahead});
      }
      const auto apply = [&]<int Count>(int64_t i) {
        apply_gates<Count>(call, plan, batch.begin + i, of_x + i * ld, of_h + i * ld, weight_x + width * ld,
                           weight_h + width * ld);
      };
      int64_t i = 0;
      for (; i + kAtOnce <= batch.size(); i += kAtOnce) apply.template operator()<kAtOnce>(i);
      for (; i < batch.size(); ++i) apply.template operator()<1>(i);
    }
  });
}

// Leaves sample b's of_x and of_h, and g z in grad_h.
template <class T>
void through_gates(const GruCellBackward call, const Plan<T> plan, int64_t b, T* of_x, T* of_h) {
  plan.for_columns([&](int64_t c, FirstLanes<T> lanes) FASTCTR_LAMBDA {
    const auto read = [&](Input tensor) FASTCTR_LAMBDA { return lanes.load(tensor.sample<T>(b) + c); };
    const Vec<T> g = read(call.grad), r = read(call.saved[0]), z = read(call.saved[1]),
                 n = read(call.saved[2]);
    const Vec<T> d_n = g * (1 - z) * (1 - n * n), d_z = g * (read(call.h) - n) * z * (1 - z);
    const Vec<T> d_r = d_n * read(call.saved[3]) * r * (1 - r);
    for (T* gates : {of_x, of_h}) {
      store(gates + c, d_r);
      store(gates + plan.wide + c, d_z);
    }
    store(of_x + 2 * plan.wide + c, d_n);
    store(of_h + 2 * plan.wide + c, d_n * r);
    lanes.store(call.grad_h.sample<T>(b) + c, g * z);
  });
}

// The backward of the product with x, or of that with h.
template <class T>
struct Side {
  StagedInput<T> factor;
  const T* weight;
  Output grad;
  bool adds;
  Arrays<T> gates;
  Partials<T> sums;  // of the weight's gradient, [3 wide,wide], and then of the bias's
  Arrays<T> bias_sums;

  static Partials<T> partials(const Plan<T>& plan, Runtime& runtime) {
    return {runtime, kGates * plan.wide * (plan.wide + 1), plan.blocks.count(), Budget::whole_parts,
            kLeastBlocks};
  }

  void take_block(const Plan<T>& plan, const typename Partials<T>::Step& step, int64_t worker,
                  Lookahead& ahead) const {
    const Range batch = plan.blocks.block(step.block);
    const int64_t length = kGates * plan.wide;
    const View<const T> rows = factor.read(batch, worker);
    T *of_weight = sums[step.part], *of_bias = of_weight + length * plan.wide;
    if (!step.add) std::fill_n(of_weight, length * (plan.wide + 1), T{});
    gemm<T>(batch.size(), plan.width, length, {gates[worker], plan.ld}, weight, plan.wide,
            grad.sample<T>(batch.begin), grad.stride, {.add = adds, .ahead = &ahead});
    gemm<T>(length, plan.width, batch.size(), transposed<T>(gates[worker], plan.ld), rows.data, rows.stride,
            of_weight, plan.wide, {.add = true, .ahead = &ahead});
    sum_rows({bias_sums[worker], 0}, {gates[worker], plan.ld}, batch.size(), length);
    add_to(of_bias, bias_sums[worker], length);
  }

  void write(const Plan<T>& plan, void* grad_weight, void* grad_bias) const {
    const int64_t width = plan.width, wide = plan.wide;
    const T* total = sums.total();
    copy_stack({static_cast<T*>(grad_weight), width}, {total, wide}, width, width,
               {kGates, width * width, wide * wide});
    copy({static_cast<T*>(grad_bias), width}, {total + kGates * wide * wide, wide}, kGates, width);
  }
};

template <class T>
void backward(const GruCellBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, kBackwardSamples);
  const Partials<T> x_sums = Side<T>::partials(plan, runtime), h_sums = Side<T>::partials(plan, runtime);
  const Workers workers(runtime, x_sums.parts(), 2 * plan.work());
  const auto side = [&](Input factor, const void* weight, Output grad, bool adds, const Partials<T>& sums) {
    return Side<T>{{workers, factor, plan.blocks},
                   plan.padded(weight, runtime),
                   grad,
                   adds,
                   workers.scratch<T>(plan.blocks.most * plan.ld),
                   sums,
                   workers.scratch<T>(plan.ld)};
  };
  const Side<T> of_x = side(call.x, call.weight_x, call.grad_x, /*adds=*/false, x_sums);
  const Side<T> of_h = side(call.h, call.weight_h, call.grad_h, /*adds=*/true, h_sums);
  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    Lookahead ahead;
    x_sums.for_blocks(hand, [&](const auto& step) {
      const Range batch = plan.blocks.block(step.block);
      for (int64_t i = 0; i < batch.size(); ++i) {
        through_gates(call, plan, batch.begin + i, of_x.gates[worker] + i * plan.ld,
                      of_h.gates[worker] + i * plan.ld);
      }
      ahead.start(plan.blocks.block(step.next));
      ahead.add_samples(call.x, call.dtype, call.width, batch);
      for (Input read : {call.grad, call.h, call.saved[0], call.saved[1], call.saved[2], call.saved[3]})
        ahead.add(read, call.dtype, call.width);
      ahead.add(call.grad_h, call.dtype, call.width);
      of_h.take_block(plan, step, worker, ahead);
      of_x.take_block(plan, step, worker, ahead);
    });
  });
  of_x.write(plan, call.grad_weight_x, call.grad_bias_x);
  of_h.write(plan, call.grad_weight_h, call.grad_bias_h);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(GruCellForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(GruCellBackward, backward<Real<S>>)
