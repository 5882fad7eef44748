// The three matrix products of a CIN layer on FMA, over the operands of fma_layout.h. With G the gradient of
// the maps:
//
//   FmaMaps             maps = W P        a block: up to 64 maps x 128 columns, a patch of terms a step
//   FmaWeightGradient   dW = G P^T        a block: up to 64 maps x 128 terms, over its share of the columns
//   FmaFactorGradient   dP = W^T G        a block: 128 columns, all the terms, each patch of dP used at once
//
// P and dP exist only a few patches at a time, in shared memory.
#pragma once

#include "cuda/cin/fma_layout.h"

namespace fastctr::gpu {

using CinBlock = Team<4>;

// A run of columns of one factor.
template <class Math>
struct Factor {
  using Real = typename Math::Real;
  static constexpr int kColumns = 4;
  Vec<Real, kColumns> values;

  FASTCTR_DEVICE void read(const Real* source) { values = load<kColumns>(source); }

  FASTCTR_DEVICE void write_product(Real* target, const Factor& other) const {
    Vec<Real, kColumns> product;
#pragma unroll
    for (int e = 0; e < kColumns; ++e) product[e] = values[e] * other.values[e];
    store(target, product);
  }
};

template <class Policy, int Maps>
struct FmaMaps {
  using Math = Policy;
  using Real = typename Math::Real;
  static constexpr int kThreads = CinBlock::kThreads, kMinBlocks = 2;

  struct Stage {
    Panel<Math, Depth::inner, Maps, Patch::kTerms> weight;
    Panel<Math, Depth::outer, kTileColumns, Patch::kTerms> products;
  };
  union Shared {
    Stage stages[kStagesOf<Math>];
    Piece<Real, 36> pieces[4];
  };

  Operands<Math> in;
  const void* bias;
  bool relu;
  Output maps;

  int64_t blocks() const { return in.columns.tiles() * (in.padded_maps / Maps); }

  FASTCTR_DEVICE void operator()() const {
    Shared& memory = shared<Shared>();
    const int tile = blockIdx.x / (in.padded_maps / Maps), top = blockIdx.x % (in.padded_maps / Maps) * Maps;
    const int64_t terms = padded(in.terms);
    const auto* weight = in.weight + top * terms;

    // A thread forms the products of one f with several k. Its k stay in registers along a row of patches.
    constexpr int kRun = Factor<Math>::kColumns, kRuns = kTileColumns / kRun, kOwn = Patch::kTerms / kRun;
    const int column = threadIdx.x % kRuns * kRun;
    const int f = threadIdx.x / kRuns % Patch::kWide, k = threadIdx.x / kRuns / Patch::kWide * kOwn;
    const auto* x_rows = in.x.at(tile, f) + column;
    const auto* hidden_rows = in.hidden.at(tile, k) + column;
    Factor<Math> x, hidden[kOwn];
    Patch patch{0, 0};

    WarpTile<Math, Maps, kPiece> sums;
    pipeline<CinBlock, kStagesOf<Math>>(
        in.terms.patches(),
        [&](int step, int stage) {
          memory.stages[stage].weight.template fetch<CinBlock>(weight + int64_t{step} * Patch::kTerms, terms);
          x.read(x_rows + patch.f * kTileColumns);
          if (patch.f == in.terms.band_start(patch.k).f) {
#pragma unroll
            for (int i = 0; i < kOwn; ++i) hidden[i].read(hidden_rows + (patch.k + i) * kTileColumns);
          }
          patch = in.terms.after(patch);
        },
        [&](int stage) {
#pragma unroll
          for (int i = 0; i < kOwn; ++i) {
            x.write_product(memory.stages[stage].products.at(column, (k + i) * Patch::kWide + f), hidden[i]);
          }
        },
        [&](int, int stage) {
          sums.multiply(memory.stages[stage].weight, 0, memory.stages[stage].products, warp_id() * kPiece);
        });

    auto& piece = memory.pieces[warp_id()];
    sums.drain(piece, [&](int down, int across) {
      const int first = top + down;
      const PieceWalk walk(in.columns, int64_t{tile} * kTileColumns + warp_id() * kPiece + across, first,
                           in.out_maps);
      with_storage<typename Math::Operand>(in.dtype, [&]<class T>(Tag<T>) {
        auto sums = walk.in_piece(piece.at[0], piece.kStride);
        auto biases = walk.in_pooled<T>({bias, 0});
        auto out = walk.in_maps<T>(maps);
#pragma unroll 4
        for (int step = 0; step < walk.steps; ++step) {
          Real value = *sums.next();
          if (bias) value += widen(__ldg(biases.next()));
          *out.next() = narrow<T>(relu && value < 0 ? 0 : value);
        }
      });
    });
  }
};

template <class Policy, int Maps>
struct FmaWeightGradient {
  using Math = Policy;
  using Real = typename Math::Real;
  static constexpr int kThreads = CinBlock::kThreads, kMinBlocks = 2;

