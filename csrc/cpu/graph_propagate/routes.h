// The two routes of graph_propagate, and the middle step, which they share. All steps have the lanes along D:
//
//   sent[j] = w_out[j] h[j]        a product for each field, over a block of samples
//   heard   = adjacency sent       a product for each sample
//   out[i]  = w_in[i] heard[i]     like the first
//
// The backward computes sent and heard again.
#pragma once

#include "api/graph_propagate.h"
#include "cpu/common/gemm.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
void forward_by_samples(const GraphPropagateForward& call, Runtime& runtime);
template <class T>
void backward_by_samples(const GraphPropagateBackward& call, Runtime& runtime);
template <class T>
void forward_by_fields(const GraphPropagateForward& call, Runtime& runtime);
template <class T>
void backward_by_fields(const GraphPropagateBackward& call, Runtime& runtime);

// The middle step, for any number of samples. Each of sent, heard and their gradients is [F,wide] a sample,
// with zeros past D.
template <class T>
class Edges {
 public:
  Edges(const GraphPropagate& call, const Workers& workers, Output grad_adjacency = {})
      : fields_(call.fields),
        dim_(call.dim),
        wide_(round_up(dim_, kLanes<T>)),
        ld_(round_up(fields_, kLanes<T>)),
        shape_{call.dtype, call.batch, samples_at_once(call), fields_, fields_},
        spares_(workers.scratch<T>(spare_for<T>(call.dtype, shape_.most * shape_.length()))),
        flippeds_(workers.scratch<T>(grad_adjacency ? shape_.most * dim_ * ld_ : 0)),
        grads_(workers, grad_adjacency, shape_) {}

  void forward(const GraphPropagate& call, Range batch, View<const T> sent, View<T> heard, int64_t worker,
               Lookahead* ahead = nullptr) const {
    for (int64_t b = 0; b < batch.size(); b += shape_.most) {
      const Range some = run_at(batch, b);
      const View<const T> edges = read(call, some, worker);
      gemm<T>(fields_, wide_, fields_, {edges.data, fields_}, sent[b], wide_, heard[b], wide_,
              {.repeat = {some.size(), edges.stride, sent.stride, heard.stride}, .ahead = ahead});
    }
  }

  // Does what the wanted gradients need. `sent` gives way to its gradient once the adjacency has had it.
  void backward(const GraphPropagateBackward& call, Range batch, View<T> sent, View<T> heard,
                View<const T> grad_heard, int64_t worker, Lookahead* ahead = nullptr) const {
    for (int64_t b = 0; b < batch.size(); b += shape_.most) {
      const Range some = run_at(batch, b);
      const int64_t count = some.size();
      const View<const T> edges = read(call, some, worker);
      if (call.grad_w_in) {
        gemm<T>(fields_, wide_, fields_, {edges.data, fields_}, sent[b], wide_, heard[b], wide_,
                {.repeat = {count, edges.stride, sent.stride, heard.stride}, .ahead = ahead});
      }
      if (call.grad_adjacency) {  // = grad_heard sent^T
        const View<T> flipped{flippeds_[worker], dim_ * ld_}, grad = grads_.open(some, worker);
        if (b == 0) zero(flipped.data + ld_ - kLanes<T>, ld_, count * dim_, kLanes<T>);
        transpose_stack({flipped.data, ld_}, {sent[b], wide_}, fields_, dim_,
                        {count, flipped.stride, sent.stride});
        gemm<T>(fields_, fields_, dim_, {grad_heard[b], wide_}, flipped.data, ld_, grad.data, fields_,
                {.repeat = {count, grad_heard.stride, flipped.stride, grad.stride}, .ahead = ahead});
        grads_.close(some, worker);
      }
      if (call.grad_h || call.grad_w_out) {
        gemm(fields_, wide_, fields_, transposed(edges.data, fields_), grad_heard[b], wide_, sent[b], wide_,
             {.repeat = {count, edges.stride, grad_heard.stride, sent.stride}, .ahead = ahead});
      }
    }
  }

 private:
  int64_t samples_at_once(const GraphPropagate& call) const {
    return std::clamp<int64_t>(tuning::graph::kEdgeElements / (fields_ * (ld_ + 2 * wide_)), 1, call.batch);
  }

  Range run_at(Range batch, int64_t b) const {
    return {batch.begin + b, std::min(batch.end, batch.begin + b + shape_.most)};
  }

  View<const T> read(const GraphPropagate& call, Range batch, int64_t worker) const {
    if (call.dtype == kDType<T>) return {call.adjacency.sample<T>(batch.begin), call.adjacency.stride};
    copy({spares_[worker], shape_.length()}, samples(call.adjacency, call.dtype).at(batch.begin),
         batch.size(), shape_.length());
    return {spares_[worker], shape_.length()};
  }

  int64_t fields_, dim_, wide_, ld_;
  Blocks shape_;  // of the adjacency
  Arrays<T> spares_, flippeds_;
  StagedOutput<T> grads_;
};

}  // namespace fastctr::cpu::FASTCTR_ISA
