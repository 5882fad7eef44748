// out = c x + (the sum of the biases), with c from the dot products of x and each weight; see api/cross.h.
//
// Bound by memory. A block takes a tile of eight samples, and a thread four columns of them, which stay in
// its registers from the dot products to the write. A row longer than the block goes in chunks, and all but
// the first are read twice. The backward computes the dot products again, and each of its blocks leaves one
// partial sum of the parameters' gradients.
#include "api/cross.h"

#include "cuda/common/reduce.h"
#include "cuda/common/warp.h"
#include "cuda/common/workspace.h"

namespace fastctr {
namespace gpu {
namespace {

// What the parameters come to, for any sample. As a kernel, block l fills row l of each.
template <class Real>
struct Layers {
  static constexpr int kThreads = 256;
  using Shared = Real[kThreads / kLanes];

  Cross call;
  Real* weights;   // [L,N]
  Real* prefixes;  // [L+1,N]: the sum of the biases before each layer, and of them all
  Real* offsets;   // [L]

  static Layers prepare(const Cross& call, Runtime& runtime) {
    const int64_t size = call.layers * call.features;
    Real* data = runtime.scratch<Real>(2 * size + call.features + call.layers);
    const Layers layers{call, data, data + size, data + 2 * size + call.features};
    launch(layers, call.layers + 1, runtime);
    return layers;
  }

  FASTCTR_DEVICE void operator()() const {
    const int64_t l = blockIdx.x, row = l * call.features;
    Real offset = 0;
#pragma unroll 1
    for (int64_t n = threadIdx.x; n < call.features; n += kThreads) {
      Real prefix = 0;
#pragma unroll 1
      for (int64_t at = n; at < row; at += call.features)
        prefix += read_as<Real>(call.biases, call.dtype, at);
      prefixes[row + n] = prefix;
      if (l < call.layers)
        offset += prefix * (weights[row + n] = read_as<Real>(call.weights, call.dtype, row + n));
    }
    offset = lane_sum(offset);
    Shared& sums = shared<Shared>();
    if (lane_id() == 0) sums[warp_id()] = offset;
    __syncthreads();
    if (threadIdx.x > 0 || l == call.layers) return;
    for (int warp = 1; warp < kThreads / kLanes; ++warp) offset += sums[warp];
    offsets[l] = offset;
  }
};

constexpr int kOwned = 4;  // columns a thread

// A thread's columns in the chunk that starts at `chunk`: one run of four, or four that are a warp apart.
template <int Run>
struct Slice {
  static constexpr int kRuns = kOwned / Run;

  template <class T>
  struct Values {
    Fetched<T, Run> runs[kRuns];
    FASTCTR_DEVICE RealOf<T> operator[](int e) const { return runs[e / Run][e % Run]; }
  };

  int64_t first;
  int left;

  FASTCTR_DEVICE Slice(int64_t chunk, int64_t features)
      : first(chunk + warp_id() * kLanes * kOwned + lane_id() * Run),
        left(at_most(kLanes * kOwned, features - first)) {}

  // Zeros past the end of the row, or unless `wanted`.
  template <class T>
  FASTCTR_DEVICE Values<T> read(const T* row, bool wanted = true) const {
    Values<T> values;
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      if (wanted && r * kLanes < left) values.runs[r].fetch(row + first + r * kLanes);
    }
    return values;
  }

  // Writes `value(e)` to each column e.
  template <bool Global = true, class T, class Value>
  FASTCTR_DEVICE void write(T* row, Value value) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      if (r * kLanes >= left) continue;
      Vec<T, Run> run;
#pragma unroll
      for (int e = 0; e < Run; ++e) run[e] = narrow<T>(value(r * Run + e));
      T* target = row + first + r * kLanes;
      Global ? store_global(target, run) : store(target, run);
    }
  }
};

