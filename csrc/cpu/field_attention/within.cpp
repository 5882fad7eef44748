// The route `within` of field_attention: a sample at a time, as small matrix products on qkv where it lies.
//
// Only Q and the result's gradient are transposed, so that the queries lie in the lanes of the scores. A slab
// is some queries of some heads, with all their keys.
#include "cpu/common/gemm.h"
#include "cpu/field_attention/routes.h"
#include "cpu/field_attention/softmax.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::field_attention;

struct Slab {
  Range heads, queries;
};

template <class T>
struct Plan {
  int64_t fields, heads, dim;
  T scale;
  int64_t width;           // H D: a row of the result, and a third of a row of qkv
  int64_t ld, slab_heads;  // the row length of a slab's scores, and its most heads
  Blocks qkv, out;

  explicit Plan(const FieldAttention& call)
      : fields(call.fields),
        heads(call.heads),
        dim(call.dim),
        scale(static_cast<T>(call.scale)),
        width(heads * dim),
        ld(round_up(std::min(fields, kSlabQueries), kLanes<T>)),
        slab_heads(std::clamp<int64_t>(kSlabElements / (std::max(fields, dim) * ld), 1, heads)),
        qkv{call.dtype, call.batch, 1, 3 * fields * heads, dim},
        out{call.dtype, call.batch, 1, fields * heads, dim} {}

  int64_t scores_size() const { return slab_heads * fields * ld; }
  int64_t turned_size() const { return slab_heads * dim * ld; }

  template <class Fn>
  void for_slabs(const Fn& fn) const {
    for (int64_t group = 0; group < ceil_div(heads, slab_heads); ++group) {
      for (int64_t index = 0; index < ceil_div(fields, kSlabQueries); ++index)
        fn(Slab{block_of(heads, slab_heads, group), block_of(fields, kSlabQueries, index)});
    }
  }
};

// Q, K, V, the result or one of their gradients, for one sample: a row of H D for each field.
template <class T>
struct Rows {
  T* data;
  int64_t ld;
};

template <class T>
struct Packed {
  Rows<T> q, k, v;

  Packed(T* sample, int64_t width)
      : q{sample, 3 * width}, k{sample + width, 3 * width}, v{sample + 2 * width, 3 * width} {}
};

// The three forms of product, for each head of a slab. Scores are [heads,F,ld].
template <class T>
struct SlabProducts {
  const Plan<T>& plan;
  Slab slab;
  Lookahead* ahead;

  // scores[j,i] = by_key[j] . by_query[i]. `turned` is room for the slab's part of by_query, transposed.
  void score(T* scores, Rows<const T> by_key, Rows<const T> by_query, T* turned) const {
    const int64_t dim = plan.dim, ld = plan.ld, queries = slab.queries.size();
    transpose({turned, ld}, {from_query(by_query), by_query.ld}, queries, slab.heads.size() * dim);
    const Repeat heads{slab.heads.size(), dim, dim * ld, head_scores()};
    for (int64_t first = 0; first < dim; first += kScoreTerms) {
      gemm<T>(plan.fields, round_up(queries, kLanes<T>), std::min(kScoreTerms, dim - first),
              {from_key(by_key) + first, by_key.ld}, turned + first * ld, ld, scores, ld,
              {.add = first > 0, .repeat = heads, .ahead = ahead});
    }
  }

  // by_query[i] = the sum over j of scores[j,i] by_key[j]
  void sum_over_keys(Rows<T> by_query, const T* scores, Rows<const T> by_key) const {
    gemm<T>(slab.queries.size(), plan.dim, plan.fields, transposed(scores, plan.ld), from_key(by_key),
            by_key.ld, from_query(by_query), by_query.ld, {.repeat = over_heads(), .ahead = ahead});
  }

  // by_key[j] = the sum over i of scores[j,i] by_query[i], added to that of the earlier queries.
  void sum_over_queries(Rows<T> by_key, const T* scores, Rows<const T> by_query) const {
    gemm<T>(plan.fields, plan.dim, slab.queries.size(), {scores, plan.ld}, from_query(by_query), by_query.ld,
            from_key(by_key), by_key.ld,
            {.add = slab.queries.begin > 0, .repeat = over_heads(), .ahead = ahead});
  }

  void weigh(T* weights, const Packed<const T>& qkv, T* turned) const {
    score(weights, qkv.k, qkv.q, turned);
    for (int64_t h = 0; h < slab.heads.size(); ++h)
      softmax_down(weights + h * head_scores(), plan.ld, plan.fields, slab.queries.size(), plan.scale);
  }

