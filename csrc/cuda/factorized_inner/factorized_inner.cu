// y = theta x, and out = the sum over d of y^2. With dy = 2 grad y: grad_x = theta^T dy, grad_theta = dy x^T.
//
// registers.cu and blas.cu take the usual shapes. The kernels here serve any shape and policy.
//
// A block takes a few samples at a time, sixteen of their D columns and 48 of their fields, and keeps a tile
// of theta in shared memory. Each warp fetches one sample and owns some rows of theta, the heads. y never
// leaves the chip, and the backward computes it again.
#include "api/factorized_inner.h"

#include "cuda/common/policy.h"
#include "cuda/common/reduce.h"
#include "cuda/common/rows.h"
#include "cuda/factorized_inner/routes.h"

namespace fastctr {
namespace gpu {

// Shared memory as an operand of either order. Runs of sixteen columns are `Jump` elements apart.
template <Depth Order, class Operand, int Stride, int Jump = kFragment>
struct Lines {
  static constexpr Depth kOrder = Order;
  static constexpr int kStride = Stride;
  Operand* data;

  FASTCTR_DEVICE Operand* at(int row, int depth) const {
    const unsigned line = Order == Depth::inner ? row : depth, column = Order == Depth::inner ? depth : row;
    return data + line * Stride + column / kFragment * Jump + column % kFragment;
  }
};

template <class Math>
struct FactorizedTiling {
  static constexpr int kWarps = sizeof(typename Math::Operand) == 8 ? 2 : 4, kThreads = kWarps * kLanes;
  static constexpr int kWarpHeads = Math::kTensorCores ? 32 : 16, kHeads = kWarps * kWarpHeads;
  static constexpr int kFields = 48, kColumns = kWarps * kFragment;
};

// The columns of y that a block holds: one tile of D, in a group of one sample for each warp.
struct Slab {
  int64_t group, tile;
};

// A block's way to y. `ThetaOrder` pads theta for the product that reads the most of it.
template <class Math, Depth ThetaOrder>
class Projector {
  using Tiling = FactorizedTiling<Math>;
  using Operand = typename Math::Operand;
  using Real = typename Math::Real;
  static constexpr int kWarps = Tiling::kWarps, kHeads = Tiling::kHeads, kFields = Tiling::kFields;
  using Theta = std::conditional_t<ThetaOrder == Depth::inner, Panel<Math, Depth::inner, kHeads, kFields>,
                                   Panel<Math, Depth::outer, kFields, kHeads>>;
  using Sample = Panel<Math, Depth::outer, kFragment, kFields>;

 public:
  using Sums = WarpTile<Math, Tiling::kWarpHeads, Tiling::kColumns>;
  struct Memory {
    Theta theta;       // [head][field]
    Sample x[kWarps];  // [field][column]
    Strip<Real> strips[kWarps];
  };

  // y sums over all chunks of the fields, and ends with `last_chunk`, which then stays in shared memory.
  FASTCTR_DEVICE Projector(const FactorizedInner& call, Memory& memory, int last_chunk)
      : call_(call),
        memory_(memory),
        chunks_(ceil_div(call.fields, kFields)),
        first_chunk_(after(last_chunk)) {}

  template <Depth Order>
  FASTCTR_DEVICE Lines<Order, Operand, Theta::kStride> theta() const {
    return {memory_.theta.data};
  }
  template <Depth Order>
  FASTCTR_DEVICE Lines<Order, Operand, Sample::kStride, kFields * Sample::kStride> x() const {
    return {memory_.x[0].data};
  }

  // The slab that follows, when `parts` blocks take turns at the groups.
  FASTCTR_DEVICE Slab after(Slab slab, int parts) const {
    if ((slab.tile + 1) * kFragment < call_.dim) return {slab.group, slab.tile + 1};
    return {slab.group + parts, 0};
  }
  FASTCTR_DEVICE bool exists(Slab slab) const { return slab.group * kWarps < call_.batch; }

  // Waits until the block has done with x, and starts to fetch what `project` will need first.
  FASTCTR_DEVICE void prefetch(Slab slab) {
    fetch(slab, first_chunk_);
    prefetched_ = true;
  }

