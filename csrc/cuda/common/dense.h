// The plain products of product.h. Several ops use those that take a warp a tile, so dense.cu compiles them
// once.
#pragma once

#include "cuda/common/policy.h"
#include "cuda/common/product.h"

namespace fastctr::gpu {

using RowsByRows = Dense<Depth::inner, Depth::inner>;
using RowsByColumns = Dense<Depth::inner, Depth::outer>;
using ColumnsByColumns = Dense<Depth::outer, Depth::outer>;

#define FASTCTR_DENSE_UNDER(linkage, Math)                                                     \
  linkage template void multiply<Math, PerWarp>(const RowsByRows&, const Sizes&, Runtime&);    \
  linkage template void multiply<Math, PerWarp>(const RowsByColumns&, const Sizes&, Runtime&); \
  linkage template void multiply<Math, PerWarp>(const ColumnsByColumns&, const Sizes&, Runtime&)

#define FASTCTR_DENSE(linkage)               \
  FASTCTR_DENSE_UNDER(linkage, Fma<double>); \
  FASTCTR_DENSE_UNDER(linkage, Fma<float>);  \
  FASTCTR_DENSE_UNDER(linkage, Mma<Half>);   \
  FASTCTR_DENSE_UNDER(linkage, Mma<BFloat>); \
  FASTCTR_DENSE_UNDER(linkage, Mma<float>)

FASTCTR_DENSE(extern);

}  // namespace fastctr::gpu
