// The kernels of pooled.cu. Q[b] = hidden[b] x[b]^T is cut into sheets of 16 k by 8 f, one product of the
// tensor cores each. A sheet's 128 terms stay in the order in which the lanes hold them, and the weight is
// packed to match.
#pragma once

#include "cuda/cin/terms.h"
#include "cuda/common/fragment.h"
#include "cuda/common/launch.h"
#include "cuda/common/tile.h"

namespace fastctr::gpu {

// What Q and its gradient are held in. They could overflow float16, whose precision TF32 has.
template <class T>
using WideOf = std::conditional_t<std::is_same_v<T, Half>, float, T>;

struct Sheets {
  static constexpr int kTerms = 128, kMaps = 128;  // the second is a tile of the maps
  struct Term {
    int k, f;
  };

  Input hidden, x;
  int in_maps, fields, dim, out_maps;
  int64_t batch;

  FASTCTR_HOST_DEVICE int across() const { return (fields + kSquare - 1) / kSquare; }
  FASTCTR_HOST_DEVICE int down() const { return (in_maps + kFragment - 1) / kFragment; }
  FASTCTR_HOST_DEVICE int count() const { return down() * across(); }
  FASTCTR_HOST_DEVICE int map_tiles() const { return (out_maps + kMaps - 1) / kMaps; }
  FASTCTR_HOST_DEVICE Terms terms() const { return {in_maps, fields, /*symmetric=*/false}; }

  FASTCTR_DEVICE Term corner(unsigned sheet) const {
    return {int(sheet / across()) * kFragment, int(sheet % across()) * kSquare};
  }
  FASTCTR_DEVICE Term term(int sheet, int index) const {
    const int lane = index / 4, e = index % 4;
    return {corner(sheet).k + lane / 4 + e / 2 * kSquare, corner(sheet).f + lane % 4 * 2 + e % 2};
  }

  // A warp writes one sheet of `Count` samples as lines. Past the end of the batch, it repeats the last.
  template <class T, int Count>
  FASTCTR_DEVICE void form(WideOf<T>* lines, int stride, int64_t first, Term corner) const {
    float sums[Count][4] = {};
#pragma unroll 1
    for (int d = 0; d < dim; d += kFragment) {
      Fragment<T> by_k[Count];
      Square<T> by_f[Count][2];
#pragma unroll
      for (int s = 0; s < Count; ++s) {
        const int64_t b = min(first + s, batch - 1);
        const PairedMatrix<const T> own_x{x.sample<T>(b), fields, dim};
        by_k[s] = PairedMatrix<const T>{hidden.sample<T>(b), in_maps, dim}.fragment(corner.k, d);
        by_f[s][0] = own_x.square(corner.f, d);
        by_f[s][1] = own_x.square(corner.f, d, 0, kSquare);
      }
#pragma unroll
      for (int s = 0; s < Count; ++s) {
        multiply(sums[s], by_k[s].rounded(), {by_f[s][0].rounded(), by_f[s][1].rounded()});
      }
    }
#pragma unroll
    for (int s = 0; s < Count; ++s) {
      using Wide = Square<WideOf<T>>;
      const Vec<Wide, 2> halves{Wide::nearest(sums[s][0], sums[s][1]), Wide::nearest(sums[s][2], sums[s][3])};
      store(lines + s * stride + 4 * lane_id(), same_bits<Vec<WideOf<T>, 4>>(halves));
    }
  }
};

// A warp makes one fragment of [map tile][sheet][16 of the depth][16 of the rows]. In the forward the rows
// are maps. In the backward they are terms, in such an order that a lane gets the sums of eight adjacent
// ones.
template <class T>
struct PackSheets {
  using Math = Mma<WideOf<T>>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes, kSide = 8;
  using Sheet = StoredFragment<WideOf<T>>[kSide][kSide];

  Sheets sheets;
  const void* weight;
  Sheet* packed;
  bool backward;

  int64_t blocks() const { return int64_t{sheets.map_tiles()} * sheets.count() * kSide * kSide / kWarps; }

