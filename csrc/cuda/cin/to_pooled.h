// The sink for the parts of a layer that pools first.
#pragma once

#include "cuda/common/numeric.h"

namespace fastctr::gpu {

struct ToPooled {
  Output pooled;
  const void* bias;
  DType dtype;
  int64_t out_maps, width, dim;  // a sample's parts are `width` apart

  template <class Real>
  FASTCTR_DEVICE void operator()(int64_t i, Real sum) const {
    const int64_t b = i / width, h = i - b * width;
    if (h >= out_maps) return;
    if (bias) sum += static_cast<Real>(dim) * read_as<Real>(bias, dtype, h);
    write_as(pooled.data, dtype, b * pooled.stride + h, sum);
  }
};

}  // namespace fastctr::gpu
