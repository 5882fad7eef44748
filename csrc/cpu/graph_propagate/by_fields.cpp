// graph_propagate with weights too large to stay in cache; routes.h has the three steps.
//
// All threads work on one large block of samples, a step at a time. They split the fields in the first and
// last steps, so a matrix is read once a block and its gradient needs no partial sums, and the samples in
// between.
#include "cpu/graph_propagate/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// One field of a block of samples is a "slice", [samples,wide].
template <class T>
class Slices {
 public:
  Slices(const GraphPropagate& call, Runtime& runtime)
      : most(std::min(call.batch, tuning::graph::kSharedSamples)),
        wide(round_up(call.dim, kLanes<T>)),
        stride(padded_ld<T>(call.fields * wide)),
        workers(runtime, call.fields, (most + 4) * call.fields * call.dim * call.dim),
        dtype_(call.dtype),
        dim_(call.dim),
        ld_(padded_ld<T>(wide)),
        spares_(workers.scratch<T>(most * ld_)),
        matrices_(workers.scratch<T>(dim_ * ld_)) {}

  const int64_t most, wide, stride;  // a block in scratch is [most,F,wide], with samples `stride` apart
  const Workers workers;

  View<T> block(Runtime& runtime) const { return {runtime.scratch<T>(most * stride), stride}; }
  View<T> of(View<T> block, int64_t f) const { return {block.data + f * wide, stride}; }

  // A worker has one slice of its own. A tensor's samples may be a multiple of the cache's span apart.
  View<T> spare(int64_t worker) const { return {spares_[worker], ld_}; }

  View<const T> read(Input tensor, Range batch, int64_t f, int64_t worker) const {
    const View<T> slice = spare(worker);
    zero(slice.data + dim_, ld_, batch.size(), wide - dim_);
    copy({slice.data, ld_}, samples(tensor, dtype_).at(batch.begin, f * dim_), batch.size(), dim_);
    return slice;
  }

  void write(Output tensor, Range batch, int64_t f, int64_t worker) const {
    copy(samples(tensor, dtype_).at(batch.begin, f * dim_), {spares_[worker], ld_}, batch.size(), dim_);
  }

  // to = from W[f]^T, or from W[f] if `back`.
  void map(View<T> to, View<const T> from, int64_t count, const void* weight, int64_t f, bool back,
           int64_t worker) const {
    const Source stored = Source{weight, dim_, dtype_}.at(f * dim_);
    const bool few = count < tuning::graph::kLeastToTranspose, flips = !back && !few;
    const T* matrix = static_cast<const T*>(stored.data);
    int64_t ld = dim_;
    if (!few || dtype_ != kDType<T> || (back && dim_ < wide)) {
      T* staged = matrices_[worker];
      zero(staged + dim_, ld_, dim_, wide - dim_);
      (flips ? transpose : copy)({staged, ld_}, stored, dim_, dim_);
      matrix = staged, ld = ld_;
    }
    if (back || flips)
      return gemm<T>(count, wide, dim_, {from.data, from.stride}, matrix, ld, to.data, to.stride);
    zero(to.data + dim_, to.stride, count, wide - dim_);
    dots(count, dim_, dim_, from.data, from.stride, matrix, ld, to.data, to.stride);
  }

 private:
  DType dtype_;
  int64_t dim_, ld_;
  Arrays<T> spares_, matrices_;
};

}  // namespace