  int64_t head_scores() const { return plan.fields * plan.ld; }
  Repeat over_heads() const { return {slab.heads.size(), head_scores(), plan.dim, plan.dim}; }

  template <class U>
  U* from_key(Rows<U> rows) const {
    return rows.data + slab.heads.begin * plan.dim;
  }
  template <class U>
  U* from_query(Rows<U> rows) const {
    return from_key(rows) + slab.queries.begin * rows.ld;
  }
};

}  // namespace

template <class T>
void forward_within(const FieldAttentionForward& call, Runtime& runtime) {
  const Plan<T> plan(call);
  const Workers workers(runtime, call.batch, work_of(call));
  const auto all_weights = workers.scratch<T>(plan.scores_size());
  const auto all_turned = workers.scratch<T>(plan.turned_size());
  const StagedInput<T> qkvs(workers, call.qkv, plan.qkv);
  const StagedOutput<T> outs(workers, call.out, plan.out);
  workers.split([&](Range batch, int64_t worker) {
    T *weights = all_weights[worker], *turned = all_turned[worker];
    std::fill_n(turned, plan.turned_size(), T{});
    Lookahead ahead;
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      const Range sample = plan.qkv.block(b), next = plan.qkv.block(b + 1);
      ahead.start(next);
      ahead.add(call.qkv, call.dtype, plan.qkv.length());
      outs.expect(ahead, next);
      const Packed<const T> qkv(qkvs.read(sample, worker).data, plan.width);
      const Rows<T> out{outs.open(sample, worker).data, plan.width};
      plan.for_slabs([&](Slab slab) {
        const SlabProducts<T> products{plan, slab, &ahead};
        products.weigh(weights, qkv, turned);
        products.sum_over_keys(out, weights, qkv.v);
      });
      outs.close(sample, worker);
    }
  });
}

template <class T>
void backward_within(const FieldAttentionBackward& call, Runtime& runtime) {
  const Plan<T> plan(call);
  const Workers workers(runtime, call.batch, 2 * work_of(call));
  const auto all_weights = workers.scratch<T>(plan.scores_size());
  const auto all_grad_scores = workers.scratch<T>(plan.scores_size());
  const auto all_turned = workers.scratch<T>(plan.turned_size());
  const StagedInput<T> qkvs(workers, call.qkv, plan.qkv), grads(workers, call.grad, plan.out);
  const StagedOutput<T> grad_qkvs(workers, call.grad_qkv, plan.qkv);
  workers.split([&](Range batch, int64_t worker) {
    T *weights = all_weights[worker], *grad_scores = all_grad_scores[worker], *turned = all_turned[worker];
    std::fill_n(turned, plan.turned_size(), T{});
    Lookahead ahead;
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      const Range sample = plan.qkv.block(b), next = plan.qkv.block(b + 1);
      ahead.start(next);
      ahead.add(call.qkv, call.dtype, plan.qkv.length());
      ahead.add(call.grad, call.dtype, plan.out.length());
      grad_qkvs.expect(ahead, next);
      const Packed<const T> qkv(qkvs.read(sample, worker).data, plan.width);
      const Rows<const T> grad{grads.read(sample, worker).data, plan.width};
      const Packed<T> grad_qkv(grad_qkvs.open(sample, worker).data, plan.width);
      plan.for_slabs([&](Slab slab) {
        const SlabProducts<T> products{plan, slab, &ahead};
        products.weigh(weights, qkv, turned);
        products.sum_over_queries(grad_qkv.v, weights, grad);
        products.score(grad_scores, qkv.v, grad, turned);
        for (int64_t h = 0; h < slab.heads.size(); ++h) {
          const int64_t at = h * products.head_scores();
          softmax_gradient_down(grad_scores + at, weights + at, plan.ld, plan.fields, slab.queries.size(),
                                plan.scale);
        }
        products.sum_over_queries(grad_qkv.k, grad_scores, qkv.q);
        products.sum_over_keys(grad_qkv.q, grad_scores, qkv.k);
      });
      grad_qkvs.close(sample, worker);
    }
  });
}

template decltype(forward_within<float>) forward_within<float>;
template decltype(forward_within<double>) forward_within<double>;
template decltype(backward_within<float>) backward_within<float>;
template decltype(backward_within<double>) backward_within<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
