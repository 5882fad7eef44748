// The operands of a CIN layer on FMA, for any shape.
//
// One launch first copies the operands into padded, aligned tiles of the policy's type, folding the weight
// and masking the gradient on its way. The kernels of fma_products.h then need no bounds, strides or dtypes
// in their main loops. All padding is zero, and a padded column belongs to no sample.
#pragma once

#include "cuda/cin/terms.h"
#include "cuda/common/launch.h"
#include "cuda/common/tile.h"

namespace fastctr::gpu {

inline constexpr int kTileTerms = 128;

FASTCTR_HOST_DEVICE inline int64_t padded(const Terms& terms) {
  return round_up(int64_t{terms.patches()} * Patch::kTerms, kTileTerms);
}

// Columns [first, end) of the B x D, in tiles of 128.
struct Columns {
  int64_t first, end, dim;

  FASTCTR_HOST_DEVICE int64_t tiles() const { return ceil_div(end - first, kTileColumns); }
  FASTCTR_HOST_DEVICE int64_t groups() const { return ceil_div(end - first, kPiece); }
};

// A lane's walk over 32 rows by 32 columns of a [B,rows,D] tensor. Lanes lie along whichever is adjacent in
// memory: the columns, or for D = 1 the rows.
struct PieceWalk {
  bool along_rows;
  int steps;  // those inside the tensor
  int64_t b, row, d, dim;

  FASTCTR_DEVICE PieceWalk(const Columns& columns, int64_t left, int top, int rows)
      : along_rows(columns.dim == 1), row(top + (along_rows ? lane_id() : 0)), dim(columns.dim) {
    const int64_t n = columns.first + left + (along_rows ? 0 : lane_id());
    steps = row < rows && n < columns.end ? at_most(kPiece, along_rows ? columns.end - n : rows - row) : 0;
    b = n / dim;
    d = n - b * dim;
  }

  // The walk through a tensor of [B,rows,D]; of [B,rows], or [rows] with a stride of 0; and of [32][32] on
  // chip.
  template <class T, class View>
  FASTCTR_DEVICE Cursor<T> in_maps(const View& view) const {
    return {view.template sample<T>(b) + row * dim + d, along_rows ? view.stride : dim};
  }
  template <class T>
  FASTCTR_DEVICE Cursor<const T> in_pooled(const Input& view) const {
    return {view.sample<T>(b) + row, along_rows ? view.stride : 1};
  }
  template <class Real>
  FASTCTR_DEVICE Cursor<Real, int> in_piece(Real* corner, int stride) const {
    return {corner + lane_id() * (along_rows ? stride : 1), along_rows ? 1 : stride};
  }

  // The next values of a walk that has taken `done` steps, all requested at once. Past its end, none.
  template <class T, int Count, class Source>
  FASTCTR_DEVICE void read(Fetched<T> (&values)[Count], Cursor<Source>& cursor, int done) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const T* at = cursor.next();
      if (i < steps - done) values[i].fetch(at);
    }
  }
};

// A tensor as [tile][row][128 columns].
template <class Operand>
struct Packed {
  Operand* data = nullptr;
  int rows = 0;

  FASTCTR_DEVICE Operand* at(int64_t tile, int row) const {
    return data + (tile * rows + row) * kTileColumns;
  }
};

template <class Math>
struct Operands {
  using Operand = typename Math::Operand;
  DType dtype;
  int out_maps;
  Terms terms;
  Columns columns;
  Packed<Operand> x, hidden, grad;  // `hidden` is `x` in a symmetric layer; `grad` is for the backward
  Operand* weight;                  // [padded maps][padded terms], and for the backward its transpose
  int padded_maps;
};

// A warp packs 32 x 32 of one tensor. The blocks after those pack the weight, an element a thread.
template <class Policy>
struct Pack {
  using Math = Policy;
  using Operand = typename Math::Operand;
  using Real = typename Math::Real;
  static constexpr int kWarps = kTileColumns / kPiece, kThreads = kWarps * kLanes, kMinBlocks = 5;
  using Shared = Piece<Real, kPiece + 1>[kWarps];

  Operands<Math> to;
  Input x, hidden, grad_maps, grad_pooled, maps;
  const void* weight;  // null when it is packed already, or not needed
  Real* grad_sums;     // [groups of 32 columns][H], optional: the parts of the bias gradient

