// Two ways to hold one head of one sample for the tensor cores, behind one interface.
//
// A warp owns a strip of 16 fields, and has its part of any F x F matrix in registers. The head's matrices
// are filled up with zeros to whole fragments. `Matrices` is 3, or 4 with the gradient.
#pragma once

#include "cuda/common/launch.h"
#include "cuda/common/samples.h"
#include "cuda/field_attention/registers.h"

namespace fastctr::gpu::self_attention {

// A call, with indices of 32 bits inside a sample. D is even, and the tensors are aligned to pairs.
struct Arguments {
  Input qkv, grad;
  Output result;
  unsigned all_heads, heads;  // B H, and H
  int fields, dim, width;     // the last is H D
  bool wide;                  // whether every row of every head is aligned to 16 bytes
  float scale;
};

// Where a head lies in the tensors, from the field `top` on.
template <class T, int Matrices>
struct HeadRows {
  static constexpr int kResults = Matrices > kGrad ? 3 : 1;

  const T *qkv, *grad;
  T* results;
  int rows, dim, width;

  FASTCTR_DEVICE HeadRows(const Arguments& call, unsigned head, int top)
      : rows(call.fields - top), dim(call.dim), width(call.width) {
    const unsigned b = head / call.heads;
    const int left = (head - b * call.heads) * dim;
    qkv = call.qkv.sample<T>(b) + (top * 3 * width + left);
    grad = call.grad.sample<T>(b) + (Matrices > kGrad ? top * width + left : 0);
    results = call.result.sample<T>(b) + (top * kResults * width + left);
  }

  FASTCTR_DEVICE PairedMatrix<const T> input(int matrix) const {
    if (matrix == kGrad) return {grad, rows, dim, width};
    return {qkv + matrix * width, rows, dim, 3 * width};
  }
  FASTCTR_DEVICE PairedMatrix<T> result(int index) const {
    return {results + index * width, rows, dim, kResults * width};
  }
};

// F and D up to 16: a warp takes a head, and reads each of its matrices straight into one fragment.
template <class T, int Matrices>
class SmallHead {
 public:
  using Element = T;
  static constexpr int kTiles = 1, kWarps = 4, kHeads = kWarps;
  using Strip = Vec<Fragment<T>, 1>;

  static int64_t shared_bytes(int) { return 0; }
  static FASTCTR_DEVICE unsigned index() { return blockIdx.x * kHeads + warp_id(); }

  FASTCTR_DEVICE explicit SmallHead(const Arguments& call) : place_(call, index(), 0) {
#pragma unroll
    for (int m = 0; m < Matrices; ++m) matrices_[m] = place_.input(m).fragment(0, 0);
#pragma unroll
    for (Fragment<T>& matrix : matrices_) matrix = matrix.rounded();
  }

  // scores += this warp's strip of a b^T
  FASTCTR_DEVICE void add_scores(Sums (&scores)[1], Matrix a, Matrix b) const {
    multiply(scores[0], matrices_[a], matrices_[b]);
  }

  // Every warp gives its strips of two F x F matrices, and may then ask for its strip of their transposes.
  FASTCTR_DEVICE void share(const Strip&, const Strip&) const {}
  FASTCTR_DEVICE Strip transposed(const Strip& strip, int /*which*/) const {
    return {{strip[0].transposed()}};
  }

  // This warp's strip of a result = weights matrix
  FASTCTR_DEVICE void write_product(int index, const Strip& weights, Matrix matrix) const {
    const PairedMatrix<T> result = place_.result(index);
    const Fragment<T> columns = matrices_[matrix].transposed();
    T* own = result.data + (quad_id() * result.stride + 2 * quad_lane());
#pragma unroll
    for (int across = 0; across < 2; ++across) {
      if (across > 0 && result.columns <= kSquare) break;
      float sums[4] = {};
      multiply(sums, weights[0], columns.at[across]);
#pragma unroll
      for (int down = 0; down < 2; ++down) {
        const auto pair = narrow<T>(Vec<float, 2>{sums[2 * down], sums[2 * down + 1]});
        if (down * kSquare + quad_id() < result.rows && across * kSquare + 2 * quad_lane() < result.columns)
          store_global(own + down * kSquare * result.stride + across * kSquare, pair);
      }
    }
  }

 private:
  HeadRows<T, Matrices> place_;
  Fragment<T> matrices_[Matrices];
};

// F up to 16 * `Tiles`: a block takes a head, and holds its matrices in shared memory.
template <class T, int Matrices, int Tiles>
class StagedHead {
 public:
  using Element = T;
  static constexpr int kTiles = Tiles, kWarps = Tiles, kHeads = 1;
  using Strip = Vec<Fragment<T>, Tiles>;

