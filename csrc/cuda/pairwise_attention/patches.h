// A warp's walk over one sample's pairs, and what both directions of pairwise_attention do with them.
//
// The pairs go in patches of 4 fields i by 8 fields j, which are the 32 rows of a matrix product. Between the
// products a lane has one j, all four i, and four of every 16 columns. The sample's x, the parameters and the
// patch's matrices lie in a workspace, with D and A filled up to whole fragments with zeros.
#pragma once

#include "api/pairwise_attention.h"
#include "cuda/common/policy.h"
#include "cuda/common/workspace.h"

namespace fastctr::gpu::attention {

inline constexpr int kHigh = 4, kWide = 8, kQuad = 4;
inline constexpr int kPad = 4;  // of a row of sums, so that eight rows cover all the banks
inline constexpr int kPieceStride = kFragment + kPad;  // a piece is 16 columns of a patch's product

// The tensor cores run only where the workspace is in shared memory, and so small.
template <class Math>
using IndexOf = std::conditional_t<Math::kTensorCores, int, int64_t>;

template <class Index>
struct Patch {
  int top, left, fields;

  static FASTCTR_DEVICE int across() { return lane_id() % kWide; }
  static FASTCTR_DEVICE int quad() { return lane_id() / kWide; }
  static FASTCTR_DEVICE int column() { return quad() * kQuad; }
  static FASTCTR_DEVICE int row(int r) { return r * kWide + across(); }  // in the patch's matrices

  // Past the last field, that field stands in.
  FASTCTR_DEVICE Index i(int r) const { return min(top + r, fields - 1); }
  FASTCTR_DEVICE Index j() const { return min(left + across(), fields - 1); }

  FASTCTR_DEVICE bool has_j() const { return left + across() < fields; }
  FASTCTR_DEVICE bool has(int r) const { return has_j() && top + r < left + across(); }
  FASTCTR_DEVICE Index pair(int r) const {
    const Index i = top + r;
    return (i * (2 * fields - i - 3) >> 1) - 1 + left + across();
  }

  // The lane's elements of an array over the pairs, and zeros where it has no pair.
  template <class Real>
  FASTCTR_DEVICE Vec<Real, kHigh> read(const Real* by_pair) const {
    Vec<Real, kHigh> values;
#pragma unroll
    for (int r = 0; r < kHigh; ++r) values[r] = has(r) ? by_pair[pair(r)] : 0;
    return values;
  }

  // Fills such an array with sums over `columns`. `add(sums, c)` adds the lane's share of the 16 from c on.
  template <class Real, class Add>
  FASTCTR_DEVICE void write_sums(Real* by_pair, int columns, Add add) const {
    constexpr int kBlock = 512;
    Real sums[kHigh] = {};
    int c = 0;
#pragma unroll 1
    do {
      Real block[kHigh] = {};
#pragma unroll 1
      do {
        add(block, c);
      } while ((c += kFragment) < columns && c % kBlock != 0);
#pragma unroll
      for (int r = 0; r < kHigh; ++r) sums[r] += block[r];
    } while (c < columns);
    share_sums<kLanes / kWide, kWide>(sums);
    if (has(quad())) by_pair[pair(quad())] = sums[0];
  }
};

// Sizes and offsets in the workspace. The arrays are described in `Sample`.
template <class Math>
struct Layout {
  using Real = typename Math::Real;
  using Operand = typename Math::Operand;

  int fields, deep, wide;  // F, and D and A in whole fragments
  int64_t pairs;
  Workspace workspace;
  int64_t weight, bias, projection, x, products, piece, by_pair;

  explicit Layout(const PairwiseAttention& call)
      : fields(static_cast<int>(call.fields)),
        deep(static_cast<int>(round_up(call.dim, kFragment))),
        wide(static_cast<int>(round_up(call.width, kFragment))),
        pairs(call.fields * (call.fields - 1) / 2),
        weight(workspace.reserve<Operand>(int64_t{wide} * operand_stride(deep))),
        bias(workspace.reserve<Real>(wide)),
        projection(workspace.reserve<Real>(wide)),
        x(workspace.reserve<Real>(call.fields * (deep + kPad))),
        products(workspace.reserve<Operand>(int64_t{kLanes} * operand_stride(deep))),
        piece(workspace.reserve<Real>(kLanes * kPieceStride)),
        by_pair(workspace.reserve<Real>(pairs)) {}

  static FASTCTR_HOST_DEVICE int operand_stride(int columns) { return columns + kWidest<Operand>; }
};

// A 16-row side of a product, whose lines are `stride` apart.
template <class Math, Depth Order>
struct Side {
  const typename Math::Operand* data;
  int stride;