  // This warp's heads of y. It is zero past the last head, column and sample.
  FASTCTR_DEVICE Sums project(Slab slab, int head_tile) {
    const Span heads = tile_of(call_.width, kHeads, head_tile);
    const int head = warp_id() * Tiling::kWarpHeads;
    Sums y;
    int chunk = first_chunk_;
    do {
      const Span fields = tile_of(call_.fields, kFields, chunk);
      if (!prefetched_) fetch(slab, chunk);
      prefetched_ = false;
      if (head_tile != head_tile_ || chunks_ > 1) {
        __syncthreads();
        load_theta(heads, fields);
        head_tile_ = head_tile;
      }
      __pipeline_wait_prior(0);
      __syncwarp();
      clean(slab, fields.count);
      __syncthreads();
      auto left = theta<Depth::inner>();
      auto right = x<Depth::outer>();
      y.multiply(left, head, right, 0, heads.count - head, Tiling::kColumns, fields.count);
    } while ((chunk = after(chunk)) != first_chunk_);
    return y;
  }

 private:
  FASTCTR_DEVICE int after(int chunk) const { return chunk + 1 < chunks_ ? chunk + 1 : 0; }

  FASTCTR_DEVICE void fetch(Slab slab, int chunk) {
    __syncthreads();
    const int64_t b = slab.group * kWarps + warp_id();
    if (b < call_.batch) {
      const Matrices x{call_.x.data, dtype_under<Math>(call_.dtype), call_.x.stride, call_.dim};
      gpu::fetch<Team<1>>(memory_.x[warp_id()], x, b, tile_of(call_.dim, kFragment, slab.tile),
                          tile_of(call_.fields, kFields, chunk));
    }
    __pipeline_commit();
  }

  // Rounds this warp's sample to TF32 once, for all who read it, and clears the columns that it lacks.
  FASTCTR_DEVICE void clean(Slab slab, int fields) {
    const bool present = slab.group * kWarps + warp_id() < call_.batch;
    const int columns = present ? tile_of(call_.dim, kFragment, slab.tile).count : 0;
    if (columns == kFragment && !std::is_same_v<Math, Mma<float>>) return;
#pragma unroll 1
    for (int f = lane_id(); f < ((fields + Math::kStep - 1) & -Math::kStep); f += kLanes) {
      Row<Real> row;
      row.read(memory_.x[warp_id()].line(f));
      row.keep(columns);
      row.template write<Math>(memory_.x[warp_id()].line(f));
    }
  }

  FASTCTR_DEVICE void load_theta(Span heads, Span fields) {
    constexpr int kLinesAPass = Tiling::kThreads / kFragment, kInFlight = 4, kRuns = kFields / kFragment;
    const int column = threadIdx.x % kFragment;
    with_storage<Operand>(dtype_under<Math>(call_.dtype), [&]<class T>(Tag<T>) {
      const T* source =
          static_cast<const T*>(call_.theta) + heads.first * call_.fields + fields.first + column;
#pragma unroll 1
      for (int first = threadIdx.x / kFragment; first < kHeads; first += kInFlight * kLinesAPass) {
        Fetched<T> values[kInFlight * kRuns];
#pragma unroll
        for (int e = 0; e < kInFlight * kRuns; ++e) {
          const int h = first + e / kRuns * kLinesAPass, f = e % kRuns * kFragment;
          if (h < heads.count && column + f < fields.count) values[e].fetch(source + h * call_.fields + f);
        }
#pragma unroll
        for (int e = 0; e < kInFlight * kRuns; ++e) {
          memory_.theta.line(first + e / kRuns * kLinesAPass)[column + e % kRuns * kFragment] =
              Math::operand(values[e][0]);
        }
      }
    });
  }

  const FactorizedInner& call_;
  Memory& memory_;
  int chunks_, first_chunk_, head_tile_ = -1;
  bool prefetched_ = false;
};

// A block owns a tile of the heads and every `parts`-th group of samples. A lane owns a head.
template <class Policy>
struct SquaredNorms : FactorizedTiling<Policy> {
  using Math = Policy;
  using Tiling = FactorizedTiling<Math>;
  using Real = typename Math::Real;
  using Project = Projector<Math, Depth::inner>;
  using Shared = typename Project::Memory;
  static constexpr int kMinBlocks = Math::kTensorCores ? 3 : 2;

  FactorizedInnerForward call;
  int parts;