  static int64_t shared_bytes(int dim) {
    return kSharedStrips + int64_t{Matrices} * kFields * pitch_for(dim) * sizeof(T);
  }
  static FASTCTR_DEVICE unsigned index() { return blockIdx.x; }

  FASTCTR_DEVICE explicit StagedHead(const Arguments& call)
      : place_(call, index(), top()), pitch_(pitch_for(call.dim)), wide_(call.wide) {
    each_run(pitch_ - kSquare, [&]<int Run>(Constant<Run>, int row, int d) {
#pragma unroll
      for (int m = 0; m < Matrices; ++m) {
        const PairedMatrix<const T> input = place_.input(m);
        fetch_or_clear<Run>(line(m, top() + row) + d, input.data + (row * input.stride + d),
                            row < input.rows && d < input.columns);
      }
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
  }

  FASTCTR_DEVICE void add_scores(Sums (&scores)[Tiles], Matrix a, Matrix b) const {
#pragma unroll 1
    for (int d = 0; d < place_.dim; d += kFragment) {
      const Fragment<T> own = read_rows(line(a, top()) + d, pitch_).rounded();
#pragma unroll
      for (int j = 0; j < Tiles; ++j)
        multiply(scores[j], own, read_rows<Role::right>(line(b, j * kFragment) + d, pitch_).rounded());
    }
  }

  FASTCTR_DEVICE void share(const Strip& first, const Strip& second) const {
#pragma unroll
    for (int j = 0; j < Tiles; ++j) {
      shared<Transposes>()[0][j][warp_id()].write(first[j].transposed());
      shared<Transposes>()[1][j][warp_id()].write(second[j].transposed());
    }
    __syncthreads();
  }

  FASTCTR_DEVICE Strip transposed(const Strip&, int which) const {
    Strip strip;
#pragma unroll
    for (int i = 0; i < Tiles; ++i) strip[i] = shared<Transposes>()[which][warp_id()][i].read();
    return strip;
  }

  // The result becomes whole runs in lines that no warp still needs: this one's queries, or in the backward,
  // after `share`, its values.
  FASTCTR_DEVICE void write_product(int index, const Strip& weights, Matrix matrix) const {
    T* spare = line(Matrices > kGrad ? kValues : kQueries, top());
    __syncwarp();
#pragma unroll 1
    for (int d = 0; d < place_.dim; d += kFragment) {
      Sums sums;
#pragma unroll
      for (int j = 0; j < Tiles; ++j)
        multiply(sums, weights[j], read_columns(line(matrix, j * kFragment) + d, pitch_).rounded());
      sums.write(spare + d, pitch_, kFragment);
    }
    __syncwarp();
    const PairedMatrix<T> result = place_.result(index);
    each_run(result.columns, [&]<int Run>(Constant<Run>, int row, int d) {
      if (row < result.rows)
        store_global(result.data + (row * result.stride + d), load<Run>(spare + row * pitch_ + d));
    });
  }

 private:
  using Transposes = StoredFragment<T>[2][Tiles][Tiles];
  static constexpr int kFields = Tiles * kFragment, kSharedStrips = Matrices > kGrad ? sizeof(Transposes) : 0;

  static FASTCTR_HOST_DEVICE int pitch_for(int dim) { return ((dim + kFragment - 1) & -kFragment) + kSquare; }
  static FASTCTR_DEVICE int top() { return warp_id() * kFragment; }

  FASTCTR_DEVICE T* line(int matrix, int field) const {
    return reinterpret_cast<T*>(fastctr_shared + kSharedStrips) + (matrix * kFields + field) * pitch_;
  }

  // Shares out the runs of a strip's first `columns` among the lanes.
  template <class Visit>
  FASTCTR_DEVICE void each_run(int columns, Visit visit) const {
    const auto walk = [&]<int Run>(Constant<Run> run) {
      constexpr int kAcross = Run == 2 ? 8 : 4, kDown = kLanes / kAcross;
#pragma unroll 1
      for (int d = lane_id() % kAcross * Run; d < columns; d += kAcross * Run) {
#pragma unroll
        for (int row = 0; row < kFragment; row += kDown) visit(run, row + lane_id() / kAcross, d);
      }
    };
    wide_ ? walk(Constant<kWidest<T>>{}) : walk(Constant<2>{});
  }

  HeadRows<T, Matrices> place_;
  int pitch_;
  bool wide_;
};

}  // namespace fastctr::gpu::self_attention
