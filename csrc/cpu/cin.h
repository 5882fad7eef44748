// A CIN layer as matrix products, with the products z of hidden and x formed in L1 just before they are used:
//
//   y  = W z         [H,T] [T,N]     cin.cpp
//   dz = W^T dy      [T,H] [H,N]     cin_backward.cpp, and from dz the gradients of hidden and x
//   dW = dy z^T      [H,N] [N,T]     cin_backward.cpp
//
// T counts the pairs (k,f): a triangle of them when the layer is symmetric and W is folded. A column of N is
// a (sample, d), or a whole sample when the products are summed over d first. The columns go in blocks of
// whole samples, copied to scratch as row-major matrices; the pairs go in slabs of whole rows k.
#pragma once

#include <numeric>

#include "api/cin.h"
#include "cpu/move.h"
#include "cpu/products.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
class CinPlan {
 public:
  // Blocks have about `block_columns` columns.
  CinPlan(const CinLayer& layer, bool pools_first, int64_t block_columns)
      : layer(layer),
        span(pools_first ? 1 : layer.dim),
        pairs{layer.in_maps, layer.fields,
              !layer.hidden && layer.batch * span >= kFoldColumns ? Pairs::upper : Pairs::full} {
    const int64_t depth = layer.dim / span;
    if (depth > 1)
      block_columns = std::clamp<int64_t>(kDeepElements / (depth * layer.fields), 1, block_columns);
    // Whole panels where a number of samples near the wanted one gives them.
    const int64_t unit = kPanel<T> / std::gcd<int64_t>(span, kPanel<T>),
                  wanted = ceil_div(block_columns, span);
    block_samples = unit * span <= std::max<int64_t>(2 * block_columns, kPanel<T>)
                        ? std::max(unit, wanted / unit * unit)
                        : wanted;
    block_samples = std::min(block_samples, layer.batch);
    ld = padded_ld<T>(round_up(block_samples * span, kPanel<T>));
    layout = {depth, padded_ld<T>(depth * ld), ld};
  }

  const CinLayer& layer;
  const int64_t span;  // the columns of a sample
  const Pairs pairs;
  int64_t block_samples, ld;  // `ld` is the row length of y and dy
  LaneLayout layout;          // of hidden, x and their gradients

  int64_t blocks() const { return ceil_div(layer.batch, block_samples); }
  Range batch(int64_t block) const { return block_of(layer.batch, block_samples, block); }
  int64_t columns(Range batch) const { return batch.size() * span; }
  int64_t padded_columns(Range batch) const { return round_up(columns(batch), kPanel<T>); }
  int64_t work() const {
    return round_up(layer.batch * span, kPanel<T>) * pairs.count() * (layer.out_maps + layout.depth);
  }
  bool folded() const { return pairs.shape != Pairs::full; }

  // Scratch for a block of x, and of hidden if the layer has one.
  int64_t x_size() const { return layer.fields * layout.row_stride; }
  int64_t hidden_size() const { return layer.hidden ? layer.in_maps * layout.row_stride : 0; }

  // Some rows of a [B,rows,D] tensor into the same rows of a block, with zeros up to the end of the last
  // panel.
  void load(T* block, Input tensor, Range rows, Range batch) const {
    const Source source = samples(tensor, layer.dtype).at(batch.begin, rows.begin * layer.dim);
    block += rows.begin * layout.row_stride;
    if (layout.depth > 1) {
      for (int64_t row = 0; row < rows.size(); ++row) {
        T* target = block + row * layout.row_stride;
        transpose({target, ld}, source.at(0, row * layer.dim), batch.size(), layer.dim);
        zero_padding(target, layer.dim, batch);
      }
      return;
    }
    if (span == 1) {
      transpose({block, ld}, source, batch.size(), rows.size());
    } else {
      for (int64_t b = 0; b < batch.size(); ++b)
        copy({block + b * span, ld}, source.at(b).rows_of(span), rows.size(), span);
    }
    zero_padding(block, rows.size(), batch);
  }

  // The rows of a block, from its first, into some rows of a [B,rows,D] tensor.
  void store(Output tensor, const T* block, Range rows, Range batch) const {
    const Target target = samples(tensor, layer.dtype).at(batch.begin, rows.begin * layer.dim);
    if (layout.depth > 1) {
      for (int64_t row = 0; row < rows.size(); ++row) {
        transpose(target.at(0, row * layer.dim), {block + row * layout.row_stride, ld}, layer.dim,
                  batch.size());
      }
    } else if (span == 1) {
      transpose(target, {block, ld}, rows.size(), batch.size());
    } else {
      for (int64_t b = 0; b < batch.size(); ++b)
        copy(target.at(b).rows_of(span), {block + b * span, ld}, rows.size(), span);
    }
  }

  void zero_padding(T* block, int64_t rows, Range batch) const {
    zero(block + columns(batch), ld, rows, padded_columns(batch) - columns(batch));
  }

  // Loads x and the given rows of hidden. Returns the block that stands for hidden.
  const T* load_inputs(T* hidden, T* x, Range rows, Range batch) const {
    load(x, layer.x, {0, layer.fields}, batch);
    if (!layer.hidden) return x;
    load(hidden, layer.hidden, rows, batch);
    return hidden;
  }

  // W as [H,T]: the tensor itself, or W[h,k,f] + W[h,f,k] over the triangle.
  Source weight(Runtime& runtime) const {
    const int64_t n = layer.fields, terms = pairs.count();
    const Source stored{layer.weight, layer.in_maps * n, layer.dtype};
    if (!folded()) return stored;
    T* triangle = runtime.scratch<T>(layer.out_maps * terms);
    const Workers workers(runtime, layer.out_maps, 8 * layer.out_maps * terms);
    const auto spares = workers.scratch<T>(spare_for<T>(layer.dtype, n * n));
    workers.split([&](Range maps, int64_t worker) {
      T* next = triangle + maps.begin * terms;
      for (int64_t h = maps.begin; h < maps.end; ++h) {
        const T* w = as_real(stored.at(h), n * n, spares[worker]);
        for (int64_t k = 0; k < n; ++k) {
          *next++ = w[k * n + k];
          for (int64_t f = k + 1; f < n; ++f) *next++ = w[k * n + f] + w[f * n + k];
        }
      }
    });
    return {triangle, terms};
  }

 private:
  static constexpr int64_t kFoldColumns = 64;       // below this, folding costs more than it saves
  static constexpr int64_t kDeepElements = 40'000;  // of a block of x with its depth, to stay in L2
};

}  // namespace fastctr::cpu::FASTCTR_ISA
