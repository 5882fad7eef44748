// The route of across.cpp, with samples in the lanes, and whether it suits a call.
#pragma once

#include "api/pairwise_attention.h"
#include "cpu/common/partials.h"

namespace fastctr::cpu::FASTCTR_ISA {

bool suits_across(const PairwiseAttention& call);
template <class T>
void forward_across(const PairwiseAttentionForward& call, Runtime& runtime);
template <class T>
void backward_across(const PairwiseAttentionBackward& call, Runtime& runtime);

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
