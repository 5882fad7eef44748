// Whether this library has code that a device can run. fastctr/_library.py asks, through ctypes.
#include "cuda/common/launch.h"

// Null if the current device can run the kernels, else the runtime's reason. Every file is compiled for the
// same architectures, so one kernel answers for all. A lack of memory passes, and says nothing of the code.
extern "C" __attribute__((visibility("default"))) const char* fastctr_device_obstacle() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, fastctr::gpu::entry<fastctr::gpu::Probe>);
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // or torch would report it again, against its own next launch
  return status == cudaErrorMemoryAllocation ? nullptr : cudaGetErrorString(status);
}