template <class T>
void forward_by_fields(const GraphPropagateForward& call, Runtime& runtime) {
  const Slices<T> slices(call, runtime);
  const View<T> sent = slices.block(runtime), heard = slices.block(runtime);
  const int64_t sample_work = call.fields * call.fields * call.dim;
  const Edges<T> edges(call, Workers(runtime, slices.most, slices.most * sample_work));
  for (int64_t block = 0; block < ceil_div(call.batch, slices.most); ++block) {
    const Range batch = block_of(call.batch, slices.most, block);
    const int64_t count = batch.size();
    slices.workers.deal([&](int64_t f, int64_t worker) {
      slices.map(slices.of(sent, f), slices.read(call.h, batch, f, worker), count, call.w_out, f, false,
                 worker);
    });
    Workers(runtime, count, count * sample_work).split([&](Range mine, int64_t worker) {
      edges.forward(call, {batch.begin + mine.begin, batch.begin + mine.end}, sent.from(mine.begin),
                    heard.from(mine.begin), worker);
    });
    slices.workers.deal([&](int64_t f, int64_t worker) {
      slices.map(slices.spare(worker), slices.of(heard, f), count, call.w_in, f, false, worker);
      slices.write(call.out, batch, f, worker);
    });
  }
}

template <class T>
void backward_by_fields(const GraphPropagateBackward& call, Runtime& runtime) {
  const Slices<T> slices(call, runtime);
  const int64_t dim = call.dim, wide = slices.wide, sample_work = 3 * call.fields * call.fields * dim;
  const View<T> sent = slices.block(runtime), heard = slices.block(runtime),
                grad_heard = slices.block(runtime);
  const Edges<T> edges(call, Workers(runtime, slices.most, slices.most * sample_work), call.grad_adjacency);
  const bool in_place = call.dtype == kDType<T> && dim == wide;
  const auto sums_for = [&](void* grad) {
    return in_place || !grad ? static_cast<T*>(grad) : runtime.scratch<T>(call.fields * dim * wide);
  };
  T *grad_w_out = sums_for(call.grad_w_out), *grad_w_in = sums_for(call.grad_w_in);

  for (int64_t block = 0; block < ceil_div(call.batch, slices.most); ++block) {
    const Range batch = block_of(call.batch, slices.most, block);
    const int64_t count = batch.size();
    slices.workers.deal([&](int64_t f, int64_t worker) {
      if (call.grad_adjacency || grad_w_in)
        slices.map(slices.of(sent, f), slices.read(call.h, batch, f, worker), count, call.w_out, f, false,
                   worker);
      if (call.grad_adjacency || call.grad_h || grad_w_out) {
        slices.map(slices.of(grad_heard, f), slices.read(call.grad, batch, f, worker), count, call.w_in, f,
                   true, worker);
      }
    });
    Workers(runtime, count, count * sample_work).split([&](Range mine, int64_t worker) {
      edges.backward(call, {batch.begin + mine.begin, batch.begin + mine.end}, sent.from(mine.begin),
                     heard.from(mine.begin), grad_heard.from(mine.begin), worker);
    });
    slices.workers.deal([&](int64_t f, int64_t worker) {
      const auto sum = [&](T* sums, void* grad_weight, View<const T> grad, View<const T> from) {
        sums += f * dim * wide;
        gemm(dim, wide, count, transposed(grad.data, grad.stride), from.data, from.stride, sums, wide,
             {.add = block > 0});
        if (!in_place && batch.end == call.batch)
          copy(Target{grad_weight, dim, call.dtype}.at(f * dim), {sums, wide}, dim, dim);
      };
      if (grad_w_in)
        sum(grad_w_in, call.grad_w_in, slices.read(call.grad, batch, f, worker), slices.of(heard, f));
      if (grad_w_out)
        sum(grad_w_out, call.grad_w_out, slices.of(sent, f), slices.read(call.h, batch, f, worker));
      if (!call.grad_h) return;
      slices.map(slices.spare(worker), slices.of(sent, f), count, call.w_out, f, true, worker);
      slices.write(call.grad_h, batch, f, worker);
    });
  }
}

template decltype(forward_by_fields<float>) forward_by_fields<float>;
template decltype(forward_by_fields<double>) forward_by_fields<double>;
template decltype(backward_by_fields<float>) backward_by_fields<float>;
template decltype(backward_by_fields<double>) backward_by_fields<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
