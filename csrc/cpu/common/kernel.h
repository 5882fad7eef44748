// What every CPU kernel file starts from: its registration, its element types and its threads.
//
// Each .cpp of csrc/cpu but isa.cpp and routes.cpp is compiled once for each instruction set, with
// FASTCTR_ISA naming the set and the namespace that keeps the copies apart. None may have a static
// initialiser: it would run on any processor.
#pragma once

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "api/call.h"
#include "cpu/common/isa.h"
#include "cpu/common/routes.h"
#include "cpu/common/simd.h"

namespace fastctr::cpu {

template <Isa isa, class Call>
struct Entry {
  static void run(const Call& call, Runtime& runtime);
};

template <class Call>
void run_on_active_isa(const Call& call, Runtime& runtime) {
#ifdef __x86_64__
  if (active_isa() == Isa::avx512) return Entry<Isa::avx512, Call>::run(call, runtime);
  if (active_isa() == Isa::avx2) return Entry<Isa::avx2, Call>::run(call, runtime);
#endif
  Entry<Isa::baseline, Call>::run(call, runtime);
}

}  // namespace fastctr::cpu

// Makes `function(call, runtime)` the kernel for `Call`. `function` is a template-id in S, the type that the
// tensors are stored in: forward<S>, or forward<Real<S>> for a kernel that converts through
// cpu/common/move.h.
#define FASTCTR_CPU_KERNEL(Call, function)                                                         \
  template <>                                                                                      \
  void fastctr::cpu::Entry<fastctr::cpu::Isa::FASTCTR_ISA, fastctr::Call>::run(const Call& call,   \
                                                                               Runtime& runtime) { \
    using namespace FASTCTR_ISA;                                                                   \
    with_dtype(call.dtype, [&]<class S>() { function(call, runtime); });                           \
  }                                                                                                \
  FASTCTR_CPU_DISPATCH(Call)

#ifdef FASTCTR_BASELINE
#define FASTCTR_CPU_DISPATCH(Call)                                       \
  template <>                                                            \
  void fastctr::run<fastctr::Call>(const Call& call, Runtime& runtime) { \
    cpu::run_on_active_isa(call, runtime);                               \
  }
#else
#define FASTCTR_CPU_DISPATCH(Call)
#endif

namespace fastctr::cpu::FASTCTR_ISA {

// Part `index` of [0, total) cut into `parts` that differ by at most one.
struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

inline Range share(int64_t total, int64_t parts, int64_t index) {
  const int64_t size = total / parts, extra = total % parts, begin = index * size + std::min(index, extra);
  return {begin, begin + size + (index < extra)};
}

// Block `index` of [0, total) cut into blocks of `size`.
inline Range block_of(int64_t total, int64_t size, int64_t index) {
  return {index * size, std::min(total, (index + 1) * size)};
}

// Arrays of one size in one allocation: as a rule, one for each worker.
template <class T>
struct Arrays {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t index) const { return data + index * stride; }
};

// From the start of an array to that of the next.
template <class T>
int64_t size_with_gap(int64_t size) {
  return round_up(size, kLine<T>) + kGapBytes / sizeof(T);
}

// `count` arrays of `size` uninitialised elements, each aligned to a cache line. Empty ones are null.
template <class T>
Arrays<T> allocate_arrays(Runtime& runtime, int64_t count, int64_t size) {
  if (size == 0) return {};
  const int64_t stride = size_with_gap<T>(size);
  const Arrays<T> arrays{runtime.scratch<T>(count * stride), stride};
  for (int64_t index = 0; index < count; ++index) poison(arrays[index] + size, arrays[index + 1]);
  return arrays;
}

// Many arrays in one block of scratch. Owner::for_arrays(plan, fn) calls fn(member, size) for each, with a
// pointer to the member that is to hold its address.
template <class T, class Owner, class Plan>
int64_t carved_size(const Plan& plan) {
  int64_t total = 0;
  Owner::for_arrays(plan, [&](auto, int64_t size) { total += size_with_gap<T>(size); });
  return total;
}

// Gives `owner` its arrays, filled with zeros.
template <class T, class Owner, class Plan>
void carve(Owner& owner, const Plan& plan, T* scratch) {
  Owner::for_arrays(plan, [&](auto member, int64_t size) {
    owner.*member = scratch;
    std::fill_n(scratch, size, T{});
    poison(scratch + size, scratch + size_with_gap<T>(size));
    scratch += size_with_gap<T>(size);
  });
}

// The threads for a number of independent tasks. A task's result must not depend on the worker that runs it:
// that is what makes every op give the same bits on any number of threads.
class Workers {
 public:
  // `work` is the multiply-adds of all tasks together, or the like. Too little of it is not worth a thread.
  Workers(Runtime& runtime, int64_t tasks, int64_t work)
      : runtime_(runtime), tasks_(tasks), count_(std::min(tasks, worthwhile(runtime, work))) {}

  static int64_t worthwhile(const Runtime& runtime, int64_t work) {
    return work < 2 * kThreadWork ? 1 : std::min(runtime.threads(), work / kThreadWork);
  }

  int64_t count() const { return count_; }

  template <class T>
  Arrays<T> scratch(int64_t size) const {
    return allocate_arrays<T>(runtime_, count_, size);
  }

  // fn(tasks, worker), with an equal run of tasks for each worker. For light tasks that stream through
  // memory.
  template <class Fn>
  void split(const Fn& fn) const {
    launch([&](int64_t worker) { fn(share(tasks_, count_, worker), worker); });
  }

  // fn(task, worker), handing out the tasks one at a time. For heavy tasks, where one slow core would hold up
  // the rest.
  template <class Fn>
  void deal(const Fn& fn) const {
    std::atomic<int64_t> next{count_};
    launch([&](int64_t worker) {
      for (int64_t task = worker; task < tasks_; task = next.fetch_add(1, std::memory_order_relaxed)) {
        fn(task, worker);
      }
    });
  }

  // A worker's share of the tasks under `deal_ahead`.
  class Hand {
   public:
    Hand(int64_t first, int64_t tasks, std::atomic<int64_t>& pile) : task(first), tasks_(tasks), pile_(pile) {
      draw();
    }

    int64_t task, next;  // `next` is past the last task when there is none

    explicit operator bool() const { return task < tasks_; }
    void advance() {
      task = next;
      draw();
    }

   private:
    void draw() { next = pile_.fetch_add(1, std::memory_order_relaxed); }

    int64_t tasks_;
    std::atomic<int64_t>& pile_;
  };

  // Like `deal`, as fn(hand, worker) once for each worker, which then knows its next task in time to fetch
  // it.
  template <class Fn>
  void deal_ahead(const Fn& fn) const {
    std::atomic<int64_t> pile{count_};
    launch([&](int64_t worker) { fn(Hand(worker, tasks_, pile), worker); });
  }

 private:
  template <class Fn>
  void launch(Fn fn) const {
    const Runtime::Job job = [](int64_t begin, int64_t end, void* context) {
      for (int64_t worker = begin; worker < end; ++worker) (*static_cast<Fn*>(context))(worker);
      finish_streaming();
    };
    if (count_ == 1) {
      job(0, 1, &fn);
    } else {
      runtime_.parallel_for(count_, job, &fn);
    }
  }

  Runtime& runtime_;
  int64_t tasks_, count_;
};

}  // namespace fastctr::cpu::FASTCTR_ISA
