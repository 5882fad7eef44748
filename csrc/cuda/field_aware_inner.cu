// FFM's pair products with their lookup; api/field_aware_inner.h has the formula.
//
// Bound by the gather, so nothing is staged, and a thread keeps the loads of four samples in flight. The
// forward gives each pair a few lanes, along D. The backward cuts the lookups, sorted by id, into segments of
// equal length however the ids fall, and a thread sums a run of columns of the gradient along one segment. A
// segment's first and last ids may go on in its neighbours, so their sums form a shorter sorted list, which
// is summed in the same way.
#undef NDEBUG  // the check of the indices is for users too
#include <cassert>

#include "api/field_aware_inner.h"
#include "cuda/field_aware_inner_indices.h"
#include "cuda/warp.h"

namespace fastctr {
namespace gpu {
namespace {

constexpr int kInFlight = 4, kLongRun = 4;

// The columns of a table, or of its gradient.
struct Table {
  const void* packed;
  const int64_t* columns = nullptr;  // [F] addresses, if not packed
  int64_t dim, row_stride;

  template <class T>
  FASTCTR_DEVICE T* column(int j) const {
    return columns ? reinterpret_cast<T*>(columns[j]) : static_cast<T*>(const_cast<void*>(packed)) + j * dim;
  }
};

// The call, as the device can read it.
struct Lookup {
  int64_t batch, fields, slots;
  Input ids, values;
  Table table;
  BySlots by_slots;
  const int64_t* starts = nullptr;    // [F+1], unless each field has one slot
  const int64_t* field_of = nullptr;  // [S], likewise, and only in the backward

  Lookup(const FieldAwareInner& call, Uploads& uploads)
      : batch(call.batch),
        fields(call.fields),
        slots(call.slots),
        ids(call.ids),
        values(call.values),
        table{call.columns[0], nullptr, call.dim, call.row_stride},
        by_slots(call.slots) {
    if (!call.packed) uploads.add(table.columns, call.columns, fields);
    if (slots > fields) uploads.add(starts, call.starts, fields + 1);
  }

  FASTCTR_DEVICE int field(int slot) const { return field_of ? static_cast<int>(field_of[slot]) : slot; }

  template <class T>
  FASTCTR_DEVICE Fetched<T> value(int64_t b, int slot) const {
    Fetched<T> value;
    if (values) value.fetch(values.sample<T>(b) + slot);
    return value;
  }
  template <class T>
  FASTCTR_DEVICE RealOf<T> factor(const Fetched<T>& value) const {
    return values ? value[0] : 1;
  }

  // e[k] = what field i of sample b[k] shows the field whose column is `column(k)`. A null column gives
  // zeros.
  template <class T, int Run, class Column>
  FASTCTR_DEVICE void gather(Vec<RealOf<T>, Run> (&e)[kInFlight], const int64_t (&b)[kInFlight], int i,
                             Column column) const {
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) e[k] = {};
    const int end = starts ? static_cast<int>(starts[i + 1]) : i + 1;
    int slot = starts ? static_cast<int>(starts[i]) : i;
#pragma unroll 1
    do {
      int64_t rows[kInFlight];
      Fetched<T> scales[kInFlight];
      Fetched<T, Run> vectors[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) rows[k] = ids.sample<int64_t>(b[k])[slot];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (!column(k)) continue;
        scales[k] = value<T>(b[k], slot);
        vectors[k].fetch(column(k) + rows[k] * table.row_stride);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int d = 0; d < Run; ++d) e[k][d] += factor(scales[k]) * vectors[k][d];
      }
    } while (++slot < end);
  }
};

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
          const Table& table = lookup.table;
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

// A sorted list of rows of the gradient, in segments, and where the sums of its runs of equal rows go.
template <class Real>
struct Segments {
  static constexpr int kThreads = 128;

  DType dtype;
  Table gradient;
  int64_t width;  // F D
  const int64_t* rows;
  int64_t size, length;  // of the list, and of a segment
  // The next list, of each segment's first and last runs. Null if there is only one segment.
  int64_t* next_rows = nullptr;
  Real* next_terms = nullptr;

  FASTCTR_HOST_DEVICE int64_t count() const { return ceil_div(size, length); }
  int64_t blocks(int run) const { return ceil_div(count() * (width / run), kThreads); }

  void allocate_next(Runtime& runtime) {
    next_rows = count() > 1 ? runtime.scratch<int64_t>(2 * count()) : nullptr;
    next_terms = count() > 1 ? runtime.scratch<Real>(2 * count() * width) : nullptr;
  }

