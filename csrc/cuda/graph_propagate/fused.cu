// graph_propagate on the tensor cores, for up to 64 fields (48 in TF32) and an even D of up to 64.
// graph_propagate.cu has the formulas.
//
// A block keeps the states of 16 samples in shared memory, and changes them in place. To `transform` them, a
// warp takes a field, and the samples are the rows of its product. To `mix` them, a warp takes a sample.
#include "cuda/graph_propagate/fused.h"

#include "cuda/common/policy.h"
#include "cuda/common/samples.h"
#include "cuda/common/span.h"

namespace fastctr::gpu {

// A warp makes one fragment of [matrix][field][16 outputs][16 inputs].
template <class T>
struct PackFieldWeights {
  using Math = Mma<T>;
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes;
  struct Matrix {
    const void* data;
    bool transposed;
  };

  Matrix first, second, third;
  int count, fields, dim, tiles;
  StoredFragment<T>* packed;

  FASTCTR_HOST_DEVICE int fragments() const { return count * fields * tiles * tiles; }

  FASTCTR_DEVICE void operator()() const {
    const int index = blockIdx.x * kWarps + warp_id(), number = index / (tiles * tiles);
    if (index >= fragments()) return;
    const Matrix matrix = number < fields ? first : number < 2 * fields ? second : third;
    const T* weight = static_cast<const T*>(matrix.data) + number % fields * dim * dim;
    const int top = index / tiles % tiles * kFragment, left = index % tiles * kFragment;
    packed[index].write(gather<T>([&](int row, int depth) {
      const int out = top + row, in = left + depth;
      Fetched<T> value;
      if (out < dim && in < dim) value.fetch(weight + (matrix.transposed ? in * dim + out : out * dim + in));
      return value[0];
    }));
  }
};

template <class T, int Tiles>
struct FusedGraph {
  using Math = Mma<T>;
  using Adjacency = Fragment<T>[Tiles][Tiles];
  static constexpr int kWarps = 8, kThreads = kWarps * kLanes, kMinBlocks = sizeof(T) * Tiles <= 6 ? 2 : 1;
  static constexpr int kSamples = kFragment, kMostDimTiles = 4;
  using Shared = StagedSpan<T, Tiles * kFragment * Tiles * kFragment>[kWarps];  // the states follow

  GraphPropagate call;
  SampleLines<T> lines;
  const StoredFragment<T>* weights;

  // An odd number of 16 bytes, like a line, so that the rows of a fragment lie in different banks.
  FASTCTR_HOST_DEVICE int sample_stride() const { return lines.fields * lines.pitch | kSquare; }
  int64_t state_bytes() const { return int64_t{kSamples} * sample_stride() * sizeof(T); }

  FASTCTR_DEVICE T* states(int index) const {
    return reinterpret_cast<T*>(&shared<Shared>() + 1) + index * kSamples * sample_stride();
  }
  static FASTCTR_DEVICE auto& staging() { return shared<Shared>()[warp_id()]; }

  // Calls `visit(b, offset in the states)` for this warp's samples.
  template <class Visit>
  FASTCTR_DEVICE void each_sample(Visit visit) const {
    const int64_t first = int64_t{blockIdx.x} * kSamples;
#pragma unroll 1
    for (int s = warp_id(); s < at_most(kSamples, call.batch - first); s += kWarps)
      visit(first + s, s * sample_stride());
  }

  // Past the end of the batch the states hold anything, which stays in its own rows.
  FASTCTR_DEVICE void fetch(T* states, Input source) const {
    each_sample([&](int64_t b, int offset) { lines.fetch(states + offset, source.sample<T>(b)); });
  }
  FASTCTR_DEVICE void write(Output target, const T* states) const {
    each_sample([&](int64_t b, int offset) { lines.write(target.sample<T>(b), states + offset); });
  }

