#include "cuda/dense.h"

namespace fastctr::gpu {

FASTCTR_DENSE();

}  // namespace fastctr::gpu
