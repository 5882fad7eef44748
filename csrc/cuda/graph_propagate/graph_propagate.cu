// sent[j] = w_out[j] h[j]         heard = adjacency sent             out[i] = w_in[i] heard[i]
// d_heard[i] = w_in[i]^T grad[i]  d_sent = adjacency^T d_heard       grad_h[j] = w_out[j]^T d_sent[j]
// grad_w_in[i] = grad[i] heard[i]^T    grad_adjacency = d_heard sent^T    grad_w_out[j] = d_sent[j] h[j]^T
//
// For the usual shapes, correlate.cu does the weights' gradients, and fused.cu the rest.
//
// Otherwise all are products of product.h, a warp a tile: one for each field where they meet a weight, and
// one for each sample where they meet the adjacency. Both kinds read [B,F,D] as it lies, so nothing is
// transposed. What passes between them exists for one chunk of the batch at a time, and the backward computes
// it again.
#include "api/graph_propagate.h"

#include "cuda/common/dense.h"
#include "cuda/common/reduce.h"
#include "cuda/graph_propagate/fused.h"

namespace fastctr {
namespace gpu {

template <class Math>
class Propagation {
  using Real = typename Math::Real;

 public:
  Propagation(const GraphPropagate& call, Runtime& runtime) : call_(call), runtime_(runtime) {
    constexpr int64_t kBytes = 96 << 10;  // of one temporary, for each multiprocessor
    const int64_t bytes = call.batch * call.fields * call.dim * size_of(call.dtype);
    chunk_ = ceil_div(call.batch, ceil_div(bytes, kBytes * multiprocessors()));
  }

  void forward(Output out) {
    const Output sent = temporary(), heard = temporary();
    each_chunk([&] {
      transform<RowsByRows>(chunk_of(call_.h), call_.w_out, sent);
      mix<RowsByColumns>(sent, heard);
      transform<RowsByRows>(heard, call_.w_in, chunk_of(out));
    });
  }

  void backward(const GraphPropagateBackward& call) {
    const Output heard = call.grad_w_in ? temporary() : Output{};
    const Output d_sent = call.grad_w_out ? temporary() : Output{};
    const auto each_part = [&](auto add_to_weights) {
      each_chunk([&] {
        GraphPropagateBackward part = call;
        part.batch = count_;
        for (Input* view : {&part.h, &part.adjacency, &part.grad}) *view = chunk_of(*view);
        for (Output* view : {&part.grad_h, &part.grad_adjacency}) *view = *view ? chunk_of(*view) : *view;
        if (!try_fused(part, heard, d_sent, runtime_)) by_products(part, heard, d_sent);
        add_to_weights(part);
      });
    };
    if (!heard && !d_sent) return each_part([](const GraphPropagateBackward&) {});

    const int64_t weights = call.fields * call.dim * call.dim;
    if (Correlations both = correlations(call, heard, d_sent); can_correlate(both, runtime_)) {
      float* const parts = runtime_.scratch<float>(both.shares * both.count * weights);
      each_part([&](const GraphPropagateBackward& part) {
        both = correlations(part, heard, d_sent);
        both.parts = parts;
        correlate(both, runtime_);
      });
      const ToVectors sink{
          call.dtype, {call.grad_w_in, call.grad_w_out}, {heard ? weights : 0, d_sent ? weights : 0}};
      return sum_parts<float>({parts, DType::f32, both.shares, both.count * weights}, both.count * weights,
                              sink, runtime_);
    }

    const int64_t split = split_for_warps<Math>(call.fields, call.dim, call.dim, chunk_);
    const int64_t parts = ceil_div(chunk_, split);
    Real* const in_parts = heard ? runtime_.scratch<Real>(parts * weights) : nullptr;
    Real* const out_parts = d_sent ? runtime_.scratch<Real>(parts * weights) : nullptr;
    each_part([&](const GraphPropagateBackward& part) {
      if (heard) correlate_by_products(part.grad, heard, in_parts, split);
      if (d_sent) correlate_by_products(d_sent, part.h, out_parts, split);
    });
    const auto sum = [&](const Real* from, void* to) {
      sum_parts<Real>({from, kDType<Real>, parts, weights}, weights, ToVector{to, call.dtype}, runtime_);
    };
    if (heard) sum(in_parts, call.grad_w_in);
    if (d_sent) sum(out_parts, call.grad_w_out);
  }

 private:
  template <class Body>
  void each_chunk(Body body) {
    for (first_ = 0; first_ < call_.batch; first_ += chunk_) {
      count_ = std::min(chunk_, call_.batch - first_);
      body();
    }
  }

