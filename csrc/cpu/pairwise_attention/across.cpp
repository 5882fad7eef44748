// AFM's attention pooling with a panel of samples in the lanes; api/pairwise_attention.h has the formula.
//
// Every number of one sample's computation becomes a Panel, so no lane is wasted on a ragged triangle and the
// softmax needs no sum across lanes. A pair's two products with the weight are taken four rows at a time, and
// are used up while still in registers. Threads take panels.
#include <limits>

#include "cpu/common/exp.h"
#include "cpu/common/products.h"
#include "cpu/pairwise_attention/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

constexpr int kTile = 4;

// fn(t) for both vectors of a panel, and fn(q, t) for those of a tile.
template <class Fn>
FASTCTR_INLINE void both(const Fn& fn) {
  unroll<2>(fn);
}
template <class Fn>
FASTCTR_INLINE void over_tile(const Fn& fn) {
  unroll<2 * kTile>([&](int n) FASTCTR_LAMBDA { fn(n / 2, n % 2); });
}

template <class T>
struct [[gnu::may_alias]] Panel {
  Vec<T> halves[2];

  FASTCTR_INLINE Vec<T>& operator[](int t) { return halves[t]; }
  FASTCTR_INLINE const Vec<T>& operator[](int t) const { return halves[t]; }
};

template <class T>
T* numbers(Panel<T>* panels) {
  return reinterpret_cast<T*>(panels);
}

// tile[q] += the sum over k < count of weights[k][q] rows[k]
template <class T>
FASTCTR_INLINE void multiply(Panel<T> (&tile)[kTile], const T* weights, const Panel<T>* rows, int64_t count) {
#pragma GCC unroll 2
  for (int64_t k = 0; k < count; ++k, weights += kTile) {
    const Panel<T> row = rows[k];
    over_tile([&](int q, int t) FASTCTR_LAMBDA { tile[q][t] += weights[q] * row[t]; });
  }
}

template <class T>
struct Plan {
  DType dtype;
  int64_t fields, dim, width, pairs, panels;
  int64_t deep, wide;  // D and A in whole tiles
  T *up, *down;        // the weight, as [A/4,D,4] and as [D/4,A,4]
  T *bias, *projection;

  Plan(const PairwiseAttention& call, Runtime& runtime)
      : dtype(call.dtype),
        fields(call.fields),
        dim(call.dim),
        width(call.width),
        pairs(fields * (fields - 1) / 2),
        panels(ceil_div(call.batch, kPanel<T>)),
        deep(round_up(dim, kTile)),
        wide(round_up(width, kTile)),
        up(runtime.scratch<T>(2 * wide * (deep + 1))),
        down(up + wide * deep),
        bias(down + wide * deep),
        projection(bias + wide) {
    std::fill_n(up, 2 * wide * (deep + 1), T{});
    copy({bias, 0}, {call.bias, 0, dtype}, 1, width);
    copy({projection, 0}, {call.projection, 0, dtype}, 1, width);
    const T* weight = real_parameter<T>(runtime, call.weight, dtype, width * dim);
    for (int64_t a = 0; a < width; ++a) {
      for (int64_t d = 0; d < dim; ++d) {
        up[(a - a % kTile) * dim + d * kTile + a % kTile] = weight[a * dim + d];
        down[(d - d % kTile) * width + a * kTile + d % kTile] = weight[a * dim + d];
      }
    }
  }

  int64_t work() const { return panels * kPanel<T> * pairs * dim * (width + 4); }

  void read(Panel<T>* to, Input tensor, Range batch, int64_t length) const {
    to_lanes(numbers(to), samples(tensor, dtype), batch, length);
  }
  void write(Output tensor, Panel<T>* from, Range batch, int64_t length) const {
    from_lanes(samples(tensor, dtype), numbers(from), batch, length);
  }

