// The first layer of DIN's attention. With weight = [A B C D], each quarter [H,E], a sample's query q folds
// into one matrix M, and its keys K [T,E] take a single product:
//
//   out = (A + C) q + bias + K M^T,  with M = (B - C) + D diag(q)
//
// Threads split the batch. The lanes lie along H in the forward, and along E in the backward. There, with G
// the result's gradient [T,H] and s the sum of its rows:
//
//   grad_K = G M        dM = G^T K        grad_q = s (A + C) + the sum of the rows of dM * D
//   grad_A = s^T q      grad_B = dM       grad_C = grad_A - grad_B       grad_D = dM diag(q)
#include "api/target_projection.h"

#include "cpu/common/gemm.h"
#include "cpu/common/partials.h"
#include "cpu/common/staged.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::target;

int64_t work_of(const TargetProjection& call) {
  return call.batch * (call.steps + 2) * call.dim * call.width;
}

// What multiplies q, k and q * k: A + C, B - C and D. Or the gradients of those three.
template <class T>
struct Folded {
  T *query, *key, *product;

  Folded(T* all, int64_t size) : query(all), key(all + size), product(all + 2 * size) {}
};

enum class Lanes { along_width, along_dim };

// The folded weights as [E,H] or [H,E], with rows filled up to whole vectors with zeros.
template <class T>
Folded<T> fold_weight(const TargetProjection& call, Lanes lanes, Runtime& runtime) {
  const bool flip = lanes == Lanes::along_width;
  const int64_t rows = flip ? call.dim : call.width, ld = round_up(flip ? call.width : call.dim, kLanes<T>);
  const int64_t size = rows * ld;
  T* all = runtime.scratch<T>(4 * size);
  const Folded<T> folded(all, size);
  T* difference = all + 3 * size;
  zero(all + ld - kLanes<T>, ld, 4 * rows, kLanes<T>);
  Source quarter{call.weight, 4 * call.dim, call.dtype};
  for (T* target : {folded.query, folded.key, difference, folded.product}) {
    (flip ? transpose : copy)({target, ld}, quarter, call.width, call.dim);
    quarter = quarter.at(0, call.dim);
  }
  add_to(folded.query, difference, size);
  add_to(folded.key, difference, size, -1);
  return folded;
}

// The query, and the keys and the result of one sample at a time.
struct Shapes {
  Blocks query, keys, out;

  explicit Shapes(const TargetProjection& call)
      : query{call.dtype, call.batch, std::min(call.batch, kBlockSamples), 1, call.dim},
        keys{call.dtype, call.batch, 1, call.steps, call.dim},
        out{call.dtype, call.batch, 1, call.steps, call.width} {}

  // The sample that a worker takes after b, when block `next` follows `batch`.
  Range after(int64_t b, Range batch, int64_t next) const {
    return keys.block(b + 1 < batch.end ? b + 1 : query.block(next).begin);
  }
};

// M^T, as [E,ld].
template <class T>
void form_columns(T* m, const Folded<T>& weight, const T* query, int64_t dim, int64_t ld) {
  const T *key = weight.key, *product = weight.product;
  for (int64_t e = 0; e < dim; ++e) {
    const T factor = query[e];
    for (int64_t at = e * ld; at < (e + 1) * ld; at += kLanes<T>)
      store(m + at, load(key + at) + factor * load(product + at));
  }
}

// M, as [H,ld].
template <class T>
void form_rows(T* m, const Folded<T>& weight, const T* query, int64_t width, int64_t ld) {
  const T *key = weight.key, *product = weight.product;
  for (int64_t row = 0; row < width * ld; row += ld) {
    for (int64_t e = 0; e < ld; e += kLanes<T>)
      store(m + row + e, load(key + row + e) + load(query + e) * load(product + row + e));
  }
}

