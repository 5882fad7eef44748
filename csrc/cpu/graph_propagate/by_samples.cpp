// sent[j] = w_out[j] h[j];  heard = adjacency sent;  out[i] = w_in[i] heard[i].
//
// Threads take blocks of samples, with the lanes along D. The first and last steps are a product for each
// field over the block, and the middle one a product for each sample. The backward computes sent and heard
// again. Large weights take the route of by_fields.cpp.
#include "cpu/graph_propagate/edges.h"

#include "cpu/common/partials.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

constexpr int64_t kBlockSamples = 12;

// A matrix for each field, applied to blocks of [F,wide] samples.
template <class T>
class FieldMaps {
 public:
  // `applied` is whether `apply` will be called.
  FieldMaps(const GraphPropagate& call, const void* weight, Runtime& runtime, bool applied = true)
      : fields_(call.fields),
        dim_(call.dim),
        wide_(round_up(dim_, kLanes<T>)),
        weight_(padded_parameter<T>(runtime, weight, call.dtype, fields_ * dim_, dim_)) {
    if (!applied || call.batch < kLanes<T>) return;  // too few samples to pay for a transpose
    flipped_ = runtime.scratch<T>(fields_ * dim_ * wide_);
    Workers(runtime, fields_, 4 * fields_ * dim_ * dim_).split([&](Range fields, int64_t) {
      zero(flipped_ + fields.begin * dim_ * wide_ + dim_, wide_, fields.size() * dim_, wide_ - dim_);
      for (int64_t at = fields.begin * dim_ * wide_; at < fields.end * dim_ * wide_; at += dim_ * wide_) {
        transpose({flipped_ + at, wide_}, {weight_ + at, wide_}, dim_, dim_);
      }
    });
  }

  // to[b,f] = W[f] from[b,f]
  void apply(View<T> to, View<const T> from, int64_t samples) const {
    if (flipped_) return multiply(to, from, samples, flipped_);
    for (int64_t f = 0; f < fields_; ++f) {
      zero(to.data + f * wide_ + dim_, to.stride, samples, wide_ - dim_);
      dots(samples, dim_, dim_, from.data + f * wide_, from.stride, weight_ + f * dim_ * wide_, wide_,
           to.data + f * wide_, to.stride);
    }
  }

  // to[b,f] = W[f]^T from[b,f]
  void apply_transposed(View<T> to, View<const T> from, int64_t samples) const {
    multiply(to, from, samples, weight_);
  }

  // The gradient of W, [F,D,wide], from that of what `apply` gave.
  void gradient(T* grad_weight, View<const T> grad, View<const T> from, int64_t samples, bool add) const {
    for (int64_t f = 0; f < fields_; ++f) {
      gemm(dim_, wide_, samples, transposed(grad.data + f * wide_, grad.stride), from.data + f * wide_,
           from.stride, grad_weight + f * dim_ * wide_, wide_, add);
    }
  }

 private:
  void multiply(View<T> to, View<const T> from, int64_t samples, const T* matrices) const {
    for (int64_t f = 0; f < fields_; ++f) {
      gemm<T>(samples, wide_, dim_, {from.data + f * wide_, from.stride}, matrices + f * dim_ * wide_, wide_,
              to.data + f * wide_, to.stride);
    }
  }

  int64_t fields_, dim_, wide_;
  const T* weight_;
  T* flipped_ = nullptr;
};

