// One step of a GRU, as torch.nn.GRUCell takes it, with inputs and states of one width N:
//
//   [x_r; x_z; x_n] = weight_x x + bias_x        [h_r; h_z; h_n] = weight_h h + bias_h
//   r = sigmoid(x_r + h_r)    z = sigmoid(x_z + h_z)    n = tanh(x_n + r h_n)    out = n + z (h - n)
//
// Only the CPU has this, in float32 and float64.
#pragma once

#include "api/call.h"

namespace fastctr {

struct GruCell {
  DType dtype;
  int64_t batch, width;             // B, N
  Input x, h;                       // [B,N]
  const void *weight_x, *weight_h;  // [3N,N]
  const void *bias_x, *bias_h;      // [3N]
};

struct GruCellForward : GruCell {
  Output out;       // [B,N]
  Output saved[4];  // r, z, n and h_n, each [B,N]; or all null
};

struct GruCellBackward : GruCell {
  Input grad;
  Input saved[4];
  Output grad_x, grad_h;
  void *grad_weight_x, *grad_weight_h, *grad_bias_x, *grad_bias_h;
};

FASTCTR_DECLARE_CALL(GruCellForward);
FASTCTR_DECLARE_CALL(GruCellBackward);

}  // namespace fastctr
