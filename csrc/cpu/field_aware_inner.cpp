// FFM's pair products with their lookup; api/field_aware_inner.h has the formula.
//
// Bound by the gather, with the lanes along D and nothing staged. The forward splits the batch, and fetches
// the next sample's rows while it works on this one's. The backward splits the ids: a thread
// goes through the batch in order and takes the lookups of its own ids, so that a row of the gradient is
// summed in one order and written once. Where each field has its own range of ids, that is a split by field.
#include "api/field_aware_inner.h"

#include <functional>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/common/move.h"
#include "cpu/common/sort_ids.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

void check_range(const char* name, const int64_t* data, int64_t stride, int64_t rows, int64_t columns,
                 int64_t limit) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      const int64_t value = data[i * stride + j];
      if (value >= 0 && value < limit) continue;
      throw std::out_of_range("field_aware_inner: " + std::string(name) + "[" + std::to_string(i) + ", " +
                              std::to_string(j) + "] must be in [0, " + std::to_string(limit) + "), got " +
                              std::to_string(value));
    }
  }
}

// The pairs as [2,P], once they and the ids are known to be in range.
const int64_t* checked_pairs(const FieldAwareInner& call, Runtime& runtime) {
  check_range("ids", call.ids.sample<int64_t>(0), call.ids.stride, call.batch, call.slots, call.rows);
  if (call.pairs) {
    check_range("pairs", call.pairs, call.pair_count, 2, call.pair_count, call.fields);
    return call.pairs;
  }
  int64_t* pairs = runtime.scratch<int64_t>(2 * call.pair_count);
  for (int64_t i = 0, p = 0; i < call.fields; ++i) {
    for (int64_t j = i + 1; j < call.fields; ++j, ++p) pairs[p] = i, pairs[call.pair_count + p] = j;
  }
  return pairs;
}

// Reads the vectors of one sample, N elements at a time.
template <class S, int N>
struct Reader {
  using V = Vec<Real<S>, N>;

  const int64_t *starts, *ids;
  const void* const* columns;
  const S* values;
  int64_t row_stride;

  Reader(const FieldAwareInner& call, int64_t b)
      : starts(call.starts),
        ids(call.ids.sample<int64_t>(b)),
        columns(call.columns),
        values(call.values.sample<S>(b)),
        row_stride(call.row_stride) {}

  FASTCTR_INLINE const S* address(int64_t slot, int64_t j) const {
    return static_cast<const S*>(columns[j]) + ids[slot] * row_stride;
  }
  FASTCTR_INLINE Real<S> value(int64_t slot) const { return values ? load<1>(values + slot)[0] : 1; }

  // e[i][j], from element d on.
  FASTCTR_INLINE V operator()(int64_t i, int64_t j, int64_t d) const {
    V sum = {};
    for (int64_t slot = starts[i]; slot < starts[i + 1]; ++slot)
      sum += value(slot) * load<N>(address(slot, j) + d);
    return sum;
  }
};

// Calls fn.operator()<Reader>() with the widest Reader that D allows.
template <class S, class Fn>
void with_reader(const FieldAwareInner& call, const Fn& fn) {
  if (call.dim < 4) return fn.template operator()<Reader<S, 1>>();
  with_width<std::max(4, kLanes<Real<S>>), 4>(call.dim,
                                              [&]<int N>() { fn.template operator()<Reader<S, N>>(); });
}

// All pairs, and one slot a field. Loops can then count where they would look up, which at a small D is most
// of their work.
bool is_plain(const FieldAwareInner& call) { return !call.pairs && call.slots == call.fields; }

// Whether whole runs of a row are worth fetching ahead: they are in one piece, and the pairs use most of
// them.
bool worth_fetching(const FieldAwareInner& call) {
  return call.packed && 4 * call.pair_count >= call.fields * call.fields;
}

