// Moves between tensors and scratch. The dtype is looked at once a call, so a kernel that does all its
// reading and writing through these is compiled for float and double alone.
#pragma once

#include "cpu/common/kernel.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
inline constexpr DType kDType = std::is_same_v<T, double> ? DType::f64 : DType::f32;

// Row-major, with rows `ld` elements apart.
template <class Void>
struct MatrixOf {
  Void* data;
  int64_t ld;
  DType dtype;

  MatrixOf(Void* data, int64_t ld, DType dtype) : data(data), ld(ld), dtype(dtype) {}
  template <class T>
  MatrixOf(T* data, int64_t ld) : MatrixOf(data, ld, kDType<std::remove_const_t<T>>) {}
  template <class Other>
  MatrixOf(const MatrixOf<Other>& other) : MatrixOf(other.data, other.ld, other.dtype) {}

  // The part that starts at an element; and the same memory read with another row length.
  MatrixOf at(int64_t row, int64_t column = 0) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return {static_cast<Byte*>(data) + (row * ld + column) * size_of(dtype), ld, dtype};
  }
  MatrixOf rows_of(int64_t length) const { return {data, length, dtype}; }
};

using Source = MatrixOf<const void>;
using Target = MatrixOf<void>;

// A tensor with a sample in each row.
inline Source samples(Input tensor, DType dtype) { return {tensor.data, tensor.stride, dtype}; }
inline Target samples(Output tensor, DType dtype) { return {tensor.data, tensor.stride, dtype}; }

// In all of these `rows` and `columns` are the source's, and one side has the Real type of the other.
void copy(Target target, Source source, int64_t rows, int64_t columns);
void transpose(Target target, Source source, int64_t rows, int64_t columns);

// Several matrices of one shape, and the elements from each to the next on both sides.
struct Stack {
  int64_t count, target_stride, source_stride;
};

void copy_stack(Target target, Source source, int64_t rows, int64_t columns, Stack stack);
void transpose_stack(Target target, Source source, int64_t rows, int64_t columns, Stack stack);

// A copy that writes the whole lines of `target` past the caches.
template <class T>
void stream_copy(T* target, const T* source, int64_t count);

// The sum of each group of `rows` rows: row g of `target` from the rows that start at `source + g *
// group_stride`. Here the two sides may also have the same 16-bit type.
void sum_rows(Target target, Source source, int64_t rows, int64_t columns, int64_t groups = 1,
              int64_t group_stride = 0);

// Starts to fetch a line or a row that is about to be used in an order which the processor would not foresee.
FASTCTR_INLINE void prefetch(const void* line) { __builtin_prefetch(line); }

template <class S>
FASTCTR_INLINE void prefetch_row(const S* row, int64_t length) {
  for (int64_t at = 0; at < length - 1; at += kLine<S>) prefetch(row + at);
  prefetch(row + length - 1);
  asm volatile("");  // or GCC finds the caller free of effects, and drops it
}

inline void prefetch(Source source, int64_t rows, int64_t columns) {
  const int64_t bytes = columns * size_of(source.dtype);
  for (int64_t i = 0; i < rows; ++i) prefetch_row(static_cast<const char*>(source.at(i).data), bytes);
}

template <class T>
void zero(T* target, int64_t ld, int64_t rows, int64_t columns) {
  if (columns == 0) return;
  with_width<kLanes<T>>(columns, [&]<int N>() {
    for (int64_t i = 0; i < rows; ++i)
      cover<N>(columns, [&](int64_t j) { store(target + i * ld + j, Vec<T, N>{}); });
  });
}

// A dense source as T: itself if it is stored so, or else a copy in `spare`.
template <class T>
const T* as_real(Source source, int64_t count, T* spare) {
  if (source.dtype == kDType<T>) return static_cast<const T*>(source.data);
  copy({spare, count}, source, 1, count);
  return spare;
}

// The room that `as_real` needs.
template <class T>
int64_t spare_for(DType dtype, int64_t count) {
  return dtype == kDType<T> ? 0 : count;
}

// A whole parameter as T.
template <class T>
const T* real_parameter(Runtime& runtime, const void* data, DType dtype, int64_t count) {
  if (!data || dtype == kDType<T>) return static_cast<const T*>(data);
  T* real = runtime.scratch<T>(count);
  Workers(runtime, count, count).split([&](Range mine, int64_t) {
    copy({real + mine.begin, 0}, Source{data, 0, dtype}.at(0, mine.begin), 1, mine.size());
  });
  return real;
}

// A row length of at least `columns` that is an odd number of cache lines, so that a column falls in every
// set.
template <class T>
int64_t padded_ld(int64_t columns) {
  return (ceil_div(columns, kLine<T>) | 1) * kLine<T>;
}

}  // namespace fastctr::cpu::FASTCTR_ISA
