// AFM's attention pooling, a sample at a time; api/pairwise_attention.h has the formula.
//
// Threads split the batch, and the lanes lie along a sample's pairs. The pairs go in slabs of whole rows i,
// whose products v [D,pairs] and hidden layer [A,pairs] stay in L1. The forward pools each slab as it goes,
// under the largest score so far, and rescales when that grows.
#include "cpu/pairwise_attention/routes.h"

#include <limits>

#include "cpu/common/exp.h"
#include "cpu/common/products.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::attention;

template <class T>
struct Plan {
  static constexpr int N = kLanes<T>;

  Pairs pairs;
  int64_t fields, dim, width;
  int64_t deep;          // D in whole groups of four
  int64_t ldx, ld, row;  // the row lengths of x^T, of a slab, and of an array over all pairs; each has slack
  const T *weight, *bias, *projection;

  Plan(const PairwiseAttention& call, Runtime& runtime)
      : pairs{call.fields, call.fields, Pairs::strictly_upper},
        fields(call.fields),
        dim(call.dim),
        width(call.width),
        deep(round_up(dim, 4)),
        ldx(round_up(fields + N, N)),
        ld(padded_ld<T>(std::min(pairs.count(), std::max(kWithinSlab, fields)) + N)),
        row(round_up(pairs.count() + N, N)),
        weight(real_parameter<T>(runtime, call.weight, call.dtype, width * dim)),
        bias(real_parameter<T>(runtime, call.bias, call.dtype, width)),
        projection(real_parameter<T>(runtime, call.projection, call.dtype, width)) {}

  int64_t work(int64_t batch) const { return batch * pairs.count() * dim * (width + 4); }

  template <class Fn>
  void for_slabs(const Fn& fn) const {
    for (int64_t i = 0; i + 1 < fields;) {
      const Range rows = pairs.slab(i, fields - 1, kWithinSlab);
      fn(rows, pairs.terms(rows));
      i = rows.end;
    }
  }

  // fn(i, j, p) for the vectors of pairs (i,j), (i,j+1), ... in order, with p counted within the slab. A
  // row's last vector runs on: into the zeros after the fields of x^T, and over the first pairs of the next
  // row.
  template <class Fn>
  FASTCTR_INLINE void for_runs(Range rows, const Fn& fn) const {
    for (int64_t i = rows.begin, start = 0, end = fields; i < rows.end; ++i) {
      for (int64_t j = i + 1; j < end; j += N) fn(i, j, start + j - i - 1);
      start += end - i - 1;
    }
  }

  // The products of a slab, followed by zeros, and weight times them.
  void form(const T* xt, Range rows, int64_t count, T* v, T* hidden) const {
    for_runs(rows, [=, dim = dim, ldx = ldx, ld = ld](int64_t i, int64_t j, int64_t p) FASTCTR_LAMBDA {
#pragma GCC unroll 4
      for (int64_t d = 0; d < dim; ++d) store(v + d * ld + p, xt[d * ldx + i] * load(xt + d * ldx + j));
    });
    zero(v + count, ld, dim, N);
    gemm<T>(width, round_up(count, N), dim, {weight, dim}, v, ld, hidden, ld);
  }
};

// Writes a slab's scores, followed by -infinity, and returns the largest of them and `peak`.
template <class T>
T score(const Plan<T> plan, const T* hidden, int64_t count, T* scores, T peak) {
  constexpr int N = kLanes<T>;
  cover_pairs<N>(round_up(count, N), [&](int64_t p, int64_t second) FASTCTR_LAMBDA {
    Vec<T> total[2] = {};
    for (int64_t first = 0; first < plan.width; first += kSumBlock) {
      Vec<T> sum[2] = {};
      for (int64_t a = first; a < std::min(plan.width, first + kSumBlock); ++a) {
        unroll<2>([&](int t) FASTCTR_LAMBDA {
          sum[t] += plan.projection[a] * relu(load(hidden + a * plan.ld + p + t * second) + plan.bias[a]);
        });
      }
      unroll<2>([&](int t) FASTCTR_LAMBDA { total[t] += sum[t]; });
    }
    unroll<2>([&](int t) FASTCTR_LAMBDA { store(scores + p + t * second, total[t]); });
  });
  store(scores + count, splat<N>(-std::numeric_limits<T>::infinity()));
  Vec<T> peaks = splat<N>(peak);
  for (int64_t p = 0; p < count; p += N) peaks = load(scores + p) > peaks ? load(scores + p) : peaks;
  for (int lane = 0; lane < N; ++lane) peak = std::max(peak, peaks[lane]);
  return peak;
}

