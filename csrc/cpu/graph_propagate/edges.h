// What the two routes of graph_propagate share: the middle step, and the choice between them.
#pragma once

#include "api/graph_propagate.h"
#include "cpu/common/gemm.h"
#include "cpu/common/padded.h"

namespace fastctr::cpu::FASTCTR_ISA {

inline int64_t work_of(const GraphPropagate& call) {
  return call.batch * call.fields * call.dim * (2 * call.dim + call.fields);
}

// heard = adjacency sent, for one sample. All but the adjacency are [F,wide].
template <class T>
class Edges {
 public:
  Edges(const GraphPropagate& call, const Workers& workers, bool grad_adjacency = false)
      : fields_(call.fields),
        wide_(round_up(call.dim, kLanes<T>)),
        ld_(round_up(fields_, kLanes<T>)),
        spares_(workers.scratch<T>(spare_for<T>(call.dtype, fields_ * fields_))),
        squares_(workers.scratch<T>(grad_adjacency ? (call.dim + fields_) * ld_ : 0)) {}

  void forward(const GraphPropagate& call, int64_t b, const T* sent, T* heard, int64_t worker) const {
    gemm<T>(fields_, wide_, fields_, {read(call, b, worker), fields_}, sent, wide_, heard, wide_);
  }

  // Does what the wanted gradients need. `sent` gives way to its gradient once the adjacency has had it.
  void backward(const GraphPropagateBackward& call, int64_t b, T* sent, T* heard, const T* grad_heard,
                int64_t worker) const {
    const T* edges = read(call, b, worker);
    if (call.grad_w_in) gemm<T>(fields_, wide_, fields_, {edges, fields_}, sent, wide_, heard, wide_);
    if (call.grad_adjacency) {
      T *flipped = squares_[worker], *square = flipped + call.dim * ld_;
      zero(flipped + ld_ - kLanes<T>, ld_, call.dim, kLanes<T>);
      transpose({flipped, ld_}, {sent, wide_}, fields_, call.dim);
      gemm<T>(fields_, ld_, call.dim, {grad_heard, wide_}, flipped, ld_, square, ld_);
      copy(samples(call.grad_adjacency, call.dtype).at(b).rows_of(fields_), {square, ld_}, fields_, fields_);
    }
    if (call.grad_h || call.grad_w_out)
      gemm(fields_, wide_, fields_, transposed(edges, fields_), grad_heard, wide_, sent, wide_);
  }

 private:
  const T* read(const GraphPropagate& call, int64_t b, int64_t worker) const {
    return as_real(samples(call.adjacency, call.dtype).at(b), fields_ * fields_, spares_[worker]);
  }

  int64_t fields_, wide_, ld_;
  PerWorker<T> spares_, squares_;
};

// The route of by_fields.cpp, and whether it suits a call.
bool has_wide_weights(const GraphPropagate& call);
template <class T>
void forward_wide(const GraphPropagateForward& call, Runtime& runtime);
template <class T>
void backward_wide(const GraphPropagateBackward& call, Runtime& runtime);

}  // namespace fastctr::cpu::FASTCTR_ISA
