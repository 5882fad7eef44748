// The first layer of DIN's attention. With weight = [A B C D], each quarter [H,E], a sample's query q folds
// into one matrix M, and its keys K [T,E] take a single product:
//
//   out = (A + C) q + bias + K M^T,  with M = (B - C) + D diag(q)
//
// With G the result's gradient [T,H] and s the sum of its rows:
//
//   grad_K = G M        dM = G^T K        grad_q = s (A + C) + the sum of the rows of dM * D
//   grad_A = s^T q      grad_B = dM       grad_C = grad_A - grad_B       grad_D = dM diag(q)
//
// M and dM exist only a tile at a time, in shared memory.
#include "api/target_projection.h"

#include "cuda/common/dense.h"
#include "cuda/common/reduce.h"

namespace fastctr {
namespace gpu {

inline constexpr int kTargetTile = 64;

// What multiplies q, k and q * k: A + C, B - C and D. Each is filled up with zeros to whole tiles.
template <class Real>
struct FoldedWeight {
  Real *query, *key, *product;
  int64_t stride;
};

template <class Real>
struct FoldWeight {
  static constexpr int kThreads = 256;
  TargetProjection call;
  FoldedWeight<Real> folded;

  FASTCTR_DEVICE void operator()() const {
    const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    const int64_t h = at / folded.stride, e = at - h * folded.stride;
    Real quarters[4] = {};
    if (h < call.width && e < call.dim) {
#pragma unroll
      for (int q = 0; q < 4; ++q)
        quarters[q] = read_as<Real>(call.weight, call.dtype, (4 * h + q) * call.dim + e);
    }
    folded.query[at] = quarters[0] + quarters[2];
    folded.key[at] = quarters[1] - quarters[2];
    folded.product[at] = quarters[3];
  }
};

template <class Real>
FoldedWeight<Real> fold_weight(const TargetProjection& call, Runtime& runtime) {
  const int64_t stride = round_up(call.dim, kTargetTile), size = round_up(call.width, kTargetTile) * stride;
  Real* all = runtime.scratch<Real>(3 * size);
  const FoldWeight<Real> kernel{call, {all, all + size, all + 2 * size, stride}};
  launch(kernel, size / kernel.kThreads, runtime);
  return kernel.folded;
}

// The problem, for product.h, of K M^T with `Depth::inner` and of G M with `Depth::outer`. The lines of M's
// panel run along E in both.
template <class Math, Depth OrderB>
struct TimesFoldedQuery {
  using Real = typename Math::Real;
  static constexpr Depth kOrderA = Depth::inner, kOrderB = OrderB;
  static constexpr bool kGram = false;

  TargetProjection call;
  FoldedWeight<Real> weight;
  Matrices factor;
  OutputMatrices result;
  const Real* bases;  // the forward's (A + C) q, [B,H]

  template <class Threads, class Panel>
  FASTCTR_DEVICE void fetch_a(Panel& panel, int64_t b, Span rows, Span depth) const {
    fetch<Threads>(panel, factor, b, rows, depth);
  }

  template <class Threads, class Panel>
  FASTCTR_DEVICE void fetch_b(Panel& panel, int64_t b, Span columns, Span depth) const {
    constexpr int kRun = 4, kRuns = Panel::kWidth / kRun, kLinesAPass = Threads::kThreads / kRuns;
    const Span hs = Panel::kInner ? columns : depth, es = Panel::kInner ? depth : columns;
    const int first = Threads::rank() / kRuns, column = Threads::rank() % kRuns * kRun;
    Real query[kRun] = {};
#pragma unroll
    for (int e = 0; e < kRun; ++e) {
      const int64_t at = b * call.query.stride + es.first + column + e;
      if (column + e < es.count) query[e] = read_as<Real>(call.query.data, dtype_under<Math>(call.dtype), at);
    }
#pragma unroll
    for (int pass = 0; pass < Panel::kLines; pass += kLinesAPass) {
      const int64_t at = (hs.first + first + pass) * weight.stride + es.first + column;
      auto m = load<kRun>(weight.key + at);
      const auto product = load<kRun>(weight.product + at);
#pragma unroll
      for (int e = 0; e < kRun; ++e) m[e] += product[e] * query[e];
      store(panel.line(first + pass) + column, narrow<typename Math::Operand>(m));
    }
  }

