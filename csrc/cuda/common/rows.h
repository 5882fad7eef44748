// A row of sixteen numbers to each lane: how a kernel scales or sums the rows of a product, without knowing
// which element of a fragment is which.
#pragma once

#include "cuda/common/product.h"

namespace fastctr::gpu {

// Finished sums, one fragment wide, with a row for each lane.
template <class Real>
using Strip = Piece<Real, 24>;

// A row moves as four runs of four. Half of the lanes take their runs in another order, which spares lines
// that are 8 mod 16 elements apart all bank conflicts. So element e is column `column(e)`.
template <class Real>
class Row {
 public:
  static FASTCTR_DEVICE int column(int e) { return e ^ ((lane_id() ^ lane_id() >> 1) & kRun); }

  FASTCTR_DEVICE Real& operator[](int e) { return at_[e]; }
  FASTCTR_DEVICE Real operator[](int e) const { return at_[e]; }

  // From a line that is aligned to four elements.
  template <class T>
  FASTCTR_DEVICE void read(const T* line) {
#pragma unroll
    for (int first = 0; first < kFragment; first += kRun) {
      Fetched<T, kRun> run;
      run.fetch(line + column(first));
#pragma unroll
      for (int e = 0; e < kRun; ++e) at_[first + e] = run[e];
    }
  }

  // From `count` elements of any alignment, and zeros after them.
  template <class T>
  FASTCTR_DEVICE void read(const T* line, int count) {
    if (count == kFragment && aligned(line, 0, kRun)) return read(line);
#pragma unroll
    for (int e = 0; e < kFragment; ++e) at_[e] = column(e) < count ? widen(line[column(e)]) : 0;
  }

  // Zeros from column `count` on, where there may be anything.
  FASTCTR_DEVICE void keep(int count) {
    if (count == kFragment) return;
#pragma unroll
    for (int e = 0; e < kFragment; ++e) at_[e] = column(e) < count ? at_[e] : 0;
  }

  FASTCTR_DEVICE Real dot(const Row& other) const {
    Real even = 0, odd = 0;
#pragma unroll
    for (int e = 0; e < kFragment; e += 2) {
      even += at_[e] * other[e];
      odd += at_[e + 1] * other[e + 1];
    }
    return even + odd;
  }

  // Writes the row, times a factor, as operands of a policy.
  template <class Math>
  FASTCTR_DEVICE void write(typename Math::Operand* line, Real factor = 1) const {
#pragma unroll
    for (int first = 0; first < kFragment; first += kRun) {
      Vec<typename Math::Operand, kRun> run;
#pragma unroll
      for (int e = 0; e < kRun; ++e) run[e] = Math::operand(factor * at_[first + e]);
      store(line + column(first), run);
    }
  }

 private:
  static constexpr int kRun = 4;
  Real at_[kFragment] = {};
};

// Tile `index` of an axis that is cut into tiles of `size`. Its count is not positive past the end.
FASTCTR_DEVICE Span tile_of(int64_t extent, int size, int64_t index) {
  return {index * size, at_most(size, extent - index * size)};
}

}  // namespace fastctr::gpu
