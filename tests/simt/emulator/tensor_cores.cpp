// mma.sync, ldmatrix and movmatrix. The lanes meet, and the work is done once for the warp.
#include <bit>
#include <cstring>

#include "emulator.h"
#include "layouts.h"

namespace simt {
namespace {

struct Product {
  float* sums;
  const unsigned *a, *b;
};

struct Load {
  unsigned* matrices;
  const void* row;
};

bool drops_first_term = false;

template <class Operand>
Operand& operand(void* const* lanes, int lane) {
  if (!lanes[lane]) fault("divergent matrix instruction: lane %d takes no part", lane);
  return *static_cast<Operand*>(lanes[lane]);
}

template <Element Type>
float widen(const unsigned* words, int index) {
  if (Type == Element::f16) return reinterpret_cast<const _Float16*>(words)[index];
  if (Type == Element::bf16)
    return std::bit_cast<float>(reinterpret_cast<const uint16_t*>(words)[index] * 0x10000u);
  // Tensor cores ignore the low bits of a float that was not rounded to TF32.
  return std::bit_cast<float>(words[index] & ~0x1fffu);
}

template <Element Type>
void multiply_as(void* const* lanes) {
  constexpr int kPacked = Type == Element::tf32 ? 1 : 2, kDepth = 8 * kPacked;
  using Row = float __attribute__((vector_size(32)));
  if (Type != Element::f16 && device().capability < 80) {
    fault("bfloat16 and TF32 products need sm_80, and this is sm_%d", device().capability);
  }
  float a[16][kDepth];
  Row b[kDepth], sums[16] = {};
#pragma GCC unroll 32
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = operand<Product>(lanes, lane);
    for (int i = 0; i < 4 * kPacked; ++i) {
      const auto [row, depth] = a_entry<kPacked>(lane, i);
      a[row][depth] = widen<Type>(own.a, i);
    }
    for (int i = 0; i < 2 * kPacked; ++i) {
      const auto [column, depth] = b_entry<kPacked>(lane, i);
      b[depth][column] = widen<Type>(own.b, i);
    }
  }
  for (int depth = drops_first_term; depth < kDepth; ++depth) {
    for (int row = 0; row < 16; ++row) sums[row] += a[row][depth] * b[depth];
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const auto [row, column] = sum_entry(lane, i);
      static_cast<Product*>(lanes[lane])->sums[i] += sums[row][column];
    }
  }
}

using Matrix = uint16_t[8][8];

unsigned part_of(const Matrix& matrix, int lane, bool transposed) {
  const Entry low = matrix_entry(lane, 0, transposed), high = matrix_entry(lane, 1, transposed);
  return matrix[low.row][low.column] | unsigned{matrix[high.row][high.column]} << 16;
}

template <bool Transposed>
void load_as(void* const* lanes) {
  for (int index = 0; index < 4; ++index) {
    Matrix matrix;
    for (int row = 0; row < 8; ++row) {
      const void* source = operand<Load>(lanes, lane_of_row(index, row)).row;
      if (!is_shared(source)) fault("out of bounds: ldmatrix from other than shared memory");
      check_aligned("ldmatrix row", source, sizeof matrix[row]);
      check_access(source, sizeof matrix[row], false);
      std::memcpy(matrix[row], source, sizeof matrix[row]);
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      operand<Load>(lanes, lane).matrices[index] = part_of(matrix, lane, Transposed);
    }
  }
}

void transpose_words(void* const* lanes) {
  Matrix matrix;
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int i = 0; i < 2; ++i) {
      const auto [row, column] = matrix_entry(lane, i);
      matrix[row][column] = operand<unsigned>(lanes, lane) >> 16 * i;
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) operand<unsigned>(lanes, lane) = part_of(matrix, lane, true);
}

}  // namespace

void multiply(float* sums, const unsigned* a, const unsigned* b, Element element, const char* file,
              int line) {
  constexpr WarpOp kOps[] = {multiply_as<Element::f16>, multiply_as<Element::bf16>,
                             multiply_as<Element::tf32>};
  Product product{sums, a, b};
  meet(~0u, kOps[static_cast<int>(element)], &product, file, line);
}

void load_matrices(unsigned* matrices, const void* row, bool transposed, const char* file, int line) {
  Load load{matrices, row};
  meet(~0u, transposed ? load_as<true> : load_as<false>, &load, file, line);
}

unsigned transpose(unsigned matrix, const char* file, int line) {
  meet(~0u, transpose_words, &matrix, file, line);
  return matrix;
}

// A fault to plant: tensor cores that leave a term out of each sum.
SIMT_EXPORT void simt_break_tensor_cores(bool broken) { drops_first_term = broken; }

}  // namespace simt