  FASTCTR_DEVICE void operator()() const {
    const unsigned index = blockIdx.x * kWarps + warp_id(), number = index / (kSide * kSide);
    const int step = index / kSide % kSide, j = index % kSide;
    const int sheet = number % sheets.count(), top = number / sheets.count() * Sheets::kMaps;
    const TermWeight source{weight, sheets.out_maps, sheets.terms()};
    packed[number][step][j].write(gather<WideOf<T>>([&](int row, int depth) {
      const int shuffled = j / 2 * 32 + row % kSquare / 2 * 8 + j % 2 * 4 + row / kSquare * 2 + row % 2;
      const auto [k, f] = sheets.term(sheet, backward ? shuffled : step * kFragment + depth);
      return source.at<T>(top + (backward ? step * kFragment + depth : j * kFragment + row), k, f);
    }));
  }
};

// pooled = Q W^T. A block takes 64 samples, a tile of the maps and a share of the sheets. Q goes no further
// than shared memory.
template <class T>
struct PooledMaps {
  using Wide = WideOf<T>;
  using Math = Mma<Wide>;
  static constexpr int kWarps = 8, kThreads = kWarps * kLanes, kMinBlocks = 2;
  static constexpr int kSamples = 64, kAtOnce = 4, kStride = Sheets::kTerms + kSquare;
  using Shared = Wide[kSamples * kStride];

  Sheets sheets;
  const typename PackSheets<T>::Sheet* weight;
  float* parts;  // [share][sample][map_tiles * 128]
  int shares;

  FASTCTR_DEVICE void operator()() const {
    Wide* q = shared<Shared>();
    const int share = blockIdx.x % shares, map_tile = blockIdx.x / shares % sheets.map_tiles();
    const int64_t first = int64_t{blockIdx.x / shares / sheets.map_tiles()} * kSamples;
    const int top = warp_id() / 4 * 32, left = warp_id() % 4 * 32;
    const bool has_maps = map_tile * Sheets::kMaps + left < sheets.out_maps;
    const int end = sheets.count() * int64_t{share + 1} / shares;
    Sums sums[2][2];
#pragma unroll 1
    for (int sheet = sheets.count() * int64_t{share} / shares; sheet < end; ++sheet) {
#pragma unroll 1
      for (int s = warp_id() * kAtOnce; s < kSamples; s += kWarps * kAtOnce) {
        sheets.form<T, kAtOnce>(q + s * kStride, kStride, first + s, sheets.corner(sheet));
      }
      __syncthreads();
      const auto& fragments = weight[map_tile * sheets.count() + sheet];
      if (has_maps) {
#pragma unroll(8 / sizeof(Wide))
        for (int step = 0; step < Sheets::kTerms / kFragment; ++step) {
          const Fragment<Wide> maps[2] = {fragments[step][left / kFragment].read(),
                                          fragments[step][left / kFragment + 1].read()};
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const auto samples = read_rows(q + (top + i * kFragment) * kStride + step * kFragment, kStride);
            multiply(sums[i][0], samples, maps[0]);
            multiply(sums[i][1], samples, maps[1]);
          }
        }
      }
      __syncthreads();
    }
    const int64_t width = int64_t{sheets.map_tiles()} * Sheets::kMaps;
#pragma unroll
    for (int e = 0; e < 16; ++e) {
      const int down = e / 4, across = e % 4;
      const int64_t b = first + top + down * kSquare + quad_id();
      const int h = map_tile * Sheets::kMaps + left + across * kSquare + 2 * quad_lane();
      const float* pair = sums[down / 2][across / 2].halves[across % 2] + down % 2 * 2;
      if (b < sheets.batch)
        store_global<2>(parts + (share * sheets.batch + b) * width + h, {pair[0], pair[1]});
    }
  }
};

// grad_weight = G^T Q. A block takes one sheet, a tile of the maps and a share of the samples, and forms Q
// again.
template <class T>
struct PooledWeightGradient {
  using Wide = WideOf<T>;
  using Math = Mma<Wide>;
  static constexpr int kWarps = 8, kThreads = kWarps * kLanes, kMinBlocks = 2;
  static constexpr int kSamples = 128 / sizeof(Wide), kAtOnce = 2;
  using Lines = Panel<Math, Depth::outer, Sheets::kTerms, kSamples>;
  union Shared {
    Lines operands[2];
    Piece<float> pieces[kWarps];
  };

  Sheets sheets;
  Input grad;
  float* parts;  // [share][map_tiles * 128][sheet][128]
  int shares;

