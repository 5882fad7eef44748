// Blocks of samples turned on their side: [B,rows,D] tensors as matrices in scratch, with independent columns
// in the lanes, so that no lane is wasted on a small D.
//
// A column is a (sample, d). Or it is a whole sample, and then each row has D rows of "depth" in its place.
#pragma once

#include <numeric>

#include "cpu/move.h"
#include "cpu/products.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
class Columns {
 public:
  // Blocks hold whole samples, in about `block_columns` columns: whole panels, if a number near that gives
  // them.
  Columns(DType dtype, int64_t batch, int64_t dim, bool whole_samples, int64_t block_columns)
      : span(whole_samples ? 1 : dim), dtype_(dtype), batch_(batch), dim_(dim) {
    const int64_t unit = kPanel<T> / std::gcd<int64_t>(span, kPanel<T>),
                  wanted = ceil_div(block_columns, span);
    const bool near = unit * span <= std::max<int64_t>(2 * block_columns, kPanel<T>);
    block_samples = std::min(batch, near ? std::max(unit, wanted / unit * unit) : wanted);
    ld = padded_ld<T>(round_up(block_samples * span, kPanel<T>));
    layout = {dim / span, padded_ld<T>(dim / span * ld), ld};
  }

  const int64_t span;  // the columns of a sample
  int64_t block_samples;
  int64_t ld;  // of a matrix with no depth
  LaneLayout layout;

  int64_t blocks() const { return ceil_div(batch_, block_samples); }
  Range batch(int64_t block) const { return block_of(batch_, block_samples, block); }
  int64_t columns(Range batch) const { return batch.size() * span; }
  int64_t padded_columns(Range batch) const { return round_up(columns(batch), kPanel<T>); }
  int64_t size(int64_t rows) const { return rows * layout.row_stride; }

  // Some rows of a tensor into the same rows of a block, with zeros up to the end of the last panel.
  void load(T* block, Input tensor, Range rows, Range batch) const {
    const Source source = samples(tensor, dtype_).at(batch.begin, rows.begin * dim_);
    block += size(rows.begin);
    if (layout.depth > 1) {
      for (int64_t row = 0; row < rows.size(); ++row)
        load_flat(block + size(row), source.at(0, row * dim_), dim_, batch);
    } else if (span == 1) {
      load_flat(block, source, rows.size(), batch);
    } else {
      for (int64_t b = 0; b < batch.size(); ++b)
        copy({block + b * span, ld}, source.at(b).rows_of(span), rows.size(), span);
      zero_padding(block, rows.size(), batch);
    }
  }

  // The rows of a block, from its first, into some rows of a tensor.
  void store(Output tensor, const T* block, Range rows, Range batch) const {
    const Target target = samples(tensor, dtype_).at(batch.begin, rows.begin * dim_);
    if (layout.depth > 1) {
      for (int64_t row = 0; row < rows.size(); ++row)
        transpose(target.at(0, row * dim_), {block + size(row), ld}, dim_, batch.size());
    } else if (span == 1) {
      transpose(target, {block, ld}, rows.size(), batch.size());
    } else {
      for (int64_t b = 0; b < batch.size(); ++b)
        copy(target.at(b).rows_of(span), {block + b * span, ld}, rows.size(), span);
    }
  }

  // Some elements of a [B,n] tensor into the first rows of a matrix, each across all the columns of its
  // sample. `spare` is as large as the matrix, and needed only if a sample has several columns.
  void spread(T* matrix, Input tensor, Range rows, Range batch, T* spare = nullptr) const {
    const Source source = samples(tensor, dtype_).at(batch.begin, rows.begin);
    if (span == 1) return load_flat(matrix, source, rows.size(), batch);
    transpose({spare, batch.size()}, source, batch.size(), rows.size());
    with_width<kLanes<T>>(span, [=, span = span, ld = ld]<int N>() {
      for (int64_t row = 0; row < rows.size(); ++row) {
        for (int64_t b = 0; b < batch.size(); ++b) {
          const auto value = splat<N>(spare[row * batch.size() + b]);
          T* run = matrix + row * ld + b * span;
          cover<N>(span, [&](int64_t d) FASTCTR_LAMBDA { FASTCTR_ISA::store(run + d, value); });
        }
      }
    });
    zero_padding(matrix, rows.size(), batch);
  }

  // The opposite: the sums over each sample's columns.
  void pool(Output tensor, const T* matrix, Range rows, Range batch, T* spare = nullptr) const {
    const Target target = samples(tensor, dtype_).at(batch.begin, rows.begin);
    const int64_t count = rows.size();
    if (span == 1) return transpose(target, {matrix, ld}, count, batch.size());
    transpose({spare, count}, {matrix, ld}, count, columns(batch));
    sum_rows(target, {spare, count}, span, count, batch.size(), span * count);
  }

 private:
  void load_flat(T* matrix, Source source, int64_t rows, Range batch) const {
    transpose({matrix, ld}, source, batch.size(), rows);
    zero_padding(matrix, rows, batch);
  }

  void zero_padding(T* matrix, int64_t rows, Range batch) const {
    zero(matrix + columns(batch), ld, rows, padded_columns(batch) - columns(batch));
  }

  DType dtype_;
  int64_t batch_, dim_;
};

// The columns of a block with depth, as far as `elements` for each sample let it stay in L2.
inline int64_t deep_columns(int64_t elements, int64_t most) {
  return std::clamp<int64_t>(40'000 / elements, 1, most);
}

}  // namespace fastctr::cpu::FASTCTR_ISA
