// field_aware_inner's gradients; lookups.h has the scheme. For a slot s of field i, and each pair p of i and
// j:
//
//   grad_table[ids[s], j] += grad[p] values[s] e[j][i]          threads split the rows, as schedule.h says
//   grad_values[s] += grad[p] <table[ids[s], j], e[j][i]>       threads split the batch
#include <cstring>
#include <numeric>
#include <span>

#include "cpu/field_aware_inner/schedule.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::field_aware;

// For each field, the fields that it is paired with and in which pair; and the field of each slot.
struct Links {
  struct Link {
    int64_t field, pair;
  };
  Link* links;
  int64_t *starts, *field_of;

  // A counting sort. Filling field i moves starts[i + 1] from the start of its links to their end.
  Links(const FieldAwareInner& call, const int64_t* pairs, Runtime& runtime)
      : links(runtime.scratch<Link>(2 * call.pair_count)),
        starts(runtime.scratch<int64_t>(call.fields + 2)),
        field_of(runtime.scratch<int64_t>(call.slots)) {
    const int64_t count = call.pair_count;
    std::fill_n(starts, call.fields + 2, 0);
    for (int64_t end = 0; end < 2 * count; ++end) ++starts[pairs[end] + 2];
    std::partial_sum(starts, starts + call.fields + 2, starts);
    for (int64_t p = 0; p < count; ++p) {
      const int64_t i = pairs[p], j = pairs[count + p];
      links[starts[i + 1]++] = {j, p};
      links[starts[j + 1]++] = {i, p};
    }
    for (int64_t i = 0; i < call.fields; ++i)
      std::fill(field_of + call.starts[i], field_of + call.starts[i + 1], i);
  }

  std::span<const Link> of(int64_t i) const { return {links + starts[i], links + starts[i + 1]}; }
};

// fn<N>(d) for runs of N elements that make up [0, dim) with no overlap, the widest first.
template <int N, class Fn>
FASTCTR_INLINE void for_runs(int64_t dim, const Fn& fn, int64_t d = 0) {
  for (; d + N <= dim; d += N) fn.template operator()<N>(d);
  if constexpr (N > 1) {
    if (d < dim) for_runs<N / 2>(dim, fn, d);
  }
}

// [F,F]: the pair of any two fields, where all are paired. That of a field with itself is 0.
const int32_t* pair_table(const Links& links, int64_t fields, Runtime& runtime) {
  int32_t* table = runtime.scratch<int32_t>(fields * fields);
  for (int64_t i = 0; i < fields; ++i) {
    table[i * fields + i] = 0;
    for (const Links::Link& link : links.of(i)) table[i * fields + link.field] = link.pair;
  }
  return table;
}

// What a lookup of field i adds to `sums`, [F,D], on each of the two routes. `coming_sums` is fetched
// meanwhile.
template <class S>
void add_all_pairs(const FieldAwareInnerBackward& call, const Sample<S>& sample, const S* grad,
                   const int32_t* pair_of, int64_t i, Real<S>* sums, const Real<S>* coming_sums) {
  using T = Real<S>;
  const int64_t fields = call.fields, *offsets = sample.offsets, *coming = sample.coming;
  const T *values = sample.values, value = values[i];
  // N elements from d on, of all fields. The loop has no exception for field i, whose sum is put back
  // afterwards. Fields go in groups that share a line: of `coming_sums`, and over that many values of i of
  // the table.
  const auto add_run = [&]<int N, int Group>(int64_t d, int64_t dim, const auto& scaled) FASTCTR_LAMBDA {
    const S* column = sample.column(i) + d;
    const Vec<T, N> own = load<N>(sums + i * dim + d);
    const auto add = [&](int64_t j) FASTCTR_LAMBDA {
      T* sum = sums + j * dim + d;
      store(sum, load<N>(sum) + scaled(load<1>(grad + pair_of[j])[0], j) * load<N>(column + offsets[j]));
    };
    int64_t j = 0;
    for (; j + Group <= fields; j += Group) {
      prefetch(coming_sums + j * dim + d);
      prefetch(column + coming[j + (i & (Group - 1))]);
      unroll<Group>([&](int q) FASTCTR_LAMBDA { add(j + q); });
    }
    for (; j < fields; ++j) {
      prefetch(column + coming[j]);
      add(j);
    }
    store(sums + i * dim + d, own);
  };
  const auto add_with = [&](const auto& scaled) FASTCTR_LAMBDA {
    if (call.dim == 4) return add_run.template operator()<4, 4>(0, 4, scaled);  // FFM's usual size
    for_runs<kLanes<T>>(call.dim, [&, dim = call.dim]<int N>(int64_t d)
                                      FASTCTR_LAMBDA { add_run.template operator()<N, 1>(d, dim, scaled); });
  };
  prefetch(coming_sums + fields * call.dim - 1);
  if (call.values) return add_with([=](T g, int64_t j) FASTCTR_LAMBDA { return g * value * values[j]; });
  add_with([](T g, int64_t) FASTCTR_LAMBDA { return g; });
}