  // states[f] = weights[matrix][f] states[f]
  FASTCTR_DEVICE void transform(T* states, int matrix) const {
    const int tiles = lines.tiles();
#pragma unroll 1
    for (int f = warp_id(); f < lines.fields; f += kWarps) {
      const StoredFragment<T>* own = weights + (matrix * lines.fields + f) * tiles * tiles;
      T* field = states + f * lines.pitch;
      Fragment<T> inputs[kMostDimTiles];
#pragma unroll
      for (int d = 0; d < kMostDimTiles; ++d) {
        if (d < tiles) inputs[d] = read_rows(field + d * kFragment, sample_stride()).rounded();
      }
      __syncwarp();
#pragma unroll 1
      for (int out = 0; out < tiles; ++out, own += tiles) {
        Fragment<T> factors[kMostDimTiles];
#pragma unroll
        for (int d = 0; d < kMostDimTiles; ++d) {
          if (d < tiles) factors[d] = own[d].read();
        }
        Sums sums;
#pragma unroll
        for (int d = 0; d < kMostDimTiles; ++d) {
          if (d < tiles) multiply(sums, inputs[d], factors[d]);
        }
        sums.write(field + out * kFragment, sample_stride(), kSamples);
      }
    }
  }

  FASTCTR_DEVICE void read_adjacency(Adjacency& adjacency, int64_t b) const {
    const int fields = lines.fields;
    const T* staged = staging().read(call.adjacency.sample<T>(b), fields * fields);
#pragma unroll
    for (int e = 0; e < 4 * Tiles * Tiles; ++e) {
      const int down = e / (2 * Tiles), across = e % (2 * Tiles);
      const int i = down * kSquare + quad_id(), j = across * kSquare + 2 * quad_lane();
      Fetched<T> values[2];
#pragma unroll
      for (int next = 0; next < 2; ++next) {
        if (has(down / 2, i) && has(across / 2, j + next)) values[next].fetch(staged + i * fields + j + next);
      }
      adjacency[down / 2][across / 2].at[down % 2][across % 2] =
          Square<T>::of(values[0].raw(), values[1].raw()).rounded();
    }
    __syncwarp();
  }

  static FASTCTR_DEVICE void transpose(Adjacency& adjacency) {
#pragma unroll
    for (int e = 0; e < Tiles * Tiles; ++e) {
      const int i = e / Tiles, j = e % Tiles;
      if (i > j) continue;
      const Fragment<T> upper = adjacency[i][j].transposed();
      if (i < j) adjacency[i][j] = adjacency[j][i].transposed();
      adjacency[j][i] = upper;
    }
  }

  // sample = adjacency sample
  FASTCTR_DEVICE void mix(T* sample, const Adjacency& adjacency) const {
#pragma unroll 1
    for (int d = 0; d < lines.dim; d += kFragment) {
      Sums sums[Tiles];
#pragma unroll
      for (int j = 0; j < Tiles; ++j) {
        const auto columns = read_columns<T>([&](int row) { return line(sample, j, row) + d; }).rounded();
#pragma unroll
        for (int i = 0; i < Tiles; ++i) multiply(sums[i], adjacency[i][j], columns);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < Tiles; ++i) {
        sums[i].write(sample + i * kFragment * lines.pitch + d, lines.pitch,
                      i + 1 < Tiles ? kFragment : lines.fields - i * kFragment);
      }
    }
    __syncwarp();
  }

  // Whether field `f`, which is in that tile, exists.
  FASTCTR_DEVICE bool has(int tile, int f) const { return tile + 1 < Tiles || f < lines.fields; }

  // Past the last field that field stands in, so that nothing of another sample meets a product.
  FASTCTR_DEVICE const T* line(const T* sample, int tile, int row) const {
    const int f = tile * kFragment + row;
    return sample + (has(tile, f) ? f : lines.fields - 1) * lines.pitch;
  }

  static FASTCTR_DEVICE void wait_for_states() {
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
  }
};

template <class T, int Tiles>
struct FusedPropagation : FusedGraph<T, Tiles> {
  using Base = FusedGraph<T, Tiles>;
  enum Matrix { kOut, kIn };
  Output out;

  FASTCTR_DEVICE void operator()() const {
    T* states = this->states(0);
    this->fetch(states, this->call.h);
    this->wait_for_states();
    this->transform(states, kOut);
    __syncthreads();
    this->each_sample([&](int64_t b, int offset) {
      typename Base::Adjacency adjacency;
      this->read_adjacency(adjacency, b);
      this->mix(states + offset, adjacency);
    });
    __syncthreads();
    this->transform(states, kIn);
    __syncthreads();
    this->write(out, states);
  }
};

template <class T, int Tiles>
struct FusedPropagationGradient : FusedGraph<T, Tiles> {
  using Base = FusedGraph<T, Tiles>;
  enum Matrix { kOut, kInTransposed, kOutTransposed };
  Input grad;
  Output grad_h, grad_adjacency, heard, d_sent;

