// Square patches of a matrix, read from global memory straight into registers, behind one interface for the
// tensor cores and for FMA.
//
// A worker holds whole patches: a warp those of 16 x 16, or a thread those of 4 x 4. Either way a thread has
// four adjacent columns of `kRows` rows, which it moves `Run` elements at a time.
#pragma once

#include "cuda/common/fragment.h"

namespace fastctr::gpu::patches {

inline constexpr int kOwnColumns = 4;

// A thread's entries of a patch, in the type of sums.
template <class Real, int Rows>
struct Values {
  Real at[Rows][kOwnColumns] = {};

  // Gives every entry the value `entry(r, c)`.
  template <class Entry>
  static FASTCTR_DEVICE Values of(Entry entry) {
    Values values;
#pragma unroll
    for (int e = 0; e < Rows * kOwnColumns; ++e)
      values.at[e / kOwnColumns][e % kOwnColumns] = entry(e / kOwnColumns, e % kOwnColumns);
    return values;
  }

  FASTCTR_DEVICE Values operator+(const Values& other) const {
    return of([&](int r, int c) { return at[r][c] + other.at[r][c]; });
  }
  FASTCTR_DEVICE Values operator*(const Values& other) const {
    return of([&](int r, int c) { return at[r][c] * other.at[r][c]; });
  }
  FASTCTR_DEVICE Values transposed() const {
    static_assert(Rows == kOwnColumns);
    return of([&](int r, int c) { return at[c][r]; });
  }
};

// The same entries as they came from memory.
template <class T, int Run, int Rows>
struct Patch {
  Fetched<T, Run> runs[Rows][kOwnColumns / Run];

  FASTCTR_DEVICE T raw(int r, int c) const { return runs[r][c / Run].raw(c % Run); }
  FASTCTR_DEVICE auto values() const {
    return Values<RealOf<T>, Rows>::of([&](int r, int c) { return runs[r][c / Run][c % Run]; });
  }
};

// A fragment gives lane t the columns 2t, 2t + 1, 2t + 8 and 2t + 9. Here those stand for 4t to 4t + 3, and
// the rows are renamed alike. Products and transposes keep a renaming that both axes share.
template <class T, int Run>
struct OfWarps {
  using Element = T;
  using Math = Mma<T>;
  using Operand = Fragment<T>;
  static constexpr int kRun = Run, kSide = kFragment, kRows = 2, kThreads = kLanes;
  using Sum = Values<float, kRows>;

  static FASTCTR_DEVICE int row(int r) { return quad_id() / 2 * 4 + 2 * r + quad_id() % 2; }
  static FASTCTR_DEVICE int column() { return kOwnColumns * quad_lane(); }

  static FASTCTR_DEVICE Operand operand(const Patch<T, Run, kRows>& patch) {
    const auto square = [&](int r, int c) { return Square<T>::of(patch.raw(r, c), patch.raw(r, c + 1)); };
    return Operand{{{square(0, 0), square(0, 2)}, {square(1, 0), square(1, 2)}}}.rounded();
  }
  static FASTCTR_DEVICE Operand operand(const Sum& values) {
    const auto square = [&](int r, int c) {
      return Square<T>::nearest(values.at[r][c], values.at[r][c + 1]);
    };
    return {{{square(0, 0), square(0, 2)}, {square(1, 0), square(1, 2)}}};
  }

  // sum + a b^T
  static FASTCTR_DEVICE Sum add_product(const Sum& sum, const Operand& a, const Operand& b) {
    Sums sums;
#pragma unroll
    for (int e = 0; e < 8; ++e) sums.halves[e / 4][e % 4] = sum.at[e % 4 / 2][e / 4 * 2 + e % 2];
    multiply(sums, a, b);
    return Sum::of([&](int r, int c) { return sums.halves[c / 2][2 * r + c % 2]; });
  }
};

template <class T, int Run>
struct OfThreads {
  using Element = T;
  using Math = Fma<RealOf<T>>;
  static constexpr int kRun = Run, kSide = kOwnColumns, kRows = kSide, kThreads = 1;
  using Sum = Values<RealOf<T>, kRows>;
  using Operand = Sum;

  static FASTCTR_DEVICE int row(int r) { return r; }
  static FASTCTR_DEVICE int column() { return 0; }

  static FASTCTR_DEVICE Operand operand(const Patch<T, Run, kRows>& patch) { return patch.values(); }
  static FASTCTR_DEVICE Operand operand(const Sum& values) { return values; }

  static FASTCTR_DEVICE Sum add_product(const Sum& sum, const Operand& a, const Operand& b) {
    return Sum::of([&](int r, int c) {
      RealOf<T> total = sum.at[r][c];
#pragma unroll
      for (int d = 0; d < kSide; ++d) total += a.at[r][d] * b.at[c][d];
      return total;
    });
  }
};

// Up to a patch's `rows` of some matrices of `columns`, which lie at different offsets from one start.
template <class Unit, class Element>
class Band {
 public:
  using T = std::remove_const_t<Element>;

  FASTCTR_DEVICE Band(Element* start, int64_t stride, int64_t rows, int columns)
      : columns_(columns - Unit::column()) {
#pragma unroll
    for (int r = 0; r < Unit::kRows; ++r) {
      own_[r] = start + Unit::row(r) * stride + Unit::column();
      present_[r] = Unit::row(r) < rows;
    }
  }

  // The patch from the column `left` on, with zeros past the edges.
  FASTCTR_DEVICE Patch<T, Unit::kRun, Unit::kRows> read(int64_t offset, int left) const {
    Patch<T, Unit::kRun, Unit::kRows> patch;
    each_run(offset, left,
             [&](int r, int c, Element* source) { patch.runs[r][c / Unit::kRun].fetch(source); });
    return patch;
  }

  FASTCTR_DEVICE void write(int64_t offset, int left, const typename Unit::Sum& sum) const {
    each_run(offset, left, [&](int r, int c, Element* target) {
      Vec<RealOf<T>, Unit::kRun> run;
#pragma unroll
      for (int e = 0; e < Unit::kRun; ++e) run[e] = sum.at[r][c + e];
      store_global(target, narrow<T>(run));
    });
  }

 private:
  template <class Visit>
  FASTCTR_DEVICE void each_run(int64_t offset, int left, Visit visit) const {
#pragma unroll
    for (int e = 0; e < Unit::kRows * kOwnColumns; e += Unit::kRun) {
      const int r = e / kOwnColumns, c = e % kOwnColumns;
      Element* run = own_[r] + (offset + left) + c;
      if (present_[r] && left + c < columns_) visit(r, c, run);
    }
  }

  Element* own_[Unit::kRows];
  bool present_[Unit::kRows];
  int columns_;  // from this thread's first on
};

}  // namespace fastctr::gpu::patches
