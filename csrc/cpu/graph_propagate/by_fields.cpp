// graph_propagate with weights too large to stay in cache; routes.h has the three steps.
//
// All threads work on one large block of samples, a step at a time. They split the fields in the first and
// last steps, so a matrix is read once a block and its gradient needs no partial sums, and the samples in
// between.
#include "cpu/graph_propagate/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

// The steps that go by field. One field of a block of samples is a "slice", [samples,wide].
template <class T>
class Slices {
 public:
  Slices(const GraphPropagate& call, Runtime& runtime)
      : most(std::min(call.batch, tuning::graph::kSharedSamples)),
        wide(round_up(call.dim, kLanes<T>)),
        stride(padded_ld<T>(call.fields * wide)),
        workers_(runtime, call.fields, (most + 4) * call.fields * call.dim * call.dim),
        dtype_(call.dtype),
        fields_(call.fields),
        dim_(call.dim),
        ld_(padded_ld<T>(wide)),
        spares_(workers_.scratch<T>(most * ld_)),
        matrices_(workers_.scratch<T>(dim_ * ld_)) {}

  const int64_t most, wide, stride;  // a block in scratch is [most,F,wide], with samples `stride` apart

  View<T> block(Runtime& runtime) const { return {runtime.scratch<T>(most * stride), stride}; }

  // A worker's turn at field f of some samples.
  class Field {
   public:
    Field(const Slices& slices, Range batch, int64_t f, int64_t worker, Lookahead& ahead)
        : f(f), s_(slices), batch_(batch), worker_(worker), ahead_(ahead) {}

    const int64_t f;

    View<T> of(View<T> block) const { return {block.data + f * s_.wide, s_.stride}; }

    // A worker has one slice of its own. A tensor's samples may be a multiple of the cache's span apart.
    View<T> spare() const { return {s_.spares_[worker_], s_.ld_}; }

    View<const T> read(Input tensor) const {
      const View<T> slice = spare();
      zero(slice.data + s_.dim_, s_.ld_, batch_.size(), s_.wide - s_.dim_);
      copy({slice.data, s_.ld_}, in(tensor), batch_.size(), s_.dim_);
      return slice;
    }

    void write(Output tensor) const { copy(in(tensor), {spare().data, s_.ld_}, batch_.size(), s_.dim_); }

    // to = from W[f]^T, or from W[f] if `back`.
    void map(View<T> to, View<const T> from, const void* weight, bool back) const {
      const int64_t count = batch_.size(), dim = s_.dim_, wide = s_.wide;
      const Source stored = matrix(weight);
      const bool few = count < tuning::graph::kLeastToTranspose, flips = !back && !few;
      const T* w = static_cast<const T*>(stored.data);
      int64_t ld = dim;
      if (!few || s_.dtype_ != kDType<T> || (back && dim < wide)) {
        T* staged = s_.matrices_[worker_];
        zero(staged + dim, s_.ld_, dim, wide - dim);
        (flips ? transpose : copy)({staged, s_.ld_}, stored, dim, dim);
        w = staged;
        ld = s_.ld_;
      }
      if (back || flips)
        return gemm<T>(count, wide, dim, {from.data, from.stride}, w, ld, to.data, to.stride,
                       {.ahead = &ahead_});
      zero(to.data + dim, to.stride, count, wide - dim);
      dots(count, dim, dim, from.data, from.stride, w, ld, to.data, to.stride);
    }

    // sums[f], [D,wide], = or += grad^T from.
    void gradient(T* sums, View<const T> grad, View<const T> from, bool add) const {
      gemm(s_.dim_, s_.wide, batch_.size(), transposed(grad.data, grad.stride), from.data, from.stride,
           sums + f * s_.dim_ * s_.wide, s_.wide, {.add = add, .ahead = &ahead_});
    }

    // Has this field of a tensor, a block or a weight fetched. The processor does not foresee the rows of a
    // slice.
    void expect(Input tensor) const {
      if (tensor) ahead_.add_rows(in(tensor), batch_.size(), s_.dim_);
    }
    void expect(View<T> block) const { ahead_.add_rows({of(block).data, s_.stride}, batch_.size(), s_.wide); }
    void expect(const void* weight) const { ahead_.add_rows(matrix(weight), s_.dim_, s_.dim_); }

   private:
    Source matrix(const void* weight) const { return Source{weight, s_.dim_, s_.dtype_}.at(f * s_.dim_); }

    template <class Tensor>
    auto in(Tensor tensor) const {
      return samples(tensor, s_.dtype_).at(batch_.begin, f * s_.dim_);
    }

    const Slices& s_;
    Range batch_;
    int64_t worker_;
    Lookahead& ahead_;
  };

  // work(field) for each field, with a worker's next field of `used` fetched meanwhile.
  template <class Work, class... Used>
  void for_fields(Range batch, const Work& work, Used... used) const {
    workers_.deal_ahead([&](Workers::Hand hand, int64_t worker) {
      for (Lookahead ahead; hand; hand.advance()) {
        ahead.start();
        if (hand.next < fields_) (Field(*this, batch, hand.next, worker, ahead).expect(used), ...);
        work(Field(*this, batch, hand.task, worker, ahead));
      }
    });
  }

 private:
  const Workers workers_;
  DType dtype_;
  int64_t fields_, dim_, ld_;
  Arrays<T> spares_, matrices_;
};