  // The wanted weights' gradients over the current chunk, in as many shares as fill the device once.
  Correlations correlations(const GraphPropagateBackward& part, Input heard, Input d_sent) const {
    constexpr int64_t kWarpsAMultiprocessor = 8, kLeastSamples = 64;
    const Correlations::Factors for_in{part.grad, heard}, for_out{d_sent, part.h};
    const int count = heard && d_sent ? 2 : 1;
    const int64_t room = kWarpsAMultiprocessor * multiprocessors() / (count * part.fields);
    const int shares = static_cast<int>(std::clamp<int64_t>(room, 1, ceil_div(chunk_, kLeastSamples)));
    return {part.dtype, part.batch, int(part.fields),         int(part.dim),
            count,      shares,     heard ? for_in : for_out, d_sent ? for_out : for_in,
            nullptr,    first_ > 0};
  }

  // What `try_fused` does for one chunk of the backward.
  void by_products(const GraphPropagateBackward& part, Output heard, Output d_sent) {
    const bool wants_sent = heard || part.grad_adjacency, wants_d_sent = d_sent || part.grad_h;
    if (!sent_) sent_ = temporary();
    if (!d_heard_) d_heard_ = temporary();
    if (wants_sent) transform<RowsByRows>(part.h, part.w_out, sent_);
    if (heard) mix<RowsByColumns>(sent_, heard);
    if (wants_d_sent || part.grad_adjacency) transform<RowsByColumns>(part.grad, part.w_in, d_heard_);
    if (part.grad_adjacency) {
      const RowsByRows problem{samples(d_heard_, part.dim), samples(sent_, part.dim),
                               target(part.grad_adjacency, part.fields)};
      multiply<Math, PerWarp>(problem, {count_, part.fields, part.fields, part.dim}, runtime_);
    }
    const Output mixed = d_sent ? d_sent : sent_;
    if (wants_d_sent) mix<ColumnsByColumns>(d_heard_, mixed);
    if (part.grad_h) transform<RowsByColumns>(mixed, part.w_out, part.grad_h);
  }

  // to[b,f] = weights[f] from[b,f], or with each weight transposed.
  template <class Problem>
  void transform(Input from, const void* weights, Output to) {
    const int64_t dim = call_.dim;
    const Problem problem{
        fields(from), {weights, call_.dtype, dim * dim, dim}, {to.data, call_.dtype, dim, to.stride}};
    multiply<Math, PerWarp>(problem, {call_.fields, count_, dim, dim}, runtime_);
  }

  // to[b] = adjacency[b] from[b], or with the adjacency transposed.
  template <class Problem>
  void mix(Input from, Output to) {
    const Problem problem{samples(chunk_of(call_.adjacency), call_.fields), samples(from, call_.dim),
                          target(to, call_.dim)};
    multiply<Math, PerWarp>(problem, {count_, call_.fields, call_.dim, call_.fields}, runtime_);
  }

  // parts[part,f] += the sum of left[b,f] right[b,f]^T over `split` samples.
  void correlate_by_products(Input left, Input right, Real* parts, int64_t split) {
    const int64_t dim = call_.dim, members = ceil_div(count_, split) * call_.fields;
    const ColumnsByColumns problem{
        fields(left), fields(right), {parts, kDType<Real>, dim * dim, dim}, first_ > 0};
    multiply<Math, PerWarp>(problem, {members, dim, dim, count_, split, call_.fields}, runtime_);
  }

  Output temporary() {
    const int64_t size = call_.fields * call_.dim;
    return {runtime_.scratch<char>(chunk_ * size * size_of(call_.dtype)), size};
  }
  template <class View>
  View chunk_of(View view) const {
    return {view.template sample<char>(first_ * size_of(call_.dtype)), view.stride};
  }
  Matrices fields(Input view) const { return {view.data, call_.dtype, call_.dim, view.stride}; }
  Matrices samples(Input view, int64_t width) const { return {view.data, call_.dtype, view.stride, width}; }
  OutputMatrices target(Output view, int64_t width) const {
    return {view.data, call_.dtype, view.stride, width};
  }

  const GraphPropagate& call_;
  Runtime& runtime_;
  int64_t chunk_, first_ = 0, count_ = 0;
  Output sent_, d_heard_;  // allocated when `by_products` first needs them
};

}  // namespace gpu

template <>
void run(const GraphPropagateForward& call, Runtime& runtime) {
  if (gpu::try_fused(call, runtime)) return;
  gpu::with_math(call.dtype, runtime,
                 [&]<class Math>(Math) { gpu::Propagation<Math>(call, runtime).forward(call.out); });
}

template <>
void run(const GraphPropagateBackward& call, Runtime& runtime) {
  gpu::with_math(call.dtype, runtime,
                 [&]<class Math>(Math) { gpu::Propagation<Math>(call, runtime).backward(call); });
}

}  // namespace fastctr