template <class T>
void forward(const GraphPropagateForward& call, Runtime& runtime) {
  if (has_wide_weights(call)) return forward_wide<T>(call, runtime);
  const int64_t fields = call.fields, wide = round_up(call.dim, kLanes<T>),
                stride = padded_ld<T>(fields * wide);
  const int64_t most = std::min(call.batch, kBlockSamples);
  const FieldMaps<T> send(call, call.w_out, runtime), receive(call, call.w_in, runtime);
  const Workers workers(runtime, ceil_div(call.batch, most), work_of(call));
  const Padded<T> hs(workers, call.dtype, most, fields, call.dim),
      outs(workers, call.dtype, most, fields, call.dim, call.out, call.batch);
  const auto blocks = workers.scratch<T>(2 * most * stride);
  const Edges<T> edges(call, workers);
  workers.deal([&](int64_t block, int64_t worker) {
    const Range batch = block_of(call.batch, most, block);
    const View<T> sent{blocks[worker], stride}, heard{sent[most], stride};
    send.apply(sent, hs.read(call.h, batch, worker), batch.size());
    for (int64_t b = 0; b < batch.size(); ++b)
      edges.forward(call, batch.begin + b, sent[b], heard[b], worker);
    receive.apply(outs.open(call.out, batch, worker), heard, batch.size());
    outs.close(call.out, batch, worker);
  });
}

template <class T>
void backward(const GraphPropagateBackward& call, Runtime& runtime) {
  if (has_wide_weights(call)) return backward_wide<T>(call, runtime);
  const int64_t fields = call.fields, dim = call.dim, wide = round_up(dim, kLanes<T>);
  const int64_t stride = padded_ld<T>(fields * wide);
  const int64_t most = std::min(call.batch, kBlockSamples), weight_size = fields * dim * wide;
  const int64_t in_at = call.grad_w_out ? weight_size : 0;  // where a partial sum has w_in's part
  const bool sends_back = call.grad_h || call.grad_w_out;
  const FieldMaps<T> send(call, call.w_out, runtime), receive(call, call.w_in, runtime, /*applied=*/false);
  const Partials<T> partials(runtime, in_at + (call.grad_w_in ? weight_size : 0), ceil_div(call.batch, most),
                             Budget::whole_parts, /*least_blocks=*/3);
  const Workers workers(runtime, partials.parts(), 3 * work_of(call));
  const auto stage = [&] { return Padded<T>(workers, call.dtype, most, fields, dim); };
  const Padded<T> hs = stage(), grads = stage(),
                  grad_hs(workers, call.dtype, most, fields, dim, call.grad_h, call.batch);
  const auto blocks = workers.scratch<T>(3 * most * stride);
  const Edges<T> edges(call, workers, bool(call.grad_adjacency));

  workers.deal([&](int64_t part, int64_t worker) {
    const View<T> sent{blocks[worker], stride}, heard{sent[most], stride}, grad_heard{heard[most], stride};
    for (int64_t first = partials.blocks(part).begin, block = first; block < partials.blocks(part).end;
         ++block) {
      const Range batch = block_of(call.batch, most, block);
      const int64_t count = batch.size();
      const View<const T> h = hs.read(call.h, batch, worker), grad = grads.read(call.grad, batch, worker);
      if (call.grad_adjacency || call.grad_w_in) send.apply(sent, h, count);
      if (call.grad_adjacency || sends_back) receive.apply_transposed(grad_heard, grad, count);
      for (int64_t b = 0; b < count; ++b)
        edges.backward(call, batch.begin + b, sent[b], heard[b], grad_heard[b], worker);
      if (call.grad_w_in) receive.gradient(partials[part] + in_at, grad, heard, count, block > first);
      if (call.grad_w_out) send.gradient(partials[part], sent, h, count, block > first);
      if (!call.grad_h) continue;
      send.apply_transposed(grad_hs.open(call.grad_h, batch, worker), sent, count);
      grad_hs.close(call.grad_h, batch, worker);
    }
  });

  const T* total = partials.total();
  if (call.grad_w_out) copy({call.grad_w_out, dim, call.dtype}, {total, wide}, fields * dim, dim);
  if (call.grad_w_in) copy({call.grad_w_in, dim, call.dtype}, {total + in_at, wide}, fields * dim, dim);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(GraphPropagateForward, forward<Real<S>>)
FASTCTR_CPU_KERNEL(GraphPropagateBackward, backward<Real<S>>)