// What the two directions share: the split of a tile, and its dot products.
template <class T, int Run>
struct CrossTiles {
  using Real = RealOf<T>;
  static constexpr int kThreads = 512, kChunk = kThreads * kOwned, kSamples = sizeof(T) == 8 ? 4 : 8;
  using Tile = typename Slice<Run>::template Values<T>[kSamples];

  Layers<Real> layers;
  int warps;
  Workspace workspace;
  int64_t dots_at;  // [warps,L+1,kSamples]: with each weight, and with the incoming gradient

  CrossTiles(const Cross& call, Runtime& runtime)
      : layers(Layers<Real>::prepare(call, runtime)),
        warps(at_most(kThreads / kLanes, ceil_div(call.features, kLanes * kOwned))),
        dots_at(workspace.reserve<Real>(warps * (call.layers + 1) * kSamples)) {}

  FASTCTR_HOST_DEVICE int threads() const { return warps * kLanes; }
  FASTCTR_HOST_DEVICE int64_t tiles() const { return ceil_div(layers.call.batch, kSamples); }
  FASTCTR_DEVICE int64_t last_chunk() const { return (layers.call.features - 1) & -kChunk; }
  FASTCTR_DEVICE int depth() const { return static_cast<int>(layers.call.layers); }
  FASTCTR_DEVICE Real* array(int64_t offset) const { return workspace.array<Real>(offset); }
  FASTCTR_DEVICE Slice<Run> slice(int64_t chunk) const { return {chunk, layers.call.features}; }
  FASTCTR_DEVICE auto read_row(const Slice<Run>& slice, const Real* rows, int l) const {
    return slice.read(rows + l * layers.call.features);
  }

  FASTCTR_DEVICE void read(Tile& tile, const Input& input, int64_t b, const Slice<Run>& slice) const {
    const int count = at_most(kSamples, layers.call.batch - b);
    Cursor<const T> from{input.sample<T>(b), input.stride};
#pragma unroll
    for (int s = 0; s < kSamples; ++s) tile[s] = slice.read(from.next(), s < count);
  }

  // Writes `value(s, e)` to column e of each sample s.
  template <class Value>
  FASTCTR_DEVICE void write(const Output& output, int64_t b, const Slice<Run>& slice, Value value) const {
    const int count = at_most(kSamples, layers.call.batch - b);
    Cursor<T> to{output.sample<T>(b), output.stride};
#pragma unroll
    for (int s = 0; s < kSamples; ++s) {
      if (s < count) slice.write(to.next(), [&](int e) { return value(s, e); });
    }
  }

  // Leaves the warp's share of x[s] . other(s) in row l of its dots.
  template <class Other>
  FASTCTR_DEVICE void dot(const Tile& x, int l, int64_t chunk, Other other) const {
    Real sums[kSamples] = {};
#pragma unroll
    for (int s = 0; s < kSamples; ++s) {
#pragma unroll
      for (int e = 0; e < kOwned; ++e) sums[s] += x[s][e] * other(s, e);
    }
    share_sums<kLanes>(sums);
    Real* target =
        array(dots_at) + (warp_id() * (depth() + 1) + l) * kSamples + lane_id() / (kLanes / kSamples);
    if (lane_id() % (kLanes / kSamples) == 0) *target = chunk == last_chunk() ? sums[0] : *target + sums[0];
  }

  FASTCTR_DEVICE void dot_with_weights(const Tile& x, int64_t chunk) const {
    auto ahead = read_row(slice(chunk), layers.weights, 0);
#pragma unroll 1
    for (int l = 0; l < depth(); ++l) {
      const auto weight = ahead;
      if (l + 1 < depth()) ahead = read_row(slice(chunk), layers.weights, l + 1);
      dot(x, l, chunk, [&](int, int e) { return weight[e]; });
    }
  }