  // fn(a, hidden) for each tile of weight v + bias.
  template <class Fn>
  FASTCTR_INLINE void for_hidden(const Panel<T>* v, const Fn& fn) const {
    for (int64_t a = 0; a < width; a += kTile) {
      Panel<T> hidden[kTile];
      over_tile([&](int q, int t) FASTCTR_LAMBDA { hidden[q][t] = splat<kLanes<T>>(bias[a + q]); });
      multiply(hidden, up + a * dim, v, dim);
      fn(a, hidden);
    }
  }
};

// The sum of term(n, t) over n < count.
template <class T, class Term>
FASTCTR_INLINE Panel<T> sum_of(int64_t count, const Term& term) {
  Cascade<Vec<T>> sum[2];
  for (int64_t n = 0; n < count;) {
    Panel<T> run = {};
    for (const int64_t end = std::min(count, n + kSumRun); n < end; ++n)
      both([&](int t) FASTCTR_LAMBDA { run[t] += term(n, t); });
    both([&](int t) FASTCTR_LAMBDA { sum[t].add(run[t]); });
  }
  return {sum[0].total(), sum[1].total()};
}

// to[n] = term(n, t) for n < count.
template <class T, class Term>
FASTCTR_INLINE void assign(Panel<T>* to, int64_t count, const Term& term) {
  for (int64_t n = 0; n < count; ++n) both([&](int t) FASTCTR_LAMBDA { to[n][t] = term(n, t); });
}

// `a` gets the softmax of the scores. `v` has room for D panels.
template <class T>
void attend(const Plan<T> plan, const Panel<T>* x, Panel<T>* v, Panel<T>* a) {
  const auto lowest = splat<kLanes<T>>(std::numeric_limits<T>::lowest());
  Panel<T> peak = {lowest, lowest};
  for (int64_t i = 0, p = 0; i < plan.fields; ++i) {
    for (int64_t j = i + 1; j < plan.fields; ++j, ++p) {
      assign(v, plan.dim, [x_i = x + i * plan.dim, x_j = x + j * plan.dim](int64_t d, int t) FASTCTR_LAMBDA {
        return x_i[d][t] * x_j[d][t];
      });
      Panel<T> score = {};
      plan.for_hidden(v, [&](int64_t row, const auto& hidden) FASTCTR_LAMBDA {
        over_tile([&](int q, int t) FASTCTR_LAMBDA {
          if (row + q < plan.width) score[t] += plan.projection[row + q] * relu(hidden[q][t]);
        });
      });
      both([&](int t) FASTCTR_LAMBDA { peak[t] = score[t] > peak[t] ? score[t] : peak[t]; });
      a[p] = score;
    }
  }
  const Panel<T> total = sum_of<T>(plan.pairs, [&](int64_t p, int t) FASTCTR_LAMBDA {
    return a[p][t] = exp_nonpositive(a[p][t] - peak[t]);
  });
  assign(a, plan.pairs, [&](int64_t p, int t) FASTCTR_LAMBDA { return a[p][t] / total[t]; });
}

// out = the sum over i of x_i times the sum over j > i of a_ij x_j.
template <class T>
void pool(const Plan<T> plan, const Panel<T>* x, const Panel<T>* a, Panel<T>* out) {
  for (int64_t d = 0; d < plan.dim; d += kTile) {
    const Panel<T>* weight = a;
    std::fill_n(out + d, kTile, Panel<T>{});
    for (int64_t i = 0; i + 1 < plan.fields; ++i) {
      Panel<T> sum[kTile] = {};
      for (int64_t j = i + 1; j < plan.fields; ++j, ++weight)
        over_tile([&](int q, int t)
                      FASTCTR_LAMBDA { sum[q][t] += (*weight)[t] * x[j * plan.dim + d + q][t]; });
      over_tile([&](int q, int t)
                    FASTCTR_LAMBDA { out[d + q][t] += sum[q][t] * x[i * plan.dim + d + q][t]; });
    }
  }
}

