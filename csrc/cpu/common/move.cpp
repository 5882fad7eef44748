#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// Calls fn(to, from) with typed pointers. Two 16-bit sides are compiled only with Narrow.
template <bool Narrow = false, class Fn>
void with_pointers(Target target, Source source, const Fn& fn) {
  const bool narrowing = size_of(target.dtype) < size_of(source.dtype);
  with_dtype(narrowing ? target.dtype : source.dtype, [&]<class S>() {
    if (narrowing) return fn(static_cast<S*>(target.data), static_cast<const Real<S>*>(source.data));
    if constexpr (Narrow) {
      if (target.dtype == source.dtype)
        return fn(static_cast<S*>(target.data), static_cast<const S*>(source.data));
    }
    fn(static_cast<Real<S>*>(target.data), static_cast<const S*>(source.data));
  });
}

// Four elements from each of the rows 0, 4, 8, ..., side by side.
template <int N, class S>
FASTCTR_INLINE Vec<Real<S>, N> load_quads(const S* source, int64_t ld) {
  if constexpr (N == 4) {
    return load<4>(source);
  } else {
    return concat(load_quads<N / 2>(source, ld), load_quads<N / 2>(source + N / 2 * ld, ld));
  }
}

// In blocks of N x 4. The loads put each quad in its final group of lanes, which leaves only the cheap
// shuffles within groups.
template <int N, class D, class S>
[[gnu::noinline]] void transpose_blocks(D* to, int64_t to_ld, const S* from, int64_t from_ld, int64_t rows,
                                        int64_t columns) {
  cover<N>(rows, [&](int64_t i) FASTCTR_LAMBDA {
    const auto block = [&](D* target, const S* source) FASTCTR_LAMBDA {
      asm("" : "+r"(target), "+r"(source));  // or the compiler keeps a pointer for each row, on the stack
      Vec<Real<S>, N> v[4];
      unroll<4>([&](int q) FASTCTR_LAMBDA { v[q] = load_quads<N>(source + q * from_ld, from_ld); });
      transpose_quads(v);
      unroll<4>([&](int q) FASTCTR_LAMBDA { store(target + q * to_ld, v[q]); });
    };
    for (int64_t j = 0; j + 4 <= columns; j += 4) block(to + j * to_ld + i, from + i * from_ld + j);
    if (columns % 4) block(to + (columns - 4) * to_ld + i, from + i * from_ld + columns - 4);
  });
}

template <int N, class D, class S>
[[gnu::noinline]] void copy_rows(D* to, int64_t to_ld, const S* from, int64_t from_ld, int64_t rows,
                                 int64_t columns) {
  const int64_t last = columns - N;
  for (; last <= N && rows > 0; --rows, to += to_ld, from += from_ld) {  // short rows, with no loop in them
    if (last > 0) store(to, load<N>(from));
    store(to + last, load<N>(from + last));
  }
  for (; rows > 0; --rows, to += to_ld, from += from_ld) {
    for (int64_t j = 0; j < last; j += N) store(to + j, load<N>(from + j));
    store(to + last, load<N>(from + last));
  }
}

// Two vectors of columns, which may overlap, summed down the rows.
template <int N, class D, class S>
FASTCTR_INLINE void sum_strip(D* to, const S* from, int64_t ld, int64_t rows, int64_t second) {
  Cascade<Vec<Real<S>, N>> sum[2];
  for (int64_t i = 0; i < rows;) {
    Vec<Real<S>, N> run[2] = {};
    for (const int64_t end = std::min(rows, i + kSumRun); i < end; ++i) {
      unroll<2>([&](int t) FASTCTR_LAMBDA { run[t] += load<N>(from + i * ld + t * second); });
    }
    unroll<2>([&](int t) FASTCTR_LAMBDA { sum[t].add(run[t]); });
  }
  unroll<2>([&](int t) FASTCTR_LAMBDA { store(to + t * second, sum[t].total()); });
}

}  // namespace

void copy(Target target, Source source, int64_t rows, int64_t columns) {
  if (target.ld == columns && source.ld == columns)
    return copy_stack(target, source, 1, rows * columns, {1, 0, 0});
  copy_stack(target, source, rows, columns, {1, 0, 0});
}

void copy_stack(Target target, Source source, int64_t rows, int64_t columns, Stack stack) {
  FASTCTR_ASSERT(columns > 0);
  with_pointers(target, source, [=]<class D, class S>(D* to, const S* from) {
    with_width<kLanes<Real<S>>>(columns, [&]<int N>() {
      for (int64_t n = 0; n < stack.count; ++n, to += stack.target_stride, from += stack.source_stride)
        copy_rows<N>(to, target.ld, from, source.ld, rows, columns);
    });
  });
}

void transpose(Target target, Source source, int64_t rows, int64_t columns) {
  transpose_stack(target, source, rows, columns, {1, 0, 0});
}

void transpose_stack(Target target, Source source, int64_t rows, int64_t columns, Stack stack) {
  with_pointers(target, source, [=]<class D, class S>(D* to, const S* from) {
    for (int64_t n = 0; n < stack.count; ++n, to += stack.target_stride, from += stack.source_stride) {
      if (rows >= 4 && columns >= 4) {
        with_width<std::max(4, kLanes<Real<S>>), 4>(
            rows, [=]<int N>() { transpose_blocks<N>(to, target.ld, from, source.ld, rows, columns); });
        continue;
      }
      for (int64_t i = 0; i < rows; ++i) {
        for (int64_t j = 0; j < columns; ++j)
          store(to + j * target.ld + i, load<1>(from + i * source.ld + j));
      }
    }
  });
}

template <class T>
void stream_copy(T* target, const T* source, int64_t count) {
  const int64_t to_line = -reinterpret_cast<uintptr_t>(target) % 64 / sizeof(T);
  const int64_t begin = std::min(to_line, count), end = begin + (count - begin) / kLine<T> * kLine<T>;
  if (begin > 0) copy({target, 0}, {source, 0}, 1, begin);
  for (int64_t at = begin; at < end; at += kLanes<T>) stream(target + at, load(source + at));
  if (end < count) copy({target + end, 0}, {source + end, 0}, 1, count - end);
}

template decltype(stream_copy<float>) stream_copy<float>;
template decltype(stream_copy<double>) stream_copy<double>;

void sum_rows(Target target, Source source, int64_t rows, int64_t columns, int64_t groups,
              int64_t group_stride) {
  with_pointers<true>(target, source, [=]<class D, class S>(D* to, const S* from) {
    with_width<kLanes<Real<S>>>(columns, [=]<int N>() {
      for (int64_t g = 0; g < groups; ++g) {
        cover_pairs<N>(columns, [=](int64_t j, int64_t second) FASTCTR_LAMBDA {
          sum_strip<N>(to + g * target.ld + j, from + g * group_stride + j, source.ld, rows, second);
        });
      }
    });
  });
}

}  // namespace fastctr::cpu::FASTCTR_ISA
