// pairwise_bilinear with a full weight on the tensor cores, for an even D. pairwise_bilinear.cu has the
// formulas.
//
// A strip is 16 of one field's D, and the weight is a matrix of fragments over pairs of strips. For the
// result and for grad_x, a block keeps all the strips of 32 samples in shared memory, and its warps stream
// the weight past them. For the weight's gradient, a block keeps the sums of 8 x 8 strips, and the samples
// stream past.
#include "cuda/pairwise_bilinear/resident.h"

#include "cuda/common/policy.h"
#include "cuda/common/reduce.h"
#include "cuda/common/samples.h"
#include "cuda/common/tile.h"

namespace fastctr::gpu {

struct Strips {
  int fields, dim, tiles;  // the last is the strips of a field

  FASTCTR_HOST_DEVICE int count() const { return fields * tiles; }
  FASTCTR_HOST_DEVICE int pairs() const { return fields * (fields - 1) / 2; }
  FASTCTR_DEVICE int pair(int i, int j) const {
    return (i * (2 * fields - i - 3) >> 1) - 1 + j;
  }  // for i < j
};

// A warp makes the fragment [u][v] that takes strip v to strip u: a part of W_p, or below the diagonal of
// W_p^T.
template <class T>
struct PackPairWeights {
  using Math = Mma<T>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes;

  Strips strips;
  const T* weight;
  StoredFragment<T>* packed;
  bool both_sides;

  FASTCTR_DEVICE void operator()() const {
    const int index = blockIdx.x * kWarps + warp_id(), u = index / strips.count(), v = index % strips.count();
    const int i = u / strips.tiles, j = v / strips.tiles, dim = strips.dim;
    if (i >= strips.fields || (i > j && !both_sides)) return;
    const T* matrix = weight + (i == j ? 0 : strips.pair(min(i, j), max(i, j))) * dim * dim;
    packed[index].write(gather<T>([&](int row, int depth) {
      const int own = u % strips.tiles * kFragment + row, other = v % strips.tiles * kFragment + depth;
      Fetched<T> value;
      if (i != j && own < dim && other < dim)
        value.fetch(matrix + (i < j ? own * dim + other : other * dim + own));
      return value[0];
    }));
  }
};

template <class T>
struct ResidentSamples {
  using Math = Mma<T>;
  static constexpr int kWarps = sizeof(T) == 2 ? 16 : 8, kThreads = kWarps * kLanes, kSamples = 32;
  static constexpr int kAtOnce = 4;  // fragments of the weight in flight

  Strips strips;
  int64_t batch;
  Input x;
  const StoredFragment<T>* weight;

  FASTCTR_HOST_DEVICE int stride() const { return strips.count() * kFragment + kSquare; }
  int64_t x_bytes() const { return int64_t{kSamples} * stride() * sizeof(T); }

  static FASTCTR_DEVICE int64_t first() { return int64_t{blockIdx.x} * kSamples; }
  FASTCTR_DEVICE int count() const { return at_most(kSamples, batch - first()); }

  // Past the end of the batch the lines hold anything, which stays in its own rows.
  FASTCTR_DEVICE void fetch_x() const {
    const SampleLines<T> lines{strips.fields, strips.dim, strips.tiles * kFragment};
    for (int s = warp_id(); s < count(); s += kWarps)
      lines.fetch(&shared<T>() + s * stride(), x.sample<T>(first() + s));
    __pipeline_commit();
  }

  // One strip of the first 16 samples, or of the last.
  FASTCTR_DEVICE Fragment<T> strip(int index, int half) const {
    return read_rows(&shared<T>() + half * kFragment * stride() + index * kFragment, stride());
  }
};

// A warp takes a field i with four j at a time, and leaves each lane of a quad one of those pairs.
template <class T>
struct ResidentPairs : ResidentSamples<T> {
  using Base = ResidentSamples<T>;
  Output out;

  FASTCTR_DEVICE void operator()() const {
    this->fetch_x();
    __pipeline_wait_prior(0);
    __syncthreads();
    const int fields = this->strips.fields;
    const auto groups = [&](int i) { return (fields - 1 - i + Base::kAtOnce - 1) / Base::kAtOnce; };
    int group = warp_id();
#pragma unroll 1
    for (int i = 0; i < fields - 1; group -= groups(i++)) {
#pragma unroll 1
      for (; group < groups(i); group += Base::kWarps) take(i, i + 1 + group * Base::kAtOnce);
    }
  }