  FASTCTR_DEVICE void operator()() const {
    constexpr int kWarps = Tiling::kWarps;
    Shared& memory = shared<Shared>();
    Strip<Real>& strip = memory.strips[warp_id()];
    Project projector(call, memory, 0);
    const int head_tile = blockIdx.x / parts;
    const int64_t head = (int64_t{head_tile} * kWarps + warp_id()) * Tiling::kWarpHeads + lane_id();
    Real recent[kWarps] = {}, earlier[kWarps] = {};
    for (Slab slab{blockIdx.x % parts, 0}, next; projector.exists(slab); slab = next) {
      auto y = projector.project(slab, head_tile);
      projector.prefetch(next = projector.after(slab, parts));
      y.template drain<true>(strip, [&](int, int column) {
        Row<Real> row;
        row.read(strip.at[lane_id()]);
        recent[column / kFragment] += row.dot(row);
      });
      if (next.tile % kFragment) continue;  // the squares are summed in blocks of 256
#pragma unroll
      for (int s = 0; s < kWarps; ++s) {
        earlier[s] += recent[s];
        recent[s] = 0;
        if (next.tile) continue;
        const int64_t b = slab.group * kWarps + s;
        if (b < call.batch && lane_id() < Tiling::kWarpHeads && head < call.width)
          write_as(call.out.data, dtype_under<Math>(call.dtype), b * call.out.stride + head, earlier[s]);
        earlier[s] = 0;
      }
    }
  }
};

// A block owns a chunk of the fields, a run of head tiles and every `parts`-th group of samples. grad_x needs
// the run to be all the tiles, and grad_theta, whose sums stay in registers throughout, needs it to be one.
template <class Policy>
struct FactorizedGradients : FactorizedTiling<Policy> {
  using Math = Policy;
  using Tiling = FactorizedTiling<Math>;
  using Real = typename Math::Real;
  using Project = Projector<Math, Depth::outer>;
  using Scaled = Panel<Math, Depth::outer, Tiling::kColumns, Tiling::kHeads>;
  struct Shared : Project::Memory {
    Scaled dy;  // [head][column]
  };
  static constexpr int kMinBlocks = 2;

  FactorizedInner call;
  Input grad;
  Output grad_x;              // optional
  OutputMatrices grad_theta;  // [parts,H,F], optional
  int parts, chunks, head_tiles;

