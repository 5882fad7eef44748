// The routes of FiBiNET's products; api/pairwise_product.h has the formula.
//
// `by_pairs` is for a matrix for each pair, whose products are most of the work, and `few` is the same for
// few samples. `by_fields` is for the other kinds: it projects each field once, and memory bounds the rest.
#pragma once

#include "api/pairwise_product.h"
#include "cpu/common/partials.h"
#include "cpu/common/products.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
void forward_by_pairs(const PairwiseProductForward& call, Runtime& runtime);
template <class T>
void backward_by_pairs(const PairwiseProductBackward& call, Runtime& runtime);
template <class T>
void forward_few(const PairwiseProductForward& call, Runtime& runtime);
template <class T>
void backward_few(const PairwiseProductBackward& call, Runtime& runtime);
template <class T>
void forward_by_fields(const PairwiseProductForward& call, Runtime& runtime);
template <class T>
void backward_by_fields(const PairwiseProductBackward& call, Runtime& runtime);

inline Pairs pairs_of(const PairwiseProduct& call) {
  return {call.fields, call.fields, Pairs::strictly_upper};
}

}  // namespace fastctr::cpu::FASTCTR_ISA
