// With t[i,j] = W_p x_j for i < j, and W_p^T x_j for i > j, where p is the pair of i and j:
//
//   out[p] = x_i . t[i,j]      grad_x_i = the sum over j of grad[p] t[i,j]      grad_W_p = grad[p] x_i x_j^T
//
// resident.cu has the kernels for a full weight and the usual shapes. Those here serve any call.
//
// Every product has the samples along one side, and D in tiles of sixteen. A lane owns a sample wherever one
// is scaled or summed. A diagonal or scalar W_p takes the same steps with no matrix product.
#include "api/pairwise_bilinear.h"

#include "cuda/common/policy.h"
#include "cuda/common/reduce.h"
#include "cuda/common/rows.h"
#include "cuda/common/triangle.h"
#include "cuda/pairwise_bilinear/resident.h"

namespace fastctr {
namespace gpu {

// What the kernels share. A warp owns one field i, so a block has a group of four.
template <class Policy>
struct Bilinear : PairwiseBilinear {
  using Math = Policy;
  static constexpr int kGroup = 4, kThreads = kGroup * kLanes;

  FASTCTR_HOST_DEVICE int groups() const { return static_cast<int>(ceil_div(fields, kGroup)); }
  FASTCTR_HOST_DEVICE int tiles() const { return static_cast<int>(ceil_div(dim, kFragment)); }
  // The tiles of W_p in one row of tiles that are not zero.
  FASTCTR_HOST_DEVICE int tiles_across() const { return kernel == full ? tiles() : 1; }
  FASTCTR_HOST_DEVICE int64_t weight_size() const {
    return kernel == full ? dim * dim : kernel == diagonal ? dim : 1;
  }

  FASTCTR_DEVICE DType storage() const { return dtype_under<Math>(dtype); }
  FASTCTR_DEVICE Span tile(int index) const { return tile_of(dim, kFragment, index); }
  FASTCTR_DEVICE int64_t pair(int i, int j) const {
    return Triangle{fields, 1}.origin(min(i, j)) + max(i, j);
  }
  // x as a [B,D] matrix for each field.
  FASTCTR_DEVICE Matrices by_field() const { return {x.data, storage(), dim, x.stride}; }
};

// The forward, and grad_x. A block takes some samples and a group of fields i, and streams each x_j past
// them. For grad_x it also owns one tile of D, so every sum ends in the lane where it began.
template <class Math, bool Backward>
struct BilinearSweep : Bilinear<Math> {
  using Base = Bilinear<Math>;
  using Real = typename Math::Real;
  using Base::fields, Base::kernel, Base::kGroup;
  static constexpr int kRounds = Math::kTensorCores ? 2 : 1, kSamples = kRounds * kLanes;
  static constexpr int kMinBlocks = 3;
  static constexpr int kRun = 8;  // results that are gathered for each sample before they are written

  struct Stage {
    Panel<Math, Depth::inner, kSamples, kFragment> x;
    union {
      Panel<Math, Depth::inner, kFragment, kFragment> plain;
      Panel<Math, Depth::outer, kFragment, kFragment> transposed;
    } weights[kGroup];
  };
  struct Shared {
    Stage stages[kStagesOf<Math>];
    Strip<Real> strips[kGroup];
    Real results[kGroup][Backward ? 1 : kSamples][kRun + 1];
  };

  // Tile m of t[i,j] takes its share from tile n of x_j.
  struct Step {
    int j, m, n;
  };

  Input grad;  // backward only
  Output out;  // [B,P] or grad_x

  static int64_t blocks(const Base& call) {
    return ceil_div(call.batch, kSamples) * call.groups() * (Backward ? call.tiles() : 1);
  }