// work(samples, b, worker, ahead) for each run of a block that the middle step takes at once, where b is its
// place in the block. The next run of the adjacency and of the blocks `used` is fetched meanwhile.
template <class T, class Work>
void for_samples(const GraphPropagate& call, const Edges<T>& edges, const Workers& workers, Range batch,
                 std::initializer_list<View<T>> used, const Work& work) {
  workers.split([&](Range mine, int64_t worker) {
    Lookahead ahead;
    for (int64_t b = mine.begin; b < mine.end; b += edges.at_once()) {
      const int64_t end = std::min(mine.end, b + edges.at_once()),
                    later = std::min(mine.end, end + edges.at_once());
      ahead.start({batch.begin + end, batch.begin + later});
      ahead.add(call.adjacency, call.dtype, call.fields * call.fields);
      for (const View<T>& block : used)
        ahead.add_samples({block.data, block.stride}, kDType<T>, block.stride, {end, later});
      edges.expect(ahead, {batch.begin + end, batch.begin + later});
      work(Range{batch.begin + b, batch.begin + end}, b, worker, &ahead);
    }
  });
}

}  // namespace

template <class T>
void forward_by_fields(const GraphPropagateForward& call, Runtime& runtime) {
  using Field = typename Slices<T>::Field;
  const Slices<T> slices(call, runtime);
  const View<T> sent = slices.block(runtime), heard = slices.block(runtime);
  const int64_t sample_work = call.fields * call.fields * call.dim;
  const Edges<T> edges(call, Workers(runtime, slices.most, slices.most * sample_work));
  for (int64_t block = 0; block < ceil_div(call.batch, slices.most); ++block) {
    const Range batch = block_of(call.batch, slices.most, block);
    const auto send = [&](const Field& field) {
      field.map(field.of(sent), field.read(call.h), call.w_out, false);
    };
    const auto hear = [&](Range some, int64_t b, int64_t worker, Lookahead* ahead) {
      edges.forward(call, some, sent.from(b), heard.from(b), worker, ahead);
    };
    const auto receive = [&](const Field& field) {
      field.map(field.spare(), field.of(heard), call.w_in, false);
      field.write(call.out);
    };
    slices.for_fields(batch, send, call.h, call.w_out, sent);
    for_samples<T>(call, edges, Workers(runtime, batch.size(), batch.size() * sample_work), batch,
                   {sent, heard}, hear);
    slices.for_fields(batch, receive, call.w_in, heard, Input(call.out));
  }
}

template <class T>
void backward_by_fields(const GraphPropagateBackward& call, Runtime& runtime) {
  using Field = typename Slices<T>::Field;
  const Slices<T> slices(call, runtime);
  const int64_t dim = call.dim, wide = slices.wide, sample_work = 3 * call.fields * call.fields * dim;
  const View<T> sent = slices.block(runtime), heard = slices.block(runtime),
                grad_heard = slices.block(runtime);
  const Edges<T> edges(call, Workers(runtime, slices.most, slices.most * sample_work), call.grad_adjacency);
  const bool in_place = call.dtype == kDType<T> && dim == wide;
  const auto sums_for = [&](void* grad) {
    return in_place || !grad ? static_cast<T*>(grad) : runtime.scratch<T>(call.fields * dim * wide);
  };
  T *w_out_sums = sums_for(call.grad_w_out), *w_in_sums = sums_for(call.grad_w_in);

  for (int64_t block = 0; block < ceil_div(call.batch, slices.most); ++block) {
    const Range batch = block_of(call.batch, slices.most, block);
    const auto towards_edges = [&](const Field& field) {
      if (call.grad_adjacency || call.grad_w_in)
        field.map(field.of(sent), field.read(call.h), call.w_out, false);
      if (call.grad_adjacency || call.grad_h || call.grad_w_out)
        field.map(field.of(grad_heard), field.read(call.grad), call.w_in, true);
    };
    const auto through_edges = [&](Range some, int64_t b, int64_t worker, Lookahead* ahead) {
      edges.backward(call, some, sent.from(b), heard.from(b), grad_heard.from(b), worker, ahead);
    };
    const auto from_edges = [&](const Field& field) {
      const auto sum = [&](T* sums, void* grad_weight, View<const T> grad, View<const T> from) {
        field.gradient(sums, grad, from, block > 0);
        if (in_place || batch.end < call.batch) return;
        copy(Target{grad_weight, dim, call.dtype}.at(field.f * dim), {sums + field.f * dim * wide, wide}, dim,
             dim);
      };
      if (call.grad_w_in) sum(w_in_sums, call.grad_w_in, field.read(call.grad), field.of(heard));
      if (call.grad_w_out) sum(w_out_sums, call.grad_w_out, field.of(sent), field.read(call.h));
      if (!call.grad_h) return;
      field.map(field.spare(), field.of(sent), call.w_out, true);
      field.write(call.grad_h);
    };
    slices.for_fields(batch, towards_edges, call.h, call.w_out, sent, call.grad, call.w_in, grad_heard);
    for_samples<T>(call, edges, Workers(runtime, batch.size(), batch.size() * sample_work), batch,
                   {sent, heard, grad_heard}, through_edges);
    slices.for_fields(batch, from_edges, call.grad, heard, call.h, sent, call.w_out, Input(call.grad_h));
  }
}

template decltype(forward_by_fields<float>) forward_by_fields<float>;
template decltype(forward_by_fields<double>) forward_by_fields<double>;
template decltype(backward_by_fields<float>) backward_by_fields<float>;
template decltype(backward_by_fields<double>) backward_by_fields<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
