// The parts of a tiled matrix product, for either policy: operands in shared memory, a warp's sums in
// registers, and the loop that fills one while it feeds the other.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/common/fma.h"

namespace fastctr::gpu {

// An operand of `Rows` by `Deep` in shared memory, as lines of `kWidth`. The padding of a line spreads a
// fragment's reads over all the banks.
template <class Math, Depth Order, int Rows, int Deep>
struct Panel {
  using Operand = typename Math::Operand;
  static constexpr Depth kOrder = Order;
  static constexpr bool kInner = Order == Depth::inner;
  static constexpr int kDeep = Deep, kLines = kInner ? Rows : Deep, kWidth = kInner ? Deep : Rows;
  static constexpr int kStride = kWidth + (kInner ? kWidest<Operand> : 8);

  alignas(32) Operand data[kLines * kStride];

  FASTCTR_DEVICE Operand* line(int index) { return data + index * kStride; }
  FASTCTR_DEVICE Operand* at(int row, int depth) { return kInner ? line(row) + depth : line(depth) + row; }

  // Starts to copy a whole panel from lines that are aligned to 16 bytes.
  template <class Threads>
  FASTCTR_DEVICE void fetch(const Operand* source, int64_t stride) {
    constexpr int kRun = kWidest<Operand>, kRuns = kWidth / kRun, kLinesAPass = Threads::kThreads / kRuns;
    static_assert(Threads::kThreads % kRuns == 0 && kLines % kLinesAPass == 0);
    const int first = Threads::rank() / kRuns, column = Threads::rank() % kRuns * kRun;
    source += first * stride + column;
#pragma unroll
    for (int l = 0; l < kLines; l += kLinesAPass, source += kLinesAPass * stride) {
      __pipeline_memcpy_async(line(first + l) + column, source, 16);
    }
  }

  // Starts to copy `rows` by `depth` from lines of any alignment. The depth is filled up to a whole step with
  // zeros. Further rows keep what they held, which reaches only sums that nobody reads.
  template <class Threads, int Step = Math::kStep, class T>
  FASTCTR_DEVICE void fetch(const T* source, int64_t stride, int rows, int depth) {
    const int padded = (depth + Step - 1) & -Step;
    const Extent given = kInner ? Extent{rows, depth} : Extent{depth, rows};
    const Extent filled = kInner ? Extent{rows, padded} : Extent{padded, rows};
    if constexpr (std::is_same_v<T, Operand>) {
      constexpr int kNarrowest = sizeof(T) == 2 ? 2 : 1;  // an asynchronous copy takes 4 bytes or more
      if (aligned(source, stride, kWidest<T>))
        return copy<Threads, kWidest<T>>(source, stride, given, filled);
      if (aligned(source, stride, kNarrowest))
        return copy<Threads, kNarrowest>(source, stride, given, filled);
    }
    if constexpr (sizeof(T) == 2) copy_through_registers<Threads>(source, stride, given, filled);
  }

 private:
  struct Extent {
    int lines, width;
  };

  template <class Threads, int Run>
  FASTCTR_DEVICE void copy(const Operand* source, int64_t stride, Extent given, Extent filled) {
    constexpr int kRuns = kWidth / Run;
    if constexpr (Run == kWidest<Operand> && Threads::kThreads % kRuns == 0 &&
                  kLines * kRuns % Threads::kThreads == 0) {
      if (given.lines == kLines && given.width == kWidth) return fetch<Threads>(source, stride);
    }
#pragma unroll 1
    for (unsigned i = Threads::rank(); i < unsigned(filled.lines * kRuns); i += Threads::kThreads) {
      const int l = i / kRuns, column = i % kRuns * Run;
      const int count = l < given.lines ? given.width - column : 0;
      const Operand* from = source + l * stride + column;
      if (count >= Run) {
        __pipeline_memcpy_async(line(l) + column, from, Run * sizeof(Operand));
      } else if (column < filled.width) {
        Vec<Operand, Run> tail;
#pragma unroll
        for (int e = 0; e < Run; ++e) tail[e] = e < count ? from[e] : narrow<Operand>(0);
        store(line(l) + column, tail);
      }
    }
  }

