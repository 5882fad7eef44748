// FFM's pair products with their lookup; api/field_aware_inner.h has the formula.
//
// Bound by the gather, so a thread keeps the loads of four samples in flight. The
// forward gives each pair a few lanes, along D. The backward sorts the lookups by id, and sums them as
// segments.h describes. plain.h has faster kernels for the plainest call.
#undef NDEBUG  // the check of the indices is for users too
#include <cassert>

#include "api/field_aware_inner.h"
#include "cuda/common/segments.h"
#include "cuda/common/warp.h"
#include "cuda/field_aware_inner/indices.h"
#include "cuda/field_aware_inner/lookup.h"
#include "cuda/field_aware_inner/plain.h"

namespace fastctr {
namespace gpu {
namespace {

constexpr int kLongRun = 4;

// 2^shift lanes share each of `count` sums of four samples.
struct LaneGroups {
  static constexpr int kThreads = 128;
  int64_t batch, count;
  int shift;

  LaneGroups(int64_t batch, int64_t count, int64_t terms)
      : batch(batch),
        count(count),
        shift(std::bit_width(static_cast<unsigned>(at_most(kLanes, terms) - 1))) {}

  int64_t blocks() const { return ceil_div(ceil_div(batch, kInFlight) * count << shift, kThreads); }
  FASTCTR_DEVICE int lanes() const { return 1 << shift; }
  FASTCTR_DEVICE int lane() const { return threadIdx.x & (lanes() - 1); }

  // out[b[k], index] = the sum over the lanes of what `add(sums, b, index)` leaves in sums[k]. Past the end
  // of the batch, the last sample stands in.
  template <class T, class Add>
  FASTCTR_DEVICE void write_sums(const Output& out, Add add) const {
    const int64_t item = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> shift;
    const int64_t group = item / count, index = item - group * count, first = group * kInFlight;
    int64_t b[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) b[k] = first + k < batch ? first + k : batch - 1;
    RealOf<T> sums[kInFlight] = {};
    add(sums, b, index);
#pragma unroll 1
    for (int mask = 1; mask < lanes(); mask *= 2) {
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) sums[k] += exchange(sums[k], mask);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (lane() == 0 && first + k < batch) out.sample<T>(first + k)[index] = narrow<T>(sums[k]);
    }
  }
};

template <class T, int Run>
struct PairProducts {
  using Real = RealOf<T>;
  static constexpr int kThreads = LaneGroups::kThreads, kMinBlocks = 4;

  Lookup lookup;
  Links links;
  LaneGroups groups;
  Output out;

  FASTCTR_DEVICE void operator()() const {
    groups.write_sums<T>(out, [&](Real(&sums)[kInFlight], const int64_t (&b)[kInFlight], int64_t p) {
      const Links::Pair pair = links.fields_of(p);
      const T *for_i = lookup.table.column<T>(pair.i), *for_j = lookup.table.column<T>(pair.j);
#pragma unroll 1
      for (int64_t d = groups.lane() * Run; d < lookup.table.dim; d += groups.lanes() * Run) {
        Vec<Real, Run> left[kInFlight], right[kInFlight];
        lookup.gather<T>(left, b, pair.i, [&](int) { return for_j + d; });
        lookup.gather<T>(right, b, pair.j, [&](int) { return for_i + d; });
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) sums[k] += dot(left[k], right[k]);
      }
    });
  }
};

// The sum of a sample's incoming gradient over a list of `links`. Only its first term is loaded early, since
// only a repeated pair or one of a field with itself has more.
template <class T>
struct LinkedGradient {
  Fetched<T> first;

  FASTCTR_DEVICE void fetch(const Links& links, const T* grad, int64_t head) {
    if (head != Links::kNone) first.fetch(grad + links.pair_of(head));
  }
  FASTCTR_DEVICE RealOf<T> sum(const Links& links, const T* grad, int64_t head) const {
    RealOf<T> sum = first[0];
    if (!links.pairs || head == Links::kNone) return sum;
#pragma unroll 1
    for (int64_t end = links.next[head]; end != Links::kNone; end = links.next[end])
      sum += widen(grad[links.pair_of(end)]);
    return sum;
  }
};

// grad_values[b,s] = the sum over the pairs (i, j) of the slot's field i of grad * <table[ids[b,s], j],
// e[j][i]>
template <class T>
struct ValueGradients {
  using Real = RealOf<T>;
  static constexpr int kThreads = LaneGroups::kThreads, kMinBlocks = 4;