  FASTCTR_DEVICE void operator()() const {
    auto& [grad_lines, q] = shared<Shared>().operands;
    const int sheet = blockIdx.x % sheets.count(), rest = blockIdx.x / sheets.count();
    const int first_map = rest % sheets.map_tiles() * Sheets::kMaps, share = rest / sheets.map_tiles();
    const int maps = min(Sheets::kMaps, sheets.out_maps - first_map);
    const int top = warp_id() / 4 * 64, left = warp_id() % 4 * kPiece;
    WarpTile<Math, 64, kPiece, /*Rounded=*/false> sums;
#pragma unroll 1
    for (int64_t first = int64_t{share} * kSamples; first < sheets.batch; first += shares * kSamples) {
      const int count = at_most(kSamples, sheets.batch - first);
      grad_lines.template fetch<Team<kWarps>>(grad.sample<T>(first) + first_map, grad.stride, maps, count);
      __pipeline_commit();
#pragma unroll 1
      for (int s = warp_id() * kAtOnce; s < kSamples; s += kWarps * kAtOnce) {
        sheets.form<T, kAtOnce>(q.line(s), q.kStride, first + s, sheets.corner(sheet));
      }
      __pipeline_wait_prior(0);
      __syncthreads();
      if (top < maps) sums.multiply(grad_lines, top, q, left, 64, kPiece, count);
      __syncthreads();
    }
    const int64_t stride = int64_t{sheets.count()} * Sheets::kTerms;
    float* corner = parts + (int64_t{rest} * Sheets::kMaps + top) * stride + sheet * Sheets::kTerms + left;
    auto& piece = shared<Shared>().pieces[warp_id()];
    sums.drain(piece, [&](int row, int) {
      write_runs<4>(corner + row * stride, stride, piece, min(kPiece, maps - top - row), kPiece,
                    /*add=*/false);
    });
  }
};

// dQ = G W. A block takes 128 samples and one sheet.
template <class T>
struct SheetGradient {
  using Wide = WideOf<T>;
  using Math = Mma<Wide>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes, kMinBlocks = 2;
  static constexpr int kSamples = 128, kDeep = 256 / sizeof(Wide);
  using Shared = Panel<Math, Depth::inner, kSamples, kDeep>;

  Sheets sheets;
  Input grad;
  const typename PackSheets<T>::Sheet* weight;
  Wide* dq;  // [sample][sheet][128]

  FASTCTR_DEVICE void operator()() const {
    Shared& lines = shared<Shared>();
    const int sheet = blockIdx.x % sheets.count(), top = warp_id() / 2 * 64, left = warp_id() % 2 * 64;
    const int64_t first = int64_t{blockIdx.x / sheets.count()} * kSamples;
    const int count = at_most(kSamples, sheets.batch - first);
    Sums sums[4][4];
#pragma unroll 1
    for (int h = 0; h < sheets.out_maps; h += kDeep) {
      const int depth = min(kDeep, sheets.out_maps - h), steps = (depth + kFragment - 1) / kFragment;
      if (h > 0) __syncthreads();
      lines.template fetch<Team<kWarps>, kFragment>(grad.sample<T>(first) + h, grad.stride, count, depth);
      __pipeline_commit();
      const auto* fragments =
          weight[h / Sheets::kMaps * sheets.count() + sheet] + h % Sheets::kMaps / kFragment;
      Fragment<Wide> terms[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) terms[j] = fragments[0][left / kFragment + j].read();
      __pipeline_wait_prior(0);
      __syncthreads();
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        Fragment<Wide> samples[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          samples[i] = read_rows(lines.at(top + i * kFragment, step * kFragment), lines.kStride).rounded();
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
#pragma unroll
          for (int i = 0; i < 4; ++i) multiply(sums[i][j], samples[i], terms[j]);
          if (step + 1 < steps) terms[j] = fragments[step + 1][left / kFragment + j].read();
        }
      }
    }
#pragma unroll
    for (int e = 0; e < 16; ++e) {
      const int down = e / 2, pair = e % 2, s = top + down * kSquare + quad_id();
      Vec<Square<Wide>, 4> run;
#pragma unroll
      for (int q = 0; q < 4; ++q)
        run[q] = sums[down / 2][2 * pair + q / 2].template square<Wide>(down % 2, q % 2);
      Wide* target =
          dq + ((first + s) * sheets.count() + sheet) * Sheets::kTerms + left + 32 * pair + 8 * quad_lane();
      if (s < count) store_global(target, same_bits<Vec<Wide, 8>>(run));
    }
  }
};

