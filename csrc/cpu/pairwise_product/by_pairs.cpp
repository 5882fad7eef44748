// The route `by_pairs` of pairwise_product.
//
// A slab is some pairs (i,j) of one field i. Their later fields lie side by side in x, and so do their
// results. With their matrices side by side too, as W [D,C], the lanes are full whatever D is:
//
//   y = x_i W            out = y * x_j
//   t = grad * x_j       grad_x_j += grad * y       grad_x_i += t W^T       grad_W = x_i^T t
//
// The result and grad_x take a block of samples through all the slabs, a band of it at a time. grad_W is a
// pass of its own, in which a slab goes through the samples, so that neither sum is shared between threads.
#include "cpu/pairwise_product/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::product;

struct Slab {
  int64_t field;    // i
  Range pairs;      // among all P
  int64_t later;    // where its first field j starts in a sample of x
  int64_t columns;  // C
};

template <class T>
struct Plan {
  const PairwiseProduct& call;
  Pairs pairs;
  int64_t dim, slab_pairs, ld;  // `ld` is the row length of W, y and t
  int64_t slab_count = 0;
  Slab* slabs;

  Plan(const PairwiseProduct& call, Runtime& runtime)
      : call(call),
        pairs(pairs_of(call)),
        dim(call.dim),
        slab_pairs(std::clamp<int64_t>(kSlabColumns / dim, 1, call.fields - 1)),
        ld(padded_ld<T>(slab_pairs * dim)),
        slabs(runtime.scratch<Slab>(pairs.count() / slab_pairs + call.fields)) {
    for (int64_t i = 0; i + 1 < call.fields; ++i) {
      const int64_t in_row = call.fields - 1 - i, first = pairs.start(i);
      for (int64_t index = 0; index < ceil_div(in_row, slab_pairs); ++index) {
        const Range run = block_of(in_row, slab_pairs, index);
        slabs[slab_count++] = {
            i, {first + run.begin, first + run.end}, (i + 1 + run.begin) * dim, run.size() * dim};
      }
    }
  }

  int64_t work() const { return call.batch * pairs.count() * dim * dim; }
  int64_t sample() const { return call.fields * dim; }
  int64_t x_ld() const { return padded_ld<T>(sample() + kLanes<T>); }

  // Blocks that the threads share evenly. No result depends on their size.
  Blocks blocks(const Runtime& runtime) const {
    const int64_t threads = Workers::worthwhile(runtime, work());
    const int64_t most =
        std::clamp<int64_t>(kBlockElements / sample(), kLeastBlockSamples, kMostBlockSamples);
    const int64_t count = round_up(ceil_div(call.batch, most), threads);
    return {call.dtype, call.batch, ceil_div(call.batch, count), call.fields, dim};
  }

  // A slab's columns of a tensor [B,P,D], from sample b on.
  template <class Tensor>
  auto of_slab(Tensor tensor, int64_t b, const Slab& slab) const {
    return samples(tensor, call.dtype).at(b, slab.pairs.begin * dim);
  }

  // Copies `rows` rows of a slab into scratch, with zeros to the end of their last vector.
  void fetch(T* target, Source source, int64_t rows, const Slab& slab) const {
    if (slab.columns % kLanes<T>) zero(target + (slab.columns & -kLanes<T>), ld, rows, kLanes<T>);
    copy({target, ld}, source, rows, slab.columns);
  }

  void pack_weights(T* w, const Slab& slab) const {
    if (slab.columns % kLanes<T>) zero(w + (slab.columns & -kLanes<T>), ld, dim, kLanes<T>);
    const Source matrices = Source{call.weight, dim, call.dtype}.at(slab.pairs.begin * dim);
    copy_stack({w, ld}, matrices, dim, dim, {slab.pairs.size(), dim, dim * dim});
  }

  // A block of x, with a vector of zeros after each sample.
  void gather(T* x, Range batch) const {
    zero(x + sample(), x_ld(), batch.size(), kLanes<T>);
    copy({x, x_ld()}, samples(call.x, call.dtype).at(batch.begin), batch.size(), sample());
  }

  // y for some samples of such a block.
  void project(T* y, const T* x, int64_t rows, const T* w, const Slab& slab, Lookahead& ahead) const {
    gemm<T>(rows, round_up(slab.columns, kLanes<T>), dim, {x + slab.field * dim, x_ld()}, w, ld, y, ld,
            {.ahead = &ahead});
  }