  template <class WarpPiece>
  FASTCTR_DEVICE void finish(WarpPiece& piece, int64_t b, Span rows, Span columns) const {
    if constexpr (OrderB == Depth::inner) {
      if (lane_id() < columns.count) {
        const int64_t h = columns.first + lane_id();
        Real base = bases[b * call.width + h];
        if (call.bias) base += read_as<Real>(call.bias, dtype_under<Math>(call.dtype), h);
#pragma unroll 4
        for (int t = 0; t < rows.count; ++t) piece.at[t][lane_id()] += base;
      }
      __syncwarp();
    }
    write(result, b, rows, columns, piece, /*add=*/false);
  }
};

// A block takes one tile of dM, for a share of the samples in turn. A warp has 16 rows h, and a lane one
// column e, for which it keeps the sums of the weight's gradient.
template <class Policy>
struct TargetGradients {
  using Math = Policy;
  using Real = typename Math::Real;
  static constexpr int kWarpsDown = sizeof(Real) == 8 ? 2 : 4, kWarpsAcross = kTargetTile / kLanes;
  static constexpr int kWarps = kWarpsDown * kWarpsAcross, kThreads = kWarps * kLanes;
  static constexpr int kMinBlocks = sizeof(typename Math::Operand) == 2 ? 2 : 1, kStages = kStagesOf<Math>;
  static constexpr int kRows = kWarpsDown * kFragment, kDeep = 32;
  using Threads = Team<kWarps>;

  struct Stage {
    Panel<Math, Depth::outer, kRows, kDeep> grad;
    Panel<Math, Depth::outer, kTargetTile, kDeep> keys;
  };
  struct LowPiece {
    static constexpr int kStride = 40, kWidth = kPiece;
    alignas(32) Real at[kFragment][kStride];
  };
  struct Shared {
    Stage stages[kStages];
    LowPiece pieces[kWarps];
    Real grad_query[kWarpsDown][kTargetTile];
  };
  struct ParameterSums {
    Real query[kFragment] = {}, key[kFragment] = {}, product[kFragment] = {}, bias = 0;
  };

  TargetProjectionBackward call;
  FoldedWeight<Real> weight;
  Real* query_parts;      // [tiles down][B][E], or null
  Real* parameter_parts;  // [share][the weight's gradient, and then the bias's]
  int64_t shares;

  FASTCTR_HOST_DEVICE int64_t tiles_down() const { return ceil_div(call.width, kRows); }
  FASTCTR_HOST_DEVICE int64_t tiles_across() const { return ceil_div(call.dim, kTargetTile); }
  FASTCTR_HOST_DEVICE int64_t weight_size() const { return 4 * call.width * call.dim; }
  FASTCTR_HOST_DEVICE int64_t part_size() const { return weight_size() + call.width; }

  static FASTCTR_DEVICE int row() { return warp_id() / kWarpsAcross * kFragment; }
  static FASTCTR_DEVICE int column() { return threadIdx.x % kTargetTile; }

