// out[p] = x_i . (W_p x_j), for the pairs p = (i < j). With g = grad[p]:
//
//   grad_x_i += g W_p x_j,   grad_x_j += g W_p^T x_i,   grad_W_p = the sum over the batch of x_i (g x_j)^T
//
// blocks.cpp puts a block of samples in the lanes, so that a full W_p is a small matrix product and is read
// as it is stored. weight_gradient.cpp has grad_W for that route. few.cpp has the lanes along D, for few
// samples.
#pragma once

#include "api/pairwise_bilinear.h"
#include "cpu/common/products.h"

namespace fastctr::cpu::FASTCTR_ISA {

struct BilinearPlan {
  const PairwiseBilinear& call;
  const Pairs pairs;
  const bool full;
  const int64_t weight_size;  // of one pair
  const int64_t step;         // from one element of a diagonal to the next: 0 for a scalar

  explicit BilinearPlan(const PairwiseBilinear& call)
      : call(call),
        pairs{call.fields, call.fields, Pairs::strictly_upper},
        full(call.kernel == PairwiseBilinear::full),
        weight_size(full                                        ? call.dim * call.dim
                    : call.kernel == PairwiseBilinear::diagonal ? call.dim
                                                                : 1),
        step(call.kernel != PairwiseBilinear::scalar) {}

  int64_t work() const { return call.batch * pairs.count() * (weight_size + 2 * call.dim); }

  // The weights of `count` pairs from p on, and the room that they need for it.
  template <class T>
  const T* weights(int64_t p, int64_t count, T* spare) const {
    return as_real(Source{call.weight, weight_size, call.dtype}.at(p), count * weight_size, spare);
  }
  template <class T>
  Arrays<T> weight_spares(const Workers& workers, int64_t count) const {
    return workers.scratch<T>(spare_for<T>(call.dtype, count * weight_size));
  }
};

template <class T>
void forward_blocks(const PairwiseBilinearForward& call, Runtime& runtime);
template <class T>
void backward_blocks(const PairwiseBilinearBackward& call, Runtime& runtime);
template <class T>
void weight_gradient(const PairwiseBilinearBackward& call, Runtime& runtime);
template <class T>
void forward_few(const PairwiseBilinearForward& call, Runtime& runtime);
template <class T>
void backward_few(const PairwiseBilinearBackward& call, Runtime& runtime);

}  // namespace fastctr::cpu::FASTCTR_ISA
