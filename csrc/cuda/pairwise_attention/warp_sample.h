// What both directions of pairwise_attention share on the tensor cores, for an even D and for D and A up
// to 32.
//
// A warp takes a sample at a time, with x and a value for each pair in shared memory, and the weight in
// registers. The pairs go in tiles of two fields i by eight fields j, whose products x_i * x_j exist only as
// a fragment. So does the hidden layer. `Deep` and `Wide` are the fragments along D and along A.
#pragma once

#include "api/pairwise_attention.h"
#include "cuda/common/policy.h"
#include "cuda/common/samples.h"

namespace fastctr::gpu::attention {

template <class T, int Deep, int Wide>
struct WarpSample {
  using Math = Mma<T>;
  using Band = Square<T>[2 * Deep];  // eight fields j
  static constexpr int kWarps = 4, kThreads = kWarps * kLanes, kPitch = Deep * kFragment + kSquare;

  int fields, dim, width;

  FASTCTR_HOST_DEVICE int pairs() const { return fields * (fields - 1) / 2; }
  FASTCTR_HOST_DEVICE int padded_fields() const { return (fields + kFragment - 1) & -kFragment; }
  FASTCTR_HOST_DEVICE int x_bytes() const { return padded_fields() * kPitch * sizeof(T); }
  FASTCTR_DEVICE int origin(int i) const {
    return (i * (2 * fields - i - 3) >> 1) - 1;
  }  // pair (i, j) is j on

  static FASTCTR_DEVICE int warp() { return blockIdx.x * kWarps + warp_id(); }
  static FASTCTR_DEVICE int warps() { return gridDim.x * kWarps; }

  // Once for all samples: `fetch_x` leaves zeros past the last field and the last fragment of D alone.
  FASTCTR_DEVICE void clear_x(T* x) const {
    for (int at = lane_id() * kWidest<T>; at < padded_fields() * kPitch; at += kLanes * kWidest<T>) {
      store<kWidest<T>>(x + at, {});
    }
  }

  FASTCTR_DEVICE void fetch_x(T* x, const T* source) const {
    __syncwarp();
    SampleLines<T>{fields, dim, kPitch}.fetch(x, source);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncwarp();
  }

  // Element `index` of a vector of `size`, or zero past its end.
  static FASTCTR_DEVICE float element(const void* vector, int index, int size) {
    return fetch_if(index < size, static_cast<const T*>(vector) + index)[0];
  }
  FASTCTR_DEVICE float weight_at(const void* weight, int a, int d) const {
    return element(weight, a * dim + d, d < dim ? width * dim : 0);
  }

  FASTCTR_DEVICE void read_weight(Fragment<T> (&fragments)[Wide][Deep], const void* weight) const {
#pragma unroll
    for (int e = 0; e < Wide * Deep; ++e) {
      fragments[e / Deep][e % Deep] = gather<T>([&](int row, int depth) {
        return weight_at(weight, e / Deep * kFragment + row, e % Deep * kFragment + depth);
      });
    }
  }

  // The squares whose row g is `line`.
  static FASTCTR_DEVICE void read_squares(Band& squares, const T* line) {
#pragma unroll
    for (int q = 0; q < 2 * Deep; ++q) squares[q] = Square<T>::at(line + q * kSquare + 2 * quad_lane());
  }

  // The products of the fields i and i + 1 with a band.
  static FASTCTR_DEVICE void form(Fragment<T> (&products)[Deep], const T* x, int i, const Band& band) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Band own;
      read_squares(own, x + (i + half) * kPitch);
#pragma unroll
      for (int q = 0; q < 2 * Deep; ++q) products[q / 2].at[half][q % 2] = own[q] * band[q];
    }
  }
};

// Starts the Kernel<T, Deep, Wide> that suits the call, and gives whether one does.
template <template <class, int, int> class Kernel, class Call>
bool try_warp_samples(const Call& call, Input grad_x, Runtime& runtime) {
  constexpr int64_t kMostFields = 256;
  if (call.dim > 2 * kFragment || call.width > 2 * kFragment || call.fields > kMostFields) return false;
  return with_tensor_cores(call.dtype, runtime, [&]<class T>(Tag<T>) {
    const auto attempt = [&]<int Deep, int Wide>(Constant<Deep>, Constant<Wide>) {
      using Chosen = Kernel<T, Deep, Wide>;
      Chosen kernel{{int(call.fields), int(call.dim), int(call.width)}, call};
      const int64_t bytes = kernel.shared_bytes();
      if (bytes > shared_limit()) return false;
      kernel.start(std::min(ceil_div(call.batch, Chosen::kWarps), resident_blocks<Chosen>(bytes)), runtime);
      return true;
    };
    if (!are_paired<T>({call.x, grad_x}, call.fields, call.dim)) return false;
    if (call.dim > kFragment) return attempt(Constant<2>{}, Constant<2>{});
    return call.width > kFragment ? attempt(Constant<1>{}, Constant<2>{})
                                  : attempt(Constant<1>{}, Constant<1>{});
  });
}

}  // namespace fastctr::gpu::attention