  // Adds up the first `rows` of the warps' dots, and has a thread for each sample call `use(its column)`.
  template <class Use>
  FASTCTR_DEVICE void with_dots(int rows, Use use) const {
    __syncthreads();
    if (warp_id() == 0) {
      Real* dots = array(dots_at);
#pragma unroll 1
      for (int at = lane_id(); at < rows * kSamples; at += kLanes) {
        Real sum = 0;
#pragma unroll 4
        for (int warp = 0; warp < warps; ++warp) sum += dots[warp * (depth() + 1) * kSamples + at];
        dots[at] = sum;
      }
      __syncwarp();
      if (lane_id() < kSamples) use(dots + lane_id());
    }
    __syncthreads();
  }

  // Takes the block's tiles in turn. `fetch` and `start` go over a tile's chunks from the last to the first,
  // then comes `middle`, and `finish` goes back. The first chunk is fetched only once.
  template <class Fetch, class Start, class Middle, class Finish>
  FASTCTR_DEVICE void each_tile(Fetch fetch, Start start, Middle middle, Finish finish) const {
    for (int64_t tile = blockIdx.x; tile < tiles(); tile += gridDim.x) {
#pragma unroll 1
      for (int64_t step = -last_chunk(); step <= last_chunk(); step += kChunk) {
        const int64_t chunk = step < 0 ? -step : step;
        fetch(tile * kSamples, slice(chunk));
        if (step <= 0) start(chunk);
        if (step == 0) middle();
        if (step >= 0) finish(tile * kSamples, slice(chunk));
      }
    }
  }

  // The c after layer l, from the one before and x . weights[l].
  FASTCTR_DEVICE Real next_gain(Real gain, Real product, int l) const {
    return gain * (1 + product) + layers.offsets[l];
  }
};

template <class T, int Run>
struct CrossOutput : CrossTiles<T, Run> {
  using Base = CrossTiles<T, Run>;
  using Base::array, Base::depth, Base::kSamples, Base::layers;
  using Real = RealOf<T>;

  Output out;
  int64_t gains_at;  // [kSamples]

  static void start(const CrossForward& call, Runtime& runtime) {
    CrossOutput kernel{{call, runtime}, call.out};
    kernel.gains_at = kernel.workspace.template reserve<Real>(kSamples);
    const int64_t blocks = kernel.workspace.place(at_most(1 << 20, kernel.tiles()), runtime);
    launch(kernel, blocks, runtime, kernel.workspace.shared_bytes());
  }

  FASTCTR_DEVICE void operator()() const {
    typename Base::Tile x;
    this->each_tile([&](int64_t b, const Slice<Run>& slice) { this->read(x, layers.call.x, b, slice); },
                    [&](int64_t chunk) { this->dot_with_weights(x, chunk); },
                    [&] { this->with_dots(depth(), [&](const Real* dots) { find_gain(dots); }); },
                    [&](int64_t b, const Slice<Run>& slice) {
                      const auto gains = load<kSamples>(array(gains_at));
                      const auto bias = this->read_row(slice, layers.prefixes, depth());
                      this->write(out, b, slice, [&](int s, int e) { return gains[s] * x[s][e] + bias[e]; });
                    });
  }

 private:
  FASTCTR_DEVICE void find_gain(const Real* dots) const {
    Real gain = 1;
#pragma unroll 2
    for (int l = 0; l < depth(); ++l) gain = this->next_gain(gain, dots[l * kSamples], l);
    array(gains_at)[lane_id()] = gain;
  }
};

template <class T, int Run>
struct CrossGradients : CrossTiles<T, Run> {
  using Base = CrossTiles<T, Run>;
  using Base::array, Base::depth, Base::kSamples, Base::layers, Base::read_row, Base::slice;
  using Real = RealOf<T>;
  using Tile = typename Base::Tile;

  Input grad;
  Output grad_x;
  bool for_weights, for_biases;
  Real* parts;         // [blocks,2,L,N]: the gradients of the weights, and of the biases
  int64_t factors_at;  // [L+1,kSamples]: the gradient of each dot product with a weight, and then c
  int64_t offsets_at;  // [L,kSamples]: those of the offsets, summed over the block's tiles
  int64_t sums_at;     // [L+1,N]: factor times x for each layer, and then grad, summed likewise

