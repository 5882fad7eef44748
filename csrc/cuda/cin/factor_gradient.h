// The gradients of a CIN layer's factors on the tensor cores. With G the gradient at the maps, dP^T = G^T W,
// and
//
//   grad_hidden[k] = sum over f of dP[k,f] * x[f]        in registers, complete at the end of a band
//   grad_x[f] = sum over k of dP[k,f] * hidden[k]        in a table in shared memory, complete at the end
//
// A block takes a tile of the columns, and each warp 32 of them, with G in its registers. Of a patch of dP, a
// lane gets all eight k of one f, for four columns, and contracts them where they lie. No two lanes add to
// the same place.
//
// First the block writes its G as a plain padded tile, which weight_gradient.h reads too.
#pragma once

#include "cuda/cin/columns.h"
#include "cuda/cin/weights.h"

namespace fastctr::gpu {

template <class T, int Maps>
struct CinFactorGradient {
  using Math = Mma<T>;
  using Stream = WeightStream<T, Maps>;
  using Columns = WarpColumns<T, 32>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes, kMinBlocks = Maps * sizeof(T) > 64 ? 2 : 3;
  static constexpr int kSlab = 32, kStride = kColumnStride<T>, kTableStride = kColumnStride<float>;
  static constexpr int kDeep = Maps / kFragment;

  struct Shared {  // the table follows, and then the lines of x
    union {
      typename Stream::Stages weight;
      T incoming[2][kSlab * kStride];  // before the weight comes: slabs of `grad_maps` and of `maps`
    };
    T slab[kSlab * kStride];  // of `hidden`, each band of which gives way to its gradient
  };

  CinLayerBackward call;
  Terms terms;
  ColumnTiles tiles;
  int map_tiles;
  const typename Stream::Halves* weight;  // null where no factor's gradient is wanted
  T* packed_grad;                         // [tile - first_tile][map_tiles * Maps][128]
  float* bias_parts;                      // [tile][warp][H], optional
  int64_t first_tile;

  int64_t table_bytes() const {
    return int64_t{terms.x_rows()} * (kTableStride * sizeof(float) + kStride * sizeof(T));
  }

  FASTCTR_DEVICE void operator()() const {
    const int64_t tile = first_tile + blockIdx.x;
    const int left = 32 * warp_id();
    const Columns columns(tiles, tile, left);
    T* grad = packed_grad + int64_t{blockIdx.x} * map_tiles * Maps * kTileColumns + left;
    T* slab = shared<Shared>().slab + left;
    float* table = reinterpret_cast<float*>(&shared<Shared>() + 1);
    T* x = reinterpret_cast<T*>(table + terms.x_rows() * kTableStride) + left;
    if (weight) columns.fetch(x, kStride, call.x, {0, terms.fields, terms.x_rows()});
    if (weight && call.hidden) columns.fetch(slab, kStride, call.hidden, slab_at(0));
    pack_gradient(grad, columns, tile);
    if (!weight) return;
    __syncthreads();
    contract(grad, slab, x, table + left, columns);
    __syncwarp();
    if (call.grad_x)
      columns.write(call.grad_x, table + left, kTableStride, {0, terms.fields, 0}, call.add_to_x);
  }

 private:
  FASTCTR_DEVICE RowRange slab_at(int top) const { return {top, min(kSlab, terms.in_maps - top), kSlab}; }