  // A thread's share. `fetch(terms, n, j, d)` gives the terms of the entries n[k] from element d of column j
  // on, and `write(column j, offset, sum)` finishes a row.
  template <int Run, class Fetch, class Write>
  FASTCTR_DEVICE void sum_runs(Fetch fetch, Write write) const {
    constexpr int kBlock = 128;
    const int64_t item = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * Run;
    const int64_t segment = item / width, column = item - segment * width, first = segment * length;
    if (first >= size) return;
    const int j = static_cast<int>(column / gradient.dim), d = static_cast<int>(column - j * gradient.dim);
    const int entries = at_most(static_cast<int>(length), size - first);
    Vec<Real, Run> recent{}, earlier{};
    int64_t row = rows[first];
    bool opening = true;

    const auto take = [&] {
      Vec<Real, Run> sum;
#pragma unroll
      for (int e = 0; e < Run; ++e) sum[e] = earlier[e] + recent[e];
      recent = earlier = {};
      return sum;
    };
    const auto pass_on = [&](int side) {
      store_global(next_terms + (2 * segment + side) * width + column, take());
      if (column == 0) next_rows[2 * segment + side] = row;
    };
    const auto close = [&] {
      opening&& next_rows ? pass_on(0) : write(j, row * gradient.row_stride + d, take());
      opening = false;
    };

#pragma unroll 1
    for (int done = 0; done < entries; done += kInFlight) {
      int64_t n[kInFlight], targets[kInFlight];
      Vec<Real, Run> terms[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) targets[k] = rows[n[k] = first + min(done + k, entries - 1)];
      fetch(terms, n, j, d);
      if (done % kBlock == 0) earlier = take();
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (done + k >= entries) continue;
        if (targets[k] != row) close();
        row = targets[k];
#pragma unroll
        for (int e = 0; e < Run; ++e) recent[e] += terms[k][e];
      }
    }
    if (opening || !next_rows) close();
    if (next_rows) pass_on(1);  // zeros, if the first run was also the last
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
    segments.template sum_runs<Run>([&](auto&... arguments) { fetch(arguments...); },
                                    [&](int j, int64_t offset, const Sum& sum) {
                                      Vec<T, Run> values;
#pragma unroll
                                      for (int e = 0; e < Run; ++e) values[e] = narrow<T>(sum[e]);
                                      store_global(segments.gradient.template column<T>(j) + offset, values);
                                    });
  }
};

// The later lists, whose terms the pass before left in memory.
template <class Real>
struct SumEnds {
  static constexpr int kThreads = Segments<Real>::kThreads, kLength = 32;

  Segments<Real> segments;
  const Real* ends;

  FASTCTR_DEVICE void operator()() const {
    segments.template sum_runs<1>(
        [&](Vec<Real, 1>(&terms)[kInFlight], const int64_t (&n)[kInFlight], int j, int d) {
#pragma unroll
          for (int k = 0; k < kInFlight; ++k)
            terms[k][0] = ends[n[k] * segments.width + j * segments.gradient.dim + d];
        },
        [&](int j, int64_t offset, const Vec<Real, 1>& sum) {
          with_storage<Real>(segments.dtype, [&]<class T>(Tag<T>) {
            segments.gradient.template column<T>(j)[offset] = narrow<T>(sum[0]);
          });
        });
  }
};

template <class T, int Run>
void sum_table_gradient(const FieldAwareInnerBackward& call, const Lookup& lookup, const Links& links,
                        const Table& gradient, Runtime& runtime) {
  using Real = RealOf<T>;
  // A few waves of threads. That also bounds the scratch, at two runs of columns a thread.
  constexpr int64_t kThreadsAMultiprocessor = 4096, kShortest = 16;
  const int64_t lookups = call.batch * call.slots, width = call.fields * call.dim;
  const int64_t count = ceil_div(multiprocessors() * kThreadsAMultiprocessor, width / Run);
  const int64_t length = std::max(kShortest, round_up(ceil_div(lookups, count), kInFlight));
  Segments<Real> segments{call.dtype, gradient, width, call.targets, lookups, length};
  segments.allocate_next(runtime);
  launch(SumLookups<T, Run>{lookup, links, segments, call.order, call.grad}, segments.blocks(Run), runtime);
  while (segments.next_rows) {
    const Real* ends = segments.next_terms;
    segments = {
        call.dtype, gradient, width, segments.next_rows, 2 * segments.count(), SumEnds<Real>::kLength};
    segments.allocate_next(runtime);
    launch(SumEnds<Real>{segments, ends}, segments.blocks(1), runtime);
  }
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
        return body(Tag<T>{}, std::integral_constant<int, kLongRun>{});
    }
    body(Tag<T>{}, std::integral_constant<int, 1>{});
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
  with_run(call, [&]<class T, int Run>(Tag<T>, std::integral_constant<int, Run>) {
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
  Table gradient{call.grad_columns ? call.grad_columns[0] : nullptr, nullptr, call.dim, call.grad_row_stride};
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
  with_run(call, [&]<class T, int Run>(Tag<T>, std::integral_constant<int, Run>) {
    if (call.grad_columns) sum_table_gradient<T, Run>(call, lookup, links, gradient, runtime);
    if (!call.grad_values) return;
    const LaneGroups groups(call.batch, call.slots, call.fields * call.dim);
    const int along = std::bit_floor(static_cast<unsigned>(at_most(kLanes, call.dim)));
    launch(ValueGradients<T>{lookup, links, groups, along, call.grad, call.grad_values}, groups.blocks(),
           runtime);
  });
}

}  // namespace fastctr