  FASTCTR_DEVICE void operator()() const {
    Shared& memory = shared<Shared>();
    Strip<Real>& strip = memory.strips[warp_id()];
    // The first groups have the most pairs in the forward, and start first.
    const unsigned sample_tiles = ceil_div(this->batch, kSamples), rest = blockIdx.x / sample_tiles;
    const Span samples = tile_of(this->batch, kSamples, blockIdx.x % sample_tiles);
    const int first_field = rest % this->groups() * kGroup, i = first_field + warp_id();
    const auto paired = [&](int j) { return Backward ? i != j && i < fields : i < j; };

    Step loading{Backward ? 0 : first_field + 1, Backward ? int(rest / this->groups()) : 0, 0},
        step = loading;
    const int steps = (fields - step.j) * (Backward ? 1 : this->tiles()) * this->tiles_across();
    WarpTile<Math, kSamples, kFragment, /*Rounded=*/false> product;
    Row<Real> own[kRounds];      // a tile of x_i, or of its gradient
    Real scalars[kRounds] = {};  // out[p] so far, or grad[p]

    const auto use_row = [&](int round, Row<Real>& t) {
      if constexpr (Backward) {
#pragma unroll
        for (int e = 0; e < kFragment; ++e) own[round][e] += scalars[round] * t[e];
      } else {
        t.keep(this->tile(step.m).count);
        scalars[round] += own[round].dot(t);
      }
    };
    const auto use = [&](Stage& stage) {
      if (step.n == 0) read_own(own, scalars, samples, i, step);
      auto& weight = stage.weights[warp_id()];
      if (kernel == Base::full) {
        const int depth = this->tile(step.n).count;
        if (!Backward || i < step.j) {
          product.multiply(stage.x, 0, weight.plain, 0, samples.count, kFragment, depth);
        } else {
          product.multiply(stage.x, 0, weight.transposed, 0, samples.count, kFragment, depth);
        }
        if (step.n + 1 < this->tiles()) return;
        product.template drain<true>(strip, [&](int row, int) {
          Row<Real> t;
          t.read(strip.at[lane_id()]);
          use_row(row / kLanes, t);
        });
        product = {};
      } else {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          Row<Real> t = scale(stage.x.line(round * kLanes + lane_id()), weight.plain.line(0));
          use_row(round, t);
        }
      }
      if constexpr (!Backward) record(memory.results[warp_id()], scalars, samples, i, step);
    };
    pipeline<Team<kGroup>, kStagesOf<Math>>(
        steps,
        [&](int, int stage) {
          const Span depth = this->tile(kernel == Base::full ? loading.n : loading.m);
          fetch<Team<kGroup>>(memory.stages[stage].x, this->by_field(), loading.j, samples, depth);
          if (paired(loading.j)) fetch_weight(memory.stages[stage], i, loading, depth);
          advance(loading);
        },
        [](int) {},
        [&](int, int stage) {
          if (paired(step.j)) use(memory.stages[stage]);
          advance(step);
        });

    if constexpr (Backward) {
      if (i >= fields) return;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        own[round].template write<Fma<Real>>(strip.at[lane_id()]);
        __syncwarp();
        write(OutputMatrices{out.data, this->storage(), this->dim, out.stride}, i,
              {samples.first + round * kLanes, at_most(kLanes, samples.count - round * kLanes)},
              this->tile(step.m), strip, /*add=*/false);
        __syncwarp();
      }
    }
  }

 private:
  FASTCTR_DEVICE void advance(Step& step) const {
    if (++step.n < this->tiles_across()) return;
    step.n = 0;
    if constexpr (!Backward) {
      if (++step.m < this->tiles()) return;
      step.m = 0;
    }
    ++step.j;
  }

  // A diagonal or a scalar is fetched as a matrix of one row.
  FASTCTR_DEVICE void fetch_weight(Stage& stage, int i, Step step, Span depth) const {
    const bool full = kernel == Base::full;
    const Matrices weights{this->weight, this->storage(), this->weight_size(), this->dim};
    const Span rows = full ? this->tile(step.m) : Span{0, 1};
    auto& panels = stage.weights[warp_id()];
    if (Backward && full && i > step.j) {
      fetch<Team<1>>(panels.transposed, weights, this->pair(i, step.j), rows, depth);
    } else {
      fetch<Team<1>>(panels.plain, weights, this->pair(i, step.j), rows,
                     kernel == Base::scalar ? rows : depth);
    }
  }

  // What a lane takes straight from global memory: x_i in the forward, where it has changed, and else
  // grad[p].
  FASTCTR_DEVICE void read_own(Row<Real> (&own)[kRounds], Real (&scalars)[kRounds], Span samples, int i,
                               Step step) const {
    if (!Backward && this->tiles() == 1 && step.j > i + 1) return;
    with_storage<Real>(this->storage(), [&]<class T>(Tag<T>) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int64_t b = samples.first + min(round * kLanes + lane_id(), samples.count - 1);
        if constexpr (Backward) {
          scalars[round] = widen(grad.sample<T>(b)[this->pair(i, step.j)]);
        } else {
          const Span columns = this->tile(step.m);
          own[round].read(this->x.template sample<T>(b) + i * this->dim + columns.first, columns.count);
        }
      }
    });
  }

  template <class Operand>
  FASTCTR_DEVICE Row<Real> scale(const Operand* x, const Operand* weight) const {
    Row<Real> t, diagonal;
    t.read(x);
    diagonal.read(weight);
    const Real scalar = widen(*weight);
#pragma unroll
    for (int e = 0; e < kFragment; ++e) t[e] *= kernel == Base::scalar ? scalar : diagonal[e];
    return t;
  }

  // Moves each block of 256 terms to `results`, and each whole run from there to `out`.
  FASTCTR_DEVICE void record(Real (*results)[kRun + 1], Real (&sums)[kRounds], Span samples, int i,
                             Step step) const {
    const bool done = step.m + 1 == this->tiles();
    if (!done && (step.m + 1) % kFragment) return;
    const int slot = unsigned(step.j - i - 1) % kRun;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Real& result = results[round * kLanes + lane_id()][slot];
      result = step.m < kFragment ? sums[round] : result + sums[round];
      sums[round] = 0;
    }
    if (!done || (slot + 1 < kRun && step.j + 1 < fields)) return;
    __syncwarp();
    const int mine = lane_id() % kRun, count = mine <= slot ? samples.count : 0;
    const int64_t p = this->pair(i, step.j - slot) + mine;