  Lookup lookup;
  Links links;
  LaneGroups groups;
  int along;  // how many of a group's lanes lie along D, a power of two; the rest take other fields
  Input grad;
  Output grad_values;

  FASTCTR_DEVICE void operator()() const {
    groups.write_sums<T>(
        grad_values, [&](Real(&sums)[kInFlight], const int64_t (&b)[kInFlight], int64_t slot) {
          const TableColumns& table = lookup.table;
          const int i = lookup.field(static_cast<int>(slot));
          const T* for_i = table.column<T>(i);
#pragma unroll 1
          for (int j = groups.lane() / along; j < lookup.fields; j += groups.lanes() / along) {
            const int64_t head = links.head(i, j);
            if (head == Links::kNone) continue;
            const T* for_j = table.column<T>(j);
            LinkedGradient<T> grads[kInFlight];
            Real products[kInFlight] = {};
#pragma unroll
            for (int k = 0; k < kInFlight; ++k) grads[k].fetch(links, grad.sample<T>(b[k]), head);
#pragma unroll 1
            for (int64_t d = groups.lane() & (along - 1); d < table.dim; d += along) {
              Fetched<T> own[kInFlight];
              Vec<Real, 1> other[kInFlight];
#pragma unroll
              for (int k = 0; k < kInFlight; ++k)
                own[k].fetch(for_j + lookup.ids.sample<int64_t>(b[k])[slot] * table.row_stride + d);
              lookup.gather<T>(other, b, j, [&](int) { return for_i + d; });
#pragma unroll
              for (int k = 0; k < kInFlight; ++k) products[k] += own[k][0] * other[k][0];
            }
#pragma unroll
            for (int k = 0; k < kInFlight; ++k)
              sums[k] += products[k] * grads[k].sum(links, grad.sample<T>(b[k]), head);
          }
        });
  }
};

// The first list. A lookup of field i adds grad * value * e[j][i] to column j of its row.
template <class T, int Run>
struct SumLookups {
  using Real = RealOf<T>;
  using Sum = Vec<Real, Run>;
  static constexpr int kThreads = Segments<Real>::kThreads, kMinBlocks = 4;

  Lookup lookup;
  Links links;
  Segments<Real> segments;
  TableColumns gradient;
  const int64_t* order;
  Input grad;

  FASTCTR_DEVICE void fetch(Sum (&terms)[kInFlight], const int64_t (&n)[kInFlight], int j, int d) const {
    int64_t b[kInFlight], heads[kInFlight];
    const T* columns[kInFlight];
    Fetched<T> values[kInFlight];
    LinkedGradient<T> grads[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) b[k] = order[n[k]];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int64_t sample = lookup.by_slots.sample(b[k]);
      const int slot = static_cast<int>(b[k] - sample * lookup.slots), i = lookup.field(slot);
      b[k] = sample;
      heads[k] = links.head(i, j);
      columns[k] = heads[k] == Links::kNone ? nullptr : lookup.table.column<T>(i) + d;
      if (columns[k]) values[k] = lookup.value<T>(sample, slot);
      grads[k].fetch(links, grad.sample<T>(sample), heads[k]);
    }
    lookup.gather<T>(terms, b, j, [&](int k) { return columns[k]; });
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const Real factor = lookup.factor(values[k]) * grads[k].sum(links, grad.sample<T>(b[k]), heads[k]);
#pragma unroll
      for (int e = 0; e < Run; ++e) terms[k][e] *= factor;
    }
  }

  FASTCTR_DEVICE void operator()() const {
    const auto place = segments.template place<Run>();
    const int j = static_cast<int>(place.column / gradient.dim),
              d = static_cast<int>(place.column - j * gradient.dim);
    segments.template sum_runs<Run>(
        place, [&](auto& terms, const auto& n) { fetch(terms, n, j, d); },
        [&](int64_t row, const Sum& sum) {
          store_global(gradient.column<T>(j) + row * gradient.row_stride + d, narrow<T>(sum));
        });
  }
};

// Finishes the rows that the later lists sum.
struct ToTable {
  TableColumns gradient;
  DType dtype;