  // G = grad_maps + grad_pooled, where the maps are positive. A lane takes two columns of every other row.
  FASTCTR_DEVICE void pack_gradient(T* grad, const Columns& columns, int64_t tile) const {
    constexpr int kOwn = kSlab / 2;
    const int first = lane_id() / 16, column = lane_id() % 16 * 2;
    const T *pooled = columns.sample_of(column, call.grad_pooled),
            *next_pooled = columns.sample_of(column + 1, call.grad_pooled);
    T *own = shared<Shared>().incoming[0] + 32 * warp_id(),
      *maps = shared<Shared>().incoming[1] + 32 * warp_id();
#pragma unroll 1
    for (int top = 0; top < map_tiles * Maps; top += kSlab) {
      const RowRange rows{top, at_most(kSlab, call.out_maps - top), kSlab};
#pragma unroll 1
      for (int part = 0; part < 2; ++part) {
        const Input source = part ? call.maps : call.grad_maps;
        if (source) columns.fetch(part ? maps : own, kStride, source, rows);
      }
      __pipeline_commit();
      Square<T> values[kOwn];
      if (call.grad_pooled) read_pooled(values, pooled, next_pooled, top + first, rows.count - first);
      __pipeline_wait_prior(0);
      __syncwarp();

      float pairs[kOwn][2];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        Fetched<T, 2> more;
        if (call.grad_maps) more.fetch(own + (first + 2 * i) * kStride + column);
#pragma unroll
        for (int e = 0; e < 2; ++e) pairs[i][e] = widen(values[i][e]) + more[e];
      }
      if (call.maps) {
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          Fetched<T, 2> signs;
          signs.fetch(maps + (first + 2 * i) * kStride + column);
#pragma unroll
          for (int e = 0; e < 2; ++e) pairs[i][e] = signs[e] <= 0 ? 0 : pairs[i][e];
        }
      }
      T* target = grad + (top + first) * kTileColumns + column;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        store_global(target + 2 * i * kTileColumns,
                     same_bits<Vec<T, 2>>(Square<T>::nearest(pairs[i][0], pairs[i][1])));
      }
      __syncwarp();
      if (!bias_parts) continue;
      float sums[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) sums[i] = pairs[i][0] + pairs[i][1];
      share_sums<16>(sums);
      if (const int row = first + column; row < rows.count) {
        bias_parts[(tile * kWarps + warp_id()) * call.out_maps + top + row] = sums[0];
      }
    }
  }

  // Every other one of `count` maps from `top` on, for two columns. With an even D they are of one sample.
  FASTCTR_DEVICE void read_pooled(Square<T> (&values)[kSlab / 2], const T* first, const T* second, int top,
                                  int count) const {
    const auto at = [&](const T* sample, int i) {
      return fetch_if(sample && 2 * i < count, sample + top + 2 * i).raw();
    };
    if (tiles.dim % 2 == 0) {
#pragma unroll
      for (int i = 0; i < kSlab / 2; ++i) values[i] = Square<T>::both(at(first, i));
    } else {
#pragma unroll
      for (int i = 0; i < kSlab / 2; ++i) values[i] = Square<T>::of(at(first, i), at(second, i));
    }
  }

  FASTCTR_DEVICE void contract(const T* grad, T* slab, const T* x, float* table,
                               const Columns& columns) const {
    Stream stream(shared<Shared>().weight, weight, map_tiles * terms.patches());
    // This lane's columns, in the rows f = t mod 4, which are its alone.
    float* own_table = table + quad_lane() * kTableStride + 4 * quad_id();
    const int own = quad_lane() * kStride + 4 * quad_id();
    for (int f = 0; f < terms.x_rows(); f += Patch::kWide) store<4>(own_table + f * kTableStride, {});

    Fragment<T> gradient[2][kDeep];
#pragma unroll 1
    for (int k = 0; k < terms.in_maps; k += Patch::kHigh) {
      const RowRange slab_rows = slab_at(k & -kSlab);
      if (k > 0 && k % kSlab == 0 && call.hidden) {
        columns.fetch(slab, kStride, call.hidden, slab_rows);
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __syncwarp();
      }
      const T* band = terms.symmetric ? x + k * kStride : slab + k % kSlab * kStride;
      Vec<float, 4> hidden[Patch::kHigh];
#pragma unroll
      for (int i = 0; i < Patch::kHigh; ++i) hidden[i] = read_four(band + i * kStride + 4 * quad_id());

      float band_sums[Patch::kTerms] = {};  // [k % 4][k / 4][column]
#pragma unroll 1
      for (int map_tile = 0; map_tile < map_tiles; ++map_tile) {
        if (k == 0 || map_tiles > 1) read_gradient(gradient, grad + map_tile * Maps * kTileColumns);
#pragma unroll 1
        for (int f = terms.band_start(k).f; f < terms.fields; f += Patch::kWide) {
          const auto& patch = stream.next();
          contract_patch(patch, gradient, hidden, read_four(x + own + f * kStride), band_sums,
                         own_table + f * kTableStride);
        }
      }

      share_sums<4>(band_sums);
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vec<float, 4> sums{};
        if (terms.symmetric) sums = load<4>(own_table + (k + 4 * half) * kTableStride);
#pragma unroll
        for (int c = 0; c < 4; ++c) sums[c] += band_sums[4 * half + c];
        if (terms.symmetric) {
          store(own_table + (k + 4 * half) * kTableStride, sums);
        } else {
          store(slab + own + (k % kSlab + 4 * half) * kStride, narrow<T>(sums));
        }
      }
      if (k + Patch::kHigh < slab_rows.top + slab_rows.count) continue;
      __syncwarp();
      if (call.grad_hidden) columns.write(call.grad_hidden, slab, kStride, slab_rows, call.add_to_hidden);
      __syncwarp();
    }
  }

  static FASTCTR_DEVICE Vec<float, 4> read_four(const T* source) {
    Fetched<T, 4> run;
    run.fetch(source);
    return {run[0], run[1], run[2], run[3]};
  }

  static FASTCTR_DEVICE void read_gradient(Fragment<T> (&gradient)[2][kDeep], const T* grad) {
#pragma unroll
    for (int j = 0; j < 2 * kDeep; ++j) {
      Square<T> squares[4];
      read_lane_columns(squares, grad + j * kSquare * kTileColumns, kTileColumns);
#pragma unroll
      for (int c = 0; c < 4; ++c) gradient[c / 2][j / 2].at[c % 2][j % 2] = squares[c];
    }
  }

  static FASTCTR_DEVICE void contract_patch(const typename Stream::Halves& patch,
                                            const Fragment<T> (&gradient)[2][kDeep],
                                            const Vec<float, 4> (&hidden)[Patch::kHigh],
                                            const Vec<float, 4>& x, float (&band_sums)[Patch::kTerms],
                                            float* table) {
    Vec<float, 4> field_sums = load<4>(table);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Sums sums[2];  // of two columns each
#pragma unroll
      for (int j = 0; j < kDeep; ++j) {
        const Fragment<T> weight = patch.at[half][j].read();
        multiply(sums[0], gradient[0][j], weight);
        multiply(sums[1], gradient[1][j], weight);
      }
#pragma unroll
      for (int e = 0; e < 16; ++e) {
        const int k = e / 4, c = e % 4;
        const float term = sums[c / 2].halves[k / 2][c % 2 * 2 + k % 2];
        band_sums[8 * k + 4 * half + c] += term * x[c];
        field_sums[c] += term * hidden[4 * half + k][c];
      }
    }
    store(table, field_sums);
  }
};

}  // namespace fastctr::gpu
