// Which thread adds each lookup to the table's gradient, and where.
//
// The rows of the gradient are cut into tasks. A task goes through the batch in order and takes the lookups
// of its own rows, so a row is summed in one order, whatever the tasks are, and by one thread. Where each
// field has its own range of ids, that is a split by field.
//
// A row is summed in place if the gradient allows it and it has at most kSumBlock lookups. Otherwise it has a
// "sum" in the task's scratch for each kSumBlock of them. Sum 0 serves all the rows that have only one
// lookup.
#pragma once

#include <vector>

#include "cpu/field_aware_inner/lookups.h"

namespace fastctr::cpu::FASTCTR_ISA {

class Schedule {
 public:
  static constexpr int32_t kInPlace = -1;

  struct Lookup {
    int64_t b;
    int32_t slot;
    int32_t sum : 31;
    uint32_t is_first : 1;  // of its sum, or of its row
  };

  // A row that is looked up.
  struct Row {
    int64_t index, lookups;
    int32_t task, first_sum;

    int64_t sums() const { return first_sum > 0 ? ceil_div(lookups, kSumBlock) : 0; }
  };

  struct Task {
    Range rows, lookups;  // in the arrays of those names
    Range fields;         // that its lookups are in
    int64_t sums = 1;
  };

  std::vector<Task> tasks;
  Row* rows;
  Lookup* lookups;
  int64_t most_sums = 1;

  // A task ends when it has its share of the lookups, or `room` sums.
  Schedule(const FieldAwareInnerBackward& call, const int64_t* field_of, bool in_place, int64_t threads,
           int64_t room, Runtime& runtime)
      : rows(runtime.scratch<Row>(std::min(call.batch * call.slots, call.grad_rows))),
        lookups(runtime.scratch<Lookup>(call.batch * call.slots)),
        targets_(call.order ? unsorted_targets(call, runtime) : call.ids),
        places_(runtime.scratch<int64_t>(call.grad_rows)) {
    std::fill_n(places_, call.grad_rows, 0);
    for_lookups(call, [&](int64_t, int32_t, int64_t row) { ++places_[row]; });
    cut_tasks(call, in_place, ceil_div(call.batch * call.slots, threads), room);
    for_lookups(call, [&](int64_t b, int32_t slot, int64_t index) {
      Row& row = rows[places_[index] - 1];
      Task& task = tasks[row.task];
      const uint64_t earlier = row.lookups++;
      lookups[task.lookups.end++] = {b, slot, static_cast<int32_t>(row.first_sum + earlier / kSumBlock),
                                     earlier % kSumBlock == 0};
      task.fields = {std::min(task.fields.begin, field_of[slot]),
                     std::max(task.fields.end, field_of[slot] + 1)};
    });
  }

  int64_t row_of(const Lookup& lookup) const { return targets_.sample<int64_t>(lookup.b)[lookup.slot]; }
  bool is_looked_up(int64_t row) const { return places_[row] > 0; }

 private:
  // The row of each lookup, [B,S], where the caller has sorted them.
  static Input unsorted_targets(const FieldAwareInnerBackward& call, Runtime& runtime) {
    const int64_t count = call.batch * call.slots;
    check_range("order", call.order, 0, 1, count, count);
    check_range("targets", call.targets, 0, 1, count, call.grad_rows);
    int64_t* targets = runtime.scratch<int64_t>(count);
    std::fill_n(targets, count, -1);
    for (int64_t n = 0; n < count; ++n) targets[call.order[n]] = call.targets[n];
    if (std::count(targets, targets + count, -1))
      throw std::invalid_argument("field_aware_inner: order must be a permutation");
    return {targets, call.slots};
  }

  // fn(b, slot, row), in the order of the batch.
  template <class Fn>
  void for_lookups(const FieldAwareInnerBackward& call, const Fn& fn) const {
    for (int64_t b = 0, batch = call.batch, slots = call.slots; b < batch; ++b) {
      const int64_t* targets = targets_.sample<int64_t>(b);
      for (int32_t slot = 0; slot < slots; ++slot) fn(b, slot, targets[slot]);
    }
  }

  // Turns each count in `places_` into a place. The rows and the tasks are left with no lookups yet.
  void cut_tasks(const FieldAwareInnerBackward& call, bool in_place, int64_t most_lookups, int64_t room) {
    for (int64_t index = 0, place = 0, earlier = 0; index < call.grad_rows; ++index) {
      const int64_t count = places_[index];
      if (count == 0) continue;
      if (place == 0 || tasks.back().sums >= room || earlier - tasks.back().lookups.begin >= most_lookups)
        tasks.push_back({{place, place}, {earlier, earlier}, {call.fields, 0}});
      Task& task = tasks.back();
      const int32_t first_sum = in_place && count <= kSumBlock ? kInPlace : count == 1 ? 0 : task.sums;
      if (first_sum > 0) task.sums += ceil_div(count, kSumBlock);
      most_sums = std::max(most_sums, task.sums);
      rows[place] = {index, 0, static_cast<int32_t>(tasks.size() - 1), first_sum};
      places_[index] = task.rows.end = ++place;
      earlier += count;
    }
  }

  Input targets_;
  int64_t* places_;  // for each row of the gradient, 1 + its place in `rows`, or 0
};

}  // namespace fastctr::cpu::FASTCTR_ISA