template <class S, class Read>
void forward_plain(const FieldAwareInnerForward& call, int64_t b, int64_t next, Real<S>* out) {
  using V = typename Read::V;
  constexpr int N = kWidth<V>;
  const Read e(call, b), ahead(call, next);
  const int64_t fields = call.fields, dim = call.dim;
  for (int64_t i = 0; i < fields; out += fields - ++i) {
    if (call.packed) prefetch({ahead.address(i, 0), 0, call.dtype}, 1, fields * dim);
    const S* column = static_cast<const S*>(e.columns[i]);
    const int64_t row = e.ids[i] * e.row_stride;
    // Four pairs from j on. Past the last field they repeat it, and spill into the next row's results.
    const auto four = [&](int64_t j, const auto& field, const auto& over_dim) FASTCTR_LAMBDA {
      V sum[4];
      unroll<4>([&](int q) FASTCTR_LAMBDA {
        const S *u = static_cast<const S*>(e.columns[field(j + q)]) + row,
                *v = column + e.ids[field(j + q)] * e.row_stride;
        sum[q] = over_dim([&](int64_t d) FASTCTR_LAMBDA { return load<N>(u + d) * load<N>(v + d); });
      });
      store(out + j - i - 1, sum_lanes(sum[0], sum[1], sum[2], sum[3]));
    };
    int64_t j = i + 1;
    for (; dim == N && j + 4 <= fields; j += 4)
      four(j, std::identity{}, [](const auto& term) FASTCTR_LAMBDA { return term(0); });
    for (; j < fields; j += 4) {
      four(
          j, [&](int64_t k) { return std::min(k, fields - 1); },
          [&](const auto& term) FASTCTR_LAMBDA { return lane_sums<V>(dim, term); });
    }
    for (j = i + 1; e.values && j < fields; ++j) out[j - i - 1] *= e.value(i) * e.value(j);
  }
}

template <class S, class Read>
void forward_any(const FieldAwareInnerForward& call, const int64_t* pairs, int64_t b, int64_t next,
                 Real<S>* out) {
  using V = typename Read::V;
  const Read e(call, b), ahead(call, next);
  const int64_t count = call.pair_count, dim = call.dim;
  const int64_t row = call.fields * dim, pairs_a_fetch = worth_fetching(call) ? count / call.slots : -1;
  for (int64_t first = 0, fetched = 0; first < count; first += 4) {
    for (; pairs_a_fetch >= 0 && fetched < call.slots && fetched * pairs_a_fetch <= first; ++fetched) {
      prefetch({ahead.address(fetched, 0), 0, call.dtype}, 1, row);
    }
    V sum[4];
    unroll<4>([&](int q) FASTCTR_LAMBDA {
      const int64_t p = std::min(first + q, count - 1), i = pairs[p], j = pairs[count + p];
      sum[q] = lane_sums<V>(dim, [&](int64_t d) FASTCTR_LAMBDA { return e(i, j, d) * e(j, i, d); });
    });
    store(out + first, sum_lanes(sum[0], sum[1], sum[2], sum[3]));
  }
}

template <class S>
void forward(const FieldAwareInnerForward& call, Runtime& runtime) {
  const int64_t* pairs = checked_pairs(call, runtime);
  const Workers workers(runtime, call.batch, 8 * call.batch * call.pair_count * call.dim);
  const auto outs = workers.scratch<Real<S>>(call.pair_count + 3);
  workers.split([&](Range batch, int64_t worker) {
    for (int64_t b = batch.begin; b < batch.end; ++b) {
      with_reader<S>(call, [&]<class Read>() {
        const int64_t next = std::min(b + 1, batch.end - 1);
        is_plain(call) ? forward_plain<S, Read>(call, b, next, outs[worker])
                       : forward_any<S, Read>(call, pairs, b, next, outs[worker]);
      });
      copy(samples(call.out, call.dtype).at(b), {outs[worker], 0}, 1, call.pair_count);
    }
  });
}

// For each field, the fields that it is paired with and in which pair; and the field of each slot.
struct Links {
  struct Link {
    int64_t field, pair;
  };
  Link* links;
  int64_t *starts, *field_of;

  Links(const FieldAwareInner& call, const int64_t* pairs, Runtime& runtime)
      : links(runtime.scratch<Link>(2 * call.pair_count)),
        starts(runtime.scratch<int64_t>(call.fields + 2 + call.slots)),
        field_of(starts + call.fields + 2) {
    const int64_t count = call.pair_count;
    std::fill_n(starts, call.fields + 2, 0);
    for (int64_t end = 0; end < 2 * count; ++end) ++starts[pairs[end] + 2];
    std::partial_sum(starts, starts + call.fields + 2, starts);
    for (int64_t p = 0; p < count; ++p) {
      links[starts[pairs[p] + 1]++] = {pairs[count + p], p};
      links[starts[pairs[count + p] + 1]++] = {pairs[p], p};
    }
    for (int64_t i = 0; i < call.fields; ++i)
      std::fill(field_of + call.starts[i], field_of + call.starts[i + 1], i);
  }
};