  FASTCTR_DEVICE void operator()() const {
    const int64_t share = blockIdx.x % shares, tile = blockIdx.x / shares;
    const int64_t top = tile / tiles_across() * kRows, left = tile % tiles_across() * kTargetTile;
    const Span hs{top, at_most(kRows, call.width - top)}, es{left, at_most(kTargetTile, call.dim - left)};
    const int64_t first = call.batch * share / shares, count = call.batch * (share + 1) / shares - first;
    const Matrices grads{call.grad.data, call.dtype, call.grad.stride, call.width};
    const Matrices keys{call.keys.data, call.dtype, call.keys.stride, call.dim};
    Shared& memory = shared<Shared>();

    Step fetched{first}, used{first};
    WarpTile<Math, kFragment, kPiece, /*Rounded=*/false> dm;
    Real s = 0;  // of the row h = lane % 16, over every other t
    ParameterSums sums;
    const auto start = [&](int, int stage) {
      const Span ts = fetched.span(call.steps);
      fetch<Threads>(memory.stages[stage].grad, grads, fetched.b, hs, ts);
      fetch<Threads>(memory.stages[stage].keys, keys, fetched.b, es, ts);
      fetched.advance(call.steps);
    };
    const auto use = [&](int, int stage) {
      Stage& panels = memory.stages[stage];
      const int64_t b = used.b;
      const int depth = used.span(call.steps).count, across = column() - lane_id();
      dm.multiply(panels.grad, row(), panels.keys, across, hs.count - row(), es.count - across, depth);
      Real run = 0;
#pragma unroll 4
      for (int t = lane_id() / kFragment; t < depth; t += 2)
        run += widen(*panels.grad.at(row() + lane_id() % kFragment, t));
      s += run;
      if (!used.advance(call.steps)) return;
      LowPiece& piece = memory.pieces[warp_id()];
      dm.drain(piece, [&](int, int) { add_sample(sums, piece, s + exchange(s, kFragment), b, hs, es); });
      if (query_parts) write_query_part(b, top / kRows, es);
      dm = {};
      s = 0;
    };
    pipeline<Threads, kStages>(static_cast<int>(count * ceil_div(call.steps, kDeep)), start, [](int) {}, use);
    write_parameter_part(sums, parameter_parts + share * part_size(), hs, es);
  }

 private:
  // A step of the pipeline: some rows t of sample b.
  struct Step {
    int64_t b, t = 0;

    FASTCTR_DEVICE Span span(int64_t steps) const { return {t, at_most(kDeep, steps - t)}; }

    // Gives whether that ended a sample.
    FASTCTR_DEVICE bool advance(int64_t steps) {
      t += kDeep;
      if (t < steps) return false;
      t = 0;
      ++b;
      return true;
    }
  };

  // Uses up the warp's piece of one sample's dM. Lane r has the s of its row r.
  FASTCTR_DEVICE void add_sample(ParameterSums& sums, const LowPiece& dm, Real s, int64_t b, Span hs,
                                 Span es) const {
    const int64_t e = es.first + column();
    Real query = 0, grad_query = 0;
    if (column() < es.count)
      query = read_as<Real>(call.query.data, dtype_under<Math>(call.dtype), b * call.query.stride + e);
    sums.bias += s;
#pragma unroll
    for (int r = 0; r < kFragment; ++r) {
      const Real of_row = __shfl_sync(kAllLanes, s, r), entry = dm.at[r][lane_id()];
      sums.query[r] += of_row * query;
      sums.key[r] += entry;
      sums.product[r] += entry * query;
    }
    // Unrolled in full, its 32 loads would all be in flight, and spill the sums.
#pragma unroll 4
    for (int r = 0; r < kFragment; ++r) {
      const Real of_row = __shfl_sync(kAllLanes, s, r), entry = dm.at[r][lane_id()];
      const int64_t at = (hs.first + row() + r) * weight.stride + e;
      const Real term = of_row * weight.query[at] + entry * weight.product[at];
      grad_query += row() + r < hs.count ? term : 0;
    }
    shared<Shared>().grad_query[row() / kFragment][column()] = grad_query;
  }

  FASTCTR_DEVICE void write_query_part(int64_t b, int64_t part, Span es) const {
    __syncthreads();
    if (row() > 0 || column() >= es.count) return;
    Real total = 0;
#pragma unroll
    for (const auto& of_warp : shared<Shared>().grad_query) total += of_warp[column()];
    query_parts[(part * call.batch + b) * call.dim + es.first + column()] = total;
  }

  FASTCTR_DEVICE void write_parameter_part(const ParameterSums& sums, Real* part, Span hs, Span es) const {
    if (es.first == 0 && column() < at_most(kFragment, hs.count - row()))
      part[weight_size() + hs.first + row() + column()] = sums.bias;
#pragma unroll
    for (int r = 0; r < kFragment; ++r) {
      if (row() + r >= hs.count || column() >= es.count) continue;
      Real* quarters = part + (hs.first + row() + r) * 4 * call.dim + es.first + column();
      quarters[0] = sums.query[r];
      quarters[call.dim] = sums.key[r];
      quarters[2 * call.dim] = sums.query[r] - sums.key[r];
      quarters[3 * call.dim] = sums.product[r];
    }
  }
};

// A sink for reduce.h that writes a tensor of [B,length].
struct ToSamples {
  Output tensor;
  DType dtype;
  int64_t length;