// One worker's backward, a panel at a time.
template <class T>
class Backward {
 public:
  using P = Panel<T>;

  static int64_t sums_size(const Plan<T>& plan) { return round_up(plan.width * (plan.dim + 2), kPanel<T>); }

  // The pairs whose v and hidden gradient wait for one product with each other, and their rows' length.
  static int64_t slab_pairs(const Plan<T>& plan) {
    return std::min(plan.pairs, plan.dim + plan.width <= 32 ? int64_t{9} : 15) | 1;
  }

  // fn(member, panels) for each array in the worker's scratch.
  template <class Fn>
  static void for_arrays(const Plan<T>& plan, const Fn& fn) {
    using Self = Backward;
    for (auto fields : {&Self::x_, &Self::dx_}) fn(fields, plan.fields * plan.dim + kTile);
    for (auto row : {&Self::attention_, &Self::scaled_, &Self::ds_, &Self::spare_}) fn(row, plan.pairs);
    for (auto vector : {&Self::grad_, &Self::v_}) fn(vector, plan.deep);
    for (auto vector : {&Self::dh_, &Self::dbias_, &Self::dprojection_}) fn(vector, plan.wide);
    for (auto sum : {&Self::panel_sums_, &Self::slab_sums_}) fn(sum, sums_size(plan) / kPanel<T>);
    fn(&Self::vs_, plan.dim * slab_pairs(plan));
    fn(&Self::dhs_, plan.wide * slab_pairs(plan));
  }

  static int64_t scratch_size(const Plan<T>& plan) {
    int64_t size = 0;
    for_arrays(plan, [&](auto, int64_t count) { size += count; });
    return size;
  }

  Backward(const PairwiseAttentionBackward& call, const Plan<T>& plan, P* scratch)
      : call_(call), plan_(plan) {
    std::fill_n(scratch, scratch_size(plan), P{});
    for_arrays(plan,
               [&](auto array, int64_t count) { this->*array = std::exchange(scratch, scratch + count); });
  }

  // Adds the parameters' gradients to `sums`.
  void run(Range batch, T* sums) {
    const Plan<T>& plan = plan_;
    const int64_t size = plan.fields * plan.dim, slab = slab_pairs(plan);
    const bool parameters = call_.grad_weight || call_.grad_bias || call_.grad_projection;
    plan.read(x_, call_.x, batch, size);
    plan.read(grad_, call_.grad, batch, plan.dim);
    through_softmax(batch);
    if (!call_.grad_x && !parameters) return;

    std::fill_n(dx_, size + kTile, P{});
    std::fill_n(numbers(panel_sums_), sums_size(plan), T{});
    for (int64_t i = 0, p = 0, place = 0; i < plan.fields; ++i) {
      for (int64_t j = i + 1; j < plan.fields; ++j, ++p) {
        through_relu(i, j, p, place, slab);
        if (call_.grad_x) through_products(i, j, p);
        if (++place < slab && p + 1 < plan.pairs) continue;
        if (parameters) sum_slab(place, slab);
        place = 0;
      }
    }
    add_to(sums, numbers(panel_sums_), sums_size(plan));
    if (call_.grad_x) plan.write(call_.grad_x, dx_, batch, size);
  }

