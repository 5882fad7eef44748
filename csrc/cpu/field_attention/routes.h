// The two routes of self-attention over fields; api/field_attention.h has the formula. For one head, with a
// row for each key j and a column for each query i:
//
//   P = softmax down the columns of scale K Q^T          out = P^T V
//   dS = scale P (dP - the column's sum of P dP), with dP = V grad^T
//   grad_V = P grad          grad_K = dS Q          grad_Q = dS^T K
//
// Nothing is saved, so the backward computes P again. Threads split the batch. `across` has samples in the
// lanes, for small heads. `within` has one sample's queries there, and then D.
#pragma once

#include "api/field_attention.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
void forward_across(const FieldAttentionForward& call, Runtime& runtime);
template <class T>
void backward_across(const FieldAttentionBackward& call, Runtime& runtime);
template <class T>
void forward_within(const FieldAttentionForward& call, Runtime& runtime);
template <class T>
void backward_within(const FieldAttentionBackward& call, Runtime& runtime);

// A score's exponential counts as this many multiply-adds.
inline int64_t work_of(const FieldAttention& call) {
  constexpr int64_t kExponential = 16;
  return call.batch * call.heads * call.fields * call.fields * (2 * call.dim + kExponential);
}

}  // namespace fastctr::cpu::FASTCTR_ISA