// grad_x[b] = dQ[b]^T hidden[b] and grad_hidden[b] = dQ[b] x[b]. A warp takes 16 x 16 of one of them, and
// reads both operands straight into fragments. In a symmetric layer, grad_x is the sum of the two.
template <class T>
struct PooledFactorGradient {
  using Wide = WideOf<T>;
  using Math = Mma<Wide>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes, kMinBlocks = 4;

  Sheets sheets;
  const Wide* dq;
  Output grad_x, grad_hidden;
  bool symmetric, add_to_x, add_to_hidden;

  FASTCTR_HOST_DEVICE int x_tiles() const { return grad_x ? (sheets.fields + kFragment - 1) / kFragment : 0; }
  FASTCTR_HOST_DEVICE int row_tiles() const { return x_tiles() + (grad_hidden ? sheets.down() : 0); }
  FASTCTR_HOST_DEVICE int tiles() const { return row_tiles() * ((sheets.dim + kFragment - 1) / kFragment); }

  FASTCTR_DEVICE void operator()() const {
    const int64_t job = int64_t{blockIdx.x} * kWarps + warp_id(), b = job / tiles();
    if (b >= sheets.batch) return;
    const unsigned tile = static_cast<unsigned>(job - b * tiles());
    const int row_tile = tile % row_tiles(), d = tile / row_tiles() * kFragment;
    const bool of_x = row_tile < x_tiles();
    const int own = of_x ? row_tile : row_tile - x_tiles();
    const Wide* sample = dq + b * sheets.count() * Sheets::kTerms + 4 * lane_id();
    Sums sums;
    if (of_x) {
      const PairedMatrix<const T> hidden{sheets.hidden.sample<T>(b), sheets.in_maps, sheets.dim};
      sum_over(
          sums, hidden, d, [&](int k) { return read(sample, k, own); },
          [](auto f) { return f.transposed(); });
    }
    if (!of_x || symmetric) {
      const PairedMatrix<const T> x{sheets.x.sample<T>(b), sheets.fields, sheets.dim};
      sum_over(sums, x, d, [&](int f) { return read(sample, own, f); }, [](auto f) { return f; });
    }
    const PairedMatrix<T> result{(of_x ? grad_x : grad_hidden).template sample<T>(b),
                                 of_x ? sheets.fields : sheets.in_maps, sheets.dim};
    result.write_interleaved(own * kFragment, d, sums, of_x ? add_to_x : add_to_hidden);
  }

 private:
  // 16 k by 16 f of dQ: two sheets side by side, or zeros past the last.
  FASTCTR_DEVICE Fragment<Wide> read(const Wide* sample, int down, int across) const {
    Fragment<Wide> fragment;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = 2 * across + half;
      const Wide* sheet = sample + (down * sheets.across() + column) * Sheets::kTerms;
      Vec<unsigned, sizeof(Wide)> words{};
      if (down < sheets.down() && column < sheets.across()) {
        words = load<sizeof(Wide)>(reinterpret_cast<const unsigned*>(sheet));
      }
      const auto squares = same_bits<Vec<Square<Wide>, 2>>(words);
      fragment.at[0][half] = squares[0];
      fragment.at[1][half] = squares[1];
    }
    return fragment;
  }

  // The loads of several steps are in flight together.
  template <class Read, class Orient>
  static FASTCTR_DEVICE void sum_over(Sums& sums, const PairedMatrix<const T>& factor, int d, Read read,
                                      Orient orient) {
    constexpr int kAtOnce = sizeof(Wide) == 2 ? 4 : 3;
#pragma unroll 1
    for (int first = 0; first * kFragment < factor.rows; first += kAtOnce) {
      Fragment<Wide> left[kAtOnce];
      Fragment<T> right[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        left[i] = read(first + i);
        right[i] = factor.interleaved((first + i) * kFragment, d);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) multiply(sums, orient(left[i]), right[i].template rounded<Wide>());
    }
  }
};

}  // namespace fastctr::gpu
