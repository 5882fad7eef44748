// Torch's sort, for the CUDA kernels that sum by index.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "ops/op.h"

namespace fastctr {

// The places of the flattened `indices`, sorted by value and then by place; and the values in that order.
inline Tensors sort_indices(const Op& op, const Tensor& indices) {
  using torch::stable::detail::from, torch::stable::detail::to;
  try {
    StableIValue stack[] = {from(torch::stable::flatten(indices)), /*stable=*/from(std::optional(true)),
                            /*dim=*/from(int64_t{0}), /*descending=*/from(false)};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::sort", "stable", stack, TORCH_ABI_VERSION));
    return {to<Tensor>(stack[1]), to<Tensor>(stack[0])};
  } catch (const std::runtime_error&) {
    op.out_of_memory();
  }
}

}  // namespace fastctr