template <class T>
void forward(const TargetProjectionForward& call, Runtime& runtime) {
  const Shapes shapes(call);
  const int64_t dim = call.dim, width = call.width, ld = round_up(width, kLanes<T>);
  const Folded<T> weight = fold_weight<T>(call, Lanes::along_width, runtime);
  const T* bias = call.bias ? padded_parameter<T>(runtime, call.bias, call.dtype, 1, width) : nullptr;
  const Workers workers(runtime, shapes.query.count(), work_of(call));
  const auto ms = workers.scratch<T>(dim * ld), bases = workers.scratch<T>(shapes.query.most * ld);
  const StagedInput<T> queries(workers, call.query, shapes.query), all_keys(workers, call.keys, shapes.keys);
  const StagedOutput<T> outs(workers, call.out, shapes.out);
  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    Lookahead ahead;
    for (; hand; hand.advance()) {
      const Range batch = shapes.query.block(hand.task);
      const View<const T> query = queries.read(batch, worker);
      gemm<T>(batch.size(), ld, dim, {query.data, query.stride}, weight.query, ld, bases[worker], ld);
      for (int64_t b = batch.begin; b < batch.end; ++b) {
        const Range sample = shapes.keys.block(b), next = shapes.after(b, batch, hand.next);
        ahead.start(next);
        ahead.add(call.keys, call.dtype, shapes.keys.length());
        outs.expect(ahead, next);
        T* base = bases[worker] + (b - batch.begin) * ld;
        if (bias) add_to(base, bias, width);
        form_columns(ms[worker], weight, query[b - batch.begin], dim, ld);
        T* out = outs.open(sample, worker).data;
        copy({out, width}, {base, 0}, call.steps, width);
        gemm<T>(call.steps, width, dim, {all_keys.read(sample, worker).data, dim}, ms[worker], ld, out, width,
                {.add = true, .ahead = &ahead});
        outs.close(sample, worker);
      }
    }
  });
}

// One worker's share of the backward. Its arrays over E have rows `ld` apart, and those over H `sums_ld`.
template <class T>
struct Gradients {
  struct Plan {
    const TargetProjectionBackward& call;
    Shapes shapes;
    int64_t ld, sums_ld;
    Folded<T> weight;

    int64_t matrix() const { return call.width * ld; }
    int64_t slabs() const { return ceil_div(call.width, kSlabRows); }
    bool needs_dm() const { return call.grad_query || call.grad_weight; }
  };

  T *query, *grad_query, *sums;            // q, its gradient and s, a row for each sample of a block
  T *m, *dm;                               // M, and a slab of dM
  T* runs;                                 // each slab's share of grad_q
  T *grad_key, *grad_product, *grad_bias;  // over a block: grad_B, grad_D and the bias's gradient

  template <class Fn>
  static void for_arrays(const Plan& plan, const Fn& fn) {
    const int64_t most = plan.shapes.query.most;
    fn(&Gradients::query, most * plan.ld);
    fn(&Gradients::grad_query, most * plan.ld);
    fn(&Gradients::sums, most * plan.sums_ld);
    fn(&Gradients::m, plan.matrix());
    fn(&Gradients::dm, kSlabRows * plan.ld);
    fn(&Gradients::runs, plan.slabs() * plan.ld);
    fn(&Gradients::grad_key, plan.matrix());
    fn(&Gradients::grad_product, plan.matrix());
    fn(&Gradients::grad_bias, plan.sums_ld);
  }

  // Computes dM for sample b of a block, a slab at a time, and uses it up while it is in L1.
  void use_dm(const Plan& plan, int64_t b, const T* grad, const T* keys, Lookahead& ahead) const {
    const TargetProjectionBackward& call = plan.call;
    const int64_t ld = plan.ld;
    for (int64_t slab = 0; slab < plan.slabs(); ++slab) {
      const Range rows = block_of(call.width, kSlabRows, slab);
      gemm(rows.size(), call.dim, call.steps, transposed(grad + rows.begin, call.width), keys, call.dim, dm,
           ld, {.ahead = &ahead});
      for (int64_t e = 0; e < ld; e += kLanes<T>) {
        const int64_t first = rows.begin * ld + e;
        const T *from = dm + e, *product = plan.weight.product + first;
        T *to_key = grad_key + first, *to_product = grad_product + first;
        const Vec<T> q = load(query + b * ld + e);
        Vec<T> run = {};
        for (int64_t at = 0; at < rows.size() * ld; at += ld) {
          const Vec<T> v = load(from + at);
          run += v * load(product + at);
          store(to_key + at, load(to_key + at) + v);
          store(to_product + at, load(to_product + at) + v * q);
        }
        store(runs + slab * ld + e, run);
      }
    }
    sum_rows({grad_query + b * ld, 0}, {runs, ld}, plan.slabs(), ld);
  }

  // Completes a block's grad_q.
  void write_query_gradient(const Plan& plan, Range batch) const {
    const TargetProjectionBackward& call = plan.call;
    gemm<T>(batch.size(), plan.ld, call.width, {sums, plan.sums_ld}, plan.weight.query, plan.ld, grad_query,
            plan.ld, {.add = true});
    copy(samples(call.grad_query, call.dtype).at(batch.begin), {grad_query, plan.ld}, batch.size(), call.dim);
  }