  FASTCTR_HOST_DEVICE static int slabs(int rows) { return (rows + kPiece - 1) / kPiece; }
  FASTCTR_HOST_DEVICE int factor_slabs() const {
    return slabs(to.x.rows) + (hidden ? slabs(to.hidden.rows) : 0);
  }
  FASTCTR_HOST_DEVICE int slabs_a_tile() const { return factor_slabs() + slabs(to.grad.rows); }
  FASTCTR_HOST_DEVICE int64_t tensor_blocks() const { return to.columns.tiles() * slabs_a_tile(); }
  int64_t blocks() const {
    return tensor_blocks() + (weight ? to.padded_maps * padded(to.terms) / kThreads : 0);
  }

  FASTCTR_DEVICE void operator()() const {
    with_storage<Operand>(to.dtype, [&]<class T>(Tag<T>) {
      if (blockIdx.x < tensor_blocks()) {
        pack_slab<T>(blockIdx.x / slabs_a_tile(), blockIdx.x % slabs_a_tile());
      } else {
        pack_weight<T>(static_cast<unsigned>(blockIdx.x - tensor_blocks()));
      }
    });
  }

 private:
  template <class T>
  FASTCTR_DEVICE void pack_slab(int64_t tile, int slab) const {
    const bool is_x = slab < slabs(to.x.rows), is_grad = slab >= factor_slabs();
    const Input source = is_x ? x : is_grad ? grad_maps : hidden;
    const Packed<Operand> target = is_x ? to.x : is_grad ? to.grad : to.hidden;
    const int rows = is_x ? to.terms.fields : is_grad ? to.out_maps : to.terms.in_maps;
    const int top = (slab - (is_x ? 0 : is_grad ? factor_slabs() : slabs(to.x.rows))) * kPiece;
    const int64_t group = tile * kWarps + warp_id();
    const PieceWalk walk(to.columns, group * kPiece, top, rows);
    auto& piece = shared<Shared>()[warp_id()];

    constexpr int kInFlight = 8;
    auto values = walk.in_maps<const T>(source), signs = walk.in_maps<const T>(maps);
    auto pooled = walk.in_pooled<T>(grad_pooled);
    auto staged = walk.in_piece(piece.at[0], piece.kStride);
    const int count = at_most(kPiece, target.rows - top);
#pragma unroll 1
    for (int done = 0; done < (walk.along_rows ? kPiece : count); done += kInFlight) {
      Fetched<T> value[kInFlight], more[kInFlight], sign[kInFlight];
      if (source) walk.read(value, values, done);
      if (is_grad && grad_pooled) walk.read(more, pooled, done);
      if (is_grad && maps) walk.read(sign, signs, done);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        *staged.next() = is_grad && maps && sign[i][0] <= 0 ? 0 : value[i][0] + more[i][0];
      }
    }
    __syncwarp();

    Operand* out = target.at(tile, top) + warp_id() * kPiece + lane_id();
#pragma unroll 8
    for (int r = 0; r < count; ++r) out[r * kTileColumns] = piece.at[r][lane_id()];
    if (is_grad && grad_sums && top + lane_id() < rows) {
      Real sum = 0;
#pragma unroll 8
      for (int c = 0; c < kPiece; ++c) sum += piece.at[lane_id()][c];
      grad_sums[(to.columns.first / kPiece + group) * rows + top + lane_id()] = sum;
    }
  }

  template <class T>
  FASTCTR_DEVICE void pack_weight(unsigned block) const {
    static_assert(kThreads == kTileTerms);
    const Terms& terms = to.terms;
    const unsigned blocks_a_map = static_cast<unsigned>(padded(terms) / kThreads);
    const int h = block / blocks_a_map;
    const Patch patch = terms.patch(block % blocks_a_map * kWarps + warp_id());
    const int k = patch.k + lane_id() / Patch::kWide, f = patch.f + lane_id() % Patch::kWide;
    const Real value = TermWeight{weight, to.out_maps, terms}.at<T>(h, k, f);
    const int64_t term = int64_t{block % blocks_a_map} * kThreads + threadIdx.x;
    to.weight[to.grad.rows ? term * to.padded_maps + h : h * padded(terms) + term] = value;
  }
};

}  // namespace fastctr::gpu
