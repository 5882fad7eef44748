// factorized_inner on the tensor cores, for up to 64 fields and an even D.
//
// A block keeps all of theta in shared memory, and its warps then work alone, a sample at a time. A warp
// reads 16 columns of x straight into fragments, and y = theta x exists only as the sums of a product, 16
// heads at a time. Each gradient has a kernel that computes y again, in the orientation that its own product
// needs.
#include "cuda/common/fragment.h"
#include "cuda/common/policy.h"
#include "cuda/common/reduce.h"
#include "cuda/factorized_inner/routes.h"

namespace fastctr::gpu {

template <class T, int Tiles>
struct Factorized {
  using Math = Mma<T>;
  using Columns = Fragment<T>[Tiles];  // of x: the rows are columns, interleaved, and the depth is the fields
  static constexpr int kWarps = 8, kThreads = kWarps * kLanes, kStride = Tiles * kFragment + kSquare;
  static constexpr int kGroup = 64;                      // heads that are taken together
  static constexpr bool kRoomy = sizeof(T) * Tiles < 8;  // x leaves the registers for a whole group

  Input x;
  const T* theta;
  int64_t batch;
  int fields, dim, width;

  FASTCTR_HOST_DEVICE int groups() const { return (width + kGroup - 1) / kGroup; }
  // There is also room for the sums of one group.
  int64_t shared_bytes() const { return kGroup * kStride * std::max(groups() * sizeof(T), sizeof(float)); }

  static FASTCTR_DEVICE int warp() { return blockIdx.x * kWarps + warp_id(); }
  static FASTCTR_DEVICE int warps() { return gridDim.x * kWarps; }

  // Gives theta as operands in shared memory, filled up with zeros to whole groups and fragments.
  FASTCTR_DEVICE const T* stage_theta() const {
    T* lines = &shared<T>();
    const int column = threadIdx.x % kFragment;
#pragma unroll 4
    for (int h = threadIdx.x / kFragment; h < groups() * kGroup; h += kThreads / kFragment) {
      Fetched<T> values[Tiles];
#pragma unroll
      for (int j = 0; j < Tiles; ++j) {
        if (h < width && column + j * kFragment < fields)
          values[j].fetch(theta + h * fields + column + j * kFragment);
      }
#pragma unroll
      for (int j = 0; j < Tiles; ++j)
        lines[h * kStride + column + j * kFragment] = Math::operand(values[j][0]);
    }
    __syncthreads();
    return lines;
  }

  FASTCTR_DEVICE void read_columns_of_x(Columns& columns, int64_t b, int d) const {
    const PairedMatrix<const T> sample{x.sample<T>(b), fields, dim};
#pragma unroll
    for (int j = 0; j < Tiles; ++j) columns[j] = sample.interleaved(j * kFragment, d).rounded();
  }

  // y for the 16 heads whose lines start at `heads`. With `Transposed` they are its columns.
  template <bool Transposed = false>
  static FASTCTR_DEVICE Sums project(const T* heads, const Columns& columns) {
    Sums y;
#pragma unroll
    for (int j = 0; j < Tiles; ++j) {
      const Fragment<T> factors =
          read_rows<Transposed ? Role::right : Role::left>(heads + j * kFragment, kStride);
      Transposed ? multiply(y, columns[j], factors) : multiply(y, factors, columns[j]);
    }
    return y;
  }
};

template <class T, int Tiles>
struct SampleNorms : Factorized<T, Tiles> {
  using Base = Factorized<T, Tiles>;
  static constexpr int kMinBlocks = 2, kHeadTiles = 2 * Base::kGroup / kFragment;
  Output out;

  FASTCTR_DEVICE void operator()() const {
    const T* theta = this->stage_theta();
#pragma unroll 1
    for (int64_t b = this->warp(); b < this->batch; b += this->warps()) {
#pragma unroll 1
      for (int top = 0; top < this->width; top += kHeadTiles * kFragment) {
        float squares[2 * kHeadTiles] = {};  // in the order that leaves adjacent heads to adjacent lanes
#pragma unroll 1
        for (int d = 0; d < this->dim; d += kFragment) {
          typename Base::Columns columns;
          this->read_columns_of_x(columns, b, d);
#pragma unroll
          for (int i = 0; i < kHeadTiles; ++i) {
            if (i == kHeadTiles / 2 && top + Base::kGroup >= this->width) break;
            const Sums y = Base::project(theta + (top + i * kFragment) * Base::kStride, columns);
#pragma unroll
            for (int e = 0; e < 8; ++e) {
              const int eighth = 2 * i + e % 4 / 2;
              squares[eighth % 4 * 4 + eighth / 4] += y.halves[e / 4][e % 4] * y.halves[e / 4][e % 4];
            }
          }
        }
        share_sums<4>(squares);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int h = top + 32 * e + kSquare * quad_lane() + quad_id();
          if (h < this->width) out.sample<T>(b)[h] = narrow<T>(squares[e]);
        }
      }
    }
  }
};

