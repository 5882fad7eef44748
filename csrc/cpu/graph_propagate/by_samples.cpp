// graph_propagate with weights that stay in L2; routes.h has the three steps.
//
// Threads split the batch, and take a block of samples through all the steps while it is in cache.
#include "cpu/common/partials.h"
#include "cpu/graph_propagate/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

int64_t work_of(const GraphPropagate& call) {
  return call.batch * call.fields * call.dim * (2 * call.dim + call.fields);
}

// Of h, the result and their gradients.
Blocks blocks_of(const GraphPropagate& call) {
  return {call.dtype, call.batch, std::min(call.batch, tuning::graph::kBlockSamples), call.fields, call.dim};
}

// A block of [F,D] samples with rows `ld` apart: D in a tensor, and whole vectors in scratch.
template <class T>
struct Fields {
  View<T> samples;
  int64_t ld;

  operator Fields<const T>() const { return {samples, ld}; }
};

// A matrix for each field.
template <class T>
class FieldMaps {
 public:
  // `applied` is whether `apply` will be called.
  FieldMaps(const GraphPropagate& call, const void* weight, Runtime& runtime, bool applied = true)
      : fields_(call.fields),
        dim_(call.dim),
        wide_(round_up(dim_, kLanes<T>)),
        weight_(padded_parameter<T>(runtime, weight, call.dtype, fields_ * dim_, dim_)) {
    if (!applied || call.batch < tuning::graph::kLeastToTranspose) return;
    flipped_ = runtime.scratch<T>(fields_ * size());
    Workers(runtime, fields_, 4 * fields_ * dim_ * dim_).split([&](Range fields, int64_t) {
      const int64_t at = fields.begin * size();
      zero(flipped_ + at + wide_ - kLanes<T>, wide_, fields.size() * dim_, kLanes<T>);
      transpose_stack({flipped_ + at, wide_}, {weight_ + at, wide_}, dim_, dim_,
                      {fields.size(), size(), size()});
    });
  }

  // to[b,f] = W[f] from[b,f]
  void apply(Fields<T> to, Fields<const T> from, int64_t samples, Lookahead* ahead) const {
    if (flipped_) return multiply(to, from, samples, flipped_, ahead);
    for (int64_t f = 0; f < fields_; ++f) {
      T* first = to.samples.data + f * to.ld;
      zero(first + dim_, to.samples.stride, samples, to.ld - dim_);
      dots(samples, dim_, dim_, from.samples.data + f * from.ld, from.samples.stride, weight_ + f * size(),
           wide_, first, to.samples.stride);
    }
  }

  // to[b,f] = W[f]^T from[b,f]
  void apply_transposed(Fields<T> to, Fields<const T> from, int64_t samples, Lookahead* ahead) const {
    multiply(to, from, samples, weight_, ahead);
  }

  // The gradient of W, [F,D,wide], from that of what `apply` gave.
  void gradient(T* grad_weight, Fields<const T> grad, Fields<const T> from, int64_t samples, bool add,
                Lookahead* ahead) const {
    gemm(dim_, wide_, samples, transposed(grad.samples.data, grad.samples.stride), from.samples.data,
         from.samples.stride, grad_weight, wide_, {add, {fields_, grad.ld, from.ld, size()}, ahead});
  }

 private:
  int64_t size() const { return dim_ * wide_; }

  void multiply(Fields<T> to, Fields<const T> from, int64_t samples, const T* matrices,
                Lookahead* ahead) const {
    gemm<T>(samples, to.ld, dim_, {from.samples.data, from.samples.stride}, matrices, wide_, to.samples.data,
            to.samples.stride, {.repeat = {fields_, from.ld, size(), to.ld}, .ahead = ahead});
  }

  int64_t fields_, dim_, wide_;
  const T* weight_;
  T* flipped_ = nullptr;
};

// A block in scratch for each worker.
template <class T>
class FieldBlocks {
 public:
  FieldBlocks(const Workers& workers, const Blocks& shape)
      : wide_(round_up(shape.columns, kLanes<T>)),
        stride_(padded_ld<T>(shape.rows * wide_)),
        arrays_(workers.scratch<T>(shape.most * stride_)) {}

  Fields<T> operator[](int64_t worker) const { return {{arrays_[worker], stride_}, wide_}; }

 private:
  int64_t wide_, stride_;
  Arrays<T> arrays_;
};

}  // namespace

