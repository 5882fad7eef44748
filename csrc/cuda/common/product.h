// A batch of matrix products of any shape and alignment:
//
//   C[b,i,j] = sum over d of A[b,i,d] * B[b,j,d]
//
// A team takes one tile of one C: a warp for the small products of single samples, a block for large ones. A
// `Problem` says where the operands come from and where the sums go. `Dense` is the plain one and shows the
// interface; an op supplies its own to gather an operand or to scatter the result.
#pragma once

#include <algorithm>

#include "cuda/common/launch.h"
#include "cuda/common/tile.h"

namespace fastctr::gpu {

// A batch of matrices whose lines are dense.
template <class Void>
struct MatricesOf {
  Void* data;
  DType dtype;
  int64_t batch_stride, line_stride;
};
using Matrices = MatricesOf<const void>;
using OutputMatrices = MatricesOf<void>;

// A part of one operand or result: `count` rows or columns from `first`.
struct Span {
  int64_t first;
  int count;
};

template <class Threads, class Panel>
FASTCTR_DEVICE void fetch(Panel& panel, const Matrices& source, int64_t b, Span rows, Span depth) {
  const int64_t line = Panel::kInner ? rows.first : depth.first,
                column = Panel::kInner ? depth.first : rows.first;
  const int64_t offset = b * source.batch_stride + line * source.line_stride + column;
  with_storage<typename Panel::Operand>(source.dtype, [&]<class T>(Tag<T>) {
    panel.template fetch<Threads>(static_cast<const T*>(source.data) + offset, source.line_stride, rows.count,
                                  depth.count);
  });
}

// A warp writes its piece to a dense matrix, or adds it.
template <class Real, int Stride>
FASTCTR_DEVICE void write(const OutputMatrices& target, int64_t b, Span rows, Span columns,
                          const Piece<Real, Stride>& piece, bool add) {
  const int64_t stride = target.line_stride,
                offset = b * target.batch_stride + rows.first * stride + columns.first;
  with_storage<Real>(target.dtype, [&]<class T>(Tag<T>) {
    T* to = static_cast<T*>(target.data) + offset;
    if (aligned(to, stride | columns.count, 4)) {
      write_runs<4>(to, stride, piece, rows.count, columns.count, add);
    } else {
      write_runs<1>(to, stride, piece, rows.count, columns.count, add);
    }
  });
}

struct Sizes {
  int64_t batch, rows, columns, depth;
  // Zero, or the batch is `products` cut along their depth, each member summing this much of one. All the
  // first parts come first.
  int64_t split = 0, products = 1;
};

template <Depth OrderA, Depth OrderB>
struct Dense {
  static constexpr Depth kOrderA = OrderA, kOrderB = OrderB;
  static constexpr bool kGram = false;  // B is A, and tiles below the diagonal are not wanted

  Matrices a, b;
  OutputMatrices c;
  bool add = false;

  template <class Threads, class Panel>
  FASTCTR_DEVICE void fetch_a(Panel& panel, int64_t index, Span rows, Span depth) const {
    fetch<Threads>(panel, a, index, rows, depth);
  }
  template <class Threads, class Panel>
  FASTCTR_DEVICE void fetch_b(Panel& panel, int64_t index, Span columns, Span depth) const {
    fetch<Threads>(panel, b, index, columns, depth);
  }
  template <class WarpPiece>
  FASTCTR_DEVICE void finish(WarpPiece& piece, int64_t index, Span rows, Span columns) const {
    write(c, index, rows, columns, piece, add);
  }
};

// Warps that work alone hide latency by their number, so they keep one stage and few registers.
template <class Math>
struct PerWarp {
  static constexpr int kWarpsDown = 1, kWarpsAcross = 1, kWarpRows = 32, kStages = 1;
  static constexpr int kTeams = sizeof(typename Math::Operand) == 8 ? 2 : 4;
  static constexpr int kMinBlocks = Math::kTensorCores ? 5 : 3;
};

// For FMA. On the tensor cores, large products have kernels of their own.
template <class Math>
struct PerBlock {
  static constexpr int kWarpsDown = 2, kWarpsAcross = 2, kWarpRows = 32;
  static constexpr int kStages = kStagesOf<Math>, kTeams = 1, kMinBlocks = 2;
};

template <class Policy, template <class> class Tiling, class Problem>
struct Product {
  using Math = Policy;
  using Shape = Tiling<Math>;
  static constexpr int kWarps = Shape::kWarpsDown * Shape::kWarpsAcross, kDeep = 32;
  static constexpr int kRows = Shape::kWarpsDown * Shape::kWarpRows, kColumns = Shape::kWarpsAcross * kPiece;
  static constexpr int kThreads = Shape::kTeams * kWarps * kLanes, kMinBlocks = Shape::kMinBlocks;
  using Threads = Team<kWarps>;