  template <class Threads, class T>
  FASTCTR_DEVICE void copy_through_registers(const T* source, int64_t stride, Extent given, Extent filled) {
    constexpr int kLinesAPass = Threads::kThreads / kWidth, kInFlight = at_most(8, kLines / kLinesAPass);
    static_assert(Threads::kThreads % kWidth == 0 && kLines % (kInFlight * kLinesAPass) == 0);
    const int column = Threads::rank() % kWidth, lines = column < given.width ? given.lines : 0;
    Cursor<const T> from{source + Threads::rank() / kWidth * stride + column, kLinesAPass * stride};
#pragma unroll 1
    for (int first = Threads::rank() / kWidth; first < filled.lines; first += kInFlight * kLinesAPass) {
      Fetched<T> values[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const T* at = from.next();
        if (first + i * kLinesAPass < lines) values[i].fetch(at);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        line(first + i * kLinesAPass)[column] = convert<Operand>(values[i].raw());
    }
  }
};

// 32 x 32 finished sums in shared memory, private to a warp: the way from fragments to known places. A stride
// of 40 has no bank conflict when fragments are stored; 36 has fewer when lanes read down a column. A stride
// under 32 makes a piece one fragment wide.
inline constexpr int kPiece = 32;

template <class Real, int Stride = 40>
struct Piece {
  static constexpr int kStride = Stride, kWidth = Stride < kPiece ? kFragment : kPiece;
  alignas(32) Real at[kPiece][Stride];
};

// A warp writes `rows` x `columns` of its piece, or adds them, `Run` elements at a time.
template <int Run, class T, class WarpPiece>
FASTCTR_DEVICE void write_runs(T* target, int64_t stride, const WarpPiece& piece, int rows, int columns,
                               bool add) {
  const int shift =
      (columns > 16 ? 5 : 4) - (Run == 4 ? 2 : 0);  // a narrow piece goes twice as many rows a pass
  const int column = (lane_id() & ((1 << shift) - 1)) * Run;
  if (column >= columns) return;
#pragma unroll 1
  for (int row = lane_id() >> shift; row < rows; row += kLanes >> shift) {
    auto sums = load<Run>(&piece.at[row][column]);
    T* to = target + row * stride + column;
    Vec<T, Run> values;
    if (add) {
      values = load<Run>(to);
#pragma unroll
      for (int e = 0; e < Run; ++e) sums[e] += widen(values[e]);
    }
#pragma unroll
    for (int e = 0; e < Run; ++e) values[e] = narrow<T>(sums[e]);
    store_global(to, values);
  }
}

// A warp's `Rows` x `Columns` of a product. With `Rounded`, the panels hold what Math::operand gave.
template <class Math, int Rows, int Columns, bool Rounded = true>
class WarpTile {
 public:
  FASTCTR_DEVICE WarpTile() {
    clear(sums_);
    if constexpr (kBlocked) clear(earlier_);
  }

  // Adds the product of `a` from its row `row` on, and `b` from its row `column` on. Fragments that lie
  // wholly past `rows`, `columns` or `depth` are skipped.
  template <class PanelA, class PanelB>
  FASTCTR_DEVICE void multiply(PanelA& a, int row, PanelB& b, int column, int rows = Rows,
                               int columns = Columns, int depth = PanelA::kDeep) {
    constexpr int kUnrolled = Math::kTensorCores ? 2 * Math::kStep : Math::kStep;  // more would spill
#pragma unroll 1
    for (int first = 0; first < depth; first += kUnrolled) {
#pragma unroll
      for (int d = 0; d < kUnrolled; d += Math::kStep) {
        if (depth % kUnrolled == 0 || first + d < depth) step(a, row, b, column, rows, columns, first + d);
      }
    }
    if constexpr (kBlocked) {
      if ((terms_ += depth) >= kBlock) close_block();
    }
  }