// What one lookup adds to its row of the gradient, and its value's gradient. In `sums`, [F,D] with D in whole
// vectors, each vector has a place of its own, since the last may overlap the one before it.
template <class S, class Read>
void backward_lookup(const FieldAwareInnerBackward& call, const Links& links, int64_t b, int64_t slot,
                     Real<S>* sums) {
  using V = typename Read::V;
  constexpr int N = kWidth<V>;
  const int64_t dim = call.dim, wide = round_up(dim, N), i = links.field_of[slot];
  const Read e(call, b);
  const S* grad = call.grad.sample<S>(b);
  const Links::Link *begin = links.links + links.starts[i], *end = links.links + links.starts[i + 1];
  for (int64_t place = 0; call.grad_columns && place < wide; place += N) {
    const int64_t d = std::min(place, dim - N);
    const Real<S> value = e.value(slot);
    const auto add = [&](int64_t j, int64_t pair, V other) FASTCTR_LAMBDA {
      store(sums + j * wide + place,
            load<N>(sums + j * wide + place) + value * load<1>(grad + pair)[0] * other);
    };
    if (!is_plain(call)) {
      for (const Links::Link* link = begin; link < end; ++link)
        add(link->field, link->pair, e(link->field, i, d));
      continue;
    }
    const auto all_pairs = [&, fields = call.fields, column = static_cast<const S*>(e.columns[i]) + d](
                               const auto& scale) FASTCTR_LAMBDA {
      const auto other = [&](int64_t j)
                             FASTCTR_LAMBDA { return scale(j) * load<N>(column + e.ids[j] * e.row_stride); };
      int64_t pair = i - 1;
      for (int64_t j = 0; j < i; pair += fields - 2 - j++) add(j, pair, other(j));
      for (int64_t j = i + 1; j < fields; ++j) add(j, ++pair, other(j));
    };
    e.values ? all_pairs([&](int64_t j) { return e.value(j); })
             : all_pairs([](int64_t) { return Real<S>{1}; });
  }
  if (!call.grad_values) return;
  V sum = {};
  for (const Links::Link* link = begin; link < end; ++link) {
    const S* own = e.address(slot, link->field);
    sum += load<1>(grad + link->pair)[0] * lane_sums<V>(dim, [&](int64_t d) FASTCTR_LAMBDA {
             return load<N>(own + d) * e(link->field, i, d);
           });
  }
  store(call.grad_values.sample<S>(b) + slot, fold<1>(sum));
}

template <class S, int N>
void store_row(const FieldAwareInnerBackward& call, int64_t row, const Real<S>* sums) {
  const int64_t dim = call.dim, fields = call.fields, wide = round_up(dim, N),
                at = row * call.grad_row_stride;
  void* const* columns = call.grad_columns;
  for (int64_t place = 0; columns && place < wide; place += N) {
    for (int64_t j = 0; j < fields; ++j)
      store(static_cast<S*>(columns[j]) + at + std::min(place, dim - N), load<N>(sums + j * wide + place));
  }
}

// The ids cut into tasks, and each task's lookups in the order of the batch. An id that is looked up once
// needs no memory of its own. Any other has a sum for each kSumBlock of its lookups, and a task ends when
// those fill its share of kSumBytes.
struct Schedule {
  static constexpr int64_t kSumBytes = 14 << 20;

  struct Lookup {
    int64_t b;
    int32_t slot, sum;  // sum 0 is for the ids that come once
    int64_t row;
  };
  struct Task {
    Range sorted;  // its places in `order`
    int64_t sums = 1;
    int64_t end = 0;  // its lookups are from sorted.begin to here
    Range fields;     // that they are in
  };

  std::vector<Task> tasks;
  Lookup* lookups;
  int64_t most_sums = 1;

  Schedule(const FieldAwareInnerBackward& call, const Links& links, int64_t threads, int64_t row_bytes,
           Runtime& runtime) {
    const int64_t count = call.batch * call.slots, room = kSumBytes / threads / row_bytes;
    check_range("order", call.order, 0, 1, count, count);
    check_range("targets", call.targets, 0, 1, count, call.grad_rows);
    struct Owner {
      int32_t task, sum;
      int64_t row;
    };
    Owner* owners = runtime.scratch<Owner>(count);
    std::fill_n(owners, count, Owner{-1, 0, 0});
    for (int64_t n = 0; n < count;) {
      if (n == 0 || tasks.back().sums >= room || tasks.back().sorted.size() >= ceil_div(count, threads)) {
        tasks.push_back({{n, n}, 1, n, {call.fields, 0}});
      }
      Task& task = tasks.back();
      const Range run = run_at(call, n);
      for (; n < run.end; ++n) {
        const int64_t sum = run.size() == 1 ? 0 : task.sums + (n - run.begin) / kSumBlock;
        owners[call.order[n]] = {static_cast<int32_t>(tasks.size() - 1), static_cast<int32_t>(sum),
                                 call.targets[n]};
      }
      task.sorted.end = n;
      task.sums += sums_of(run);
      most_sums = std::max(most_sums, task.sums);
    }

    lookups = runtime.scratch<Lookup>(count);
    for (int64_t b = 0; b < call.batch; ++b) {
      for (int32_t slot = 0; slot < call.slots; ++slot) {
        const Owner& owner = owners[b * call.slots + slot];
        if (owner.task < 0) throw std::invalid_argument("field_aware_inner: order must be a permutation");
        Task& task = tasks[owner.task];
        lookups[task.end++] = {b, slot, owner.sum, owner.row};
        task.fields = {std::min(task.fields.begin, links.field_of[slot]),
                       std::max(task.fields.end, links.field_of[slot] + 1)};
      }
    }
  }

