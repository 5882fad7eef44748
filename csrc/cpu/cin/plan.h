// A CIN layer as matrix products, with the products z of hidden and x formed in L1 just before they are used:
//
//   y  = W z         [H,T] [T,N]     forward.cpp
//   dz = W^T dy      [T,H] [H,N]     backward.cpp, and from dz the gradients of hidden and x
//   dW = dy z^T      [H,N] [N,T]     backward.cpp
//
// T counts the pairs (k,f): a triangle of them when the layer is symmetric and W is folded. A column of N is
// a (sample, d), or a whole sample when the products are summed over d first (cpu/common/columns.h). The
// columns go in blocks, and the pairs in slabs of whole rows k.
#pragma once

#include "api/cin.h"
#include "cpu/common/columns.h"

namespace fastctr::cpu::FASTCTR_ISA {

// Pooling first needs a panel of whole samples in scratch, which a vast D rules out.
template <class Call>
bool pools_first(const Call& call) {
  return call.pools_first() && (call.in_maps + call.fields) * call.dim * kPanel<float> <= kLargeScratch / 2;
}

// The samples of a block whose products are summed over d. They are fewer where x would leave L2, and where
// hidden would too, as far as that leaves enough to repay reading W.
inline int64_t deep_block(const CinLayer& layer, int64_t most) {
  const int64_t with_hidden = deep_columns((layer.fields + layer.in_maps) * layer.dim, most);
  return deep_columns(layer.fields * layer.dim, std::max(with_hidden, tuning::cin::kLeastDeepColumns));
}

template <class T>
class CinPlan : public Columns<T> {
 public:
  // Blocks have about `block_columns` columns.
  CinPlan(const CinLayer& layer, bool pools_first, int64_t block_columns)
      : Columns<T>(layer.dtype, layer.batch, layer.dim, pools_first,
                   pools_first && layer.dim > 1 ? deep_block(layer, block_columns) : block_columns),
        layer(layer),
        pairs{layer.in_maps, layer.fields,
              !layer.hidden && all_columns() >= tuning::cin::kLeastFoldColumns ? Pairs::upper : Pairs::full} {
  }

  const CinLayer& layer;
  const Pairs pairs;

  int64_t all_columns() const { return layer.batch * this->span; }
  int64_t work() const {
    return round_up(all_columns(), kPanel<T>) * pairs.count() * (layer.out_maps + this->layout.depth);
  }
  bool folded() const { return pairs.shape != Pairs::full; }

  // Notes the two identities of api/cin.h, where they are used.
  void take_routes() const {
    if (folded()) take(Route::cin_folded);
    if (this->layout.depth > 1) take(Route::cin_pooled_first);
  }

  // Scratch for a block of x, and of hidden if the layer has one.
  int64_t x_size() const { return this->size(layer.fields); }
  int64_t hidden_size() const { return layer.hidden ? this->size(layer.in_maps) : 0; }

  // Starts `ahead` on the inputs of a block.
  void expect(Lookahead& ahead, int64_t block) const {
    ahead.start(this->batch(block));
    ahead.add(layer.x, layer.dtype, layer.fields * layer.dim);
    ahead.add(layer.hidden, layer.dtype, layer.in_maps * layer.dim);
  }

  // Loads x and the given rows of hidden. Returns the block that stands for hidden.
  const T* load_inputs(T* hidden, T* x, Range rows, Range batch) const {
    this->load(x, layer.x, {0, layer.fields}, batch);
    if (!layer.hidden) return x;
    this->load(hidden, layer.hidden, rows, batch);
    return hidden;
  }

  // W as [H,T]: the tensor itself, or W[h,k,f] + W[h,f,k] over the triangle.
  Source weight(Runtime& runtime) const {
    const int64_t n = layer.fields, terms = pairs.count();
    const Source stored{layer.weight, layer.in_maps * n, layer.dtype};
    if (!folded()) return stored;
    T* triangle = runtime.scratch<T>(layer.out_maps * terms);
    const Workers workers(runtime, layer.out_maps, 8 * layer.out_maps * terms);
    const int64_t ld = padded_ld<T>(n);
    const auto spares = workers.scratch<T>(spare_for<T>(layer.dtype, n * n)),
               mirrors = workers.scratch<T>(n * ld);
    workers.split([&](Range maps, int64_t worker) {
      T *next = triangle + maps.begin * terms, *mirror = mirrors[worker];
      for (int64_t h = maps.begin; h < maps.end; ++h) {
        const T* w = as_real(stored.at(h), n * n, spares[worker]);
        transpose({mirror, ld}, {w, n}, n, n);
        for (int64_t k = 0; k < n; ++k) {
          const T *row = w + k * n + k, *column = mirror + k * ld + k;
          with_width<kLanes<T>>(n - k, [=]<int N>() FASTCTR_LAMBDA {
            cover<N>(n - k, [=](int64_t f) FASTCTR_LAMBDA {
              FASTCTR_ISA::store(next + f, FASTCTR_ISA::load<N>(row + f) + FASTCTR_ISA::load<N>(column + f));
            });
          });
          *next = *row;  // the diagonal counts once
          next += n - k;
        }
      }
    });
    return {triangle, terms};
  }
};

// The backward of backward_few.cpp.
template <class T>
void backward_few(const CinLayerBackward& call, Runtime& runtime);

}  // namespace fastctr::cpu::FASTCTR_ISA