// grad_x = theta^T dy, with dy = 2 grad y.
template <class T, int Tiles>
struct SampleFieldGradient : Factorized<T, Tiles> {
  using Base = Factorized<T, Tiles>;
  static constexpr int kMinBlocks = 2, kHeadTiles = Base::kRoomy ? 4 : 2;
  Input grad;
  Output grad_x;

  FASTCTR_DEVICE void operator()() const {
    const T* theta = this->stage_theta();
#pragma unroll 1
    for (int64_t b = this->warp(); b < this->batch; b += this->warps()) {
#pragma unroll 1
      for (int d = 0; d < this->dim; d += kFragment) {
        typename Base::Columns columns;
        this->read_columns_of_x(columns, b, d);
        Sums sums[Tiles];
#pragma unroll 1
        for (int top = 0; top < this->width; top += kHeadTiles * kFragment) {
          add_heads(sums, theta + top * Base::kStride, columns, grad.sample<T>(b) + top, this->width - top);
        }
        const PairedMatrix<T> result{grad_x.sample<T>(b), this->fields, this->dim};
#pragma unroll
        for (int j = 0; j < Tiles; ++j) {
#pragma unroll
          for (int e = 0; e < 8; ++e) sums[j].halves[e / 4][e % 4] *= 2;
          result.write_interleaved(j * kFragment, d, sums[j]);
        }
      }
    }
  }

 private:
  static FASTCTR_DEVICE void add_heads(Sums (&sums)[Tiles], const T* theta,
                                       const typename Base::Columns& columns, const T* grads, int count) {
    Fetched<T> scales[4 * kHeadTiles];
#pragma unroll
    for (int e = 0; e < 4 * kHeadTiles; ++e) {
      const int h = e / 2 * kSquare + 2 * quad_lane() + e % 2;
      scales[e] = fetch_if(h < count, grads + 2 * quad_lane() + (e / 2 * kSquare + e % 2));
    }
#pragma unroll
    for (int i = 0; i < kHeadTiles; ++i) {
      const T* heads = theta + i * kFragment * Base::kStride;
      Sums y = Base::template project</*Transposed=*/true>(heads, columns);
#pragma unroll
      for (int e = 0; e < 8; ++e) y.halves[e / 4][e % 4] *= scales[4 * i + e / 4 * 2 + e % 2][0];
      const Fragment<T> dy = y.operand<T>();
#pragma unroll
      for (int j = 0; j < Tiles; ++j)
        multiply(sums[j], read_columns<Role::left>(heads + j * kFragment, Base::kStride), dy);
    }
  }
};

// grad_theta = dy x^T. A block takes some heads and a share of the samples. A warp keeps its sums in
// registers, and reads the next columns while it multiplies these.
template <class T, int Tiles>
struct SampleThetaGradient : Factorized<T, Tiles> {
  using Base = Factorized<T, Tiles>;
  static constexpr int kMinBlocks = 1, kHeadTiles = Base::kRoomy ? 4 : 2, kHeads = kHeadTiles * kFragment;
  Input grad;
  float* parts;  // [share][H][F]
  int shares;

  FASTCTR_HOST_DEVICE int blocks_a_share() const { return (this->width + kHeads - 1) / kHeads; }

  FASTCTR_DEVICE void operator()() const {
    const int share = blockIdx.x / blocks_a_share(), top = blockIdx.x % blocks_a_share() * kHeads;
    const T* theta = this->stage_theta() + top * Base::kStride;
    const int64_t first = share * Base::kWarps + warp_id();
    Sums sums[kHeadTiles][Tiles];
    Pending next = read(min(first, this->batch - 1), 0, top);
    int d = 0;
#pragma unroll 1
    for (int64_t b = first; b < this->batch;) {
      typename Base::Columns columns, rows;
      float scales[2 * kHeadTiles];
#pragma unroll
      for (int j = 0; j < Tiles; ++j) columns[j] = PairedMatrix<const T>::interleave(next.pairs[j]).rounded();
#pragma unroll
      for (int e = 0; e < 2 * kHeadTiles; ++e) scales[e] = next.grads[e][0];
      d = d + kFragment < this->dim ? d + kFragment : 0;
      b += d == 0 ? shares * Base::kWarps : 0;
      next = read(min(b, this->batch - 1), d, top);
#pragma unroll
      for (int j = 0; j < Tiles; ++j) rows[j] = columns[j].transposed();
#pragma unroll
      for (int i = 0; i < kHeadTiles; ++i) {
        Sums y = Base::project(theta + i * kFragment * Base::kStride, columns);
#pragma unroll
        for (int e = 0; e < 8; ++e) y.halves[e / 4][e % 4] *= scales[2 * i + e % 4 / 2];
        const Fragment<T> dy = y.operand<T>();
#pragma unroll
        for (int j = 0; j < Tiles; ++j) multiply(sums[i][j], dy, rows[j]);
      }
    }
    write_part(parts + (int64_t{share} * this->width + top) * this->fields, min(kHeads, this->width - top),
               sums);
  }

