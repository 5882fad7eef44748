// Makes the tensors of a call the device's memory.
//
// The linker's --wrap routes the bindings' calls to torch through here. A tensor counts from when a binding
// takes its address until it drops the handle, and is writable only if it asked for a mutable address.
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstring>

#include "emulator.h"

namespace {

simt::Extent extent_of(AtenTensorHandle tensor, bool writable) {
  void* data;
  int32_t dtype;
  int64_t rank, count, *sizes, *strides;
  aoti_torch_get_dtype(tensor, &dtype);
  aoti_torch_get_dim(tensor, &rank);
  aoti_torch_get_numel(tensor, &count);
  aoti_torch_get_sizes(tensor, &sizes);
  aoti_torch_get_strides(tensor, &strides);
  aoti_torch_get_data_ptr(tensor, &data);
  const size_t element = aoti_torch_dtype_element_size(dtype);
  const auto span = [&](int64_t first_axis) {
    size_t elements = 1;
    for (int64_t axis = first_axis; axis < rank; ++axis) elements += (sizes[axis] - 1) * strides[axis];
    return count ? elements * element : 0;
  };
  return {tensor, static_cast<char*>(data), span(0), rank ? strides[0] * element : 0, span(1), writable};
}

void expose(AtenTensorHandle tensor, bool writable) {
  auto& known = simt::extents();
  const auto found = std::ranges::find(known, static_cast<const void*>(tensor), &simt::Extent::owner);
  if (found == known.end()) {
    known.push_back(extent_of(tensor, writable));
  } else {
    found->writable |= writable;
  }
}

}  // namespace

// The build wraps each function that is named in this way.
#define SIMT_WRAP(name)                    \
  extern "C" decltype(name) __real_##name; \
  extern "C" AOTITorchError __wrap_##name

SIMT_WRAP(torch_get_const_data_ptr)(AtenTensorHandle tensor, const void** data) {
  expose(tensor, false);
  return __real_torch_get_const_data_ptr(tensor, data);
}

SIMT_WRAP(torch_get_mutable_data_ptr)(AtenTensorHandle tensor, void** data) {
  expose(tensor, true);
  return __real_torch_get_mutable_data_ptr(tensor, data);
}

SIMT_WRAP(aoti_torch_delete_tensor_object)(AtenTensorHandle tensor) {
  std::erase_if(simt::extents(), [&](const simt::Extent& extent) { return extent.owner == tensor; });
  return __real_aoti_torch_delete_tensor_object(tensor);
}

SIMT_WRAP(aoti_torch_empty_strided)(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                    int32_t device_type, int32_t device_index, AtenTensorHandle* tensor) {
  const auto error =
      __real_aoti_torch_empty_strided(rank, sizes, strides, dtype, device_type, device_index, tensor);
  if (error == AOTI_TORCH_SUCCESS) {
    const simt::Extent fresh = extent_of(*tensor, true);
    std::fill_n(fresh.data, fresh.bytes, simt::kPoison);
  }
  return error;
}

SIMT_WRAP(aoti_torch_get_current_cuda_stream)(int32_t, void** stream) {
  *stream = simt::kStream;
  return AOTI_TORCH_SUCCESS;
}
