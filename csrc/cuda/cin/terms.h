// A CIN layer as a matrix product. Its columns are the pairs n = (b, d) and its terms the pairs (k, f):
//
//   maps[h,n] = sum over k, f of W[h,(k,f)] * P[(k,f),n], with P[(k,f),n] = hidden[k,n] * x[f,n]
//
// A block takes a tile of the columns. The terms come in patches, and a band is the patches of the same k.
#pragma once

#include "api/cin.h"
#include "cuda/common/numeric.h"

namespace fastctr::gpu {

inline constexpr int kTileColumns = 128;

// 8 k by 4 f, row by row, which need 12 factors for 32 products.
struct Patch {
  static constexpr int kHigh = 8, kWide = 4, kTerms = kHigh * kWide;
  int k, f;  // the first of each
};

// A symmetric layer has only the patches that reach f >= k, and its weight is folded onto them.
struct Terms {
  int in_maps, fields;
  bool symmetric;

  static Terms of(const CinLayer& call) { return {int(call.in_maps), int(call.fields), !call.hidden}; }

  FASTCTR_HOST_DEVICE int across() const { return (fields + Patch::kWide - 1) / Patch::kWide; }
  FASTCTR_HOST_DEVICE int bands() const { return (in_maps + Patch::kHigh - 1) / Patch::kHigh; }
  FASTCTR_HOST_DEVICE int before_band(int band) const {
    return band * (across() - (symmetric ? band - 1 : 0));
  }
  FASTCTR_HOST_DEVICE int patches() const { return before_band(bands()); }

  // The rows of x that the patches reach. In a symmetric layer it gives the k too.
  FASTCTR_HOST_DEVICE int x_rows() const {
    return symmetric ? bands() * Patch::kHigh : across() * Patch::kWide;
  }

  FASTCTR_DEVICE bool has(Patch patch) const { return patch.k < in_maps; }
  FASTCTR_DEVICE Patch band_start(int k) const { return {k, symmetric ? k : 0}; }

  FASTCTR_DEVICE Patch after(Patch patch) const {
    const int f = patch.f + Patch::kWide;
    return f < fields ? Patch{patch.k, f} : band_start(patch.k + Patch::kHigh);
  }

  FASTCTR_DEVICE Patch patch(int index) const {
    if (index >= patches()) return {in_maps, 0};
    int band = index / across();
    while (symmetric && before_band(band + 1) <= index) ++band;
    const Patch start = band_start(band * Patch::kHigh);
    return {start.k, start.f + (index - before_band(band)) * Patch::kWide};
  }

  FASTCTR_DEVICE bool has(int k, int f) const { return k < in_maps && f < fields && (!symmetric || f >= k); }
  FASTCTR_DEVICE int64_t index(int64_t h, int k, int f) const { return (h * in_maps + k) * fields + f; }
};

// The weight of [H,K,F] as the terms see it: folded, and zero past its edges.
struct TermWeight {
  const void* data;
  int out_maps;
  Terms terms;

  template <class T>
  FASTCTR_DEVICE RealOf<T> at(int h, int k, int f) const {
    const bool inside = h < out_maps && terms.has(k, f);
    const T* weight = static_cast<const T*>(data);
    Fetched<T> own, mirrored;
    if (inside) own.fetch(weight + terms.index(h, k, f));
    if (inside && terms.symmetric && f > k) mirrored.fetch(weight + terms.index(h, f, k));
    return own[0] + mirrored[0];
  }
};

// The sink for a weight gradient of [H][patches][32 terms], whose maps are `stride` apart. Both weights of a
// folded pair get the same.
struct FromPatches {
  void* grad_weight;
  DType dtype;
  Terms terms;
  int64_t stride;

  template <class Real>
  FASTCTR_DEVICE void operator()(int64_t i, Real sum) const {
    const int64_t h = i / stride, term = i - h * stride;
    const Patch patch = terms.patch(static_cast<int>(term / Patch::kTerms));
    const int inner = static_cast<int>(term) & (Patch::kTerms - 1);
    const int k = patch.k + inner / Patch::kWide, f = patch.f + inner % Patch::kWide;
    if (!terms.has(k, f)) return;
    write_as(grad_weight, dtype, terms.index(h, k, f), sum);
    if (terms.symmetric && f > k) write_as(grad_weight, dtype, terms.index(h, f, k), sum);
  }
};

}  // namespace fastctr::gpu