  template <class Real>
  FASTCTR_DEVICE void operator()(int64_t i, Real sum) const {
    write_as(tensor.data, dtype, i / length * tensor.stride + i % length, sum);
  }
};

template <class Math>
void project_targets(const TargetProjectionForward& call, Runtime& runtime) {
  using Real = typename Math::Real;
  const FoldedWeight<Real> weight = fold_weight<Real>(call, runtime);
  Real* bases = runtime.scratch<Real>(call.batch * call.width);
  const RowsByRows of_queries{{call.query.data, call.dtype, 0, call.query.stride},
                              {weight.query, kDType<Real>, 0, weight.stride},
                              {bases, kDType<Real>, 0, call.width}};
  multiply<Fma<Real>, PerWarp>(of_queries, {1, call.batch, call.width, call.dim}, runtime);
  const TimesFoldedQuery<Math, Depth::inner> of_keys{call,
                                                     weight,
                                                     {call.keys.data, call.dtype, call.keys.stride, call.dim},
                                                     {call.out.data, call.dtype, call.out.stride, call.width},
                                                     bases};
  multiply<Math, PerBlock>(of_keys, {call.batch, call.steps, call.width, call.dim}, runtime);
}

template <class Math>
void run_target_gradients(const TargetProjectionBackward& call, Runtime& runtime) {
  using Real = typename Math::Real;
  const FoldedWeight<Real> weight = fold_weight<Real>(call, runtime);
  if (call.grad_keys) {
    const TimesFoldedQuery<Math, Depth::outer> problem{
        call,
        weight,
        {call.grad.data, call.dtype, call.grad.stride, call.width},
        {call.grad_keys.data, call.dtype, call.grad_keys.stride, call.dim}};
    multiply<Math, PerBlock>(problem, {call.batch, call.steps, call.dim, call.width}, runtime);
  }
  if (!call.grad_query && !call.grad_weight && !call.grad_bias) return;

  constexpr int64_t kLeastSamples = 4;  // of a share, to repay writing its part
  TargetGradients<Math> kernel{call, weight};
  const int64_t tiles = kernel.tiles_down() * kernel.tiles_across(), queries = call.batch * call.dim;
  kernel.shares = std::clamp<int64_t>(resident_blocks<TargetGradients<Math>>() / tiles, 1,
                                      ceil_div(call.batch, kLeastSamples));
  kernel.query_parts = call.grad_query ? runtime.scratch<Real>(kernel.tiles_down() * queries) : nullptr;
  kernel.parameter_parts = runtime.scratch<Real>(kernel.shares * kernel.part_size());
  launch(kernel, kernel.shares * tiles, runtime);
  if (call.grad_query) {
    sum_parts<Real>({kernel.query_parts, kDType<Real>, kernel.tiles_down(), queries}, queries,
                    ToSamples{call.grad_query, call.dtype, call.dim}, runtime);
  }
  if (call.grad_weight || call.grad_bias) {
    const ToVectors sink{call.dtype, {call.grad_weight, call.grad_bias}, {kernel.weight_size(), call.width}};
    sum_parts<Real>({kernel.parameter_parts, kDType<Real>, kernel.shares, kernel.part_size()},
                    kernel.part_size(), sink, runtime);
  }
}

}  // namespace gpu

template <>
void run(const TargetProjectionForward& call, Runtime& runtime) {
  gpu::with_math(call.dtype, runtime, [&]<class Math>(Math) { gpu::project_targets<Math>(call, runtime); });
}

template <>
void run(const TargetProjectionBackward& call, Runtime& runtime) {
  gpu::with_math(call.dtype, runtime,
                 [&]<class Math>(Math) { gpu::run_target_gradients<Math>(call, runtime); });
}

}  // namespace fastctr