// One worker's backward, a sample at a time. The parameters' gradients add up in `sums`: weight, bias,
// projection.
template <class T>
class Backward {
 public:
  static constexpr int N = kLanes<T>;

  static int64_t sums_size(const Plan<T>& plan) { return round_up(plan.width * (plan.dim + 2), N); }

  // fn(member, elements) for each array in the worker's scratch.
  template <class Fn>
  static void for_arrays(const Plan<T>& plan, const Fn& fn) {
    using Self = Backward;
    for (auto matrix : {&Self::xt_, &Self::dxt_}) fn(matrix, plan.deep * plan.ldx);
    for (auto slab : {&Self::v_, &Self::dv_}) fn(slab, plan.deep * plan.ld);
    fn(&Self::hidden_, (plan.width + 1) * plan.ld);
    for (auto row : {&Self::attention_, &Self::scaled_, &Self::ds_, &Self::spare_}) fn(row, plan.row);
    for (auto sum : {&Self::sums, &Self::slab_sums_}) fn(sum, sums_size(plan));
    for (auto matrix : {&Self::dx_, &Self::dx_later_}) fn(matrix, plan.fields * plan.deep);
    fn(&Self::back_, plan.dim * (plan.width + 1));
    fn(&Self::grad_, plan.dim);
  }

  Backward(const PairwiseAttentionBackward& call, const Plan<T>& plan, T* scratch)
      : call_(call), plan_(plan) {
    carve(*this, plan, scratch);
    transpose({back_, plan.width + 1}, {plan.weight, plan.dim}, plan.width, plan.dim);
  }

  void run(int64_t b) {
    const Plan<T>& plan = plan_;
    const bool parameters = call_.grad_weight || call_.grad_bias || call_.grad_projection;
    transpose({xt_, plan.ldx}, row_of(call_.x, b).rows_of(plan.dim), plan.fields, plan.dim);
    copy({grad_, 0}, row_of(call_.grad, b), 1, plan.dim);
    through_softmax(b);
    if (!call_.grad_x && !parameters) return;

    for (int64_t d = 0; d < plan.dim; ++d) back_[d * (plan.width + 1) + plan.width] = grad_[d];
    std::fill_n(dxt_, plan.deep * plan.ldx, T{});
    std::fill_n(dx_, plan.fields * plan.deep, T{});
    plan.for_slabs([&](Range rows, Range pairs) {
      plan.form(xt_, rows, pairs.size(), v_, hidden_);
      through_relu(pairs);
      if (call_.grad_weight)
        dots<T>(plan.width, plan.dim, pairs.size(), hidden_, plan.ld, v_, plan.ld, slab_sums_, plan.dim);
      if (parameters) add_to(sums, slab_sums_, sums_size(plan));
      if (call_.grad_x) through_products(rows, pairs);
    });
    if (!call_.grad_x) return;
    transpose({dx_later_, plan.deep}, {dxt_, plan.ldx}, plan.deep, plan.fields);
    for (int64_t at = 0; at < plan.fields * plan.deep; at += 4)
      store(dx_ + at, load<4>(dx_ + at) + load<4>(dx_later_ + at));
    copy(samples(call_.grad_x, call_.dtype).at(b).rows_of(plan.dim), {dx_, plan.deep}, plan.fields, plan.dim);
  }

  T* sums;

 private:
  Source row_of(Input tensor, int64_t b) const { return samples(tensor, call_.dtype).at(b); }

