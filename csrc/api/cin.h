// One CIN layer, with its activation and its pooling:
//
//   maps[b,h,d] = act(bias[h] + sum over k, f of weight[h,k,f] * hidden[b,k,d] * x[b,f,d])
//   pooled[b,h] = sum over d of maps[b,h,d]
//
// A kernel has two identities to use. Without `hidden` the layer is symmetric in k and f, so the weight folds
// to a triangle. And where `pools_first()`, the products can be summed over d before they meet the weight.
#pragma once

#include "api/call.h"

namespace fastctr {

struct CinLayer {
  DType dtype;
  int64_t batch, in_maps, fields, dim, out_maps;  // B, K, F, D, H
  bool relu;
  Input hidden;        // [B,K,D]; null means x itself, and K = F
  Input x;             // [B,F,D]
  const void* weight;  // [H,K,F]
};

// At least one of the outputs is wanted, and under ReLU `maps` always is.
struct CinLayerForward : CinLayer {
  const void* bias;  // [H], optional
  Output maps;       // [B,H,D], optional
  Output pooled;     // [B,H], optional

  bool pools_first() const { return !maps; }
};

// At least one of the incoming gradients is given; they add up.
struct CinLayerBackward : CinLayer {
  Input maps;          // [B,H,D], as the forward wrote it; given under ReLU only
  Input grad_maps;     // [B,H,D], optional
  Input grad_pooled;   // [B,H], optional
  Output grad_hidden;  // [B,K,D], optional; null without `hidden`, where grad_x takes both roles
  Output grad_x;       // [B,F,D], optional
  bool add_to_hidden;  // grad_hidden holds a gradient already: add to it
  bool add_to_x;       // likewise
  void* grad_weight;   // [H,K,F], optional
  void* grad_bias;     // [H], optional

  bool pools_first() const { return !relu && !grad_maps; }
};

FASTCTR_DECLARE_CALL(CinLayerForward);
FASTCTR_DECLARE_CALL(CinLayerBackward);

}  // namespace fastctr