 private:
  FASTCTR_DEVICE void take(int i, int first_j) const {
    const Strips& strips = this->strips;
    float dots[4 * Base::kAtOnce] = {};  // [j][eight samples]
#pragma unroll 1
    for (int u = i * strips.tiles; u < (i + 1) * strips.tiles; ++u) {
      const Fragment<T> own[2] = {this->strip(u, 0), this->strip(u, 1)};
#pragma unroll 1
      for (int tile = 0; tile < strips.tiles; ++tile) {
        const auto other = [&](int k) { return min(first_j + k, strips.fields - 1) * strips.tiles + tile; };
        Fragment<T> weights[Base::kAtOnce];
#pragma unroll
        for (int k = 0; k < Base::kAtOnce; ++k)
          weights[k] = this->weight[u * strips.count() + other(k)].read();
#pragma unroll
        for (int e = 0; e < 2 * Base::kAtOnce; ++e) {
          const int k = e / 2, half = e % 2;
          Sums sums;
          multiply(sums, this->strip(other(k), half).rounded(), weights[k]);
#pragma unroll
          for (int q = 0; q < 8; ++q) {
            const int down = q % 4 / 2;
            dots[4 * k + 2 * half + down] +=
                sums.halves[q / 4][q % 4] * widen(own[half].at[down][q / 4][q % 2]);
          }
        }
      }
    }
    share_sums<4>(dots);
    const int j = first_j + quad_lane();
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int s = e * kSquare + quad_id();
      if (j < strips.fields && s < this->count())
        out.sample<T>(this->first() + s)[strips.pair(i, j)] = narrow<T>(dots[e]);
    }
  }
};

// A warp takes a strip of grad_x. It scales each other strip by the gradient of their pair, and so the tensor
// cores do the whole sum.
template <class T>
struct ResidentFieldGradient : ResidentSamples<T> {
  using Base = ResidentSamples<T>;
  static constexpr int kGradStride = Base::kSamples + 4;  // [pair][g][sample / 8]
  Input grad;
  Output grad_x;

  int64_t shared_bytes() const {
    return this->x_bytes() + int64_t{this->strips.pairs()} * kGradStride * sizeof(T);
  }

  FASTCTR_DEVICE void operator()() const {
    const Strips& strips = this->strips;
    T* grads = &shared<T>() + Base::kSamples * this->stride();
    this->fetch_x();
    stage_grads(grads);
    __pipeline_wait_prior(0);
    __syncthreads();
#pragma unroll 1
    for (int u = warp_id(); u < strips.count(); u += Base::kWarps) {
      const int i = u / strips.tiles;
      Sums sums[2];
#pragma unroll 1
      for (int tile = 0; tile < strips.tiles; ++tile) {
#pragma unroll 1
        for (int first = 0; first < strips.fields - 1; first += Base::kAtOnce)
          add(sums, grads, u, i, first, tile);
      }
      const int d = u % strips.tiles * kFragment + 2 * quad_lane();
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int s = e / 2 * kSquare + quad_id(), column = d + e % 2 * kSquare;
        const float* pair = sums[e / 4].halves[e % 2] + e / 2 % 2 * 2;
        if (s < this->count() && column < strips.dim) {
          store_global(grad_x.sample<T>(this->first() + s) + i * strips.dim + column,
                       narrow<T>(Vec<float, 2>{pair[0], pair[1]}));
        }
      }
    }
  }

 private:
  FASTCTR_DEVICE void stage_grads(T* grads) const {
    const int g = warp_id() % kSquare;
#pragma unroll 4
    for (int p = warp_id() / kSquare * kLanes + lane_id(); p < this->strips.pairs();
         p += Base::kThreads / kSquare) {
      Fetched<T> values[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (e * kSquare + g < this->count())
          values[e].fetch(grad.sample<T>(this->first() + e * kSquare + g) + p);
      }
      store<4, T>(grads + p * kGradStride + 4 * g,
                  {values[0].raw(), values[1].raw(), values[2].raw(), values[3].raw()});
    }
  }

  // Adds one tile of a few of the other fields, from the `first` of them on.
  FASTCTR_DEVICE void add(Sums (&sums)[2], const T* grads, int u, int i, int first, int tile) const {
    const Strips& strips = this->strips;
    int others[Base::kAtOnce];
    Fragment<T> weights[Base::kAtOnce];
#pragma unroll
    for (int k = 0; k < Base::kAtOnce; ++k) {
      const int number = min(first + k, strips.fields - 2);
      others[k] = number + (number >= i);
      weights[k] = this->weight[u * strips.count() + others[k] * strips.tiles + tile].read();
    }
#pragma unroll
    for (int k = 0; k < Base::kAtOnce; ++k) {
      const int j = others[k];
      Vec<T, 4> scales{};
      if (first + k < strips.fields - 1)
        scales = load<4>(grads + strips.pair(min(i, j), max(i, j)) * kGradStride + 4 * quad_id());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Fragment<T> scaled = this->strip(j * strips.tiles + tile, half);
#pragma unroll
        for (int q = 0; q < 4; ++q) {
          const T scale = scales[2 * half + q / 2];
          scaled.at[q / 2][q % 2] = scaled.at[q / 2][q % 2] * Square<T>::both(scale);
        }
        multiply(sums[half], scaled, weights[k]);
      }
    }
  }
};