template <class T>
void forward_by_samples(const GraphPropagateForward& call, Runtime& runtime) {
  const Blocks shape = blocks_of(call);
  const FieldMaps<T> send(call, call.w_out, runtime), receive(call, call.w_in, runtime);
  const Workers workers(runtime, shape.count(), work_of(call));
  const StagedInput<T> hs(workers, call.h, shape);
  const StagedOutput<T> outs(workers, call.out, shape);
  const FieldBlocks<T> sents(workers, shape), heards(workers, shape);
  const Edges<T> edges(call, workers);

  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    const Fields<T> sent = sents[worker], heard = heards[worker];
    Lookahead ahead;
    for (; hand; hand.advance()) {
      const Range batch = shape.block(hand.task);
      ahead.start(shape.block(hand.next));
      ahead.add(call.h, call.dtype, shape.length());
      ahead.add(call.adjacency, call.dtype, call.fields * call.fields);
      send.apply(sent, {hs.read(batch, worker), call.dim}, batch.size(), &ahead);
      edges.forward(call, batch, sent.samples, heard.samples, worker, &ahead);
      receive.apply({outs.open(batch, worker), call.dim}, heard, batch.size(), &ahead);
      outs.close(batch, worker);
    }
  });
}

template <class T>
void backward_by_samples(const GraphPropagateBackward& call, Runtime& runtime) {
  const Blocks shape = blocks_of(call);
  const int64_t fields = call.fields, dim = call.dim, wide = round_up(dim, kLanes<T>);
  const FieldMaps<T> send(call, call.w_out, runtime), receive(call, call.w_in, runtime, /*applied=*/false);
  const auto partials_for = [&](void* grad) {
    return Partials<T>(runtime, grad ? fields * dim * wide : 0, shape.count(), Budget::whole_parts,
                       tuning::graph::kLeastBlocks);
  };
  const Partials<T> w_outs = partials_for(call.grad_w_out), w_ins = partials_for(call.grad_w_in);
  const Partials<T>& parts = call.grad_w_out ? w_outs : w_ins;
  const Workers workers(runtime, parts.parts(), 3 * work_of(call));
  const StagedInput<T> hs(workers, call.h, shape), grads(workers, call.grad, shape);
  const StagedOutput<T> grad_hs(workers, call.grad_h, shape);
  const FieldBlocks<T> sents(workers, shape), heards(workers, shape), grad_heards(workers, shape);
  const Edges<T> edges(call, workers, call.grad_adjacency);

  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    const Fields<T> sent = sents[worker], heard = heards[worker], grad_heard = grad_heards[worker];
    Lookahead ahead;
    parts.for_blocks(hand, [&](const auto& step) {
      const Range batch = shape.block(step.block);
      const int64_t count = batch.size();
      ahead.start(shape.block(step.next));
      ahead.add(call.h, call.dtype, shape.length());
      ahead.add(call.grad, call.dtype, shape.length());
      ahead.add(call.adjacency, call.dtype, fields * fields);
      const Fields<const T> h{hs.read(batch, worker), dim}, grad{grads.read(batch, worker), dim};
      if (call.grad_adjacency || call.grad_w_in) send.apply(sent, h, count, &ahead);
      if (call.grad_adjacency || call.grad_h || call.grad_w_out)
        receive.apply_transposed(grad_heard, grad, count, &ahead);
      edges.backward(call, batch, sent.samples, heard.samples, grad_heard.samples, worker, &ahead);
      if (call.grad_w_in) receive.gradient(w_ins[step.part], grad, heard, count, step.add, &ahead);
      if (call.grad_w_out) send.gradient(w_outs[step.part], sent, h, count, step.add, &ahead);
      if (!call.grad_h) return;
      send.apply_transposed({grad_hs.open(batch, worker), dim}, sent, count, &ahead);
      grad_hs.close(batch, worker);
    });
  });

  if (call.grad_w_out) copy({call.grad_w_out, dim, call.dtype}, {w_outs.total(), wide}, fields * dim, dim);
  if (call.grad_w_in) copy({call.grad_w_in, dim, call.dtype}, {w_ins.total(), wide}, fields * dim, dim);
}

template decltype(forward_by_samples<float>) forward_by_samples<float>;
template decltype(forward_by_samples<double>) forward_by_samples<double>;
template decltype(backward_by_samples<float>) backward_by_samples<float>;
template decltype(backward_by_samples<double>) backward_by_samples<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
