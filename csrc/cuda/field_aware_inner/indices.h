// What field_aware_inner's kernels need before they can gather: the call's host arrays on the device, the
// indices checked, and for chosen pairs the way from two fields to their pairs.
#pragma once

#include <algorithm>
#include <bit>
#include <vector>

#include "api/field_aware_inner.h"
#include "cuda/common/launch.h"
#include "cuda/common/triangle.h"

namespace fastctr::gpu {

// Host words travel as a kernel's arguments, which a CUDA graph captures by value.
struct Upload {
  static constexpr int kThreads = 480;

  int64_t* target;
  int count;
  int64_t words[kThreads];

  FASTCTR_DEVICE void operator()() const {
    if (static_cast<int>(threadIdx.x) < count) target[threadIdx.x] = words[threadIdx.x];
  }
};

// Gathers host arrays, sends them together, and points their users at the copies.
class Uploads {
 public:
  template <class Word>
  void add(const int64_t*& user, const Word* words, int64_t count) {
    users_.push_back({&user, words_.size()});
    for (int64_t i = 0; i < count; ++i) words_.push_back(std::bit_cast<int64_t>(words[i]));
  }

  void send(Runtime& runtime) {
    if (words_.empty()) return;
    int64_t* copy = runtime.scratch<int64_t>(words_.size());
    for (size_t first = 0; first < words_.size(); first += Upload::kThreads) {
      Upload chunk{copy + first, at_most(Upload::kThreads, words_.size() - first)};
      std::copy_n(words_.data() + first, chunk.count, chunk.words);
      launch(chunk, 1, runtime);
    }
    for (const auto& [user, first] : users_) *user = copy + first;
  }

 private:
  std::vector<int64_t> words_;
  std::vector<std::pair<const int64_t**, size_t>> users_;
};

// Division of a lookup b * S + s by S, as a product. Exact while B S^2 < 2^63.
struct BySlots {
  uint64_t reciprocal;

  explicit BySlots(int64_t slots) : reciprocal((uint64_t{1} << 63) / slots + 1) {}
  FASTCTR_DEVICE int64_t sample(int64_t lookup) const { return __umul64hi(2 * lookup, reciprocal); }
};

// A failed assertion ends all work on the device, so the kernels after this one can trust every index.
struct CheckIndices {
  static constexpr int kThreads = 256;

  FieldAwareInner call;
  BySlots by_slots;
  const int64_t *order = nullptr, *targets = nullptr;
  int64_t grad_rows = 0;

  int64_t blocks() const {
    return ceil_div(std::max(call.batch * call.slots, call.pairs ? 2 * call.pair_count : 0), kThreads);
  }

  FASTCTR_DEVICE void operator()() const {
    const int64_t n = int64_t{blockIdx.x} * kThreads + threadIdx.x, lookups = call.batch * call.slots;
    if (call.pairs && n < 2 * call.pair_count) {
      const int64_t field = call.pairs[n];
      assert(field >= 0 && field < call.fields && "field_aware_inner: pairs must be in [0, fields)");
    }
    if (n >= lookups) return;
    const int64_t b = by_slots.sample(n), id = call.ids.sample<int64_t>(b)[n - b * call.slots];
    assert(id >= 0 && id < call.rows && "field_aware_inner: ids must be in [0, rows of the table)");
    if (!order) return;
    const int64_t lookup = order[n], target = targets[n];
    assert(lookup >= 0 && lookup < lookups && "field_aware_inner: order must be in [0, lookups)");
    assert(target >= 0 && target < grad_rows &&
           "field_aware_inner: ids must be in [0, rows of the gradient)");
  }
};

// For chosen pairs, a list for each two fields (i, j) of the ends that i has in a pair with j. End p is the
// first field of pair p, and end P + p the second. As a kernel, a thread builds each list.
struct Links {
  static constexpr int kThreads = 128;
  static constexpr int64_t kNone = -1;

  const int64_t* pairs;
  int64_t fields, pair_count;
  int64_t* heads = nullptr;  // [F,F]
  int64_t* next = nullptr;   // [2P]

  static Links prepare(const FieldAwareInner& call, Runtime& runtime) {
    Links links{call.pairs, call.fields, call.pair_count};
    if (!call.pairs) return links;
    const int64_t cells = call.fields * call.fields;
    links.heads = runtime.scratch<int64_t>(cells + 2 * call.pair_count);
    links.next = links.heads + cells;
    launch(links, ceil_div(cells, kThreads), runtime);
    return links;
  }

  FASTCTR_DEVICE void operator()() const {
    const int64_t cell = int64_t{blockIdx.x} * kThreads + threadIdx.x, i = cell / fields,
                  j = cell - i * fields;
    if (i >= fields) return;
    int64_t head = kNone;
#pragma unroll 4
    for (int64_t p = 0; p < pair_count; ++p) {
      const int64_t first = __ldg(pairs + p), second = __ldg(pairs + pair_count + p);
      if (first == i && second == j) next[p] = head, head = p;
      if (first == j && second == i) next[pair_count + p] = head, head = pair_count + p;
    }
    heads[cell] = head;
  }

  FASTCTR_DEVICE int64_t head(int i, int j) const {
    if (pairs) return heads[i * fields + j];
    return i == j ? kNone : origin(min(i, j)) + max(i, j);
  }
  FASTCTR_DEVICE int64_t pair_of(int64_t end) const { return end < pair_count ? end : end - pair_count; }

  struct Pair {
    int i, j;
  };

  FASTCTR_DEVICE Pair fields_of(int64_t p) const {
    if (pairs) return {static_cast<int>(pairs[p]), static_cast<int>(pairs[pair_count + p])};
    // The last r rows hold r (r + 1) / 2 pairs. The root is a guess, which the loops make exact.
    int i = static_cast<int>(fields - 1) - static_cast<int>(sqrtf(2.0f * (pair_count - p)) + 0.5f);
    while (p - origin(i) <= i) --i;
    while (p - origin(i) >= fields) ++i;
    return {i, static_cast<int>(p - origin(i))};
  }

  FASTCTR_DEVICE int64_t origin(int i) const { return Triangle{fields, /*gap=*/1}.origin(i); }
};

}  // namespace fastctr::gpu
