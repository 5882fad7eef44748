// A CIN layer that is only pooled, on the tensor cores. With Q[b] = hidden[b] x[b]^T and G the gradient of
// the result:
//
//   pooled = Q W^T + D * bias        grad_weight = G^T Q        dQ = G W
//   grad_hidden[b] = dQ[b] x[b]      grad_x[b] = dQ[b]^T hidden[b]
//
// sheets.h has the kernels. Only dQ passes through global memory, a chunk of the batch at a time.
#include "cuda/cin/routes.h"
#include "cuda/cin/sheets.h"
#include "cuda/cin/to_pooled.h"
#include "cuda/common/reduce.h"

namespace fastctr::gpu {

// The sink for a weight gradient of [H][sheet][128].
struct FromSheets {
  void* grad_weight;
  DType dtype;
  Sheets sheets;

  FASTCTR_DEVICE void operator()(int64_t i, float sum) const {
    const unsigned number = static_cast<unsigned>(i / Sheets::kTerms), h = number / sheets.count();
    const auto [k, f] = sheets.term(number % sheets.count(), static_cast<int>(i) & (Sheets::kTerms - 1));
    if (sheets.terms().has(k, f)) write_as(grad_weight, dtype, sheets.terms().index(h, k, f), sum);
  }
};

template <class T>
class PooledSheets {
 public:
  PooledSheets(const CinLayer& call, Runtime& runtime)
      : call_(call),
        runtime_(runtime),
        sheets_{call.hidden ? call.hidden : call.x,
                call.x,
                int(call.in_maps),
                int(call.fields),
                int(call.dim),
                int(call.out_maps),
                call.batch} {}

  bool suits(std::initializer_list<Input> tensors) const {
    const int64_t rows = std::max(call_.in_maps, call_.fields);
    return runs_sm80_code() && are_paired<T>(tensors, rows, call_.dim);
  }

  void forward(const void* bias, Output pooled) {
    using Kernel = PooledMaps<T>;
    const int64_t width = int64_t{sheets_.map_tiles()} * Sheets::kMaps,
                  chunk = chunk_for(width * sizeof(float));
    const auto blocks_a_share = [&](int64_t count) {
      return ceil_div(count, Kernel::kSamples) * sheets_.map_tiles();
    };
    const int shares = shares_for<Kernel>(blocks_a_share(chunk), sheets_.count());
    const auto* weight = pack(/*backward=*/false);
    float* parts = runtime_.scratch<float>(shares * chunk * width);
    for (int64_t first = 0; first < call_.batch; first += chunk) {
      const Sheets sheets = part(first, chunk);
      const int64_t size = sheets.batch * width;
      launch(Kernel{sheets, weight, parts, shares}, blocks_a_share(sheets.batch) * shares, runtime_);
      sum_parts<float>({parts, DType::f32, shares, size}, size,
                       ToPooled{from(pooled, first), bias, call_.dtype, call_.out_maps, width, call_.dim},
                       runtime_);
    }
  }

  void weight_gradient(Input grad, void* grad_weight) {
    using Kernel = PooledWeightGradient<T>;
    const int64_t tiles = int64_t{sheets_.count()} * sheets_.map_tiles(),
                  size = tiles * Sheets::kMaps * Sheets::kTerms;
    const int shares = shares_for<Kernel>(tiles, ceil_div(call_.batch, 2 * Kernel::kSamples));
    float* parts = runtime_.scratch<float>(shares * size);
    launch(Kernel{sheets_, grad, parts, shares}, tiles * shares, runtime_);
    sum_parts<float>({parts, DType::f32, shares, size}, call_.out_maps * sheets_.count() * Sheets::kTerms,
                     FromSheets{grad_weight, call_.dtype, sheets_}, runtime_);
  }