  struct Stage {
    Panel<Math, Depth::inner, Maps, kPiece> grad;
    Panel<Math, Depth::inner, kTileTerms, kPiece> products;
  };
  union Shared {
    Stage stages[kStagesOf<Math>];
    Piece<Real> pieces[4];
  };

  Operands<Math> in;
  Real* parts;  // [splits][padded maps][padded terms]
  int splits;
  bool add;  // to the parts of earlier columns

  FASTCTR_HOST_DEVICE int64_t tiles() const {
    return padded(in.terms) / kTileTerms * (in.padded_maps / Maps);
  }

  FASTCTR_DEVICE void operator()() const {
    Shared& memory = shared<Shared>();
    const int64_t terms = padded(in.terms);
    const unsigned across = static_cast<unsigned>(terms / kTileTerms), down = in.padded_maps / Maps;
    const int term_tile = blockIdx.x % across, top = blockIdx.x / across % down * Maps;
    const int split = blockIdx.x / across / down;
    const int first = static_cast<int>(in.columns.groups() * split / splits);
    const int end = static_cast<int>(in.columns.groups() * (split + 1) / splits);

    // A warp forms one patch, and a thread two of its k, four apart to spread the stores over the banks. A
    // warp past the last patch forms nothing: its rows of the panel reach only terms that nobody reads.
    constexpr int kRun = Factor<Math>::kColumns, kRuns = kPiece / kRun, kOwn = 16 / kRun;
    const int column = lane_id() % kRuns * kRun, k = lane_id() / kRuns % 4, f = lane_id() / kRuns / 4 * kOwn;
    const Patch patch = in.terms.patch(term_tile * 4 + warp_id());
    Factor<Math> x[kOwn], hidden[2];

    WarpTile<Math, Maps, kPiece> sums;
    pipeline<CinBlock, kStagesOf<Math>>(
        end - first,
        [&](int step, int stage) {
          const unsigned group = first + step, tile = group / 4, left = group % 4 * kPiece;
          memory.stages[stage].grad.template fetch<CinBlock>(in.grad.at(tile, top) + left, kTileColumns);
          if (!in.terms.has(patch)) return;
#pragma unroll
          for (int i = 0; i < 2; ++i)
            hidden[i].read(in.hidden.at(tile, patch.k + k) + 4 * i * kTileColumns + left + column);
#pragma unroll
          for (int j = 0; j < kOwn; ++j)
            x[j].read(in.x.at(tile, patch.f + f) + j * kTileColumns + left + column);
        },
        [&](int stage) {
          if (!in.terms.has(patch)) return;
#pragma unroll
          for (int e = 0; e < 2 * kOwn; ++e) {
            const int term = warp_id() * Patch::kTerms + (k + e / kOwn * 4) * Patch::kWide + f + e % kOwn;
            x[e % kOwn].write_product(memory.stages[stage].products.at(term, column), hidden[e / kOwn]);
          }
        },
        [&](int, int stage) {
          sums.multiply(memory.stages[stage].grad, 0, memory.stages[stage].products, warp_id() * kPiece);
        });

    auto& piece = memory.pieces[warp_id()];
    sums.drain(piece, [&](int row, int left) {
      Real* corner = parts + (int64_t{split} * in.padded_maps + top + row) * terms +
                     int64_t{term_tile} * kTileTerms + warp_id() * kPiece + left;
      write_runs<4>(corner, terms, piece, kPiece, kPiece, add);
    });
  }
};

// A warp takes 32 columns of dP, and then each lane contracts its own column with the factors:
//
//   grad_hidden[k] = sum over f of dP[k,f] * x[f]        in registers, complete at the end of a band
//   grad_x[f] = sum over k of dP[k,f] * hidden[k]        in a table of all the fields, complete at the end
//
// No two threads add to the same place. The table is in shared memory if it fits, else in scratch.
template <class Policy>
struct FmaFactorGradient {
  using Math = Policy;
  using Operand = typename Math::Operand;
  using Real = typename Math::Real;
  static constexpr int kThreads = CinBlock::kThreads, kMinBlocks = 2;
  static constexpr int kTerms = sizeof(Real) == 4 ? 64 : 32;
  static constexpr int kDeep = 16;
  static constexpr int kTableStride = kTileColumns + 1;