 private:
  // Sets ds, the gradient of the scores, and scaled = scale * attention. Writes the gradient of scale.
  void through_softmax(Range batch) {
    const Plan<T> plan = plan_;
    const int64_t all = plan.pairs, dim = plan.dim;
    P *a = attention_, *ds = ds_, *scaled = scaled_, *spare = spare_, *v = v_;
    for (int64_t i = 0, p = 0; i < plan.fields; ++i) {
      assign(v, dim, [g = grad_, x_i = x_ + i * dim](int64_t d, int t) { return g[d][t] * x_i[d][t]; });
      for (int64_t j = i + 1; j < plan.fields; ++j, ++p)
        ds[p] = sum_of<T>(dim, [v, x_j = x_ + j * dim](int64_t d, int t) { return v[d][t] * x_j[d][t]; });
    }
    plan.read(a, call_.attention, batch, all);
    if (call_.grad_scale) {
      assign(spare, all, [=](int64_t p, int t) { return a[p][t] * ds[p][t]; });
      plan.write(call_.grad_scale, spare, batch, all);
    }
    if (call_.scale) {
      plan.read(scaled, call_.scale, batch, all);
      assign(ds, all, [=](int64_t p, int t) { return ds[p][t] * scaled[p][t]; });
      assign(scaled, all, [=](int64_t p, int t) { return a[p][t] * scaled[p][t]; });
    }
    if (call_.grad_attention) {
      plan.read(spare, call_.grad_attention, batch, all);
      assign(ds, all, [=](int64_t p, int t) { return ds[p][t] + spare[p][t]; });
    }
    const P mean = sum_of<T>(all, [=](int64_t p, int t) { return a[p][t] * ds[p][t]; });
    assign(ds, all, [=](int64_t p, int t) { return a[p][t] * (ds[p][t] - mean[t]); });
  }

  // Forms the pair's v and its hidden layer's gradient, each alone and at `place` in a slab.
  FASTCTR_INLINE void through_relu(int64_t i, int64_t j, int64_t p, int64_t place, int64_t slab) {
    const Plan<T> plan = plan_;
    const P *x_i = x_ + i * plan.dim, *x_j = x_ + j * plan.dim, ds = ds_[p];
    P *vs = vs_ + place, *dhs = dhs_ + place, *dh = dh_, *dbias = dbias_, *dprojection = dprojection_;
    assign(v_, plan.dim,
           [=](int64_t d, int t) FASTCTR_LAMBDA { return vs[d * slab][t] = x_i[d][t] * x_j[d][t]; });
    plan.for_hidden(v_, [=](int64_t row, const auto& hidden) FASTCTR_LAMBDA {
      unroll<kTile>([&](int q) FASTCTR_LAMBDA {
        const int64_t a = row + q;
        P active;
        both([&](int t) FASTCTR_LAMBDA { active[t] = hidden[q][t] <= 0 ? Vec<T>{} : ds[t]; });
        const T projection = plan.projection[a];
        both([&](int t) FASTCTR_LAMBDA { dhs[a * slab][t] = dh[a][t] = active[t] * projection; });
        dbias[a][0] += active[0] + active[1];
        dprojection[a][0] += active[0] * hidden[q][0] + active[1] * hidden[q][1];
      });
    });
  }

  // dv = weight^T dh + scaled grad, and from it the gradients of both fields.
  FASTCTR_INLINE void through_products(int64_t i, int64_t j, int64_t p) {
    const Plan<T> plan = plan_;
    const P *x_i = x_ + i * plan.dim, *x_j = x_ + j * plan.dim, *grad = grad_, *dh = dh_;
    const P scaled = (call_.scale ? scaled_ : attention_)[p];
    P *dx_i = dx_ + i * plan.dim, *dx_j = dx_ + j * plan.dim;
    for (int64_t d = 0; d < plan.dim; d += kTile) {
      P dv[kTile];
      over_tile([&](int q, int t) FASTCTR_LAMBDA { dv[q][t] = scaled[t] * grad[d + q][t]; });
      multiply(dv, plan.down + d * plan.width, dh, plan.width);
      over_tile([&](int q, int t) FASTCTR_LAMBDA {
        if (d + q >= plan.dim) return;
        dx_i[d + q][t] += dv[q][t] * x_j[d + q][t];
        dx_j[d + q][t] += dv[q][t] * x_i[d + q][t];
      });
    }
  }