  // Passes the sums through `piece`, calling `use(row, column)` with the corner of each part in turn.
  // With `Unrolled`, the corner is a constant that can index registers.
  template <bool Unrolled = false, class WarpPiece, class Use>
  FASTCTR_DEVICE void drain(WarpPiece& piece, Use use) {
    constexpr int kWidth = WarpPiece::kWidth, kRun = kWidth / kFragment;
    constexpr int kAcross = Columns / kWidth, kPieces = ceil_div(Rows, kPiece) * kAcross;
    if constexpr (kBlocked) close_block();
#pragma unroll(Unrolled ? kPieces : 1)
    for (int p = 0; p < kPieces; ++p) {
#pragma unroll
      for (int q = 0; q < kPieces; ++q) {  // registers need constant indices; `use` is compiled only once
        if (q != p) continue;
#pragma unroll
        for (int e = 0; e < 2 * kRun; ++e) {
          const int i = q / kAcross * 2 + e / kRun, j = q % kAcross * kRun + e % kRun;
          if (i >= kDown) continue;
          Math::write(&piece.at[e / kRun * kFragment][e % kRun * kFragment], WarpPiece::kStride,
                      kBlocked ? earlier_[i][j] : sums_[i][j]);
        }
      }
      __syncwarp();
      use(p / kAcross * kPiece, p % kAcross * kWidth);
      __syncwarp();
    }
  }

 private:
  static constexpr int kDown = Rows / kFragment, kWide = Columns / kFragment;
  using Sums = typename Math::Sum[kDown][kWide];

  // Only exact float32 is precise enough for the error of one long running sum to show.
  static constexpr bool kBlocked = std::is_same_v<Math, Fma<float>>;
  static constexpr int kBlock = 256;

  static FASTCTR_DEVICE void clear(Sums& sums) {
#pragma unroll
    for (int e = 0; e < kDown * kWide; ++e) Math::clear(sums[e / kWide][e % kWide]);
  }

  template <class PanelA, class PanelB>
  FASTCTR_DEVICE void step(PanelA& a, int row, PanelB& b, int column, int rows, int columns, int d) {
    typename Math::template B<PanelB::kOrder> right[kWide];
#pragma unroll
    for (int j = 0; j < kWide; ++j) {
      Math::read(right[j], b.at(column + j * kFragment, d), PanelB::kStride);
      if constexpr (!Rounded) Math::round(right[j]);
    }
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      if (i * kFragment >= rows) continue;
      typename Math::template A<PanelA::kOrder> left;
      Math::read(left, a.at(row + i * kFragment, d), PanelA::kStride);
      if constexpr (!Rounded) Math::round(left);
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        if (j * kFragment < columns) Math::multiply(sums_[i][j], left, right[j]);
      }
    }
  }

  FASTCTR_DEVICE void close_block() {
#pragma unroll
    for (int e = 0; e < kDown * kWide; ++e)
      Math::add(earlier_[e / kWide][e % kWide], sums_[e / kWide][e % kWide]);
    clear(sums_);
    terms_ = 0;
  }

  Sums sums_, earlier_;
  int terms_ = 0;
};

// Two stages of panels where they fit in the 64 KB of sm_75.
template <class Math>
inline constexpr int kStagesOf = sizeof(typename Math::Operand) == 8 ? 1 : 2;

// The main loop of a product. For each step, `start(step, stage)` issues its loads, `finish(stage)` stores
// what came through registers, and `use(step, stage)` multiplies. With two stages, the loads of one step fly
// during the products of the one before, at one barrier a step. The stages are free again on return.
template <class Threads, int Stages, class Start, class Finish, class Use>
FASTCTR_DEVICE void pipeline(int steps, Start start, Finish finish, Use use) {
  static_assert(Stages == 1 || Stages == 2);
#pragma unroll 1
  for (int step = 0; step < steps + Stages - 1; ++step) {
    const int stage = step % Stages;
    if (step < steps) start(step, stage);
    __pipeline_commit();
    if constexpr (Stages == 2) {
      if (step > 0) use(step - 1, stage ^ 1);
    }
    if (step < steps) finish(stage);
    __pipeline_wait_prior(0);
    Threads::sync();
    if constexpr (Stages == 1) {
      use(step, stage);
      Threads::sync();
    }
  }
}

}  // namespace fastctr::gpu
