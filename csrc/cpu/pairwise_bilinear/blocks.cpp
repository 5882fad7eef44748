// pairwise_bilinear's result and grad_x, with a block of samples in the lanes; plan.h has the formulas.
//
// Threads take blocks, and in the forward groups of rows i as well. A row's pairs go in slabs, and each
// product with a matrix is used up while it is in registers.
#include "cpu/common/columns.h"
#include "cpu/pairwise_bilinear/plan.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::bilinear;

// A [rows,columns] matrix for each pair of a slab, `step` apart: 0 for one that the pairs share.
template <class T>
struct Series {
  T* data;
  int64_t step;
};

// For each of `pairs` pairs, with y = W v:
//
//   to_row:     out += the sum over the rows of factor * y, where `factor` has D rows and `out` one
//   otherwise:  out += factor * y, where `factor` has one row and `out` D
template <class T>
struct Slab {
  int64_t pairs, dim, ld;
  Strided<T> w;  // of the first pair
  Series<const T> v, factor;
  Series<T> out;
  bool to_row;
};

// The rows from `row` of each y, in the columns from `column`, and from the terms `terms`.
template <int Rows, int Vectors, class T>
[[gnu::noinline]] void apply_tile(const Slab<T>& slab, int64_t row, int64_t column, Range terms) {
  constexpr int N = kLanes<T>;
  const int64_t ld = slab.ld;
  Strided<T> w = slab.w.at(row, terms.begin);
  for (int64_t t = 0; t < slab.pairs; ++t, w.data += slab.dim * slab.dim) {
    Tile<Rows, Vectors, T> y;
    y.multiply(terms.size(), w, slab.v.data + t * slab.v.step + terms.begin * ld + column, ld);
    const T* factor = slab.factor.data + t * slab.factor.step + column;
    T* out = slab.out.data + t * slab.out.step + column;
    Vec<T> line[Vectors];  // whichever of the two has one row
    if (slab.to_row) {
      unroll<Vectors>([&](int j) FASTCTR_LAMBDA { line[j] = load(out + j * N); });
      for_rows<Rows>(factor + row * ld, ld, [&](int i, const T* from) FASTCTR_LAMBDA {
        unroll<Vectors>([&](int j) FASTCTR_LAMBDA { line[j] += y.sum[i][j] * load(from + j * N); });
      });
      unroll<Vectors>([&](int j) FASTCTR_LAMBDA { store(out + j * N, line[j]); });
    } else {
      unroll<Vectors>([&](int j) FASTCTR_LAMBDA { line[j] = load(factor + j * N); });
      for_rows<Rows>(out + row * ld, ld, [&](int i, T* to) FASTCTR_LAMBDA {
        unroll<Vectors>([&](int j)
                            FASTCTR_LAMBDA { store(to + j * N, load(to + j * N) + y.sum[i][j] * line[j]); });
      });
    }
  }
}

// `columns` is whole panels: strips, and perhaps one panel more.
template <class T>
void apply(const Slab<T>& slab, int64_t columns) {
  constexpr int kVectors = kTiles<T>.vectors, kRows = kTiles<T>.rows[kVectors];
  const RowTiles tiles(slab.dim, kRows);
  for (int64_t column = 0; column < columns; column += kStrip<T>) {
    for (int64_t part = 0; part * kSumBlock < slab.dim; ++part) {
      const Range terms = block_of(slab.dim, kSumBlock, part);
      tiles.for_each([&](int64_t row, int64_t height) {
        with_count<kRows>(height, [&]<int Rows>() {
          if (column + kStrip<T> <= columns) return apply_tile<Rows, kVectors>(slab, row, column, terms);
          apply_tile<Rows, 2>(slab, row, column, terms);
        });
      });
    }
  }
}

// out = the sum over d of w[d * step] a[d] b[d], column by column.
template <class T>
void weighted_sums(T* out, const T* w, int64_t step, const T* a, const T* b, int64_t dim, int64_t columns,
                   int64_t ld) {
  for (int64_t n = 0; n < columns; n += kPanel<T>) {
    Vec<T> total[2] = {};
    for (int64_t first = 0; first < dim; first += kSumBlock) {
      Vec<T> sum[2] = {};
      for (int64_t d = first; d < std::min(dim, first + kSumBlock); ++d) {
        unroll<2>([&](int t) FASTCTR_LAMBDA {
          const int64_t at = d * ld + n + t * kLanes<T>;
          sum[t] += w[d * step] * load(a + at) * load(b + at);
        });
      }
      unroll<2>([&](int t) FASTCTR_LAMBDA { total[t] += sum[t]; });
    }
    unroll<2>([&](int t) FASTCTR_LAMBDA { store(out + n + t * kLanes<T>, total[t]); });
  }
}

// The backward of that: da += grad w b, and db += grad w a.
template <class T>
void weighted_gradients(const T* grad, const T* w, int64_t step, const T* a, const T* b, T* da, T* db,
                        int64_t dim, int64_t columns, int64_t ld) {
  for (int64_t n = 0; n < columns; n += kLanes<T>) {
    const Vec<T> incoming = load(grad + n);
    for (int64_t d = 0, at = n; d < dim; ++d, at += ld) {
      const Vec<T> g = incoming * w[d * step];
      store(da + at, load(da + at) + g * load(b + at));
      store(db + at, load(db + at) + g * load(a + at));
    }
  }
}