  // fn(slab, band) for each slab and each band of a block's rows, once W is packed. Meanwhile `ahead` fetches
  // what the next call will touch of `tensor`.
  template <class Fn>
  void for_bands(Range batch, T* w, Input tensor, Lookahead& ahead, const Fn& fn) const {
    const int64_t bands = ceil_div(batch.size(), kBandSamples);
    for (const Slab* slab = slabs; slab < slabs + slab_count; ++slab) {
      pack_weights(w, *slab);
      for (int64_t band = 0; band < bands; ++band) {
        const Slab* next_slab = band + 1 < bands ? slab : slab + 1;
        const Range next = share(batch.size(), bands, (band + 1) % bands);
        ahead.start();
        if (next_slab < slabs + slab_count)
          ahead.add_rows(of_slab(tensor, batch.begin + next.begin, *next_slab), next.size(),
                         next_slab->columns);
        fn(*slab, share(batch.size(), bands, band));
      }
    }
  }
};

// y *= later, for rows with room for whole vectors.
template <class T>
void multiply_rows(T* y, int64_t ld, const T* later, int64_t later_ld, int64_t rows, int64_t columns) {
  for (int64_t b = 0; b < rows; ++b, y += ld, later += later_ld) {
    for (int64_t c = 0; c < columns; c += kLanes<T>) store(y + c, load(y + c) * load(later + c));
  }
}

// Adds grad * y to grad_later, and turns grad into t.
template <class T>
void unmultiply_rows(T* grad, const T* y, int64_t ld, const T* later, T* grad_later, int64_t later_ld,
                     int64_t rows, int64_t columns) {
  for (int64_t b = 0; b < rows; ++b, grad += ld, y += ld, later += later_ld, grad_later += later_ld) {
    for (int64_t c = 0; c < columns; c += kLanes<T>) {
      const Vec<T> g = load(grad + c);
      store(grad_later + c, load(grad_later + c) + g * load(y + c));
      store(grad + c, g * load(later + c));
    }
  }
}

template <class T>
void input_gradient(const PairwiseProductBackward& call, const Plan<T>& plan, Runtime& runtime) {
  const Blocks blocks = plan.blocks(runtime);
  const int64_t dim = call.dim, wide = round_up(dim, kLanes<T>), ld = plan.ld, x_ld = plan.x_ld();
  const Workers workers(runtime, blocks.count(), 2 * plan.work());
  const auto xs = workers.scratch<T>(blocks.most * x_ld), dxs = workers.scratch<T>(blocks.most * x_ld);
  const auto ws = workers.scratch<T>(dim * ld), firsts = workers.scratch<T>(kBandSamples * wide);
  const auto ys = workers.scratch<T>(kBandSamples * ld), ts = workers.scratch<T>(kBandSamples * ld);
  workers.deal([&](int64_t block, int64_t worker) {
    T *w = ws[worker], *y = ys[worker], *t = ts[worker], *grad_first = firsts[worker];
    const Range batch = blocks.block(block);
    plan.gather(xs[worker], batch);
    std::fill_n(dxs[worker], batch.size() * x_ld, T{});
    std::fill_n(grad_first, kBandSamples * wide, T{});
    Lookahead ahead;
    plan.for_bands(batch, w, call.grad, ahead, [&](const Slab& slab, Range band) {
      const T* x = xs[worker] + band.begin * x_ld;
      T* dx = dxs[worker] + band.begin * x_ld;
      plan.project(y, x, band.size(), w, slab, ahead);
      plan.fetch(t, plan.of_slab(call.grad, batch.begin + band.begin, slab), band.size(), slab);
      unmultiply_rows(t, y, ld, x + slab.later, dx + slab.later, x_ld, band.size(), slab.columns);
      dots(band.size(), dim, slab.columns, t, ld, w, ld, grad_first, wide);
      for (int64_t b = 0; b < band.size(); ++b)
        add_to(dx + b * x_ld + slab.field * dim, grad_first + b * wide, dim);
    });
    copy(samples(call.grad_x, call.dtype).at(batch.begin), {dxs[worker], x_ld}, batch.size(), plan.sample());
  });
}

// A slab's gradient of W over some samples, as [D,ld].
template <class T>
struct SlabGradient {
  T *firsts, *laters, *t;