  struct Stage {
    Panel<Math, Problem::kOrderA, kRows, kDeep> a;
    Panel<Math, Problem::kOrderB, kColumns, kDeep> b;
  };
  union Memory {
    Stage stages[Shape::kStages];
    Piece<typename Math::Real> pieces[kWarps];
  };
  using Shared = Memory[Shape::kTeams];

  Problem problem;
  Sizes sizes;
  int64_t tiles_across, tiles;  // of one C

  FASTCTR_DEVICE void operator()() const {
    const int team = warp_id() / kWarps, warp = warp_id() % kWarps;
    Memory& memory = shared<Shared>()[team];
    const int64_t item = int64_t{blockIdx.x} * Shape::kTeams + team;
    const int64_t index = item / tiles, tile = item - index * tiles, down = tile / tiles_across;
    const int64_t top = down * kRows, left = (tile - down * tiles_across) * kColumns;
    if (index >= sizes.batch || (Problem::kGram && left < top)) return;
    const Span rows{top, at_most(kRows, sizes.rows - top)},
        columns{left, at_most(kColumns, sizes.columns - left)};
    const int64_t cut = sizes.split ? index / sizes.products : 0;
    const int64_t front = cut * sizes.split, member = index - cut * sizes.products;
    const int64_t depth =
        sizes.split && sizes.split < sizes.depth - front ? sizes.split : sizes.depth - front;
    const auto deep = [&](int step) { return at_most(kDeep, depth - int64_t{step} * kDeep); };
    const bool one_panel = Problem::kGram && left == top;

    const int row = warp / Shape::kWarpsAcross * Shape::kWarpRows,
              column = warp % Shape::kWarpsAcross * kPiece;
    WarpTile<Math, Shape::kWarpRows, kPiece, /*Rounded=*/false> sums;
    pipeline<Threads, Shape::kStages>(
        static_cast<int>(ceil_div(depth, kDeep)),
        [&](int step, int stage) {
          const Span part{front + int64_t{step} * kDeep, deep(step)};
          if (!one_panel) problem.template fetch_b<Threads>(memory.stages[stage].b, member, columns, part);
          problem.template fetch_a<Threads>(memory.stages[stage].a, member, rows, part);
        },
        [](int) {},
        [&](int step, int stage) {
          auto& a = memory.stages[stage].a;
          auto* b = &memory.stages[stage].b;
          if constexpr (Problem::kGram) b = one_panel ? &a : b;
          sums.multiply(a, row, *b, column, rows.count - row, columns.count - column, deep(step));
        });
    sums.drain(memory.pieces[warp], [&](int below, int) {
      const Span my_rows{top + row + below, at_most(kPiece, rows.count - row - below)};
      const Span my_columns{left + column, at_most(kPiece, columns.count - column)};
      if (my_rows.count > 0 && my_columns.count > 0)
        problem.finish(memory.pieces[warp], index, my_rows, my_columns);
    });
  }
};

template <class Math, template <class> class Tiling, class Problem>
void multiply(const Problem& problem, const Sizes& sizes, Runtime& runtime) {
  using Kernel = Product<Math, Tiling, Problem>;
  const int64_t across = ceil_div(sizes.columns, Kernel::kColumns);
  const int64_t tiles = ceil_div(sizes.rows, Kernel::kRows) * across;
  launch(Kernel{problem, sizes, across, tiles}, ceil_div(sizes.batch * tiles, Tiling<Math>::kTeams), runtime);
}

// Cuts one product along its depth into as many parts as fill the device once. The parts are for reduce.h.
template <class Math>
Sizes split_depth(int64_t rows, int64_t columns, int64_t depth) {
  using Kernel = Product<Math, PerBlock, Dense<Depth::inner, Depth::inner>>;
  constexpr int64_t kLeastDepth = 256;
  const int64_t tiles = ceil_div(rows, Kernel::kRows) * ceil_div(columns, Kernel::kColumns);
  const int64_t parts = std::max<int64_t>(1, Kernel::kMinBlocks * multiprocessors() / tiles);
  const int64_t split = std::max(kLeastDepth, round_up(ceil_div(depth, parts), Kernel::kDeep));
  return {ceil_div(depth, split), rows, columns, depth, split};
}

// The same for several small products that take a warp a tile. It gives the depth of one part.
template <class Math>
int64_t split_for_warps(int64_t products, int64_t rows, int64_t columns, int64_t depth) {
  const int64_t tiles = products * ceil_div(rows, kPiece) * ceil_div(columns, kPiece);
  const int64_t warps = PerWarp<Math>::kMinBlocks * PerWarp<Math>::kTeams * multiprocessors();
  return round_up(ceil_div(depth, std::max<int64_t>(1, warps / tiles)), 2 * kPiece);
}

}  // namespace fastctr::gpu
