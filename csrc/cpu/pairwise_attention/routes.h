// The two routes of AFM's attention pooling; api/pairwise_attention.h has the formula.
//
// `across` has samples in the lanes. `within` has the pairs of one sample there, for few samples or large
// ones.
//
// The gradient of a sample's scores sums to zero. The saved weights are rounded, so what the softmax's
// formula gives has an excess, which would pass whole into the gradients of the bias and the projection. Both
// routes take it out again.
#pragma once

#include "api/pairwise_attention.h"
#include "cpu/common/partials.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
void forward_across(const PairwiseAttentionForward& call, Runtime& runtime);
template <class T>
void backward_across(const PairwiseAttentionBackward& call, Runtime& runtime);
template <class T>
void forward_within(const PairwiseAttentionForward& call, Runtime& runtime);
template <class T>
void backward_within(const PairwiseAttentionBackward& call, Runtime& runtime);

// Both routes sum the parameters' gradients in one array: weight, bias, projection.
template <class T>
void store_parameter_gradients(const PairwiseAttentionBackward& call, const T* total) {
  for (auto [grad, count] : {std::pair{call.grad_weight, call.width * call.dim},
                             {call.grad_bias, call.width},
                             {call.grad_projection, call.width}}) {
    if (grad) copy({grad, 0, call.dtype}, {total, 0}, 1, count);
    total += count;
  }
}

}  // namespace fastctr::cpu::FASTCTR_ISA