  // Moves a block's gradients of the parameters into a part's, which are the bias's and then a Folded.
  void add_to_part(const Plan& plan, T* part, int64_t samples) const {
    sum_rows({grad_bias, 0}, {sums, plan.sums_ld}, samples, plan.sums_ld);
    add_to(part, grad_bias, plan.sums_ld);
    if (!plan.call.grad_weight) return;
    const Folded<T> total(part + plan.sums_ld, plan.matrix());
    gemm<T>(plan.call.width, plan.ld, samples, transposed<T>(sums, plan.sums_ld), query, plan.ld, total.query,
            plan.ld, {.add = true});
    for (auto [to, from] : {std::pair{total.key, grad_key}, {total.product, grad_product}}) {
      add_to(to, from, plan.matrix());
      std::fill_n(from, plan.matrix(), T{});
    }
  }
};

template <class T>
void write_weight_gradient(const TargetProjectionBackward& call, Folded<T> total, int64_t ld) {
  const auto write = [&](int64_t quarter, const T* source) {
    copy(Target{call.grad_weight, 4 * call.dim, call.dtype}.at(0, quarter * call.dim), {source, ld},
         call.width, call.dim);
  };
  write(0, total.query);
  write(1, total.key);
  add_to(total.query, total.key, call.width * ld, -1);
  write(2, total.query);
  write(3, total.product);
}

template <class T>
void backward(const TargetProjectionBackward& call, Runtime& runtime) {
  const int64_t dim = call.dim, width = call.width;
  const typename Gradients<T>::Plan plan{call, Shapes(call), round_up(dim, kLanes<T>),
                                         round_up(width, kLanes<T>),
                                         fold_weight<T>(call, Lanes::along_dim, runtime)};
  const Shapes& shapes = plan.shapes;
  const int64_t part_size = plan.sums_ld + (call.grad_weight ? 3 * plan.matrix() : 0);
  const Partials<T> partials(runtime, part_size, shapes.query.count(), Budget::whole_parts, kLeastBlocks);
  const Workers workers(runtime, partials.parts(), 2 * work_of(call));
  const auto scratch = workers.scratch<T>(carved_size<T, Gradients<T>>(plan));
  const StagedInput<T> all_keys(workers, call.keys, shapes.keys), grads(workers, call.grad, shapes.out);
  const StagedOutput<T> all_grad_keys(workers, call.grad_keys, shapes.keys);
  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    Gradients<T> mine;
    carve(mine, plan, scratch[worker]);
    Lookahead ahead;
    partials.for_blocks(hand, [&](const auto& step) {
      const Range batch = shapes.query.block(step.block);
      copy({mine.query, plan.ld}, samples(call.query, call.dtype).at(batch.begin), batch.size(), dim);
      for (int64_t b = 0; b < batch.size(); ++b) {
        const Range sample = shapes.keys.block(batch.begin + b);
        const Range next = shapes.after(sample.begin, batch, step.next);
        ahead.start(next);
        ahead.add(call.grad, call.dtype, shapes.out.length());
        if (plan.needs_dm()) ahead.add(call.keys, call.dtype, shapes.keys.length());
        all_grad_keys.expect(ahead, next);
        const T* grad = grads.read(sample, worker).data;
        sum_rows({mine.sums + b * plan.sums_ld, 0}, {grad, width}, call.steps, width);
        if (call.grad_keys) {
          form_rows(mine.m, plan.weight, mine.query + b * plan.ld, width, plan.ld);
          gemm<T>(call.steps, dim, width, {grad, width}, mine.m, plan.ld,
                  all_grad_keys.open(sample, worker).data, dim, {.ahead = &ahead});
          all_grad_keys.close(sample, worker);
        }
        if (plan.needs_dm()) mine.use_dm(plan, b, grad, all_keys.read(sample, worker).data, ahead);
      }
      if (call.grad_query) mine.write_query_gradient(plan, batch);
      if (!step.add) std::fill_n(partials[step.part], part_size, T{});
      mine.add_to_part(plan, partials[step.part], batch.size());
    });
  });
  T* total = partials.total();
  if (call.grad_bias) copy({call.grad_bias, 0, call.dtype}, {total, 0}, 1, width);
  if (call.grad_weight) write_weight_gradient(call, Folded<T>(total + plan.sums_ld, plan.matrix()), plan.ld);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(TargetProjectionForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(TargetProjectionBackward, backward<Real<S>>)