  FASTCTR_DEVICE auto* at(IndexOf<Math> row, IndexOf<Math> depth) const {
    return data + (Order == Depth::inner ? row * stride + depth : depth * stride + row);
  }
};

// sums[m] += the 16 rows of `a` from 16 m on, times those of `b`. Exact float32 is summed in blocks.
template <class Math, int Count, Depth OrderA, Depth OrderB>
FASTCTR_DEVICE void accumulate(typename Math::Sum (&sums)[Count], Side<Math, OrderA> a, Side<Math, OrderB> b,
                               int depth) {
  const auto add = [&](typename Math::Sum(&to)[Count], int first, int end) {
    constexpr int kUnrolled = Math::kTensorCores ? kFragment : Math::kStep;
#pragma unroll 1
    do {
#pragma unroll
      for (int d = 0; d < kUnrolled; d += Math::kStep) {
        typename Math::template B<OrderB> right;
        Math::read(right, b.at(0, first + d), b.stride);
#pragma unroll
        for (int m = 0; m < Count; ++m) {
          typename Math::template A<OrderA> left;
          Math::read(left, a.at(m * kFragment, first + d), a.stride);
          Math::multiply(to[m], left, right);
        }
      }
    } while ((first += kUnrolled) < end);
  };
  if constexpr (std::is_same_v<Math, Fma<float>>) {
    constexpr int kBlock = 128;
#pragma unroll 1
    for (int first = 0; first < depth; first += kBlock) {
      typename Math::Sum block[Count] = {};
      add(block, first, min(first + kBlock, depth));
#pragma unroll
      for (int m = 0; m < Count; ++m) Math::add(sums[m], block[m]);
    }
  } else {
    add(sums, 0, depth);
  }
}

template <class Math>
struct Sample {
  using Real = typename Math::Real;
  using Operand = typename Math::Operand;
  using Index = IndexOf<Math>;
  using Quad = Vec<Real, kQuad>;
  static constexpr int kBatch = Math::kTensorCores ? 8 : 4;  // the global loads that a lane has in flight
  using Batch = Real[kBatch];
  using Here = Patch<Index>;

  const PairwiseAttention& call;
  const Layout<Math>& layout;
  const int stride = layout.operand_stride(layout.deep), x_stride = layout.deep + kPad;
  const Index pairs = static_cast<Index>(layout.pairs);
  Operand* const weight = array<Operand>(layout.weight);      // [A,stride]
  Real* const bias = array<Real>(layout.bias);                // [A]
  Real* const projection = array<Real>(layout.projection);    // [A]
  Real* const x = array<Real>(layout.x);                      // [F,x_stride]
  Operand* const products = array<Operand>(layout.products);  // [32,stride]: a patch's x_i * x_j
  Real* const piece = array<Real>(layout.piece);              // [32,kPieceStride]
  Real* const by_pair = array<Real>(layout.by_pair);          // [P]

  template <class T>
  FASTCTR_DEVICE T* array(int64_t offset) const {
    return layout.workspace.template array<T, Math::kTensorCores>(offset);
  }

  // Calls `body` with the Tag of the tensors' type. On the tensor cores that is the operands'.
  template <class Body>
  FASTCTR_DEVICE void with_tensors(Body body) const {
    if constexpr (Math::kTensorCores) {
      body(Tag<Operand>{});
    } else {
      with_storage<Real>(call.dtype, body);
    }
  }

  // values[k] = element `place(k)` of sample b, or zero if that is negative.
  template <class Place>
  FASTCTR_DEVICE void read(Batch& values, const Input& tensor, int64_t b, Place place) const {
    with_tensors([&]<class T>(Tag<T>) {
      Fetched<T> fetched[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (const Index at = place(k); at >= 0) fetched[k].fetch(tensor.sample<T>(b) + at);
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) values[k] = fetched[k][0];
    });
  }

  FASTCTR_DEVICE void write(const Output& tensor, int64_t b, Index at, Real value) const {
    with_tensors([&]<class T>(Tag<T>) { tensor.sample<T>(b)[at] = narrow<T>(value); });
  }

  // Calls `put(row, column, value)` for a dense `rows` x `columns` that zeros extend to `all_rows`, and to
  // whole fragments across.
  template <class Put>
  FASTCTR_DEVICE void stage(const Input& tensor, int64_t b, Index rows, Index columns, int all_rows,
                            Put put) const {
    constexpr int kDown = kLanes / kFragment;
#pragma unroll 1
    for (int column = lane_id() % kFragment; column < round_up(columns, kFragment); column += kFragment) {
#pragma unroll 1
      for (Index row = lane_id() / kFragment; row < all_rows; row += kBatch * kDown) {
        Batch values;
        read(values, tensor, b, [&](int k) {
          return row + k * kDown < rows && column < columns ? (row + k * kDown) * columns + column : -1;
        });
#pragma unroll
        for (int k = 0; k < kBatch; ++k) {
          if (row + k * kDown < all_rows) put(row + k * kDown, column, values[k]);
        }
      }
    }
  }