  void factor_gradients(const CinLayerBackward& call) {
    const int64_t terms = int64_t{sheets_.count()} * Sheets::kTerms,
                  chunk = chunk_for(terms * sizeof(WideOf<T>));
    const auto* weight = pack(/*backward=*/true);
    auto* dq = runtime_.scratch<WideOf<T>>(chunk * terms);
    for (int64_t first = 0; first < call.batch; first += chunk) {
      const Sheets sheets = part(first, chunk);
      launch(SheetGradient<T>{sheets, from(call.grad_pooled, first), weight, dq},
             ceil_div(sheets.batch, SheetGradient<T>::kSamples) * sheets.count(), runtime_);
      const PooledFactorGradient<T> factors{sheets,
                                            dq,
                                            from(call.grad_x, first),
                                            from(call.grad_hidden, first),
                                            !call.hidden,
                                            call.add_to_x,
                                            call.add_to_hidden};
      launch(factors, ceil_div(sheets.batch * factors.tiles(), factors.kWarps), runtime_);
    }
  }

 private:
  const typename PackSheets<T>::Sheet* pack(bool backward) {
    auto* packed =
        runtime_.scratch<typename PackSheets<T>::Sheet>(int64_t{sheets_.map_tiles()} * sheets_.count());
    const PackSheets<T> kernel{sheets_, call_.weight, packed, backward};
    launch(kernel, kernel.blocks(), runtime_);
    return packed;
  }

  // As many shares as fill the device once.
  template <class Kernel>
  static int shares_for(int64_t blocks_a_share, int64_t most) {
    return static_cast<int>(std::clamp<int64_t>(resident_blocks<Kernel>() / blocks_a_share, 1, most));
  }

  // The samples in a chunk, given the scratch that each takes.
  int64_t chunk_for(int64_t bytes) const {
    return ceil_div(call_.batch, ceil_div(call_.batch * bytes, kChunkBytes * multiprocessors()));
  }

  Sheets part(int64_t first, int64_t chunk) const {
    Sheets sheets = sheets_;
    sheets.hidden = from(sheets.hidden, first);
    sheets.x = from(sheets.x, first);
    sheets.batch = std::min(chunk, call_.batch - first);
    return sheets;
  }

  template <class View>
  static View from(View view, int64_t b) {
    return view ? View{view.template sample<T>(b), view.stride} : view;
  }

  const CinLayer& call_;
  Runtime& runtime_;
  Sheets sheets_;
};

template <class T>
bool try_pooled_tensor_cores(const CinLayerForward& call, Runtime& runtime) {
  PooledSheets<T> layer(call, runtime);
  if (!layer.suits({call.hidden, call.x})) return false;
  layer.forward(call.bias, call.pooled);
  return true;
}

template <class T>
bool try_pooled_tensor_cores(const CinLayerBackward& call, Runtime& runtime) {
  PooledSheets<T> layer(call, runtime);
  if (!layer.suits({call.hidden, call.x, call.grad_hidden, call.grad_x})) return false;
  if (call.grad_weight) layer.weight_gradient(call.grad_pooled, call.grad_weight);
  if (call.grad_hidden || call.grad_x) layer.factor_gradients(call);
  if (call.grad_bias) {
    sum_parts<float>({call.grad_pooled.data, call.dtype, call.batch, call.grad_pooled.stride}, call.out_maps,
                     ToVector{call.grad_bias, call.dtype, call.dim}, runtime);
  }
  return true;
}

template bool try_pooled_tensor_cores<Half>(const CinLayerForward&, Runtime&);
template bool try_pooled_tensor_cores<BFloat>(const CinLayerForward&, Runtime&);
template bool try_pooled_tensor_cores<float>(const CinLayerForward&, Runtime&);
template bool try_pooled_tensor_cores<Half>(const CinLayerBackward&, Runtime&);
template bool try_pooled_tensor_cores<BFloat>(const CinLayerBackward&, Runtime&);
template bool try_pooled_tensor_cores<float>(const CinLayerBackward&, Runtime&);

}  // namespace fastctr::gpu