  template <class Real>
  FASTCTR_DEVICE void operator()(int64_t row, int64_t column, Vec<Real, 1> sum) const {
    const int j = static_cast<int>(column / gradient.dim);
    with_storage<Real>(dtype, [&]<class T>(Tag<T>) {
      gradient.column<T>(j)[row * gradient.row_stride + column - j * gradient.dim] = narrow<T>(sum[0]);
    });
  }
};

template <class T, int Run>
void sum_table_gradient(const FieldAwareInnerBackward& call, const Lookup& lookup, const Links& links,
                        const TableColumns& gradient, Runtime& runtime) {
  const auto segments =
      Segments<RealOf<T>>::first(call.targets, call.batch * call.slots, call.fields * call.dim, Run, runtime);
  const auto start = [&](const auto& kernel) { launch(kernel, segments.blocks(Run), runtime); };
  const SumLookups<T, Run> general{lookup, links, segments, gradient, call.order, call.grad};
  if constexpr (Run == kLongRun) {
    const SumPlainLookups<T> plain{
        PlainLookup<T>::of(call), lookup.by_slots, segments, gradient, call.order, call.grad};
    PlainLookup<T>::suits(call) ? start(plain) : start(general);
  } else {
    start(general);
  }
  sum_ends(segments, ToTable{gradient, call.dtype}, runtime);
}

// Calls `body` with the type, and with the elements that the table lets a thread move at once. Its gradient
// is freshly allocated, and so allows the same.
template <class Body>
void with_run(const FieldAwareInner& call, Body body) {
  with_type(call.dtype, [&]<class T>(Tag<T>) {
    if constexpr (sizeof(T) < 8) {
      const auto allows = [&](const void* column) {
        return aligned(static_cast<const T*>(column), call.row_stride | call.dim, kLongRun);
      };
      if (std::all_of(call.columns, call.columns + call.fields, allows))
        return body(Tag<T>{}, Constant<kLongRun>{});
    }
    body(Tag<T>{}, Constant<1>{});
  });
}

}  // namespace
}  // namespace gpu

template <>
void run(const FieldAwareInnerForward& call, Runtime& runtime) {
  using namespace gpu;
  Uploads uploads;
  Lookup lookup(call, uploads);
  uploads.send(runtime);
  const CheckIndices indices{call, lookup.by_slots};
  launch(indices, indices.blocks(), runtime);
  with_run(call, [&]<class T, int Run>(Tag<T>, Constant<Run>) {
    if constexpr (Run == kLongRun) {
      const StagedPairProducts<T> staged{PlainLookup<T>::of(call), call.out};
      if (PlainLookup<T>::suits(call) && staged.pays())
        return launch(staged, call.batch, runtime, staged.shared_bytes());
    }
    const LaneGroups groups(call.batch, call.pair_count, call.dim / Run);
    launch(PairProducts<T, Run>{lookup, {call.pairs, call.fields, call.pair_count}, groups, call.out},
           groups.blocks(), runtime);
  });
}

template <>
void run(const FieldAwareInnerBackward& call, Runtime& runtime) {
  using namespace gpu;
  Uploads uploads;
  Lookup lookup(call, uploads);
  TableColumns gradient{call.grad_columns ? call.grad_columns[0] : nullptr, nullptr, call.dim,
                        call.grad_row_stride};
  if (call.grad_columns && !call.packed) uploads.add(gradient.columns, call.grad_columns, call.fields);
  if (call.slots > call.fields) {
    std::vector<int64_t> field_of;
    for (int64_t i = 0; i < call.fields; ++i) field_of.resize(call.starts[i + 1], i);
    uploads.add(lookup.field_of, field_of.data(), call.slots);
  }
  uploads.send(runtime);
  const CheckIndices indices{call, lookup.by_slots, call.order, call.targets, call.grad_rows};
  launch(indices, indices.blocks(), runtime);
  const Links links = Links::prepare(call, runtime);
  with_run(call, [&]<class T, int Run>(Tag<T>, Constant<Run>) {
    if (call.grad_columns) sum_table_gradient<T, Run>(call, lookup, links, gradient, runtime);
    if (!call.grad_values) return;
    const LaneGroups groups(call.batch, call.slots, call.fields * call.dim);
    const int along = std::bit_floor(static_cast<unsigned>(at_most(kLanes, call.dim)));
    launch(ValueGradients<T>{lookup, links, groups, along, call.grad, call.grad_values}, groups.blocks(),
           runtime);
  });
}

}  // namespace fastctr
