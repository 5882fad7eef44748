// A CIN layer on FMA: float64, exact float32, and whatever the tensor cores' kernels cannot take. It is
// packed by fma_layout.h and multiplied by fma_products.h, a chunk of the columns at a time.
#include <algorithm>

#include "cuda/cin/fma_products.h"
#include "cuda/cin/routes.h"
#include "cuda/common/policy.h"
#include "cuda/common/reduce.h"

namespace fastctr::gpu {

// pooled[b,h] = sum over d of maps[b,h,d], four lanes a map.
template <class T>
struct PoolMaps {
  static constexpr int kThreads = 256, kMinBlocks = 4, kShare = 4, kBlock = 256;
  int64_t batch, out_maps, dim;
  Input maps;
  Output pooled;

  FASTCTR_DEVICE void operator()() const {
    const int64_t map = int64_t{blockIdx.x} * (kThreads / kShare) + threadIdx.x / kShare;
    const int64_t b = map / out_maps, h = map - b * out_maps;
    RealOf<T> total = 0;
    for (int64_t first = 0; first < dim && b < batch; first += kBlock) {
      const T* values = maps.sample<T>(b) + h * dim + first;
      RealOf<T> sum = 0;
#pragma unroll 4
      for (int d = threadIdx.x % kShare; d < at_most(kBlock, dim - first); d += kShare)
        sum += widen(values[d]);
      total += sum;
    }
    total = lane_sum<kShare>(total);
    if (b < batch && threadIdx.x % kShare == 0) pooled.sample<T>(b)[h] = narrow<T>(total);
  }
};

template <class Math, int Maps>
class PackedLayer {
  using Operand = typename Math::Operand;
  using Real = typename Math::Real;

 public:
  PackedLayer(const CinLayer& call, bool with_grad, Runtime& runtime)
      : runtime_(runtime), multiprocessors_(multiprocessors()), columns_(call.batch * call.dim) {
    Operands<Math>& to = pack_.to;
    to.dtype = call.dtype;
    to.out_maps = static_cast<int>(call.out_maps);
    to.padded_maps = static_cast<int>(round_up(call.out_maps, Maps));
    to.terms = Terms::of(call);
    to.x.rows = to.terms.x_rows();
    to.hidden.rows = call.hidden ? static_cast<int>(round_up(call.in_maps, Patch::kHigh)) : 0;
    to.grad.rows = with_grad ? to.padded_maps : 0;

    // A chunk is a whole number of waves of two blocks on each multiprocessor.
    const int64_t rows = int64_t{to.x.rows} + to.hidden.rows + to.grad.rows;
    const int64_t waves =
        std::max<int64_t>(1, kChunkBytes / (rows * kTileColumns * int64_t{sizeof(Operand)}));
    chunk_ = std::min(waves * 2 * multiprocessors_ * kTileColumns, round_up(columns_, kTileColumns));
    to.x.data = runtime.scratch<Operand>(rows * chunk_ + to.padded_maps * padded(to.terms));
    to.hidden.data = to.x.data + to.x.rows * chunk_;
    to.grad.data = to.hidden.data + to.hidden.rows * chunk_;
    to.weight = to.grad.data + to.grad.rows * chunk_;
    if (!call.hidden) to.hidden = to.x;
    to.columns = {0, std::min(chunk_, columns_), call.dim};
    pack_.x = call.x;
    pack_.hidden = call.hidden;
    pack_.weight = call.weight;
  }

  void forward(const CinLayerForward& call) {
    each_chunk([&](const Operands<Math>& in) {
      const FmaMaps<Math, Maps> kernel{in, call.bias, call.relu, call.maps};
      launch(kernel, kernel.blocks(), runtime_);
    });
  }

