// Prints how many entries of the emulator's fragment layouts disagree with CuTe's, and how many there are.
#include "layouts.h"

#include <cute/tensor.hpp>
// These need the header above.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

namespace {

int compared = 0, wrong = 0;

void expect_equal(int theirs, int ours) {
  ++compared;
  wrong += theirs != ours;
}

// CuTe numbers the entries of a matrix down its columns.
template <class Layout>
void compare(int rows, simt::Entry (*entry_of)(int, int)) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < cute::size(Layout{}) / 32; ++i) {
      const auto [row, column] = entry_of(lane, i);
      expect_equal(Layout{}(lane, i), row + rows * column);
    }
  }
}

template <class Instruction, int Packed>
void compare_product() {
  using Traits = cute::MMA_Traits<Instruction>;
  compare<typename Traits::ALayout>(16, simt::a_entry<Packed>);
  compare<typename Traits::BLayout>(8, simt::b_entry<Packed>);
  compare<typename Traits::CLayout>(16, simt::sum_entry);
}

// These layouts count bits.
template <class Instruction>
void compare_load(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const auto [row, column] = simt::matrix_entry(lane, i % 2, transposed);
      expect_equal(typename Traits::DstLayout{}(lane, 16 * i),
                   typename Traits::SrcLayout{}(simt::lane_of_row(i / 2, row), 16 * column));
    }
  }
}

}  // namespace

int main() {
  compare_product<cute::SM80_16x8x16_F32F16F16F32_TN, 2>();
  compare_product<cute::SM80_16x8x16_F32BF16BF16F32_TN, 2>();
  compare_product<cute::SM80_16x8x8_F32TF32TF32F32_TN, 1>();
  compare_product<cute::SM75_16x8x8_F32F16F16F32_TN, 2>();  // the first half of the registers of sm_80's
  compare_load<cute::SM75_U32x4_LDSM_N>(false);
  compare_load<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d of %d\n", wrong, compared);
}