  static void start(const CrossBackward& call, Runtime& runtime) {
    CrossGradients kernel{{call, runtime}, call.grad, call.grad_x, !!call.grad_weights, !!call.grad_biases};
    const int64_t size = call.grad_weights || call.grad_biases ? call.layers * call.features : 0;
    Workspace& workspace = kernel.workspace;
    kernel.factors_at = workspace.reserve<Real>((call.layers + 1) * kSamples);
    kernel.offsets_at = workspace.reserve<Real>(call.layers * kSamples);
    kernel.sums_at = workspace.reserve<Real>(size ? size + call.features : 0);

    // As many blocks as run at once, or enough that none sums more than 256 tiles.
    const int64_t resident = multiprocessors() * (Base::kThreads / kernel.threads());
    int64_t blocks = std::min(kernel.tiles(), resident * ceil_div(kernel.tiles(), 256 * resident));
    blocks = workspace.place(affordable(blocks, 2 * size * sizeof(Real)), runtime);
    if (size) kernel.parts = runtime.scratch<Real>(blocks * 2 * size);
    launch(kernel, blocks, runtime, workspace.shared_bytes());
    if (!size) return;
    sum_parts<Real>({kernel.parts, kDType<Real>, blocks, 2 * size}, 2 * size,
                    ToVectors{call.dtype, {call.grad_weights, call.grad_biases}, {size, size}}, runtime);
  }

  FASTCTR_DEVICE void operator()() const {
    Tile x, g;
    clear();
    this->each_tile(
        [&](int64_t b, const Slice<Run>& slice) {
          this->read(x, layers.call.x, b, slice);
          this->read(g, grad, b, slice);
        },
        [&](int64_t chunk) {
          this->dot_with_weights(x, chunk);
          this->dot(x, depth(), chunk, [&](int s, int e) { return g[s][e]; });
        },
        [&] { this->with_dots(depth() + 1, [&](const Real* dots) { find_factors(dots); }); },
        [&](int64_t b, const Slice<Run>& slice) {
#pragma unroll 1
          for (int l = 0; for_weights && l < depth(); ++l) {
            const auto factors = load<kSamples>(array(factors_at) + l * kSamples);
            add_to_sums(slice, l, [&](int s, int e) { return factors[s] * x[s][e]; });
          }
          if (for_biases) add_to_sums(slice, depth(), [&](int s, int e) { return g[s][e]; });
          if (grad_x) write_grad_x(g, b, slice);
        });
    if (parts) write_part();
  }

 private:
  FASTCTR_DEVICE void clear() const {
#pragma unroll 1
    for (int at = threadIdx.x; at < depth() * kSamples; at += this->threads()) array(offsets_at)[at] = 0;
    const int64_t size = parts ? (depth() + 1) * layers.call.features : 0;
#pragma unroll 1
    for (int64_t at = threadIdx.x; at < size; at += this->threads()) array(sums_at)[at] = 0;
  }

  // One sample's recurrence for c, forward and then back.
  FASTCTR_DEVICE void find_factors(const Real* dots) const {
    Real *factors = array(factors_at) + lane_id(), *grad_offsets = array(offsets_at) + lane_id();
    Real gain = 1, grad_gain = dots[depth() * kSamples];
#pragma unroll 1
    for (int l = 0; l < depth(); ++l) {
      const Real before = gain;
      gain = this->next_gain(gain, dots[l * kSamples], l);
      factors[l * kSamples] = before;
    }
    factors[depth() * kSamples] = gain;
#pragma unroll 1
    for (int at = (depth() - 1) * kSamples; at >= 0; at -= kSamples) {
      const Real before = factors[at], sum = grad_offsets[at], product = dots[at];
      factors[at] = grad_gain * before;
      grad_offsets[at] = sum + grad_gain;
      grad_gain *= 1 + product;
    }
  }

