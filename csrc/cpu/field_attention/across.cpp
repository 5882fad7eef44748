// The route `across` of field_attention: a vector of samples at a time, one in each lane.
//
// Every number of the formula is then a vector, so no lane is wasted on a small F or D. A block is turned on
// its side a group of heads at a time, and the result is turned back.
#include "cpu/common/tile.h"
#include "cpu/field_attention/routes.h"
#include "cpu/field_attention/softmax.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::field_attention;

// A matrix whose elements are vectors.
template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride = kLanes<T>;

  Matrix at(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix flipped() const { return {data, column_stride, row_stride}; }
};

// `tiles` tiles of c = a b, side by side.
template <int Rows, int Columns, class T>
[[gnu::noinline]] void multiply_tiles(int64_t tiles, int64_t k, Matrix<T> a, Matrix<T> b, Matrix<T> c) {
  for (; tiles > 0; --tiles, b = b.at(0, Columns), c = c.at(0, Columns)) {
    Column<Rows, T> left({a.data, a.row_stride});
    Column<Columns, T> right({b.data, b.column_stride});
    Tile<Rows, Columns, T> tile;
    int64_t terms = k;
    do {
      Vec<T> factors[Rows];
      unroll<Rows>([&](int i) FASTCTR_LAMBDA { factors[i] = load(left[i]); });
      unroll<Columns>([&](int j) FASTCTR_LAMBDA {
        const Vec<T> factor = load(right[j]);
        unroll<Rows>([&](int i) FASTCTR_LAMBDA { tile.sum[i][j] += factors[i] * factor; });
      });
      left.advance(a.column_stride);
      right.advance(b.row_stride);
    } while (--terms > 0);
    for_rows<Rows>(c.data, c.row_stride, [&](int i, T* row) FASTCTR_LAMBDA {
      unroll<Columns>([&](int j) FASTCTR_LAMBDA { store(row + j * kLanes<T>, tile.sum[i][j]); });
    });
  }
}

// c[m,n] = a[m,k] b[k,n] in each lane. The rows of c are dense.
template <class T>
void multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Matrix<T> c, Lookahead& ahead) {
  FASTCTR_ASSERT(k <= kSumBlock && c.column_stride == kLanes<T>);
  const RowTiles columns(n, kAcrossTile<T>.columns);
  RowTiles(m, kAcrossTile<T>.rows).for_each([&](int64_t i, int64_t height) FASTCTR_LAMBDA {
    ahead.advance(height * n * k);
    columns.for_heights([&](int64_t j, int64_t tiles, int64_t width) FASTCTR_LAMBDA {
      with_count<kAcrossTile<T>.rows>(height, [&]<int Rows>() FASTCTR_LAMBDA {
        with_count<kAcrossTile<T>.columns>(width, [&]<int Columns>() FASTCTR_LAMBDA {
          multiply_tiles<Rows, Columns>(tiles, k, a.at(i, 0), b.at(0, j), c.at(i, j));
        });
      });
    });
  });
}

template <class T>
struct Packed {
  Matrix<T> q, k, v;
};

// On its side, a group of heads is [F,3,heads,D] for qkv, and [F,heads,D] for the result.
template <class T>
struct Plan {
  static constexpr int N = kLanes<T>;

  int64_t fields, heads, dim, group_heads;
  T scale;
  Blocks qkv, out;  // a row is H D

  explicit Plan(const FieldAttention& call)
      : fields(call.fields),
        heads(call.heads),
        dim(call.dim),
        group_heads(std::clamp<int64_t>(kGroupElements / (3 * fields * dim * N), 1, heads)),
        scale(static_cast<T>(call.scale)),
        qkv{call.dtype, call.batch, N, 3 * fields, heads * dim},
        out{call.dtype, call.batch, N, fields, heads * dim} {}

  int64_t groups() const { return ceil_div(heads, group_heads); }
  Range group(int64_t index) const { return block_of(heads, group_heads, index); }
  int64_t turned_size(const Blocks& shape) const { return shape.rows * group_heads * dim * N; }
  int64_t scores_size() const { return fields * fields * N; }

  void turn(T* turned, Input tensor, const Blocks& shape, Range batch, Range group) const {
    const int64_t length = group.size() * dim;
    const Source source = samples(tensor, shape.dtype).at(batch.begin, group.begin * dim);
    if (batch.size() < N) std::fill_n(turned, turned_size(shape), T{});
    if (group.size() == heads) return transpose({turned, N}, source, batch.size(), shape.length());
    transpose_stack({turned, N}, source, batch.size(), length, {shape.rows, length * N, shape.columns});
  }

  void turn_back(View<T> block, const T* turned, const Blocks& shape, Range batch, Range group) const {
    const int64_t length = group.size() * dim;
    const Target target{block.data + group.begin * dim, block.stride};
    if (group.size() == heads) return transpose(target, {turned, N}, shape.length(), batch.size());
    transpose_stack(target, {turned, N}, length, batch.size(), {shape.rows, shape.columns, length * N});
  }

