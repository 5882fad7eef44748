// The wmma instructions. The lanes meet, and the work is done once for the warp.
//
// A lane's fragment is a run of the matrix in row-major order, reversed. Which run is scrambled, and differs
// between the three uses.
#include <algorithm>
#include <bit>
#include <cstring>

#include "emulator.h"

namespace simt {
namespace {

struct Transfer {
  void* fragment;
  void* data;
  unsigned ldm;
  Use use;
  Element element;
  bool column_major;
};

struct Product {
  float* d;
  const void *a, *b;
  const float* c;
};

bool drops_first_term = false;

constexpr int run_of(int lane, Use use) { return (13 * lane + 11 * static_cast<int>(use) + 5) % kWarp; }

template <class Operand>
const Operand& operand(void* const* lanes, int lane) {
  if (!lanes[lane]) fault("divergent wmma: lane %d takes no part", lane);
  return *static_cast<const Operand*>(lanes[lane]);
}

void require_support(Element element) {
  if (device().capability < 80 && (element == Element::bf16 || element == Element::tf32)) {
    fault("bfloat16 and TF32 wmma need sm_80, and this is sm_%d", device().capability);
  }
}

// Moves a Rows x Columns matrix of `Bits` between memory and the lanes' fragments.
template <class Bits, int Rows, int Columns, bool Store>
void move(void* const* lanes, const Transfer& first) {
  constexpr int kRun = Rows * Columns / kWarp;
  if (const int excess = reinterpret_cast<uintptr_t>(first.data) % 32) {
    fault("misaligned wmma pointer: %d bytes past a multiple of 32", excess);
  }
  if (first.ldm * sizeof(Bits) % 16)
    fault("misaligned wmma rows: ldm %u is no multiple of 16 bytes", first.ldm);
  auto* data = static_cast<Bits*>(first.data);
  const size_t ldm = first.ldm, length = first.column_major ? Rows : Columns;
  if (Store && ldm < length) fault("a wmma store whose rows overlap: ldm is %zu", ldm);
  for (size_t line = 0; line < Rows * Columns / length; ++line) {
    check_access(data + line * ldm, length * sizeof(Bits), Store);
  }
  const size_t down = first.column_major ? 1 : ldm, across = first.column_major ? ldm : 1;
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = operand<Transfer>(lanes, lane);
    if (own.data != data || own.ldm != ldm || own.column_major != first.column_major) {
      fault("divergent wmma: lane %d names another matrix than lane 0", lane);
    }
    const int start = run_of(lane, first.use) * kRun;
    Bits *run = data + start / Columns * down + start % Columns * across,
         *held = static_cast<Bits*>(own.fragment);
    for (int e = 0; e < kRun; ++e) {
      if (Store) {
        run[e * across] = held[kRun - 1 - e];
      } else {
        held[kRun - 1 - e] = run[e * across];
      }
    }
  }
}

void load(void* const* lanes) {
  const auto& first = operand<Transfer>(lanes, 0);
  require_support(first.element);
  if (first.element == Element::f32) return move<uint32_t, 16, 16, false>(lanes, first);
  if (first.element != Element::tf32) return move<uint16_t, 16, 16, false>(lanes, first);
  first.use == Use::a ? move<uint32_t, 16, 8, false>(lanes, first)
                      : move<uint32_t, 8, 16, false>(lanes, first);
}

void store(void* const* lanes) { move<uint32_t, 16, 16, true>(lanes, operand<Transfer>(lanes, 0)); }

template <Element Type>
float widen(const void* fragment, int index) {
  if (Type == Element::f16) return static_cast<const _Float16*>(fragment)[index];
  if (Type == Element::bf16)
    return std::bit_cast<float>(static_cast<const uint16_t*>(fragment)[index] * 0x10000u);
  // Tensor cores ignore the low bits of a float that was not rounded to TF32.
  return std::bit_cast<float>(static_cast<const uint32_t*>(fragment)[index] & ~0x1fffu);
}

template <Element Type>
void multiply_as(void* const* lanes) {
  constexpr int kDepth = Type == Element::tf32 ? 8 : 16, kRun = 16 * kDepth / kWarp;
  using Run = float __attribute__((vector_size(32)));
  require_support(Type);
  float a[16 * kDepth];
  alignas(Run) float b[kDepth * 16];
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = operand<Product>(lanes, lane);
    for (int e = 0; e < kRun; ++e) {
      a[run_of(lane, Use::a) * kRun + e] = widen<Type>(own.a, kRun - 1 - e);
      b[run_of(lane, Use::b) * kRun + e] = widen<Type>(own.b, kRun - 1 - e);
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    const auto& own = operand<Product>(lanes, lane);
    const int run = run_of(lane, Use::accumulator);
    Run sum{}, c;
    for (int k = drops_first_term; k < kDepth; ++k)
      sum += a[run / 2 * kDepth + k] * reinterpret_cast<Run*>(b)[2 * k + run % 2];
    std::memcpy(&c, own.c, sizeof c);
    c += __builtin_shufflevector(sum, sum, 7, 6, 5, 4, 3, 2, 1, 0);
    std::memcpy(own.d, &c, sizeof c);
  }
}

}  // namespace

void load_matrix(void* fragment, const void* data, unsigned ldm, Use use, Element element, bool column_major,
                 const char* file, int line) {
  Transfer transfer{fragment, const_cast<void*>(data), ldm, use, element, column_major};
  meet(~0u, load, &transfer, file, line);
}

void store_matrix(void* data, const void* fragment, unsigned ldm, bool column_major, const char* file,
                  int line) {
  Transfer transfer{const_cast<void*>(fragment), data, ldm, Use::accumulator, Element::f32, column_major};
  meet(~0u, store, &transfer, file, line);
}

void multiply(float* d, const void* a, const void* b, const float* c, Element element, const char* file,
              int line) {
  constexpr WarpOp kOps[] = {multiply_as<Element::f16>, multiply_as<Element::bf16>,
                             multiply_as<Element::tf32>};
  Product product{d, a, b, c};
  meet(~0u, kOps[static_cast<int>(element)], &product, file, line);
}

// A fault to plant: tensor cores that leave a term out of each sum.
SIMT_EXPORT void simt_break_tensor_cores(bool broken) { drops_first_term = broken; }

}  // namespace simt
