// Which entry of a matrix each lane holds in the tensor cores' instructions. cute_layouts.cpp checks these
// against CuTe's. `Packed` is the elements in a register: 2 for 16 bits, and 1 for TF32.
#pragma once

namespace simt {

struct Entry {
  int row, column;
};

// Element `i` of a lane's part of an 8 x 8 matrix, as ldmatrix and movmatrix give it.
constexpr Entry matrix_entry(int lane, int i, bool transposed = false) {
  const Entry entry{lane / 4, lane % 4 * 2 + i};
  return transposed ? Entry{entry.column, entry.row} : entry;
}

// The lane whose address ldmatrix takes for a row of a matrix.
constexpr int lane_of_row(int matrix, int row) { return 8 * matrix + row; }

// A is 16 rows by the depth.
template <int Packed>
constexpr Entry a_entry(int lane, int i) {
  const int word = i / Packed;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * Packed + i % Packed};
}

// B is 8 rows, which are the columns of the sums, by the depth.
template <int Packed>
constexpr Entry b_entry(int lane, int i) {
  return {lane / 4, (lane % 4 + i / Packed * 4) * Packed + i % Packed};
}

constexpr Entry sum_entry(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

}  // namespace simt