  // Sets ds, the gradient of the scores, and scaled = scale * attention. Writes the gradient of scale.
  void through_softmax(int64_t b) {
    const Plan<T> plan = plan_;
    const int64_t all = plan.pairs.count();
    T *a = attention_, *ds = ds_, *scaled = scaled_, *spare = spare_;
    plan.for_runs({0, plan.fields - 1},
                  [=, xt = xt_, g = grad_](int64_t i, int64_t j, int64_t p) FASTCTR_LAMBDA {
                    Vec<T> total = {};
                    for (int64_t first = 0; first < plan.dim; first += kSumBlock) {
                      Vec<T> sum = {};
                      for (int64_t d = first; d < std::min(plan.dim, first + kSumBlock); ++d)
                        sum += g[d] * xt[d * plan.ldx + i] * load(xt + d * plan.ldx + j);
                      total += sum;
                    }
                    store(ds + p, total);
                  });
    store(ds + all, Vec<T>{});
    const auto each = [=](const auto& fn) { for_vectors<T>(1, all, 0, fn); };
    copy({a, 0}, row_of(call_.attention, b), 1, all);
    if (call_.grad_scale) {
      each([=](int64_t p) { store(spare + p, load(a + p) * load(ds + p)); });
      copy(samples(call_.grad_scale, call_.dtype).at(b), {spare, 0}, 1, all);
    }
    copy({scaled, 0}, row_of(call_.scale ? call_.scale : call_.attention, b), 1, all);
    if (call_.scale) {
      each([=](int64_t p) {
        store(ds + p, load(ds + p) * load(scaled + p));
        store(scaled + p, load(a + p) * load(scaled + p));
      });
    }
    if (call_.grad_attention) {
      copy({spare, 0}, row_of(call_.grad_attention, b), 1, all);
      add_to(ds, spare, all);
    }
    const T mean = dot<T>(all, a, ds);
    each([=](int64_t p) { store(ds + p, load(a + p) * (load(ds + p) - mean)); });
    const T excess =
        sum_terms<T>(all, [=]<int Width>(int64_t p) { return load<Width>(ds + p); });  // see routes.h
    each([=](int64_t p) { store(ds + p, load(ds + p) - load(a + p) * excess); });
    for (T* row : {ds, scaled, spare})
      store(row + all, Vec<T>{});  // so that no NaN waits for the next sample
  }

  // Turns the hidden layer into its gradient, and sums those of the bias and the projection.
  void through_relu(Range pairs) {
    const Plan<T> plan = plan_;
    T *ds = hidden_ + plan.width * plan.ld, *grad_bias = slab_sums_ + plan.width * plan.dim;
    std::copy_n(ds_ + pairs.begin, pairs.size(), ds);
    store(ds + pairs.size(), Vec<T>{});
    for (int64_t a = 0; a < plan.width; ++a) {
      T* hidden = hidden_ + a * plan.ld;
      const T bias = plan.bias[a], projection = plan.projection[a];
      Vec<T> bias_sum = {}, projection_sum = {};
      for (int64_t p = 0; p < pairs.size(); p += N) {
        const Vec<T> h = load(hidden + p) + bias, active = h <= 0 ? Vec<T>{} : load(ds + p);
        bias_sum += active;
        projection_sum += active * h;
        store(hidden + p, active * projection);
      }
      grad_bias[a] = fold<1>(bias_sum)[0] * projection;
      grad_bias[plan.width + a] = fold<1>(projection_sum)[0];
    }
  }

  // dv = [weight^T, grad] [d hidden; scaled], and from it the gradient of each pair's earlier and later
  // field.
  void through_products(Range rows, Range pairs) {
    const Plan<T> plan = plan_;
    std::copy_n(scaled_ + pairs.begin, pairs.size(), hidden_ + plan.width * plan.ld);
    gemm<T>(plan.dim, round_up(pairs.size(), N), plan.width + 1, {back_, plan.width + 1}, hidden_, plan.ld,
            dv_, plan.ld);
    zero(dv_ + pairs.size(), plan.ld, plan.dim, N);
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      for (int64_t d = 0; d < plan.deep; d += 4) {
        const T *xt = xt_ + d * plan.ldx, *dv = dv_ + d * plan.ld + plan.pairs.start(i) - pairs.begin;
        T* dxt = dxt_ + d * plan.ldx;
        Vec<T> x_i[4], sum[4] = {};
        unroll<4>([&](int q) FASTCTR_LAMBDA { x_i[q] = splat<N>(xt[q * plan.ldx + i]); });
        for (int64_t j = i + 1; j < plan.fields; j += N, dv += N) {
          unroll<4>([&](int q) FASTCTR_LAMBDA {
            const Vec<T> g = load(dv + q * plan.ld);
            sum[q] += g * load(xt + q * plan.ldx + j);
            store(dxt + q * plan.ldx + j, load(dxt + q * plan.ldx + j) + g * x_i[q]);
          });
        }
        store(dx_ + i * plan.deep + d, sum_lanes(sum[0], sum[1], sum[2], sum[3]));
      }
    }
  }

  const PairwiseAttentionBackward& call_;
  const Plan<T>& plan_;
  T *xt_, *dxt_;                           // [deep,ldx]: x^T, and its gradient as the later field of a pair
  T *v_, *dv_, *hidden_;                   // slabs; `hidden_` has a row to spare
  T *attention_, *scaled_, *ds_, *spare_;  // over all the pairs
  T *dx_, *dx_later_;                      // [F,deep]
  T *slab_sums_, *back_, *grad_;           // like `sums`; [D,A+1], for dv; [D]
};

}  // namespace