  void sum_slab(int64_t count, int64_t slab) {
    const Plan<T>& plan = plan_;
    T *sums = numbers(slab_sums_), *bias = sums + plan.width * plan.dim;
    if (call_.grad_weight) {
      dots(plan.width, plan.dim, count * kPanel<T>, numbers(dhs_), slab * kPanel<T>, numbers(vs_),
           slab * kPanel<T>, sums, plan.dim);
    }
    for (int64_t a = 0; a < plan.width; ++a) {
      bias[a] = fold<1>(std::exchange(dbias_[a][0], Vec<T>{}))[0] * plan.projection[a];
      bias[plan.width + a] = fold<1>(std::exchange(dprojection_[a][0], Vec<T>{}))[0];
    }
    add_to(numbers(panel_sums_), sums, sums_size(plan));
  }

  const PairwiseAttentionBackward& call_;
  const Plan<T>& plan_;
  P *x_, *dx_;                             // [F,D], and a tile to spare
  P *attention_, *scaled_, *ds_, *spare_;  // over the pairs
  P *grad_, *v_;                           // [D]
  P *dh_, *dbias_, *dprojection_;          // [A]; the last two are sums over a slab, in their first halves
  P *vs_, *dhs_;                           // [D,slab] and [A,slab]
  P *panel_sums_, *slab_sums_;             // not panels, but numbers in the order of `sums`
};

}  // namespace

// The limits keep a panel's arrays in L2, and every running sum within a block. With few panels, threads
// would idle unless a sample is little work.
bool suits_across(const PairwiseAttention& call) {
  return call.batch >= (call.fields <= 12 ? 1 : 4) * kPanel<float> && call.fields <= 64 &&
         call.fields * call.dim <= 2048 && std::max(call.dim, call.width) <= kSumBlock;
}

template <class T>
void forward_across(const PairwiseAttentionForward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const int64_t size = plan.fields * plan.dim;
  const Workers workers(runtime, plan.panels, plan.work());
  const auto xs = workers.scratch<T>((size + kTile + plan.deep + 2 * plan.pairs) * kPanel<T>);
  workers.deal([&](int64_t panel, int64_t worker) {
    const Range batch = block_of(call.batch, kPanel<T>, panel);
    Panel<T>*x = reinterpret_cast<Panel<T>*>(xs[worker]), *v = x + size + kTile, *a = v + plan.deep,
    *scale = a + plan.pairs;
    plan.read(x, call.x, batch, size);
    std::fill_n(x + size, kTile, Panel<T>{});
    attend(plan, x, v, a);
    plan.write(call.attention, a, batch, plan.pairs);
    if (call.scale) {
      plan.read(scale, call.scale, batch, plan.pairs);
      assign(a, plan.pairs, [=](int64_t p, int t) { return a[p][t] * scale[p][t]; });
    }
    pool(plan, x, a, v);
    plan.write(call.out, v, batch, plan.dim);
  });
}

template <class T>
void backward_across(const PairwiseAttentionBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const int64_t size = Backward<T>::sums_size(plan);
  const Partials<T> partials(runtime, size, plan.panels, Budget::whole_parts);
  const Workers workers(runtime, partials.parts(), 3 * plan.work());
  const auto scratch = workers.scratch<T>(Backward<T>::scratch_size(plan) * kPanel<T>);
  workers.deal([&](int64_t part, int64_t worker) {
    Backward<T> panels(call, plan, reinterpret_cast<Panel<T>*>(scratch[worker]));
    std::fill_n(partials[part], size, T{});
    for (int64_t panel = partials.blocks(part).begin; panel < partials.blocks(part).end; ++panel)
      panels.run(block_of(call.batch, kPanel<T>, panel), partials[part]);
  });
  store_parameter_gradients(call, partials.total());
}

template decltype(forward_across<float>) forward_across<float>;
template decltype(forward_across<double>) forward_across<double>;
template decltype(backward_across<float>) backward_across<float>;
template decltype(backward_across<double>) backward_across<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