  FASTCTR_DEVICE void stage_vector(Real* target, const Input& tensor, int64_t b, int64_t size) const {
#pragma unroll 1
    for (int at = lane_id(); at < round_up(size, kFragment); at += kLanes) {
      with_tensors([&]<class T>(Tag<T>) { target[at] = at < size ? widen(tensor.sample<T>(b)[at]) : 0; });
    }
  }

  FASTCTR_DEVICE void stage_parameters() const {
    stage({call.weight}, 0, call.width, call.dim, layout.wide,
          [&](Index a, int d, Real value) { weight[a * stride + d] = Math::operand(value); });
    stage_vector(bias, {call.bias}, 0, call.width);
    stage_vector(projection, {call.projection}, 0, call.width);
  }

  FASTCTR_DEVICE void stage_x(int64_t b) const {
    stage(call.x, b, layout.fields, call.dim, layout.fields,
          [&](Index f, int d, Real value) { x[f * x_stride + d] = value; });
  }

  template <class Visit>
  FASTCTR_DEVICE void each_patch(Visit visit) const {
#pragma unroll 1
    for (int top = 0; top < layout.fields - 1; top += kHigh) {
#pragma unroll 1
      for (int left = top + 1; left < layout.fields; left += kWide) visit(Here{top, left, layout.fields});
    }
  }

  // Calls `visit(first)` for the lane's batches of the pairs, which are first, first + 32 and so on.
  template <class Visit>
  FASTCTR_DEVICE void each_batch(Visit visit) const {
#pragma unroll 1
    for (Index first = lane_id(); first < pairs; first += kBatch * kLanes) visit(first);
  }

  // Such a batch of a tensor of [B,P], or `otherwise` if there is none.
  FASTCTR_DEVICE void read_pairs(Batch& values, const Input& tensor, int64_t b, Index first,
                                 Real otherwise = 0) const {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) values[k] = otherwise;
    if (tensor)
      read(values, tensor, b, [&](int k) { return first + k * kLanes < pairs ? first + k * kLanes : -1; });
  }

  // The lane's four columns, among the 16 from d on.
  FASTCTR_DEVICE Quad field(Index f, int d) const {
    return load<kQuad>(x + f * x_stride + d + Here::column());
  }
  static FASTCTR_DEVICE Quad quad(const Real* vector, int d) {
    return load<kQuad>(vector + d + Here::column());
  }
  FASTCTR_DEVICE Quad from_piece(int r) const { return quad(piece + Here::row(r) * kPieceStride, 0); }

  // products = x_i * x_j, and zeros where the patch has no pair: x_i * x_i might overflow.
  FASTCTR_DEVICE void form_products(const Here& patch) const {
#pragma unroll 1
    for (int d = 0; d < layout.deep; d += kFragment) {
      const Quad xj = field(patch.j(), d);
      Vec<Operand, kQuad> rows[kHigh];
#pragma unroll
      for (int r = 0; r < kHigh; ++r) {
        const Quad xi = field(patch.i(r), d);
#pragma unroll
        for (int e = 0; e < kQuad; ++e) rows[r][e] = Math::operand(patch.has(r) ? xi[e] * xj[e] : 0);
      }
#pragma unroll
      for (int r = 0; r < kHigh; ++r)
        store(products + Index{Here::row(r)} * stride + d + Here::column(), rows[r]);
    }
  }

  // piece = a patch's matrix times 16 rows of `b`. Every lane must be done with the piece and with writing
  // `a`.
  template <Depth Order>
  FASTCTR_DEVICE void multiply(Side<Math, Depth::inner> a, Side<Math, Order> b, int depth) const {
    typename Math::Sum sums[2];
    Math::clear(sums[0]);
    Math::clear(sums[1]);
    __syncwarp();
    accumulate<Math>(sums, a, b, depth);
    Math::write(piece, kPieceStride, sums[0]);
    Math::write(piece + kFragment * kPieceStride, kPieceStride, sums[1]);
    __syncwarp();
  }

  // The lane's share of relu(weight products + bias), among the 16 units from `a` on. NaN stays NaN.
  FASTCTR_DEVICE void hidden(Quad (&units)[kHigh], int a) const {
    multiply<Depth::inner>({products, stride}, {weight + Index{a} * stride, stride}, layout.deep);
    const Quad shift = quad(bias, a);
#pragma unroll
    for (int r = 0; r < kHigh; ++r) {
      units[r] = from_piece(r);
#pragma unroll
      for (int e = 0; e < kQuad; ++e) {
        const Real sum = units[r][e] + shift[e];
        units[r][e] = sum < 0 ? 0 : sum;
      }
    }
  }
};

}  // namespace fastctr::gpu::attention