  struct Stage {
    Panel<Math, Depth::inner, kTerms, kDeep> weight;
    Panel<Math, Depth::outer, kTileColumns, kDeep> grad;
  };
  union Shared {
    Stage stages[kStagesOf<Math>];
    Piece<Real> pieces[4];
  };

  Operands<Math> in;
  Output grad_hidden, grad_x;
  bool add_to_hidden, add_to_x;
  Real* tables;  // one a block, or null where it follows `Shared`

  FASTCTR_HOST_DEVICE int64_t table_size() const { return int64_t{in.x.rows} * kTableStride; }

  FASTCTR_DEVICE void operator()() const {
    Real* table =
        tables ? tables + blockIdx.x * table_size() : reinterpret_cast<Real*>(&shared<Shared>() + 1);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < in.columns.tiles(); tile += gridDim.x) {
      for (int f = 0; f < in.x.rows; ++f) table[f * kTableStride + threadIdx.x] = 0;
      contract(tile, table + threadIdx.x);
      if (grad_x) write_table(tile, table + warp_id() * kPiece);
      __syncwarp();
    }
  }

 private:
  template <int Count>
  FASTCTR_DEVICE void read_column(Fetched<Operand> (&values)[Count], const Packed<Operand>& factor, int tile,
                                  int row) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i].fetch(factor.at(tile, row) + threadIdx.x + i * kTileColumns);
  }

  FASTCTR_DEVICE void contract(int tile, Real* table) const {
    Shared& memory = shared<Shared>();
    auto& piece = memory.pieces[warp_id()];
    const int64_t n = in.columns.first + int64_t{tile} * kTileColumns + threadIdx.x;
    const int64_t b = n / in.columns.dim, hidden_offset = b * (grad_hidden.stride - in.columns.dim) + n;

    // The factors of the next patch are loaded while this one is contracted.
    Patch patch{0, 0};
    Fetched<Operand> next_x[Patch::kWide], next_hidden[Patch::kHigh];
    Real row_sums[Patch::kHigh] = {};
    read_column(next_x, in.x, tile, 0);
    read_column(next_hidden, in.hidden, tile, 0);

#pragma unroll 1
    for (const Operand* weight = in.weight; in.terms.has(patch); weight += kTerms * in.padded_maps) {
      WarpTile<Math, kTerms, kPiece> sums;
      pipeline<CinBlock, kStagesOf<Math>>(
          (in.out_maps + kDeep - 1) / kDeep,
          [&](int step, int stage) {
            memory.stages[stage].weight.template fetch<CinBlock>(weight + step * kDeep, in.padded_maps);
            memory.stages[stage].grad.template fetch<CinBlock>(in.grad.at(tile, step * kDeep), kTileColumns);
          },
          [](int) {},
          [&](int, int stage) {
            sums.multiply(memory.stages[stage].weight, 0, memory.stages[stage].grad, warp_id() * kPiece);
          });

      sums.drain(piece, [&](int, int) {
        if (!in.terms.has(patch)) return;
        const Patch now = patch;
        Real x[Patch::kWide], hidden[Patch::kHigh], column_sums[Patch::kWide] = {};
#pragma unroll
        for (int j = 0; j < Patch::kWide; ++j) x[j] = next_x[j][0];
#pragma unroll
        for (int i = 0; i < Patch::kHigh; ++i) hidden[i] = next_hidden[i][0];
        patch = in.terms.after(now);
        if (in.terms.has(patch)) {
          read_column(next_x, in.x, tile, patch.f);
          if (patch.k != now.k) read_column(next_hidden, in.hidden, tile, patch.k);
        }

#pragma unroll
        for (int i = 0; i < Patch::kHigh; ++i) {
          Real row_sum = 0;
#pragma unroll
          for (int j = 0; j < Patch::kWide; ++j) {
            const Real gradient = piece.at[i * Patch::kWide + j][lane_id()];
            row_sum += gradient * x[j];
            column_sums[j] += gradient * hidden[i];
          }
          row_sums[i] += row_sum;
        }
        add_to_table(table, now.f, column_sums);
        if (patch.k == now.k) return;

        if (in.terms.symmetric) add_to_table(table, now.k, row_sums);
        if (grad_hidden && n < in.columns.end) write_hidden(hidden_offset, now.k, row_sums);
#pragma unroll
        for (Real& sum : row_sums) sum = 0;
      });
      __syncthreads();  // the pieces become panels again
    }
  }

  template <int Count>
  static FASTCTR_DEVICE void add_to_table(Real* table, int first, const Real (&sums)[Count]) {
    Real* rows = table + first * kTableStride;
#pragma unroll
    for (int i = 0; i < Count; ++i) rows[i * kTableStride] += sums[i];
  }

  FASTCTR_DEVICE void write_hidden(int64_t offset, int k, const Real (&sums)[Patch::kHigh]) const {
    with_storage<Operand>(in.dtype, [&]<class T>(Tag<T>) {
      T* to = grad_hidden.sample<T>(0) + offset + k * in.columns.dim;
#pragma unroll
      for (int i = 0; i < Patch::kHigh; ++i, to += in.columns.dim) {
        if (k + i < in.terms.in_maps) *to = narrow<T>(add_to_hidden ? widen(*to) + sums[i] : sums[i]);
      }
    });
  }

  FASTCTR_DEVICE void write_table(int tile, const Real* table) const {
#pragma unroll 1
    for (int top = 0; top < in.terms.fields; top += kPiece, table += kPiece * kTableStride) {
      const PieceWalk walk(in.columns, int64_t{tile} * kTileColumns + warp_id() * kPiece, top,
                           in.terms.fields);
      with_storage<Operand>(in.dtype, [&]<class T>(Tag<T>) {
        constexpr int kInFlight = 8;
        auto sums = walk.in_piece(table, kTableStride);
        auto out = walk.in_maps<T>(grad_x), earlier = out;
#pragma unroll 1
        for (int done = 0; done < walk.steps; done += kInFlight) {
          Fetched<T> before[kInFlight];
          if (add_to_x) walk.read(before, earlier, done);
#pragma unroll
          for (int i = 0; i < kInFlight; ++i) {
            T* to = out.next();
            const Real* sum = sums.next();
            if (i < walk.steps - done) *to = narrow<T>(before[i][0] + *sum);
          }
        }
      });
    }
  }
};

}  // namespace fastctr::gpu