  // The places in `order` of the id that starts at n, and the sums that it needs.
  static Range run_at(const FieldAwareInnerBackward& call, int64_t n) {
    const int64_t *rows = call.targets, *end = rows + call.batch * call.slots;
    return {n, std::find_if(rows + n, end, [&](int64_t row) { return row != rows[n]; }) - rows};
  }
  static int64_t sums_of(Range run) { return run.size() == 1 ? 0 : ceil_div(run.size(), kSumBlock); }
};

template <class S, class Read>
void backward_with(const FieldAwareInnerBackward& call, const Links& links, Runtime& runtime) {
  using T = Real<S>;
  constexpr int N = kWidth<typename Read::V>;
  constexpr int64_t kSumsAhead = 4, kRowsAhead = 4;
  const int64_t size = round_up(call.fields * round_up(call.dim, N), kLanes<T>),
                work = 16 * call.batch * call.pair_count * call.dim;
  const Schedule schedule(call, links, Workers::worthwhile(runtime, work), size * sizeof(T), runtime);
  const Workers workers(runtime, std::ssize(schedule.tasks), work);
  const auto scratch = workers.scratch<T>(schedule.most_sums * size);
  workers.deal([&](int64_t index, int64_t worker) {
    const Schedule::Task& task = schedule.tasks[index];
    const Schedule::Lookup *lookup = schedule.lookups + task.sorted.begin,
                           *last = schedule.lookups + task.end - 1;
    T* sums = scratch[worker];
    std::fill_n(sums, task.sums * size, T{});
    while (lookup <= last) {
      // The task reads only its own fields' part of each row. With each lookup it fetches a share of the next
      // sample's.
      const auto* next =
          std::find_if(lookup, last + 1, [&](const auto& other) { return other.b != lookup->b; });
      const Read ahead(call, std::min(next, last)->b);
      const int64_t fetches = worth_fetching(call) ? ceil_div(call.slots, next - lookup) : 0;
      for (int64_t fetched = 0; lookup < next; ++lookup) {
        prefetch({sums + lookup[std::min<int64_t>(kSumsAhead, last - lookup)].sum * size, 0}, 1, size);
        for (const int64_t end = std::min(fetched + fetches, call.slots); fetched < end; ++fetched) {
          prefetch({ahead.address(fetched, task.fields.begin), 0, call.dtype}, 1,
                   task.fields.size() * call.dim);
        }
        backward_lookup<S, Read>(call, links, lookup->b, lookup->slot, sums + lookup->sum * size);
        if (lookup->sum > 0) continue;
        store_row<S, N>(call, lookup->row, sums);
        std::fill_n(sums, size, T{});
      }
    }
    T* first = sums + size;
    for (Range run{0, task.sorted.begin}; run.end < task.sorted.end; first += Schedule::sums_of(run) * size) {
      run = Schedule::run_at(call, run.end);
      if (run.size() > kSumBlock) sum_rows({first, 0}, {first, size}, Schedule::sums_of(run), size);
      if (call.grad_columns && call.packed)
        prefetch(Source{call.grad_columns[0], call.grad_row_stride, call.dtype}.at(
                     call.targets[std::min(run.end + kRowsAhead, task.sorted.end - 1)]),
                 1, call.fields * call.dim);
      if (run.size() > 1) store_row<S, N>(call, call.targets[run.begin], first);
    }
  });
}

template <class S>
void backward(FieldAwareInnerBackward call, Runtime& runtime) {
  const Links links(call, checked_pairs(call, runtime), runtime);
  if (!call.order) {
    call.targets = sort_ids(call.ids.sample<int64_t>(0), call.batch * call.slots, runtime);
    call.order = call.targets + call.batch * call.slots;
  }
  with_reader<S>(call, [&]<class Read>() { backward_with<S, Read>(call, links, runtime); });
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(FieldAwareInnerForward, forward<S>)
FASTCTR_CPU_KERNEL(FieldAwareInnerBackward, backward<S>)
