// field_aware_inner's kernels for the plain call: one packed table, one slot a field, all the pairs, and a D
// that moves four elements at a time. They need no indirection but the ids, and index a sample with 32 bits.
#pragma once

#include <cuda_pipeline.h>

#include "cuda/common/segments.h"
#include "cuda/field_aware_inner/lookup.h"

namespace fastctr::gpu {

template <class T>
struct PlainLookup {
  static constexpr int kRun = 4;

  const T* table;
  int64_t row_stride;
  Input ids, values;
  int fields, dim;

  static bool suits(const FieldAwareInner& call) {
    return call.packed && !call.pairs && call.slots == call.fields &&
           fits_int(2 * call.fields, call.fields * call.dim);
  }
  static PlainLookup of(const FieldAwareInner& call) {
    return {static_cast<const T*>(call.columns[0]),
            call.row_stride,
            call.ids,
            call.values,
            int(call.fields),
            int(call.dim)};
  }

  FASTCTR_DEVICE int pair(int i, int j) const {
    return (i * (2 * fields - i - 3) >> 1) - 1 + j;
  }  // for i < j
  FASTCTR_DEVICE const T* row(int64_t b, int field) const {
    return table + ids.sample<int64_t>(b)[field] * row_stride;
  }
};

// Where a vector is less than a sector of 32 bytes, a gather of each pair would fetch most of a row several
// times. So a block copies the whole rows of one sample to shared memory.
template <class T>
struct StagedPairProducts {
  static constexpr int kThreads = 128, kMinBlocks = 8, kRun = PlainLookup<T>::kRun;

  PlainLookup<T> lookup;
  Output out;

  // An odd number of runs, so that a column lies in different banks.
  FASTCTR_HOST_DEVICE int pitch() const { return lookup.fields * lookup.dim | kRun; }
  int64_t shared_bytes() const { return int64_t{lookup.fields} * pitch() * sizeof(T); }
  bool pays() const { return lookup.dim * sizeof(T) < 32 && shared_bytes() <= shared_limit() / 2; }

  FASTCTR_DEVICE void operator()() const {
    const int64_t b = blockIdx.x;
    const int fields = lookup.fields, dim = lookup.dim;
    T* rows = &shared<T>();
    each_cell(fields, fields * dim / kRun, [&](int field, int run) {
      __pipeline_memcpy_async(rows + field * pitch() + run * kRun, lookup.row(b, field) + run * kRun,
                              kRun * sizeof(T));
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();

    // The triangle is folded: row r and row F - 2 - r together have F pairs.
    each_cell(fields / 2, fields, [&](int r, int place) {
      const bool first = place < fields - 1 - r;
      const int i = first ? r : fields - 2 - r, j = first ? r + 1 + place : place;
      if (!first && i == r) return;
      float sum = 0;
#pragma unroll 1
      for (int d = 0; d < dim; d += kRun) {
        Fetched<T, kRun> left, right;
        left.fetch(rows + i * pitch() + j * dim + d);
        right.fetch(rows + j * pitch() + i * dim + d);
#pragma unroll
        for (int e = 0; e < kRun; ++e) sum += left[e] * right[e];
      }
      if (lookup.values)
        sum *= widen(lookup.values.template sample<T>(b)[i]) * widen(lookup.values.template sample<T>(b)[j]);
      out.sample<T>(b)[lookup.pair(i, j)] = narrow<T>(sum);
    });
  }

 private:
  // Shares the cells of a grid among the threads, row by row, with no division in the loop.
  template <class Visit>
  static FASTCTR_DEVICE void each_cell(int rows, unsigned columns, Visit visit) {
    const unsigned down = kThreads / columns, across = kThreads % columns;
    unsigned row = threadIdx.x / columns, column = threadIdx.x % columns;
#pragma unroll 4
    for (int cell = threadIdx.x; cell < rows * int(columns); cell += kThreads) {
      visit(row, column);
      column += across;
      row += down + (column >= columns);
      column -= column >= columns ? columns : 0;
    }
  }
};

// The first list of the table's gradient. A lookup of field i adds grad * e[j][i] to column j of its row. The
// three dependent loads of an entry have no branch between them, so those of a whole batch are in flight
// together.
template <class T>
struct SumPlainLookups {
  static constexpr int kThreads = Segments<float>::kThreads, kMinBlocks = sizeof(T) == 2 ? 6 : 4,
                       kRun = PlainLookup<T>::kRun;
  using Sum = Vec<float, kRun>;

  PlainLookup<T> lookup;
  BySlots by_slots;
  Segments<float> segments;
  TableColumns gradient;
  const int64_t* order;
  Input grad;

  FASTCTR_DEVICE void operator()() const {
    const auto place = segments.place<kRun>();
    const int column = static_cast<int>(place.column), j = column / lookup.dim, d = column - j * lookup.dim;
    segments.sum_runs<kRun>(
        place, [&](auto& terms, const auto& n) { fetch(terms, n, j, d); },
        [&](int64_t row, const Sum& sum) {
          store_global(
              static_cast<T*>(const_cast<void*>(gradient.packed)) + row * gradient.row_stride + column,
              narrow<T>(sum));
        });
  }

 private:
  FASTCTR_DEVICE void fetch(Sum (&terms)[kSegmentBatch], const int64_t (&n)[kSegmentBatch], int j,
                            int d) const {
    int64_t b[kSegmentBatch];
    int i[kSegmentBatch];
    Fetched<T> grads[kSegmentBatch];
    Fetched<T, kRun> vectors[kSegmentBatch];
#pragma unroll
    for (int k = 0; k < kSegmentBatch; ++k) {
      const int64_t entry = order[n[k]];
      b[k] = by_slots.sample(entry);
      i[k] = static_cast<int>(entry - b[k] * lookup.fields);
      const T* source = lookup.row(b[k], j) + (i[k] * lookup.dim + d);
      if (i[k] != j) grads[k].fetch(grad.sample<T>(b[k]) + lookup.pair(min(i[k], j), max(i[k], j)));
      if (i[k] != j) vectors[k].fetch(source);
    }
    float factors[kSegmentBatch];
#pragma unroll
    for (int k = 0; k < kSegmentBatch; ++k) factors[k] = grads[k][0];
    if (lookup.values) {
#pragma unroll
      for (int k = 0; k < kSegmentBatch; ++k) {
        const T* values = lookup.values.template sample<T>(b[k]);
        const float both = widen(values[i[k]]) * widen(values[j]);
        factors[k] *= i[k] != j ? both : 0;
      }
    }
#pragma unroll
    for (int e = 0; e < kSegmentBatch * kRun; ++e)
      terms[e / kRun][e % kRun] = factors[e / kRun] * vectors[e / kRun][e % kRun];
  }
};

}  // namespace fastctr::gpu