 private:
  // The warps add their sums in turn, in the place of theta.
  FASTCTR_DEVICE void write_part(float* part, int heads, const Sums (&sums)[kHeadTiles][Tiles]) const {
    float* total = &shared<float>();
#pragma unroll 1
    for (int turn = 0; turn < Base::kWarps; ++turn) {
      __syncthreads();
      if (warp_id() != turn) continue;
#pragma unroll
      for (int e = 0; e < kHeadTiles * Tiles; ++e) {
        float* corner = total + e / Tiles * kFragment * Base::kStride + e % Tiles * kFragment;
        sums[e / Tiles][e % Tiles].each([&](int row, int column, float sum) {
          float& cell = corner[row * Base::kStride + column];
          cell = turn > 0 ? cell + sum : sum;
        });
      }
    }
    __syncthreads();
    for (int h = warp_id(); h < heads; h += Base::kWarps) {
      for (int f = lane_id(); f < this->fields; f += kLanes)
        part[h * this->fields + f] = 2 * total[h * Base::kStride + f];
    }
  }

  struct Pending {
    Fragment<T> pairs[Tiles];
    Fetched<T> grads[2 * kHeadTiles];
  };

  FASTCTR_DEVICE Pending read(int64_t b, int d, int top) const {
    const PairedMatrix<const T> sample{this->x.template sample<T>(b), this->fields, this->dim};
    Pending pending;
#pragma unroll
    for (int j = 0; j < Tiles; ++j) pending.pairs[j] = sample.to_interleave(j * kFragment, d);
#pragma unroll
    for (int e = 0; e < 2 * kHeadTiles; ++e) {
      pending.grads[e] = fetch_if(top + quad_id() + e * kSquare < this->width,
                                  grad.sample<T>(b) + top + quad_id() + e * kSquare);
    }
    return pending;
  }
};

// Calls `body` with the kernels' base, if they suit the call.
template <class Body>
bool with_factorized(const FactorizedInner& call, Input grad_x, const Runtime& runtime, Body body) {
  return with_tiles(call.dtype, call.fields, runtime, [&]<class T, int Tiles>(Tag<T>, Constant<Tiles>) {
    if (!are_paired<T>({call.x, grad_x}, call.fields, call.dim) || call.width > shared_limit()) return false;
    const Factorized<T, Tiles> base{call.x,        static_cast<const T*>(call.theta),
                                    call.batch,    int(call.fields),
                                    int(call.dim), int(call.width)};
    if (base.shared_bytes() > shared_limit()) return false;
    body(base);
    return true;
  });
}

// With a warp for each sample, or as many as run at once.
template <class Kernel>
void launch_over_samples(const Kernel& kernel, Runtime& runtime) {
  const int64_t blocks =
      std::min(ceil_div(kernel.batch, Kernel::kWarps), resident_blocks<Kernel>(kernel.shared_bytes()));
  launch(kernel, blocks, runtime, kernel.shared_bytes());
}

bool try_in_registers(const FactorizedInnerForward& call, Runtime& runtime) {
  return with_factorized(call, {}, runtime, [&]<class T, int Tiles>(const Factorized<T, Tiles>& base) {
    launch_over_samples(SampleNorms<T, Tiles>{base, call.out}, runtime);
  });
}

bool try_in_registers(const FactorizedInnerBackward& call, Runtime& runtime) {
  return with_factorized(
      call, call.grad_x, runtime, [&]<class T, int Tiles>(const Factorized<T, Tiles>& base) {
        if (call.grad_x)
          launch_over_samples(SampleFieldGradient<T, Tiles>{base, call.grad, call.grad_x}, runtime);
        if (!call.grad_theta) return;
        constexpr int64_t kLeastSamples = 32;  // of a share
        SampleThetaGradient<T, Tiles> kernel{base, call.grad};
        const int64_t room = multiprocessors() / kernel.blocks_a_share(), size = call.width * call.fields;
        kernel.shares = static_cast<int>(std::clamp<int64_t>(room, 1, ceil_div(call.batch, kLeastSamples)));
        kernel.parts = runtime.scratch<float>(kernel.shares * size);
        launch(kernel, kernel.shares * kernel.blocks_a_share(), runtime, kernel.shared_bytes());
        sum_parts<float>({kernel.parts, DType::f32, kernel.shares, size}, size,
                         ToVector{call.grad_theta, call.dtype}, runtime);
      });
}

}  // namespace fastctr::gpu