template <class S>
void add_listed_pairs(const FieldAwareInnerBackward& call, const Links& links, const Sample<S>& sample,
                      const S* grad, int64_t slot, Real<S>* sums) {
  const int64_t i = links.field_of[slot];
  for_runs<kLanes<Real<S>>>(call.dim, [&]<int N>(int64_t d) FASTCTR_LAMBDA {
    for (const Links::Link& link : links.of(i)) {
      Real<S>* sum = sums + link.field * call.dim + d;
      const Real<S> factor = sample.values[slot] * load<1>(grad + link.pair)[0];
      store(sum, load<N>(sum) + factor * sample.template shown<N>(link.field, i, d));
    }
  });
}

Target gradient_at(const FieldAwareInnerBackward& call, int64_t row, int64_t field = 0) {
  return Target{call.grad_columns[field], call.grad_row_stride, call.dtype}.at(row);
}

template <class T>
void store_row(const FieldAwareInnerBackward& call, int64_t row, const T* sums) {
  if (call.packed) return copy(gradient_at(call, row), {sums, 0}, 1, call.fields * call.dim);
  for (int64_t j = 0; j < call.fields; ++j)
    copy(gradient_at(call, row, j), {sums + j * call.dim, 0}, 1, call.dim);
}

// Zeroes the rows that nothing looks up, a run of them at a time. If they are most of the rows, one long run
// over all is quicker.
void zero_other_rows(const FieldAwareInnerBackward& call, const Schedule& schedule, Runtime& runtime) {
  const int64_t others = call.grad_rows - schedule.tasks.back().rows.end;
  if (others == 0) return;
  Workers(runtime, call.grad_rows, others * call.fields * call.dim).split([&](Range rows, int64_t) {
    const bool all = 2 * others > call.grad_rows;
    for (int64_t begin = rows.begin, end; begin < rows.end; begin = end + 1) {
      end = all ? rows.end : begin;
      while (end < rows.end && !schedule.is_looked_up(end)) ++end;
      for (int64_t j = 0; end > begin && j < (call.packed ? 1 : call.fields); ++j)
        std::memset(gradient_at(call, begin, j).data, 0,
                    (end - begin) * call.grad_row_stride * size_of(call.dtype));
    }
  });
}