  void sum(T* total, const PairwiseProductBackward& call, const Plan<T>& plan, const Slab& slab,
           Range batch) const {
    const int64_t dim = call.dim, ld = plan.ld, bands = ceil_div(batch.size(), kWeightSamples);
    const Source x = samples(call.x, call.dtype).at(batch.begin);
    const Source grad = plan.of_slab(call.grad, batch.begin, slab);
    Lookahead ahead;
    for (int64_t index = 0; index < bands; ++index) {
      const Range band = block_of(batch.size(), kWeightSamples, index);
      const Range next = block_of(batch.size(), kWeightSamples, index + 1);
      ahead.start();
      if (index + 1 < bands) ahead.add_rows(grad.at(next.begin), next.size(), slab.columns);
      copy({firsts, dim}, x.at(band.begin, slab.field * dim), band.size(), dim);
      plan.fetch(laters, x.at(band.begin, slab.later), band.size(), slab);
      plan.fetch(t, grad.at(band.begin), band.size(), slab);
      multiply_rows(t, ld, laters, ld, band.size(), slab.columns);
      gemm<T>(dim, round_up(slab.columns, kLanes<T>), band.size(), transposed<T>(firsts, dim), t, ld, total,
              ld, {.add = index > 0, .ahead = &ahead});
    }
  }
};

template <class T>
void weight_gradient(const PairwiseProductBackward& call, const Plan<T>& plan, Runtime& runtime) {
  const int64_t dim = call.dim, size = dim * plan.ld, parts = ceil_div(call.batch, kWeightPartSamples);
  const Workers workers(runtime, plan.slab_count, plan.work());
  const auto firsts = workers.scratch<T>(kWeightSamples * dim);
  const auto laters = workers.scratch<T>(kWeightSamples * plan.ld);
  const auto ts = workers.scratch<T>(kWeightSamples * plan.ld);
  const auto totals = workers.scratch<T>(size), sums = workers.scratch<T>(parts > 1 ? size : 0);
  workers.deal([&](int64_t index, int64_t worker) {
    const Slab& slab = plan.slabs[index];
    const SlabGradient<T> gradient{firsts[worker], laters[worker], ts[worker]};
    T* total = totals[worker];
    gradient.sum(total, call, plan, slab, block_of(call.batch, kWeightPartSamples, 0));
    for (int64_t part = 1; part < parts; ++part) {
      gradient.sum(sums[worker], call, plan, slab, block_of(call.batch, kWeightPartSamples, part));
      for (int64_t d = 0; d < dim; ++d) add_to(total + d * plan.ld, sums[worker] + d * plan.ld, slab.columns);
    }
    const Target matrices = Target{call.grad_weight, dim, call.dtype}.at(slab.pairs.begin * dim);
    copy_stack(matrices, {total, plan.ld}, dim, dim, {slab.pairs.size(), dim * dim, dim});
  });
}

}  // namespace

template <class T>
void forward_by_pairs(const PairwiseProductForward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const Blocks blocks = plan.blocks(runtime);
  const Workers workers(runtime, blocks.count(), plan.work());
  const auto xs = workers.scratch<T>(blocks.most * plan.x_ld()), ws = workers.scratch<T>(call.dim * plan.ld);
  const auto ys = workers.scratch<T>(kBandSamples * plan.ld);
  workers.deal([&](int64_t block, int64_t worker) {
    T *w = ws[worker], *y = ys[worker];
    const Range batch = blocks.block(block);
    plan.gather(xs[worker], batch);
    Lookahead ahead;
    plan.for_bands(batch, w, call.out, ahead, [&](const Slab& slab, Range band) {
      const T* x = xs[worker] + band.begin * plan.x_ld();
      plan.project(y, x, band.size(), w, slab, ahead);
      multiply_rows(y, plan.ld, x + slab.later, plan.x_ld(), band.size(), slab.columns);
      copy(plan.of_slab(call.out, batch.begin + band.begin, slab), {y, plan.ld}, band.size(), slab.columns);
    });
  });
}

template <class T>
void backward_by_pairs(const PairwiseProductBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  if (call.grad_x) input_gradient(call, plan, runtime);
  if (call.grad_weight) weight_gradient(call, plan, runtime);
}

template decltype(forward_by_pairs<float>) forward_by_pairs<float>;
template decltype(forward_by_pairs<double>) forward_by_pairs<double>;
template decltype(backward_by_pairs<float>) backward_by_pairs<float>;
template decltype(backward_by_pairs<double>) backward_by_pairs<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