// A block takes 8 x 8 strips on or above the diagonal and a share of the samples, and a warp 2 x 4 of the
// strips.
template <class T>
struct StreamedWeightGradient {
  using Math = Mma<T>;
  static constexpr int kWarps = 8, kThreads = kWarps * kLanes, kMinBlocks = 1, kSide = 8;
  static constexpr int kSamples = 64 / sizeof(T), kStride = 2 * kSide * kFragment + kSquare;
  static constexpr int kCells = kSide * kSide, kGradStride = kSamples + kSquare,
                       kOwnGrads = kSamples * kCells / kThreads;

  struct Stage {
    T x[kSamples * kStride];  // the strips of the rows, then those of the columns
    T grads[kCells * kGradStride];
  };
  using Shared = Stage[2];

  Strips strips;
  int64_t batch;
  Input x, grad;
  float* parts;  // [share][P][D][D]
  int shares;

  FASTCTR_HOST_DEVICE int side() const { return (strips.count() + kSide - 1) / kSide; }
  FASTCTR_HOST_DEVICE int blocks_a_share() const { return side() * (side() + 1) / 2; }

  FASTCTR_DEVICE void operator()() const {
    const int share = blockIdx.x / blocks_a_share();
    int down = 0, across = blockIdx.x % blocks_a_share();
    while (across >= side()) across -= side() - ++down;
    const int top = down * kSide, left = across * kSide;
    const int own_pair = pair_of(top + threadIdx.x % kCells / kSide, left + threadIdx.x % kSide);
    const int own_first = threadIdx.x / kCells * kOwnGrads, row = warp_id() / 2 * 2,
              column = warp_id() % 2 * 4;
    const int64_t all_steps = ceil_div(batch, kSamples), first_step = all_steps * share / shares;

    Sums sums[2][4];
    Fetched<T> grads[kOwnGrads];
    const auto start = [&](int step, int stage) {
      const int64_t first = (first_step + step) * kSamples;
      const int count = at_most(kSamples, batch - first);
      fetch_strips(shared<Shared>()[stage].x, first, count, top, left);
      Cursor<const T> from{grad.sample<T>(first + own_first) + own_pair, grad.stride};
#pragma unroll
      for (int s = 0; s < kOwnGrads; ++s) {
        const T* source = from.next();
        grads[s] = {};
        if (own_pair >= 0 && own_first + s < count) grads[s].fetch(source);
      }
    };
    const auto finish = [&](int stage) {
      Vec<T, kOwnGrads> run;
#pragma unroll
      for (int s = 0; s < kOwnGrads; ++s) run[s] = grads[s].raw();
      store(shared<Shared>()[stage].grads + threadIdx.x % kCells * kGradStride + own_first, run);
    };
    pipeline<Team<kWarps>, 2>(static_cast<int>(all_steps * (share + 1) / shares - first_step), start, finish,
                              [&](int, int stage) { add(sums, shared<Shared>()[stage], row, column); });

    const int dim = strips.dim;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int u = top + row + e / 4, v = left + column + e % 4, p = pair_of(u, v);
      if (p < 0) continue;
      float* matrix = parts + (int64_t{share} * strips.pairs() + p) * dim * dim;
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        const int r = u % strips.tiles * kFragment + q % 2 * kSquare + quad_id();
        const int c = v % strips.tiles * kFragment + q / 2 * kSquare + 2 * quad_lane();
        const float* pair = sums[e / 4][e % 4].halves[q / 2] + q % 2 * 2;
        if (r < dim && c < dim) store_global<2>(matrix + r * dim + c, {pair[0], pair[1]});
      }
    }
  }

 private:
  // Negative if the strips make no pair.
  FASTCTR_DEVICE int pair_of(int u, int v) const {
    const int i = u / strips.tiles, j = v / strips.tiles;
    return i < j && j < strips.fields ? strips.pair(i, j) : -1;
  }

  FASTCTR_DEVICE void fetch_strips(T* lines, int64_t first, int count, int top, int left) const {
    with_run(x.sample<T>(0), x.stride | strips.dim, [&]<int Run>(Constant<Run>) {
      constexpr int kRuns = 2 * kSide * kFragment / Run, kStep = kThreads / kRuns;
      const int column = threadIdx.x % kRuns * Run, place = column / kFragment;
      const unsigned u = place < kSide ? top + place : left + place - kSide, field = u / strips.tiles;
      const int d = (u - field * strips.tiles) * kFragment + column % kFragment;
      const int present = int(field) < strips.fields && d < strips.dim ? count : 0;
      Cursor<const T> from{x.sample<T>(first + threadIdx.x / kRuns) + field * strips.dim + d,
                           kStep * x.stride};
#pragma unroll 4
      for (int s = threadIdx.x / kRuns; s < kSamples; s += kStep) {
        fetch_or_clear<Run>(lines + s * kStride + column, from.next(), s < present);
      }
    });
  }

  static FASTCTR_DEVICE void add(Sums (&sums)[2][4], const Stage& stage, int row, int column) {
#pragma unroll
    for (int s = 0; s < kSamples; s += kFragment) {
      const T* lines = stage.x + s * kStride;
      const Fragment<T> rows[2] = {read_columns(lines + row * kFragment, kStride),
                                   read_columns(lines + (row + 1) * kFragment, kStride)};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Fragment<T> other = read_columns(lines + (kSide + column + j) * kFragment, kStride).rounded();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const T* scales =
              stage.grads + ((row + i) * kSide + column + j) * kGradStride + s + 2 * quad_lane();
          Fragment<T> scaled;
#pragma unroll
          for (int q = 0; q < 4; ++q)
            scaled.at[q / 2][q % 2] = rows[i].at[q / 2][q % 2] * Square<T>::at(scales + q % 2 * kSquare);
          multiply(sums[i][j], scaled, other);
        }
      }
    }
  }
};