#pragma unroll 2
    for (int s = lane_id() / kRun; s < count; s += kLanes / kRun)
      write_as(out.data, this->storage(), (samples.first + s) * out.stride + p, results[s][mine]);
  }
};

// grad_W. A block takes a group of fields i against a group of fields j, one tile of their W_p and one part
// of the batch, 32 samples a step. A warp forms grad[p] x_i for each of its four pairs, in the place of x_i.
template <class Math>
struct BilinearWeights : Bilinear<Math> {
  using Base = Bilinear<Math>;
  using Real = typename Math::Real;
  using Base::dim, Base::fields, Base::kernel, Base::kGroup;
  static constexpr int kMinBlocks = Math::kTensorCores ? 4 : 2;

  struct Stage {
    Panel<Math, Depth::outer, kFragment, kLanes> left[kGroup], right[kGroup];  // [sample][column]
  };
  union Shared {
    Stage stages[kStagesOf<Math>];
    Strip<Real> strips[kGroup];
  };

  Input grad;
  int64_t split;  // the samples in a part
  // [parts,P,weight_size]. Scalars have a part for each tile of D as well.
  void* sums;
  DType sums_dtype;
  int64_t sums_stride;

  // Of one part.
  static int64_t blocks(const Base& call) {
    return int64_t{call.groups()} * (call.groups() + 1) / 2 * call.tiles() * call.tiles_across();
  }