  FASTCTR_DEVICE void operator()() const {
    T *values = this->states(0), *gradients = this->states(1);
    this->fetch(values, this->call.h);
    this->fetch(gradients, grad);
    this->wait_for_states();
    if (heard || grad_adjacency) this->transform(values, kOut);
    this->transform(gradients, kInTransposed);
    __syncthreads();
    this->each_sample([&](int64_t b, int offset) {
      if (grad_adjacency) write_grad_adjacency(b, gradients + offset, values + offset);
      typename Base::Adjacency adjacency;
      this->read_adjacency(adjacency, b);
      if (heard) {
        this->mix(values + offset, adjacency);
        this->lines.write(heard.sample<T>(b), values + offset);
      }
      this->transpose(adjacency);
      this->mix(gradients + offset, adjacency);
      if (d_sent) this->lines.write(d_sent.sample<T>(b), gradients + offset);
    });
    if (!grad_h) return;
    __syncthreads();
    this->transform(gradients, kOutTransposed);
    __syncthreads();
    this->write(grad_h, gradients);
  }

 private:
  FASTCTR_DEVICE void write_grad_adjacency(int64_t b, const T* d_heard, const T* sent) const {
    const int fields = this->lines.fields;
    T* staged = this->staging().like(grad_adjacency.sample<T>(b));
#pragma unroll 1
    for (int top = 0; top < fields; top += kFragment) {
      Sums sums[Tiles];
#pragma unroll 1
      for (int d = 0; d < this->lines.dim; d += kFragment) {
        const auto left = read_rows<T>([&](int row) {
                            return d_heard + min(top + row, fields - 1) * this->lines.pitch + d;
                          }).rounded();
#pragma unroll
        for (int j = 0; j < Tiles; ++j) {
          multiply(sums[j], left, read_rows<T, Role::right>([&](int row) {
                                    return this->line(sent, j, row) + d;
                                  }).rounded());
        }
      }
#pragma unroll
      for (int j = 0; j < Tiles; ++j) {
        sums[j].each([&](int row, int column, float sum) {
          const int f = j * kFragment + column;
          if (top + row < fields && this->has(j, f)) staged[(top + row) * fields + f] = narrow<T>(sum);
        });
      }
    }
    this->staging().write(grad_adjacency.sample<T>(b), fields * fields);
    __syncwarp();
  }
};

// Packs the weights and launches a kernel, if it suits the call. `paired` are the tensors of [B,F,D].
template <template <class, int> class Kernel, class... Tensors>
bool try_kernel(const GraphPropagate& call, bool backward, std::initializer_list<Input> paired,
                Runtime& runtime, Tensors... tensors) {
  return with_tiles</*MostTf32Tiles=*/3>(
      call.dtype, call.fields, runtime, [&]<class T, int Tiles>(Tag<T>, Constant<Tiles>) {
        using Base = FusedGraph<T, Tiles>;
        if (call.dim > Base::kMostDimTiles * kFragment || !are_paired<T>(paired, call.fields, call.dim))
          return false;
        Base base{call, {int(call.fields), int(call.dim), int(round_up(call.dim, kFragment)) + kSquare}};
        const int64_t bytes = (backward ? 2 : 1) * base.state_bytes();
        if (shared_bytes<Base>() + bytes > shared_limit()) return false;

        PackFieldWeights<T> pack{{call.w_out, false}, {call.w_in, backward}, {call.w_out, true},
                                 backward ? 3 : 2,    base.lines.fields,     base.lines.dim,
                                 base.lines.tiles()};
        base.weights = pack.packed = runtime.scratch<StoredFragment<T>>(pack.fragments());
        launch(pack, ceil_div(pack.fragments(), pack.kWarps), runtime);
        launch(Kernel<T, Tiles>{base, tensors...}, ceil_div(call.batch, Base::kSamples), runtime, bytes);
        return true;
      });
}

bool try_fused(const GraphPropagateForward& call, Runtime& runtime) {
  return try_kernel<FusedPropagation>(call, /*backward=*/false, {call.h, call.out}, runtime, call.out);
}

bool try_fused(const GraphPropagateBackward& call, Output heard, Output d_sent, Runtime& runtime) {
  return try_kernel<FusedPropagationGradient>(call, /*backward=*/true,
                                              {call.h, call.grad, call.grad_h, heard, d_sent}, runtime,
                                              call.grad, call.grad_h, call.grad_adjacency, heard, d_sent);
}

}  // namespace fastctr::gpu