  // Head h of a group, as [F,D].
  Matrix<T> head(T* turned, Range group, int64_t h) const {
    return {turned + h * dim * N, group.size() * dim * N};
  }

  Packed<T> packed_head(T* turned, Range group, int64_t h) const {
    const int64_t third = group.size() * dim * N;
    T* q = turned + h * dim * N;
    return {{q, 3 * third}, {q + third, 3 * third}, {q + 2 * third, 3 * third}};
  }

  void weigh(Matrix<T> weights, const Packed<T>& head, Lookahead& ahead) const {
    multiply(fields, fields, dim, head.k, head.q.flipped(), weights, ahead);
    softmax_down(weights.data, weights.row_stride, fields, fields * N, scale);
  }
};

}  // namespace

template <class T>
void forward_across(const FieldAttentionForward& call, Runtime& runtime) {
  const Plan<T> plan(call);
  const Workers workers(runtime, plan.qkv.count(), work_of(call));
  const auto qkvs = workers.scratch<T>(plan.turned_size(plan.qkv));
  const auto results = workers.scratch<T>(plan.turned_size(plan.out));
  const auto all_weights = workers.scratch<T>(plan.scores_size());
  const StagedOutput<T> outs(workers, call.out, plan.out);
  workers.split([&](Range blocks, int64_t worker) {
    const Matrix<T> weights{all_weights[worker], call.fields * kLanes<T>};
    Lookahead ahead;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = plan.qkv.block(block);
      ahead.start(plan.qkv.block(block + 1));
      outs.expect(ahead, batch);
      ahead.add(call.qkv, call.dtype, plan.qkv.length());
      const View<T> out = outs.open(batch, worker);
      for (int64_t index = 0; index < plan.groups(); ++index) {
        const Range group = plan.group(index);
        plan.turn(qkvs[worker], call.qkv, plan.qkv, batch, group);
        for (int64_t h = 0; h < group.size(); ++h) {
          const Packed<T> qkv = plan.packed_head(qkvs[worker], group, h);
          plan.weigh(weights, qkv, ahead);
          multiply(call.fields, call.dim, call.fields, weights.flipped(), qkv.v,
                   plan.head(results[worker], group, h), ahead);
        }
        plan.turn_back(out, results[worker], plan.out, batch, group);
      }
      outs.close(batch, worker);
    }
  });
}

template <class T>
void backward_across(const FieldAttentionBackward& call, Runtime& runtime) {
  const Plan<T> plan(call);
  const int64_t fields = call.fields, dim = call.dim, ld = fields * kLanes<T>;
  const Workers workers(runtime, plan.qkv.count(), 2 * work_of(call));
  const auto qkvs = workers.scratch<T>(plan.turned_size(plan.qkv));
  const auto results = workers.scratch<T>(plan.turned_size(plan.qkv));
  const auto grads = workers.scratch<T>(plan.turned_size(plan.out));
  const auto all_weights = workers.scratch<T>(plan.scores_size());
  const auto all_grad_scores = workers.scratch<T>(plan.scores_size());
  const StagedOutput<T> grad_qkvs(workers, call.grad_qkv, plan.qkv);
  workers.split([&](Range blocks, int64_t worker) {
    const Matrix<T> weights{all_weights[worker], ld}, grad_scores{all_grad_scores[worker], ld};
    Lookahead ahead;
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Range batch = plan.qkv.block(block);
      ahead.start(plan.qkv.block(block + 1));
      grad_qkvs.expect(ahead, batch);
      ahead.add(call.qkv, call.dtype, plan.qkv.length());
      ahead.add(call.grad, call.dtype, plan.out.length());
      const View<T> grad_block = grad_qkvs.open(batch, worker);
      for (int64_t index = 0; index < plan.groups(); ++index) {
        const Range group = plan.group(index);
        plan.turn(qkvs[worker], call.qkv, plan.qkv, batch, group);
        plan.turn(grads[worker], call.grad, plan.out, batch, group);
        for (int64_t h = 0; h < group.size(); ++h) {
          const Packed<T> qkv = plan.packed_head(qkvs[worker], group, h);
          const Packed<T> grad_qkv = plan.packed_head(results[worker], group, h);
          const Matrix<T> grad = plan.head(grads[worker], group, h);
          plan.weigh(weights, qkv, ahead);
          multiply(fields, dim, fields, weights, grad, grad_qkv.v, ahead);
          multiply(fields, fields, dim, qkv.v, grad.flipped(), grad_scores, ahead);
          softmax_gradient_down(grad_scores.data, weights.data, ld, fields, ld, plan.scale);
          multiply(fields, dim, fields, grad_scores, qkv.q, grad_qkv.k, ahead);
          multiply(fields, dim, fields, grad_scores.flipped(), qkv.k, grad_qkv.q, ahead);
        }
        plan.turn_back(grad_block, results[worker], plan.qkv, batch, group);
      }
      grad_qkvs.close(batch, worker);
    }
  });
}

template decltype(forward_across<float>) forward_across<float>;
template decltype(forward_across<double>) forward_across<double>;
template decltype(backward_across<float>) backward_across<float>;
template decltype(backward_across<double>) backward_across<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
