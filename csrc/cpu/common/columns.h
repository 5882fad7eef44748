// Blocks of samples turned on their side: [B,rows,D] tensors as matrices in scratch, with independent columns
// in the lanes, so that no lane is wasted on a small D.
//
// A column is a (sample, d). Or it is a whole sample, and then each row has D rows of "depth" in its place.
#pragma once

#include "cpu/common/move.h"
#include "cpu/common/products.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
class Columns {
 public:
  // Blocks hold whole samples, in about `block_columns` columns.
  Columns(DType dtype, int64_t batch, int64_t dim, bool whole_samples, int64_t block_columns)
      : span(whole_samples ? 1 : dim), dtype_(dtype), batch_(batch), dim_(dim) {
    block_samples = std::min(batch, samples_for(block_columns));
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

  // fn(first column, columns) for each strip of a block, in whole vectors.
  template <class Fn>
  void for_strips(Range batch, const Fn& fn) const {
    const int64_t end = round_up(columns(batch), kLanes<T>);
    for (int64_t n = 0; n < end; n += kStrip<T>) fn(n, std::min<int64_t>(kStrip<T>, end - n));
  }

  // The room that `spread` and `pool` need beside a matrix.
  int64_t spare_size(int64_t rows) const { return block_samples * round_up(rows, 4); }

  // Some rows of a tensor into the same rows of a block, with zeros up to the end of the last panel.
  void load(T* block, Input tensor, Range rows, Range batch) const {
    const Source source = samples(tensor, dtype_).at(batch.begin, rows.begin * dim_);
    block += size(rows.begin);
    if (layout.depth > 1) {
      for_lines(batch, [&](int64_t b, int64_t count) {
        transpose_stack({block + b, ld}, source.at(b), count, dim_, {rows.size(), size(1), dim_});
      });
      for (int64_t row = 0; row < rows.size(); ++row) zero_padding(block + size(row), dim_, batch);
    } else if (span == 1) {
      load_flat(block, source, rows.size(), batch);
    } else {
      copy_stack({block, ld}, source.rows_of(span), rows.size(), span, {batch.size(), span, source.ld});
      zero_padding(block, rows.size(), batch);
    }
  }

  // The rows of a block, from its first, into some rows of a tensor.
  void store(Output tensor, const T* block, Range rows, Range batch) const {
    const Target target = samples(tensor, dtype_).at(batch.begin, rows.begin * dim_);
    if (layout.depth > 1) {
      for_lines(batch, [&](int64_t b, int64_t count) {
        transpose_stack(target.at(b), {block + b, ld}, dim_, count, {rows.size(), dim_, size(1)});
      });
    } else if (span == 1) {
      store_flat(target, block, rows.size(), batch);
    } else {
      copy_stack(target.rows_of(span), {block, ld}, rows.size(), span, {batch.size(), target.ld, span});
    }
  }

  // Some elements of a [B,n] tensor into the first rows of a matrix, each across all the columns of its
  // sample. `spare` may be null where a column is a whole sample.
  void spread(T* matrix, Input tensor, Range rows, Range batch, T* spare = nullptr) const {
    const Source source = samples(tensor, dtype_).at(batch.begin, rows.begin);
    if (span == 1) return load_flat(matrix, source, rows.size(), batch);
    copy({spare, rows.size()}, source, batch.size(), rows.size());
    with_width<kLanes<T>>(span, [=, span = span, ld = ld]<int N>() {
      for (int64_t b = 0; b < batch.size(); ++b) {
        const T* values = spare + b * rows.size();
        cover<N>(span, [&](int64_t d) FASTCTR_LAMBDA {
          for (int64_t row = 0, at = b * span + d; row < rows.size(); ++row, at += ld) {
            FASTCTR_ISA::store(matrix + at, splat<N>(values[row]));
          }
        });
      }
    });
    zero_padding(matrix, rows.size(), batch);
  }

  // The opposite: the sums over each sample's columns.
  void pool(Output tensor, const T* matrix, Range rows, Range batch, T* spare = nullptr) const {
    const Target target = samples(tensor, dtype_).at(batch.begin, rows.begin);
    const int64_t count = rows.size(), quads = round_up(count, 4);
    if (span == 1) return store_flat(target, matrix, count, batch);
    with_width<kLanes<T>>(span, [=, span = span, ld = ld]<int N>() {
      for (int64_t row = 0; row < count; row += 4) {
        const T* lines[4];
        unroll<4>([&](int q) FASTCTR_LAMBDA { lines[q] = matrix + std::min(row + q, count - 1) * ld; });
        for (int64_t b = 0; b < batch.size(); ++b) {
          Vec<T, N> sum[4];
          unroll<4>([&](int q) FASTCTR_LAMBDA {
            sum[q] = lane_sums<Vec<T, N>>(span, [&](int64_t d) FASTCTR_LAMBDA {
              return FASTCTR_ISA::load<N>(lines[q] + b * span + d);
            });
          });
          FASTCTR_ISA::store(spare + b * quads + row, sum_lanes(sum[0], sum[1], sum[2], sum[3]));
        }
      }
    });
    copy(target, {spare, quads}, batch.size(), count);
  }

 private:
  // The samples that fill their strips best, with up to half as many columns again. Less than a strip is a
  // panel.
  int64_t samples_for(int64_t columns) const {
    if (columns < kStrip<T>) return ceil_div(round_up(columns, kPanel<T>), span);
    int64_t best = columns / kStrip<T> * kStrip<T>;
    for (int64_t room = best + kStrip<T>; 2 * room <= 3 * columns; room += kStrip<T>) {
      if (room % span * best < best % span * room) best = room;
    }
    return std::max<int64_t>(best / span, 1);
  }

  // fn(b, count) for a cache line of samples at a time: as many streams as the processor follows.
  template <class Fn>
  static void for_lines(Range batch, const Fn& fn) {
    for (int64_t b = 0; b < batch.size(); b += kLine<T>) fn(b, std::min<int64_t>(kLine<T>, batch.size() - b));
  }

  void load_flat(T* matrix, Source source, int64_t rows, Range batch) const {
    transpose({matrix, ld}, source, batch.size(), rows);
    zero_padding(matrix, rows, batch);
  }

  // A few samples at a time, so that their lines are finished while they are in L1.
  void store_flat(Target target, const T* matrix, int64_t rows, Range batch) const {
    for_lines(batch,
              [&](int64_t b, int64_t count) { transpose(target.at(b), {matrix + b, ld}, rows, count); });
  }

  void zero_padding(T* matrix, int64_t rows, Range batch) const {
    zero(matrix + columns(batch), ld, rows, padded_columns(batch) - columns(batch));
  }

  DType dtype_;
  int64_t batch_, dim_;
};

// The columns of a block with depth, as far as `elements` for each sample let it stay in L2.
inline int64_t deep_columns(int64_t elements, int64_t most) {
  return std::clamp<int64_t>(kDeepBlockElements / elements, 1, most);
}

}  // namespace fastctr::cpu::FASTCTR_ISA