// Calls `body` with the type and the strips, if the kernels here suit the call.
template <class Body>
bool with_strips(const PairwiseBilinear& call, Input grad_x, const Runtime& runtime, Body body) {
  constexpr int64_t kMostStrips = 1024;
  const int64_t tiles = ceil_div(call.dim, kFragment);
  if (call.kernel != call.full || call.fields * tiles > kMostStrips) return false;
  return with_tensor_cores(call.dtype, runtime, [&]<class T>(Tag<T> type) {
    return are_paired<T>({call.x, grad_x}, call.fields, call.dim) &&
           body(type, Strips{int(call.fields), int(call.dim), int(tiles)});
  });
}

template <class T>
const StoredFragment<T>* pack_pairs(const PairwiseBilinear& call, Strips strips, bool both_sides,
                                    Runtime& runtime) {
  const int fragments = strips.count() * strips.count();
  const PackPairWeights<T> kernel{strips, static_cast<const T*>(call.weight),
                                  runtime.scratch<StoredFragment<T>>(fragments), both_sides};
  launch(kernel, ceil_div(fragments, kernel.kWarps), runtime);
  return kernel.packed;
}

bool try_resident(const PairwiseBilinearForward& call, Runtime& runtime) {
  return with_strips(call, {}, runtime, [&]<class T>(Tag<T>, Strips strips) {
    ResidentPairs<T> kernel{{strips, call.batch, call.x}, call.out};
    if (kernel.x_bytes() > shared_limit()) return false;
    kernel.weight = pack_pairs<T>(call, strips, /*both_sides=*/false, runtime);
    launch(kernel, ceil_div(call.batch, kernel.kSamples), runtime, kernel.x_bytes());
    return true;
  });
}

bool try_resident_grad_x(const PairwiseBilinearBackward& call, Runtime& runtime) {
  return with_strips(call, call.grad_x, runtime, [&]<class T>(Tag<T>, Strips strips) {
    ResidentFieldGradient<T> kernel{{strips, call.batch, call.x}, call.grad, call.grad_x};
    if (kernel.shared_bytes() > shared_limit()) return false;
    kernel.weight = pack_pairs<T>(call, strips, /*both_sides=*/true, runtime);
    launch(kernel, ceil_div(call.batch, kernel.kSamples), runtime, kernel.shared_bytes());
    return true;
  });
}

bool try_resident_grad_weight(const PairwiseBilinearBackward& call, Runtime& runtime) {
  return with_strips(call, {}, runtime, [&]<class T>(Tag<T>, Strips strips) {
    constexpr int64_t kLeastSamples = 128;  // of a share
    StreamedWeightGradient<T> kernel{strips, call.batch, call.x, call.grad};
    const int64_t size = strips.pairs() * call.dim * call.dim,
                  room = multiprocessors() / kernel.blocks_a_share();
    kernel.shares = static_cast<int>(std::clamp<int64_t>(room, 1, ceil_div(call.batch, kLeastSamples)));
    kernel.parts = runtime.scratch<float>(kernel.shares * size);
    launch(kernel, kernel.shares * kernel.blocks_a_share(), runtime);
    sum_parts<float>({kernel.parts, DType::f32, kernel.shares, size}, size,
                     ToVector{call.grad_weight, call.dtype}, runtime);
    return true;
  });
}

}  // namespace fastctr::gpu