  FASTCTR_DEVICE void operator()() const {
    Shared& memory = shared<Shared>();
    const int groups = this->groups(), warp = warp_id();
    unsigned rest = blockIdx.x;
    const auto digit = [&](unsigned base) {
      const int value = rest % base;
      rest /= base;
      return value;
    };
    const int n = digit(this->tiles_across()), m = digit(this->tiles());
    int down = 0, across = digit(groups * (groups + 1u) / 2);
    while (across >= groups) across -= groups - ++down;
    const int i = down * kGroup + warp, first_j = across * kGroup;
    const Span rows = this->tile(m), columns = kernel == Base::full ? this->tile(n) : rows;
    const int64_t front = rest * split, count = min(split, this->batch - front),
                  first_pair = this->pair(i, i) - i + first_j;
    const auto paired = [&](int k) { return i < first_j + k && first_j + k < fields; };

    WarpTile<Math, kFragment, kFragment, /*Rounded=*/false> products[kGroup];
    Real recent[kGroup] = {}, earlier[kGroup] = {};  // of a diagonal: a column, over every other sample
    pipeline<Team<kGroup>, kStagesOf<Math>>(
        static_cast<int>(ceil_div(count, kLanes)),
        [&](int step, int stage) {
          const Span samples{front + int64_t{step} * kLanes, tile_of(count, kLanes, step).count};
#pragma unroll 1
          for (int side = 0; side < 2; ++side) {
            const int field = side ? first_j + warp : i;
            auto& panel = (side ? memory.stages[stage].right : memory.stages[stage].left)[warp];
            if (field < fields)
              fetch<Team<1>>(panel, this->by_field(), field, side ? columns : rows, samples);
          }
        },
        [](int) {},
        [&](int step, int stage) {
          const int depth = tile_of(count, kLanes, step).count;
          const int64_t b = front + int64_t{step} * kLanes + lane_id();
          Real scales[kGroup] = {};
#pragma unroll
          for (int k = 0; k < kGroup; ++k) {
            if (paired(k) && lane_id() < depth)
              scales[k] = read_as<Real>(grad.data, this->storage(), b * grad.stride + first_pair + k);
          }
          auto& left = memory.stages[stage].left[warp];
          auto& right = memory.stages[stage].right;
          if (kernel == Base::full) {
            Row<Real> x;
            x.read(left.line(lane_id()));
#pragma unroll
            for (int k = 0; k < kGroup; ++k) {
              if (!paired(k)) continue;
              x.template write<Math>(left.line(lane_id()), scales[k]);
              __syncwarp();
              products[k].multiply(left, 0, right[k], 0, kFragment, kFragment, depth);
              __syncwarp();
            }
            return;
          }
          const int column = lane_id() % kFragment;
#pragma unroll 2
          for (int s = lane_id() / kFragment; s < kLanes; s += 2) {
            const Real x = widen(left.line(s)[column]);
#pragma unroll
            for (int k = 0; k < kGroup; ++k) {
              const Real scale = __shfl_sync(kAllLanes, scales[k], s);
              if (s < depth) recent[k] += scale * x * widen(right[k].line(s)[column]);
            }
          }
          if (step % kFragment) return;  // blocks of 256 terms
#pragma unroll
          for (int k = 0; k < kGroup; ++k) {
            earlier[k] += recent[k];
            recent[k] = 0;
          }
        });

    Strip<Real>& strip = memory.strips[warp];
    const int64_t part = kernel == Base::scalar ? int64_t{rest} * this->tiles() + m : rest;
#pragma unroll 1
    for (int k = 0; k < kGroup; ++k) {
      if (!paired(k)) continue;
      auto product = products[0];
      Real sum = 0;
#pragma unroll
      for (int other = 0; other < kGroup; ++other) {  // registers need constant indices
        if (other == k) product = products[other], sum = earlier[other] + recent[other];
      }
      const int64_t offset = part * sums_stride + (first_pair + k) * this->weight_size();
      if (kernel == Base::full) {
        product.drain(strip, [&](int, int) {
          write(OutputMatrices{sums, sums_dtype, 1, dim}, offset, rows, columns, strip, /*add=*/false);
        });
      } else {
        sum = lane_id() % kFragment < rows.count ? sum : 0;
        sum = kernel == Base::scalar ? lane_sum(sum) : sum + exchange(sum, kFragment);
        const Span owned = kernel == Base::scalar ? Span{0, 1} : rows;
        if (lane_id() < owned.count) write_as(sums, sums_dtype, offset + owned.first + lane_id(), sum);
      }
    }
  }
};

template <class Math>
void weight_gradient(const PairwiseBilinearBackward& call, Runtime& runtime) {
  using Kernel = BilinearWeights<Math>;
  using Real = typename Math::Real;
  constexpr int64_t kLeastSplit = 128;
  const Bilinear<Math> base{call};
  const int64_t blocks = Kernel::blocks(base),
                size = call.fields * (call.fields - 1) / 2 * base.weight_size();
  const int64_t wanted = std::max<int64_t>(1, Kernel::kMinBlocks * multiprocessors() / blocks);
  const int64_t split = std::max(kLeastSplit, round_up(ceil_div(call.batch, wanted), kLanes));
  const int64_t cuts = ceil_div(call.batch, split),
                parts = cuts * (call.kernel == call.scalar ? base.tiles() : 1);
  if (parts == 1)
    return launch(Kernel{base, call.grad, split, call.grad_weight, call.dtype, size}, blocks, runtime);
  Real* sums = runtime.scratch<Real>(parts * size);
  launch(Kernel{base, call.grad, split, sums, kDType<Real>, size}, cuts * blocks, runtime);
  sum_parts<Real>({sums, kDType<Real>, parts, size}, size, ToVector{call.grad_weight, call.dtype}, runtime);
}

}  // namespace gpu

template <>
void run(const PairwiseBilinearForward& call, Runtime& runtime) {
  using namespace gpu;
  if (try_resident(call, runtime)) return;
  with_math(call.dtype, runtime, [&]<class Math>(Math) {
    const BilinearSweep<Math, false> kernel{{call}, {}, call.out};
    launch(kernel, kernel.blocks(kernel), runtime);
  });
}

template <>
void run(const PairwiseBilinearBackward& call, Runtime& runtime) {
  using namespace gpu;
  with_math(call.dtype, runtime, [&]<class Math>(Math) {
    const BilinearSweep<Math, true> kernel{{call}, call.grad, call.grad_x};
    if (call.grad_x && !try_resident_grad_x(call, runtime)) launch(kernel, kernel.blocks(kernel), runtime);
    if (call.grad_weight && !try_resident_grad_weight(call, runtime)) weight_gradient<Math>(call, runtime);
  });
}

}  // namespace fastctr