template <class T>
void forward_within(const PairwiseAttentionForward& call, Runtime& runtime) {
  constexpr int N = kLanes<T>;
  const Plan<T> plan(call, runtime);
  const int64_t dim = plan.dim, all = plan.pairs.count();
  const Workers workers(runtime, call.batch, plan.work(call.batch));
  const auto xts = workers.scratch<T>(dim * plan.ldx), vs = workers.scratch<T>(dim * plan.ld);
  const auto hiddens = workers.scratch<T>(plan.width * plan.ld), all_terms = workers.scratch<T>(plan.ld);
  const auto all_scores = workers.scratch<T>(plan.row), scales = workers.scratch<T>(plan.row);
  const auto pooleds = workers.scratch<T>(dim), parts = workers.scratch<T>(dim);

  workers.split([&](Range batch, int64_t worker) {
    T *xt = xts[worker], *v = vs[worker], *hidden = hiddens[worker], *terms = all_terms[worker];
    T *scores = all_scores[worker], *scale = scales[worker], *pooled = pooleds[worker], *part = parts[worker];
    std::fill_n(xt, dim * plan.ldx, T{});
    std::fill_n(scale, plan.row, T{1});
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      transpose({xt, plan.ldx}, samples(call.x, call.dtype).at(b).rows_of(dim), plan.fields, dim);
      if (call.scale) copy({scale, 0}, samples(call.scale, call.dtype).at(b), 1, all);
      std::fill_n(pooled, dim, T{});
      T peak = std::numeric_limits<T>::lowest(), total = 0;
      plan.for_slabs([&](Range rows, Range pairs) {
        plan.form(xt, rows, pairs.size(), v, hidden);
        const T before = std::exchange(peak, score(plan, hidden, pairs.size(), scores + pairs.begin, peak));
        const T shrink = exp_of_nonpositive(splat<N>(before - peak))[0];
        Vec<T> sum = {};
        for (int64_t p = 0; p < pairs.size(); p += N) {
          const Vec<T> e = exp_of_nonpositive(load(scores + pairs.begin + p) - peak);
          sum += e;
          store(terms + p, e * load(scale + pairs.begin + p));
        }
        total = total * shrink + fold<1>(sum)[0];
        dots<T>(1, dim, pairs.size(), terms, 0, v, plan.ld, part, 0);
        for (int64_t d = 0; d < dim; ++d) pooled[d] = pooled[d] * shrink + part[d];
      });
      for (int64_t d = 0; d < dim; ++d) pooled[d] /= total;
      for (int64_t p = 0; p < all; p += N)
        store(scores + p, exp_of_nonpositive(load(scores + p) - peak) / total);
      copy(samples(call.out, call.dtype).at(b), {pooled, 0}, 1, dim);
      copy(samples(call.attention, call.dtype).at(b), {scores, 0}, 1, all);
    }
  });
}

template <class T>
void backward_within(const PairwiseAttentionBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const int64_t size = Backward<T>::sums_size(plan), slabs = ceil_div(plan.pairs.count(), kWithinSlab);
  const int64_t block_samples =
      std::clamp<int64_t>(std::min(call.batch / kMostParts, kSumBlock / slabs), 1, kSumBlock);
  const Partials<T> partials(runtime, size, ceil_div(call.batch, block_samples), Budget::whole_parts);
  const Workers workers(runtime, partials.parts(), 3 * plan.work(call.batch));
  const auto scratch = workers.scratch<T>(carved_size<T, Backward<T>>(plan));
  workers.deal([&](int64_t part, int64_t worker) {
    Backward<T> sample(call, plan, scratch[worker]);
    std::fill_n(partials[part], size, T{});
    for (int64_t block = partials.blocks(part).begin; block < partials.blocks(part).end; ++block) {
      const Range batch = block_of(call.batch, block_samples, block);
      std::fill_n(sample.sums, size, T{});
      for (int64_t b = batch.begin; b < batch.end; ++b) sample.run(b);
      add_to(partials[part], sample.sums, size);
    }
  });
  store_parameter_gradients(call, partials.total());
}

template decltype(forward_within<float>) forward_within<float>;
template decltype(forward_within<double>) forward_within<double>;
template decltype(backward_within<float>) backward_within<float>;
template decltype(backward_within<double>) backward_within<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