template <class T>
struct BlockPlan : BilinearPlan, Columns<T> {
  const int64_t slab_pairs;

  explicit BlockPlan(const PairwiseBilinear& call)
      : BilinearPlan(call),
        Columns<T>(call.dtype, call.batch, call.dim, true,
                   deep_columns(call.fields * call.dim, kBlockSamples)),
        slab_pairs(std::clamp<int64_t>(kSlabElements / (call.dim * this->ld + weight_size), 1, call.fields)) {
  }

  // fn(t, count, weights) for each slab of row i: its pairs (i,j) with j from i + 1 + t.
  template <class Fn>
  void for_slabs(int64_t i, T* spare, const Fn& fn) const {
    const Range terms = pairs.terms({i, i + 1});
    for (int64_t t = 0; t < terms.size(); t += slab_pairs) {
      const int64_t count = std::min(slab_pairs, terms.size() - t);
      fn(t, count, weights(terms.begin + t, count, spare));
    }
  }
};

}  // namespace

template <class T>
void forward_blocks(const PairwiseBilinearForward& call, Runtime& runtime) {
  const BlockPlan<T> plan(call);
  const int64_t fields = call.fields, dim = call.dim, ld = plan.ld, field = plan.size(1);
  const int64_t spare_threads = Workers::worthwhile(runtime, plan.work()) / plan.blocks();
  const int64_t groups =
      std::clamp<int64_t>(std::min(spare_threads, kLargeScratch / plan.size(fields)), 1, fields);
  const Workers workers(runtime, plan.blocks() * groups, plan.work());
  const auto xs = workers.scratch<T>(plan.size(fields)), outs = workers.scratch<T>(fields * ld);
  const auto spares = plan.template weight_spares<T>(workers, plan.slab_pairs);
  workers.deal([&](int64_t task, int64_t worker) {
    const Range batch = plan.batch(task / groups), rows = plan.pairs.share_rows(groups, task % groups);
    const int64_t columns = plan.padded_columns(batch);
    T *x = xs[worker], *out = outs[worker];
    plan.load(x, call.x, {rows.begin, fields}, batch);
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const Range terms = plan.pairs.terms({i, i + 1});
      if (plan.full) std::fill_n(out, terms.size() * ld, T{});
      plan.for_slabs(i, spares[worker], [&](int64_t t, int64_t count, const T* w) {
        const T *x_i = x + i * field, *x_j = x_i + (1 + t) * field;
        if (plan.full)
          return apply<T>({count, dim, ld, {w, dim}, {x_j, field}, {x_i, 0}, {out + t * ld, ld}, true},
                          columns);
        for (int64_t n = 0; n < count; ++n)
          weighted_sums(out + (t + n) * ld, w + n * plan.weight_size, plan.step, x_i, x_j + n * field, dim,
                        columns, ld);
      });
      plan.pool(call.out, out, terms, batch);
    }
  });
}

template <class T>
void backward_blocks(const PairwiseBilinearBackward& call, Runtime& runtime) {
  const BlockPlan<T> plan(call);
  const int64_t fields = call.fields, dim = call.dim, ld = plan.ld, field = plan.size(1);
  const Workers workers(runtime, plan.blocks(), 2 * plan.work());
  const auto xs = workers.scratch<T>(plan.size(fields)), dxs = workers.scratch<T>(plan.size(fields));
  const auto grads = workers.scratch<T>(fields * ld),
             spares = plan.template weight_spares<T>(workers, plan.slab_pairs);
  workers.deal([&](int64_t block, int64_t worker) {
    const Range batch = plan.batch(block);
    const int64_t columns = plan.padded_columns(batch);
    T *x = xs[worker], *dx = dxs[worker];
    plan.load(x, call.x, {0, fields}, batch);
    std::fill_n(dx, plan.size(fields), T{});
    for (int64_t i = 0; i + 1 < fields; ++i) {
      plan.spread(grads[worker], call.grad, plan.pairs.terms({i, i + 1}), batch);
      plan.for_slabs(i, spares[worker], [&](int64_t t, int64_t count, const T* w) {
        const T *x_i = x + i * field, *x_j = x_i + (1 + t) * field, *grad = grads[worker] + t * ld;
        T *dx_i = dx + i * field, *dx_j = dx_i + (1 + t) * field;
        if (plan.full) {
          apply<T>({count, dim, ld, {w, dim}, {x_j, field}, {grad, ld}, {dx_i, 0}, false}, columns);
          apply<T>({count, dim, ld, transposed(w, dim), {x_i, 0}, {grad, ld}, {dx_j, field}, false}, columns);
          return;
        }
        for (int64_t n = 0; n < count; ++n) {
          weighted_gradients(grad + n * ld, w + n * plan.weight_size, plan.step, x_i, x_j + n * field, dx_i,
                             dx_j + n * field, dim, columns, ld);
        }
      });
    }
    plan.store(call.grad_x, dx, {0, fields}, batch);
  });
}

template decltype(forward_blocks<float>) forward_blocks<float>;
template decltype(forward_blocks<double>) forward_blocks<double>;
template decltype(backward_blocks<float>) backward_blocks<float>;
template decltype(backward_blocks<double>) backward_blocks<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
