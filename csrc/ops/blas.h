// api/blas.h by way of aten::mm.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "api/blas.h"
#include "ops/op.h"

namespace fastctr {

class TorchBlas final : public Blas {
 public:
  explicit TorchBlas(const Tensor& lead) : lead_(lead) {}

  void multiply(float* product, const Matrix& a, const Matrix& b) const override {
    using torch::stable::detail::from, torch::stable::detail::to;
    StableIValue stack[] = {from(view(a)), from(view(b)), from(view({product, a.rows, b.columns}))};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", "out", stack, TORCH_ABI_VERSION));
    to<Tensor>(stack[0]);  // takes the handle of the result, and frees it
  }

 private:
  Tensor view(const Matrix& matrix) const {
    return torch::stable::from_blob(const_cast<float*>(matrix.data), {matrix.rows, matrix.columns},
                                    {matrix.row_stride, matrix.column_stride}, lead_.device(),
                                    torch::headeronly::ScalarType::Float);
  }

  const Tensor& lead_;
};

}  // namespace fastctr