  void backward(const CinLayerBackward& call) {
    const bool factors_wanted = call.grad_hidden || call.grad_x;
    const int64_t groups = round_up(columns_, kTileColumns) / kPiece;
    const int64_t part_size = pack_.to.padded_maps * padded(pack_.to.terms);
    pack_.grad_maps = call.grad_maps;
    pack_.grad_pooled = call.grad_pooled;
    pack_.maps = call.maps;
    if (!factors_wanted) pack_.weight = nullptr;
    if (call.grad_bias) pack_.grad_sums = runtime_.scratch<Real>(groups * call.out_maps);

    // The columns are split among as many blocks as run at once, but 256 columns are worth a part of their
    // own.
    FmaWeightGradient<Math, Maps> weights{pack_.to};
    const int64_t room = weights.kMinBlocks * multiprocessors_ / weights.tiles();
    weights.splits = static_cast<int>(std::clamp<int64_t>(room, 1, ceil_div(chunk_, 256)));
    if (call.grad_weight) weights.parts = runtime_.scratch<Real>(weights.splits * part_size);

    FmaFactorGradient<Math> factors{pack_.to, call.grad_hidden, call.grad_x, call.add_to_hidden,
                                    call.add_to_x};
    int64_t table_bytes = factors.table_size() * sizeof(Real), most_blocks = chunk_ / kTileColumns;
    if (factors_wanted && shared_bytes<decltype(factors)>() + table_bytes > shared_limit()) {
      most_blocks = std::min<int64_t>(most_blocks, factors.kMinBlocks * multiprocessors_);
      factors.tables = runtime_.scratch<Real>(most_blocks * factors.table_size());
      table_bytes = 0;
    }

    each_chunk([&](const Operands<Math>& in) {
      weights.in = factors.in = in;
      weights.add = in.columns.first > 0;
      if (call.grad_weight) launch(weights, weights.tiles() * weights.splits, runtime_);
      if (factors_wanted) launch(factors, std::min(most_blocks, in.columns.tiles()), runtime_, table_bytes);
    });
    if (call.grad_weight) {
      sum_parts<Real>(
          {weights.parts, kDType<Real>, weights.splits, part_size}, call.out_maps * padded(pack_.to.terms),
          FromPatches{call.grad_weight, call.dtype, pack_.to.terms, padded(pack_.to.terms)}, runtime_);
    }
    if (call.grad_bias) {
      sum_parts<Real>({pack_.grad_sums, kDType<Real>, groups, call.out_maps}, call.out_maps,
                      ToVector{call.grad_bias, call.dtype}, runtime_);
    }
  }

 private:
  template <class Body>
  void each_chunk(Body body) {
    Columns& columns = pack_.to.columns;
    for (columns.first = 0; columns.first < columns_; columns.first += chunk_) {
      columns.end = std::min(columns.first + chunk_, columns_);
      launch(pack_, pack_.blocks(), runtime_);
      pack_.weight = nullptr;
      body(pack_.to);
    }
  }

  Runtime& runtime_;
  int64_t multiprocessors_, columns_, chunk_;
  Pack<Math> pack_{};
};

template <class Body>
void with_packed_layer(const CinLayer& call, bool with_grad, Runtime& runtime, Body body) {
  with_fma(call.dtype, [&]<class Math>(Math) {
    if constexpr (sizeof(typename Math::Real) == 4) {
      if (call.out_maps > 32) return body(PackedLayer<Math, 64>(call, with_grad, runtime));
    }
    body(PackedLayer<Math, 32>(call, with_grad, runtime));
  });
}

void pool_maps(const CinLayerForward& call, Runtime& runtime) {
  with_type(call.dtype, [&]<class T>(Tag<T>) {
    using Kernel = PoolMaps<T>;
    launch(Kernel{call.batch, call.out_maps, call.dim, call.maps, call.pooled},
           ceil_div(call.batch * call.out_maps, Kernel::kThreads / Kernel::kShare), runtime);
  });
}

void on_fma(const CinLayerForward& call, Runtime& runtime) {
  with_packed_layer(call, /*with_grad=*/false, runtime, [&](auto layer) { layer.forward(call); });
  if (call.pooled) pool_maps(call, runtime);
}

void on_fma(const CinLayerBackward& call, Runtime& runtime) {
  with_packed_layer(call, /*with_grad=*/true, runtime, [&](auto layer) { layer.backward(call); });
}

}  // namespace fastctr::gpu