template <class S>
void backward_table(const FieldAwareInnerBackward& call, const Links& links, Runtime& runtime) {
  using T = Real<S>;
  using Lookup = Schedule::Lookup;
  const bool all_pairs = take(route_of(call)) == Route::field_aware_inner_all_pairs;
  const int64_t size = call.fields * call.dim, work = 16 * call.batch * call.pair_count * call.dim;
  const int64_t threads = Workers::worthwhile(runtime, work);
  const Schedule schedule(call, links.field_of, call.packed && std::is_same_v<S, T>, threads,
                          kSumBytes / (threads * size * sizeof(T)), runtime);
  const Workers workers(runtime, std::ssize(schedule.tasks), work);
  const Samples<S> samples(call, workers);
  const auto scratch = workers.scratch<T>(schedule.most_sums * size);
  const int32_t* pair_of = all_pairs ? pair_table(links, call.fields, runtime) : nullptr;
  const int64_t pairs_a_slot = ceil_div(call.pair_count, call.slots);
  zero_other_rows(call, schedule, runtime);

  workers.deal([&](int64_t index, int64_t worker) {
    const Schedule::Task& task = schedule.tasks[index];
    const Sample<S> sample = samples[worker];
    const auto sums_of = [&](const Lookup& lookup) {
      if (lookup.sum != Schedule::kInPlace) return scratch[worker] + lookup.sum * size;
      return static_cast<T*>(call.grad_columns[0]) + schedule.row_of(lookup) * call.grad_row_stride;
    };
    const Lookup *lookup = schedule.lookups + task.lookups.begin,
                 *last = schedule.lookups + task.lookups.end - 1;
    while (lookup <= last) {
      // The task reads only its own fields' part of each row. With each lookup it fetches a share of its next
      // sample's, and of that sample's grad.
      const int64_t b = lookup->b;
      const Lookup* next = std::find_if(lookup, last + 1, [b](const Lookup& other) { return other.b != b; });
      const int64_t fetches = ceil_div(call.slots, next - lookup), later = std::min(next, last)->b;
      const S* grad = call.grad.sample<S>(b);
      sample.read(b, later);
      for (Range slots{0, 0}; lookup < next; ++lookup) {
        slots = {slots.end, std::min(slots.end + fetches, call.slots)};
        const Range pairs{slots.begin * pairs_a_slot, std::min(slots.end * pairs_a_slot, call.pair_count)};
        if (pairs.size() > 0) prefetch_row(call.grad.sample<S>(later) + pairs.begin, pairs.size());
        const T* coming_sums = sums_of(lookup[std::min(kLookupsAhead, last - lookup)]);
        T* sums = sums_of(*lookup);
        if (lookup->is_first) zero(sums, 0, 1, size);
        if (all_pairs) {
          sample.fetch_ends(slots, task.fields);
          add_all_pairs(call, sample, grad, pair_of + lookup->slot * call.fields, lookup->slot, sums,
                        coming_sums);
        } else {
          if (worth_fetching(call)) sample.fetch_rows(slots, task.fields);
          prefetch_row(coming_sums, size);
          add_listed_pairs(call, links, sample, grad, lookup->slot, sums);
        }
        if (lookup->sum == 0) store_row(call, schedule.row_of(*lookup), sums);
      }
    }
    for (const Schedule::Row& row : std::span(schedule.rows + task.rows.begin, task.rows.size())) {
      if (row.sums() == 0) continue;
      const T* sums = scratch[worker] + row.first_sum * size;
      if (row.sums() > 1) {  // into sum 0, which is free by now
        sum_rows({scratch[worker], 0}, {sums, size}, row.sums(), size);
        sums = scratch[worker];
      }
      store_row(call, row.index, sums);
    }
  });
}

template <class S>
void backward_values(const FieldAwareInnerBackward& call, const Links& links, Runtime& runtime) {
  const Workers workers(runtime, call.batch, 16 * call.batch * call.pair_count * call.dim);
  const Samples<S> samples(call, workers);
  workers.split([&](Range batch, int64_t worker) {
    const Sample<S> sample = samples[worker];
    with_lanes<Real<S>>(call.dim, [&]<int N>() {
      using V = Vec<Real<S>, N>;
      for (int64_t b = batch.begin; b < batch.end; ++b) {
        sample.read(b, std::min(b + 1, batch.end - 1));
        for (int64_t slot = 0; slot < call.slots; ++slot) {
          if (worth_fetching(call)) sample.fetch_rows({slot, slot + 1}, {0, call.fields});
          const int64_t i = links.field_of[slot];
          V sum = {};
          for (const Links::Link& link : links.of(i)) {
            const S* own = sample.column(link.field) + sample.offsets[slot];
            sum += load<1>(call.grad.sample<S>(b) + link.pair)[0] *
                   lane_sums<V>(call.dim, [&](int64_t d) FASTCTR_LAMBDA {
                     return load<N>(own + d) * sample.template shown<N>(link.field, i, d);
                   });
          }
          store(call.grad_values.sample<S>(b) + slot, fold<1>(sum));
        }
      }
    });
  });
}

template <class S>
void backward(const FieldAwareInnerBackward& call, Runtime& runtime) {
  const Links links(call, checked_pairs(call, runtime), runtime);
  if (call.grad_columns) backward_table<S>(call, links, runtime);
  if (call.grad_values) backward_values<S>(call, links, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FieldAwareInnerBackward, backward<S>)