  template <class Term>
  FASTCTR_DEVICE void add_to_sums(const Slice<Run>& slice, int l, Term term) const {
    Real* row = array(sums_at) + l * layers.call.features;
    const auto earlier = slice.read(row);
    slice.template write</*Global=*/false>(row, [&](int e) {
      Real sum = term(0, e);
#pragma unroll
      for (int s = 1; s < kSamples; ++s) sum += term(s, e);
      return earlier[e] + sum;
    });
  }

  // grad_x = c grad + the sum over l of factors[l] weights[l]
  FASTCTR_DEVICE void write_grad_x(const Tile& g, int64_t b, const Slice<Run>& slice) const {
    Real sums[kSamples][kOwned];
    const auto gains = load<kSamples>(array(factors_at) + depth() * kSamples);
#pragma unroll
    for (int i = 0; i < kSamples * kOwned; ++i)
      sums[i / kOwned][i % kOwned] = gains[i / kOwned] * g[i / kOwned][i % kOwned];
#pragma unroll 1
    for (int l = 0; l < depth(); ++l) {
      const auto weight = read_row(slice, layers.weights, l);
      const auto factors = load<kSamples>(array(factors_at) + l * kSamples);
#pragma unroll
      for (int i = 0; i < kSamples * kOwned; ++i)
        sums[i / kOwned][i % kOwned] += factors[i / kOwned] * weight[i % kOwned];
    }
    this->write(grad_x, b, slice, [&](int s, int e) { return sums[s][e]; });
  }

  // offset[l] = prefix[l] . weights[l] passes its gradient on to that weight, and to the biases before it.
  FASTCTR_DEVICE void write_part() const {
    const int64_t features = layers.call.features, size = depth() * features;
    Real* part = parts + blockIdx.x * 2 * size;
    for (int64_t chunk = 0; chunk < features; chunk += Base::kChunk) {
      const Slice<Run> mine = slice(chunk);
      const auto grad_sum = read_row(mine, array(sums_at), depth());
      Real later[kOwned] = {};
#pragma unroll 1
      for (int l = depth() - 1; l >= 0; --l) {
        const auto sum = read_row(mine, array(sums_at), l), prefix = read_row(mine, layers.prefixes, l),
                   weight = read_row(mine, layers.weights, l);
        Real grad_offset = 0;
#pragma unroll
        for (int s = 0; s < kSamples; ++s) grad_offset += array(offsets_at)[l * kSamples + s];
        mine.write(part + l * features, [&](int e) { return sum[e] + grad_offset * prefix[e]; });
        mine.write(part + size + l * features, [&](int e) { return grad_sum[e] + later[e]; });
#pragma unroll
        for (int e = 0; e < kOwned; ++e) later[e] += grad_offset * weight[e];
      }
    }
  }
};

// Starts Kernel<T, Run> with runs of four if the row length and all the tensors allow it.
template <template <class, int> class Kernel, class Call>
void start_cross(const Call& call, std::initializer_list<Input> tensors, Runtime& runtime) {
  with_type(call.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) < 8) {
      const auto allows = [&](const Input& t) {
        return aligned(t.sample<T>(0), t.stride | call.features, kOwned);
      };
      if (std::all_of(tensors.begin(), tensors.end(), allows)) return Kernel<T, kOwned>::start(call, runtime);
    }
    Kernel<T, 1>::start(call, runtime);
  });
}

}  // namespace
}  // namespace gpu

template <>
void run(const CrossForward& call, Runtime& runtime) {
  gpu::start_cross<gpu::CrossOutput>(call, {call.x, call.out}, runtime);
}

template <>
void run(const CrossBackward& call, Runtime& runtime) {
  gpu::start_cross<gpu::CrossGradients>(call, {call.x, call.grad, call.grad_x}, runtime);
}

}  // namespace fastctr
