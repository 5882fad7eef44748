// A few samples of a tensor as `gemm` wants them: in T, and with each row a whole number of vectors. That is
// the tensor's own memory when it is stored so, and otherwise a copy for each worker.
#pragma once

#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {

// Sample b starts at data + b * stride.
template <class T>
struct View {
  T* data;
  int64_t stride;

  T* operator[](int64_t b) const { return data + b * stride; }
  operator View<const T>() const { return {data, stride}; }
};

template <class T>
class Padded {
 public:
  // For up to `samples` of [rows, columns] at a time.
  Padded(const Workers& workers, DType dtype, int64_t samples, int64_t rows, int64_t columns)
      : dtype_(dtype),
        rows_(rows),
        columns_(columns),
        wide_(round_up(columns, kLanes<T>)),
        in_place_(dtype == kDType<T> && columns == wide_),
        copies_(workers.scratch<T>(in_place_ ? 0 : samples * rows * wide_)) {}

  // The same for an output, with all its samples. A large one is computed in the copy and streamed from
  // there.
  Padded(const Workers& workers, DType dtype, int64_t samples, int64_t rows, int64_t columns, Output tensor,
         int64_t batch)
      : Padded(workers, dtype, samples, rows, columns) {
    streams_ = in_place_ && worth_streaming<T>(tensor, batch);
    if (!streams_) return;
    in_place_ = false;
    copies_ = workers.scratch<T>(samples * rows * wide_);
  }

  // The padding is zeros.
  View<const T> read(Input tensor, Range batch, int64_t worker) const {
    if (in_place_) return {tensor.sample<T>(batch.begin), tensor.stride};
    const View<T> view{copies_[worker], rows_ * wide_};
    if (columns_ < wide_) zero(view.data + wide_ - kLanes<T>, wide_, batch.size() * rows_, kLanes<T>);
    for_runs(samples(tensor, dtype_), batch,
             [&](Source run, int64_t b, int64_t rows) { copy({view[b], wide_}, run, rows, columns_); });
    return view;
  }

  // Where to compute some samples of an output, and what completes the write.
  View<T> open(Output tensor, Range batch, int64_t worker) const {
    if (in_place_) return {tensor.sample<T>(batch.begin), tensor.stride};
    return {copies_[worker], rows_ * wide_};
  }

  void close(Output tensor, Range batch, int64_t worker) const {
    if (in_place_) return;
    if (streams_) {
      const T* from = copies_[worker];
      for (int64_t b = batch.begin; b < batch.end; ++b, from += rows_ * wide_) {
        for_vectors<T>(1, rows_ * wide_, 0,
                       [from, to = tensor.sample<T>(b)](int64_t at) { stream(to + at, load(from + at)); });
      }
      return;
    }
    for_runs(samples(tensor, dtype_), batch, [&](Target run, int64_t b, int64_t rows) {
      copy(run, {copies_[worker] + b * rows_ * wide_, wide_}, rows, columns_);
    });
  }

 private:
  // All the samples at once where there are no gaps between them.
  template <class Matrix, class Fn>
  void for_runs(Matrix tensor, Range batch, const Fn& fn) const {
    const int64_t run = tensor.ld == rows_ * columns_ ? batch.size() : 1;
    for (int64_t b = 0; b < batch.size(); b += run)
      fn(tensor.at(batch.begin + b).rows_of(columns_), b, run * rows_);
  }

  DType dtype_;
  int64_t rows_, columns_, wide_;
  bool in_place_, streams_ = false;
  PerWorker<T> copies_;
};

// A whole [rows, columns] parameter in the same form.
template <class T>
const T* padded_parameter(Runtime& runtime, const void* data, DType dtype, int64_t rows, int64_t columns) {
  return Padded<T>(Workers(runtime, 1, 0), dtype, 1, rows, columns).read({data, 0}, {0, 1}, 0).data;
}

}  // namespace fastctr::cpu::FASTCTR_ISA
