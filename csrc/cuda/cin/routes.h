// The ways to run a CIN layer. cin.cu chooses among them. One that starts with `try` gives false, having done
// nothing, if the shape does not suit it. T is the call's type.
#pragma once

#include "api/cin.h"

namespace fastctr::gpu {

// Scratch that grows with the batch is kept to this much for each block that runs at once.
inline constexpr int64_t kChunkBytes = 384 << 10;

// Every column meets the weight. Without `maps`, the forward needs tiles of whole samples.
template <class T>
bool try_tensor_cores(const CinLayerForward& call, Runtime& runtime);
template <class T>
bool try_tensor_cores(const CinLayerBackward& call, Runtime& runtime);
void on_fma(const CinLayerForward& call, Runtime& runtime);
void on_fma(const CinLayerBackward& call, Runtime& runtime);

// The products are summed over D before they meet the weight.
template <class T>
bool try_pooled_tensor_cores(const CinLayerForward& call, Runtime& runtime);
template <class T>
bool try_pooled_tensor_cores(const CinLayerBackward& call, Runtime& runtime);
void pooled_on_fma(const CinLayerForward& call, Runtime& runtime);
void pooled_on_fma(const CinLayerBackward& call, Runtime& runtime);

// Sums the maps that are written already into `pooled`.
void pool_maps(const CinLayerForward& call, Runtime& runtime);

}  // namespace fastctr::gpu
