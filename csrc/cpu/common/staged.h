// A block of samples of a tensor, in T. That is the tensor's own memory where it can be, and otherwise a copy
// for each worker.
#pragma once

#include "cpu/common/move.h"

namespace fastctr::cpu::FASTCTR_ISA {

// Sample b starts at data + b * stride.
template <class T>
struct View {
  T* data;
  int64_t stride;

  T* operator[](int64_t b) const { return data + b * stride; }
  View from(int64_t b) const { return {(*this)[b], stride}; }
  operator View<const T>() const { return {data, stride}; }
};

// The shape of a tensor, [batch,rows,columns], and the most samples that a block of it has.
struct Blocks {
  DType dtype;
  int64_t batch, most, rows, columns;

  int64_t length() const { return rows * columns; }
  int64_t count() const { return ceil_div(batch, most); }
  Range block(int64_t index) const { return block_of(batch, most, index); }
};

// Whether an output is better written past the caches. A large one would not stay there, and each of its
// lines would be read first only to be overwritten.
template <class T>
bool worth_streaming(Output tensor, const Blocks& shape) {
  return kHasStreaming && shape.dtype == kDType<T> && tensor.stride == shape.length() &&
         shape.batch * shape.length() * size_of(shape.dtype) >= kStreamBytes;
}

// Writes a block of an output from a dense copy.
template <class T>
void write_block(Output tensor, const Blocks& shape, Range batch, const T* block) {
  if (worth_streaming<T>(tensor, shape)) {
    stream_copy(tensor.sample<T>(batch.begin), block, batch.size() * shape.length());
  } else {
    copy(samples(tensor, shape.dtype).at(batch.begin), {block, shape.length()}, batch.size(), shape.length());
  }
}

// Each row can be read to the end of its last vector, as `gemm` does. That runs on into whatever follows, so
// the end of a tensor with ragged rows is copied.
template <class T>
class StagedInput {
 public:
  StagedInput(const Workers& workers, Input tensor, const Blocks& shape)
      : tensor_(tensor),
        shape_(shape),
        overrun_(round_up(shape.columns, kLanes<T>) - shape.columns),
        copies_(
            workers.scratch<T>(in_place({0, shape.batch}) ? 0 : shape.most * shape.length() + kLanes<T>)) {}

  View<const T> read(Range batch, int64_t worker) const {
    FASTCTR_ASSERT(batch.size() <= shape_.most && batch.end <= shape_.batch);
    if (in_place(batch)) return {tensor_.sample<T>(batch.begin), tensor_.stride};
    const View<T> view{copies_[worker], shape_.length()};
    copy({view.data, view.stride}, samples(tensor_, shape_.dtype).at(batch.begin), batch.size(), view.stride);
    store(view[batch.size()], Vec<T>{});
    return view;
  }

 private:
  bool in_place(Range batch) const {
    return shape_.dtype == kDType<T> && (shape_.batch - batch.end) * tensor_.stride >= overrun_;
  }

  Input tensor_;
  Blocks shape_;
  int64_t overrun_;
  Arrays<T> copies_;
};

// A large output is computed in the copy too, and streamed from there.
template <class T>
class StagedOutput {
 public:
  StagedOutput(const Workers& workers, Output tensor, const Blocks& shape)
      : tensor_(tensor),
        shape_(shape),
        in_place_(!tensor || (shape.dtype == kDType<T> && !worth_streaming<T>(tensor, shape))),
        copies_(workers.scratch<T>(in_place_ ? 0 : shape.most * shape.length())) {}

  // Where to compute a block, and what completes the write.
  View<T> open(Range batch, int64_t worker) const {
    FASTCTR_ASSERT(batch.size() <= shape_.most && batch.end <= shape_.batch);
    if (in_place_) return {tensor_.sample<T>(batch.begin), tensor_.stride};
    return {copies_[worker], shape_.length()};
  }

  void close(Range batch, int64_t worker) const {
    if (!in_place_) write_block(tensor_, shape_, batch, copies_[worker]);
  }

 private:
  Output tensor_;
  Blocks shape_;
  bool in_place_;
  Arrays<T> copies_;
};

// A whole [rows,columns] parameter in T, with each row filled up to whole vectors with zeros.
template <class T>
const T* padded_parameter(Runtime& runtime, const void* data, DType dtype, int64_t rows, int64_t columns) {
  const int64_t wide = round_up(columns, kLanes<T>);
  if (columns == wide) return real_parameter<T>(runtime, data, dtype, rows * columns);
  T* padded = runtime.scratch<T>(rows * wide);
  zero(padded + wide - kLanes<T>, wide, rows, kLanes<T>);
  copy({padded, wide}, {data, columns, dtype}, rows, columns);
  return padded;
}

}  // namespace fastctr::cpu::FASTCTR_ISA