  FASTCTR_DEVICE void operator()() const {
    constexpr int kWarps = Tiling::kWarps, kWarpHeads = Tiling::kWarpHeads, kFields = Tiling::kFields;
    Shared& memory = shared<Shared>();
    Strip<Real>& strip = memory.strips[warp_id()];
    const DType dtype = dtype_under<Math>(call.dtype);
    const int part = blockIdx.x / chunks % parts, first_tile = blockIdx.x / chunks / parts;
    const int head = warp_id() * kWarpHeads;
    const Span fields = tile_of(call.fields, kFields, blockIdx.x % chunks);
    Project projector(call, memory, blockIdx.x % chunks);

    WarpTile<Math, kWarpHeads, kFields> theta_sums;
    for (Slab slab{part, 0}; projector.exists(slab); slab = projector.after(slab, parts)) {
      WarpTile<Math, kFields, kFragment> x_sums;
#pragma unroll 1
      for (int tile = first_tile; tile < first_tile + head_tiles; ++tile) {
        const Span heads = tile_of(call.width, Tiling::kHeads, tile);
        Real scales[kWarps] = {};
#pragma unroll
        for (int s = 0; s < kWarps; ++s) {
          const int64_t b = slab.group * kWarps + s;
          if (b < call.batch && head + lane_id() < heads.count)
            scales[s] = read_as<Real>(grad.data, dtype, b * grad.stride + heads.first + head + lane_id());
        }
        projector.project(slab, tile).template drain<true>(strip, [&](int, int column) {
          if (lane_id() >= kWarpHeads) return;
          Row<Real> row;
          row.read(strip.at[lane_id()]);
          row.keep(head + lane_id() < heads.count ? kFragment : 0);
          row.template write<Math>(memory.dy.line(head + lane_id()) + column, 2 * scales[column / kFragment]);
        });
        if (grad_theta.data) {
          Lines<Depth::inner, typename Math::Operand, Scaled::kStride> dy{memory.dy.data};
          auto x = projector.template x<Depth::inner>();
          theta_sums.multiply(dy, head, x, 0, heads.count - head, fields.count, Tiling::kColumns);
        }
        projector.prefetch(tile + 1 < first_tile + head_tiles ? slab : projector.after(slab, parts));
        if (grad_x) {
          auto theta = projector.template theta<Depth::outer>();
          x_sums.multiply(theta, 0, memory.dy, warp_id() * kFragment, fields.count, kFragment, heads.count);
        }
      }
      const int64_t b = slab.group * kWarps + warp_id();
      if (!grad_x || b >= call.batch) continue;
      x_sums.drain(strip, [&](int row, int) {
        write(OutputMatrices{grad_x.data, dtype, grad_x.stride, call.dim}, b,
              {fields.first + row, at_most(kPiece, fields.count - row)},
              tile_of(call.dim, kFragment, slab.tile), strip, /*add=*/false);
      });
    }
    if (!grad_theta.data) return;
    const Span heads = tile_of(call.width, kWarpHeads, int64_t{first_tile} * kWarps + warp_id());
    theta_sums.drain(strip, [&](int, int column) {
      write(OutputMatrices{grad_theta.data, kDType<Real>, grad_theta.batch_stride, call.fields}, part, heads,
            {fields.first + column, at_most(kFragment, fields.count - column)}, strip, /*add=*/false);
    });
  }
};

// Into how many parts to cut the batch, so that `tiles` blocks for each fill the device once.
template <class Kernel>
int batch_parts(const FactorizedInner& call, int64_t tiles) {
  const int64_t resident = std::min<int64_t>(Kernel::kMinBlocks, shared_limit() / shared_bytes<Kernel>());
  return at_most(std::max<int64_t>(1, resident * multiprocessors() / tiles),
                 ceil_div(call.batch, Kernel::kWarps));
}

// Whether the FMA kernels would spend over 30% of their products on padding. On fuller tiles they should beat
// cuBLAS, whose route takes y through memory.
static bool pads_much(const FactorizedInner& call) {
  using Tiling = FactorizedTiling<Fma<float>>;
  const auto filled = [](int64_t size, int tile) { return static_cast<double>(size) / round_up(size, tile); };
  return filled(call.fields, Tiling::kFields) * filled(call.dim, kFragment) *
             filled(call.width, Tiling::kHeads) <
         0.7;
}

}  // namespace gpu

template <>
void run(const FactorizedInnerForward& call, Runtime& runtime) {
  using namespace gpu;
  if (try_in_registers(call, runtime) || (pads_much(call) && try_blas(call, runtime))) return;
  with_math(call.dtype, runtime, [&]<class Math>(Math) {
    using Kernel = SquaredNorms<Math>;
    const int64_t head_tiles = ceil_div(call.width, Kernel::kHeads);
    const int parts = batch_parts<Kernel>(call, head_tiles);
    launch(Kernel{{}, call, parts}, parts * head_tiles, runtime);
  });
}

template <>
void run(const FactorizedInnerBackward& call, Runtime& runtime) {
  using namespace gpu;
  if (try_in_registers(call, runtime) || (pads_much(call) && try_blas(call, runtime))) return;
  with_math(call.dtype, runtime, [&]<class Math>(Math) {
    using Kernel = FactorizedGradients<Math>;
    using Real = typename Math::Real;
    const int chunks = ceil_div(call.fields, Kernel::kFields),
              head_tiles = ceil_div(call.width, Kernel::kHeads);
    const bool together = call.grad_theta && head_tiles == 1;
    if (call.grad_x && !together) {
      const int parts = batch_parts<Kernel>(call, chunks);
      launch(Kernel{{}, call, call.grad, call.grad_x, {}, parts, chunks, head_tiles}, parts * chunks,
             runtime);
    }
    if (!call.grad_theta) return;
    const int64_t size = call.width * call.fields, tiles = int64_t{chunks} * head_tiles;
    const int parts = batch_parts<Kernel>(call, tiles);
    const OutputMatrices sums{runtime.scratch<Real>(parts * size), kDType<Real>, size, call.fields};
    launch(Kernel{{}, call, call.grad, together ? call.grad_x : Output{}, sums, parts, chunks, 1},
           parts * tiles, runtime);
    sum_parts<Real>({sums.data, sums.dtype, parts, size}, size, ToVector{call.grad_theta, call.dtype},
                    runtime);
  });
}

}  // namespace fastctr
