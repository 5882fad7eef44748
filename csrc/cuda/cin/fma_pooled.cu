// A CIN layer that is only pooled, on FMA. pooled.cu has the formulas.
//
// All are products of product.h: a warp a tile where they are per sample, a block a tile where they meet the
// weight. Q, and then dQ in its place, exist for one chunk of the batch at a time.
#include "cuda/cin/routes.h"
#include "cuda/cin/to_pooled.h"
#include "cuda/common/dense.h"
#include "cuda/common/reduce.h"

namespace fastctr::gpu {

template <class Math>
class PooledLayer {
  using Operand = typename Math::Operand;
  using Real = typename Math::Real;

 public:
  PooledLayer(const CinLayer& call, Runtime& runtime)
      : call_(call),
        runtime_(runtime),
        hidden_(call.hidden ? call.hidden : call.x),
        terms_(call.in_maps * call.fields),
        stride_(round_up(terms_, kWidest<Operand>)) {
    const int64_t bytes = call.batch * stride_ * int64_t{sizeof(Operand)};
    chunk_ = ceil_div(call.batch, ceil_div(bytes, kChunkBytes * multiprocessors()));
    q_ = runtime.scratch<Operand>(chunk_ * stride_);
  }

  void forward(const void* bias, Output pooled) {
    const int64_t maps = call_.out_maps;
    Sizes sizes = split_depth<Math>(chunk_, maps, terms_);
    Real* parts = runtime_.scratch<Real>(sizes.batch * chunk_ * maps);
    for (int64_t first = 0; first < call_.batch; first += chunk_) {
      const int64_t count = sizes.rows = std::min(chunk_, call_.batch - first);
      form_q(first, count);
      multiply<Math, PerBlock>(RowsByRows{q_rows(), weight(), {parts, kDType<Real>, count * maps, maps}},
                               sizes, runtime_);
      const Output out{from(pooled, first), pooled.stride};
      sum_parts<Real>({parts, kDType<Real>, sizes.batch, count * maps}, count * maps,
                      ToPooled{out, bias, call_.dtype, maps, maps, call_.dim}, runtime_);
    }
  }

  void backward(const CinLayerBackward& call) {
    const int64_t maps = call.out_maps, weights = maps * terms_;
    const Sizes split = split_depth<Math>(maps, terms_, chunk_);
    Real* parts = call.grad_weight ? runtime_.scratch<Real>(split.batch * weights) : nullptr;
    for (int64_t first = 0; first < call.batch; first += chunk_) {
      const int64_t count = std::min(chunk_, call.batch - first);
      const Matrices grad{from(call.grad_pooled, first), call.dtype, 0, call.grad_pooled.stride};
      if (parts) {
        form_q(first, count);
        multiply<Math, PerBlock>(
            ColumnsByColumns{grad, q_rows(), {parts, kDType<Real>, weights, terms_}, first > 0},
            {ceil_div(count, split.split), maps, terms_, count, split.split}, runtime_);
      }
      if (call.grad_hidden || call.grad_x) factor_gradients(call, grad, first, count);
    }
    if (parts) {
      sum_parts<Real>({parts, kDType<Real>, split.batch, weights}, weights,
                      ToVector{call.grad_weight, call.dtype}, runtime_);
    }
    if (call.grad_bias) {
      sum_parts<Real>({call.grad_pooled.data, call.dtype, call.batch, call.grad_pooled.stride}, maps,
                      ToVector{call.grad_bias, call.dtype, call.dim}, runtime_);
    }
  }

 private:
  void form_q(int64_t first, int64_t count) {
    multiply<Math, PerWarp>(
        RowsByRows{
            samples(hidden_, first), samples(call_.x, first), {q_, kDType<Operand>, stride_, call_.fields}},
        {count, call_.in_maps, call_.fields, call_.dim}, runtime_);
  }

  void factor_gradients(const CinLayerBackward& call, const Matrices& grad, int64_t first, int64_t count) {
    multiply<Math, PerBlock>(RowsByColumns{grad, weight(), {q_, kDType<Operand>, 0, stride_}},
                             {1, count, terms_, call.out_maps}, runtime_);
    const Matrices dq{q_, kDType<Operand>, stride_, call.fields};
    if (call.grad_x) {
      multiply<Math, PerWarp>(
          ColumnsByColumns{dq, samples(hidden_, first), samples(call.grad_x, first), call.add_to_x},
          {count, call.fields, call.dim, call.in_maps}, runtime_);
    }
    if (const Output target = call.hidden ? call.grad_hidden : call.grad_x) {
      const bool add = !call.hidden || call.add_to_hidden;
      multiply<Math, PerWarp>(RowsByColumns{dq, samples(call.x, first), samples(target, first), add},
                              {count, call.in_maps, call.dim, call.fields}, runtime_);
    }
  }

  const void* from(Input view, int64_t b) const { return view.sample<char>(b * size_of(call_.dtype)); }
  void* from(Output view, int64_t b) const { return view.sample<char>(b * size_of(call_.dtype)); }
  Matrices samples(Input view, int64_t b) const {
    return {from(view, b), call_.dtype, view.stride, call_.dim};
  }
  OutputMatrices samples(Output view, int64_t b) const {
    return {from(view, b), call_.dtype, view.stride, call_.dim};
  }
  Matrices weight() const { return {call_.weight, call_.dtype, 0, terms_}; }
  Matrices q_rows() const { return {q_, kDType<Operand>, 0, stride_}; }

  const CinLayer& call_;
  Runtime& runtime_;
  Input hidden_;
  int64_t terms_, stride_, chunk_;
  Operand* q_;
};

void pooled_on_fma(const CinLayerForward& call, Runtime& runtime) {
  with_fma(call.dtype,
           [&]<class Math>(Math) { PooledLayer<Math>(call, runtime).forward(call.bias, call.pooled); });
}

void pooled_on_fma(const CinLayerBackward& call, Runtime& runtime) {
  with_fma(call.dtype, [&]<class Math>(Math) { PooledLayer<Math>(call, runtime).backward(call); });
}

}  // namespace fastctr::gpu
