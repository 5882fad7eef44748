#include "cuda/common/dense.h"

namespace fastctr::gpu {

FASTCTR_DENSE();

}  // namespace fastctr::gpu
