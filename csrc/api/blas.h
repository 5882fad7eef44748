// The framework's own matrix product, which on CUDA is cuBLAS.
#pragma once

#include "api/call.h"

namespace fastctr {

class Blas {
 public:
  // Of float32, in memory of the call's device. One of the strides is 1.
  struct Matrix {
    const float* data;
    int64_t rows, columns, row_stride = columns, column_stride = 1;

    Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  };

  // product = a b, dense, on the call's stream, and as precise as the framework's setting for products says.
  virtual void multiply(float* product, const Matrix& a, const Matrix& b) const = 0;

 protected:
  ~Blas() = default;
};

}  // namespace fastctr
