// The route `by_pairs` of pairwise_product.
//
// A slab is some pairs (i,j) of one field i. Their later fields lie side by side in x, and so do their
// results. With their matrices side by side too, as W [D,C], the lanes are full whatever D is:
//
//   y = x_i W            out = y * x_j
//   t = grad * x_j       grad_x_j += grad * y       grad_x_i += t W^T       grad_W = x_i^T t
//
// A block of samples goes through all the slabs, a band of it at a time. y exists only in registers.
#include <span>

#include "cpu/pairwise_product/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::product;

template <class T>
inline constexpr int kTileRows = kTiles<T>.rows[2];

struct Slab {
  int64_t field;          // i
  Range pairs;            // among all P
  int64_t later;          // where its first field j starts in a sample of x
  int64_t columns, wide;  // C, and C filled up to whole panels
  int64_t sums;           // where its [D,wide] starts in a part of W's gradient
};

// Some rows of a matrix.
template <class T>
struct Rows {
  T* data;
  int64_t ld;

  Rows from(int64_t row, int64_t column = 0) const { return {data + row * ld + column, ld}; }
  operator Rows<const T>() const { return {data, ld}; }
};

// use(row, column, y) for each vector of y, over `Count` samples of x.
template <int Count, class T, class Use>
[[gnu::noinline]] void project_rows(Strided<T> x_i, Rows<const T> w, int64_t dim, int64_t wide, Use use) {
  for (int64_t c = 0; c < wide; c += kPanel<T>) {
    Tile<Count, 2, T> y;
    y.multiply(dim, x_i, w.data + c, w.ld);
    auto rows = use.at(c);
    unroll<Count>([&](int i) FASTCTR_LAMBDA {
      unroll<2>([&](int j) FASTCTR_LAMBDA { rows(j * kLanes<T>, y.sum[i][j]); });
      rows.step();
    });
  }
}

// The two uses of y. `step` moves one to the next sample.
template <class T>
struct Multiply {
  Rows<const T> later;
  Rows<T> out;

  FASTCTR_INLINE Multiply at(int64_t c) const { return {later.from(0, c), out.from(0, c)}; }
  FASTCTR_INLINE void step(int64_t rows = 1) {
    keep_in_register(later.data += rows * later.ld);
    keep_in_register(out.data += rows * out.ld);
  }
  FASTCTR_INLINE void operator()(int c, Vec<T> y) const { store(out.data + c, y * load(later.data + c)); }
};

template <class T>
struct Unmultiply {
  Rows<const T> later, grad;
  T* grad_later;  // laid out like `later`
  Rows<T> t;

  FASTCTR_INLINE Unmultiply at(int64_t c) const {
    return {later.from(0, c), grad.from(0, c), grad_later + c, t.from(0, c)};
  }
  FASTCTR_INLINE void step(int64_t rows = 1) {
    keep_in_register(later.data += rows * later.ld);
    keep_in_register(grad_later += rows * later.ld);
    keep_in_register(grad.data += rows * grad.ld);
    keep_in_register(t.data += rows * t.ld);
  }
  FASTCTR_INLINE void operator()(int c, Vec<T> y) const {
    const Vec<T> g = load(grad.data + c);
    store(grad_later + c, load(grad_later + c) + g * y);
    store(t.data + c, g * load(later.data + c));
  }
};

template <class T>
struct Plan {
  const PairwiseProduct& call;
  Pairs pairs;
  int64_t dim, slab_pairs;
  int64_t ld, x_ld;  // the row lengths in scratch: of W and t, and of x
  Blocks blocks;
  Slab* slabs;
  int64_t slab_count = 0, sums_size = 0;

  Plan(const PairwiseProduct& call, Runtime& runtime)
      : call(call),
        pairs(pairs_of(call)),
        dim(call.dim),
        slab_pairs(std::clamp<int64_t>(kSlabColumns / dim, 1, call.fields - 1)),
        ld(padded_ld<T>(round_up(slab_pairs * dim, kPanel<T>))),
        x_ld(padded_ld<T>(call.fields * dim + kPanel<T>)),
        blocks{call.dtype, call.batch, block_samples(), call.fields, dim},
        slabs(runtime.scratch<Slab>(pairs.count() / slab_pairs + call.fields)) {
    for (int64_t i = 0; i + 1 < call.fields; ++i) {
      const int64_t in_row = call.fields - 1 - i, first = pairs.start(i);
      for (int64_t index = 0; index < ceil_div(in_row, slab_pairs); ++index) {
        const Range run = block_of(in_row, slab_pairs, index);
        const int64_t columns = run.size() * dim, wide = round_up(columns, kPanel<T>);
        slabs[slab_count++] = {
            i, {first + run.begin, first + run.end}, (i + 1 + run.begin) * dim, columns, wide, sums_size};
        sums_size += dim * wide;
      }
    }
  }

  // An even number of blocks, or a multiple of four, is shared evenly by the usual numbers of threads.
  int64_t block_samples() const {
    const int64_t count = ceil_div(call.batch, kBlockSamples);
    return ceil_div(call.batch, call.batch < 2 * kBandSamples ? 1 : round_up(count, count > 4 ? 4 : 2));
  }

  int64_t work() const { return call.batch * pairs.count() * dim * dim; }

  // A slab's columns of a tensor [B,P,D], from sample b on.
  template <class Tensor>
  auto of_slab(Tensor tensor, int64_t b, const Slab& slab) const {
    return samples(tensor, call.dtype).at(b, slab.pairs.begin * dim);
  }

  // Whether those can be used where they lie. Their last panel runs on into the sample's next slabs.
  bool in_place(const Slab& slab) const {
    return call.dtype == kDType<T> && slab.pairs.begin * dim + slab.wide <= pairs.count() * dim;
  }

  void clear_last_panel(T* matrix, int64_t rows, const Slab& slab) const {
    if (slab.columns < slab.wide) zero(matrix + slab.wide - kPanel<T>, ld, rows, kPanel<T>);
  }

  void pack_weights(T* w, const Slab& slab) const {
    clear_last_panel(w, dim, slab);
    const Source matrices = Source{call.weight, dim, call.dtype}.at(slab.pairs.begin * dim);
    copy_stack({w, ld}, matrices, dim, dim, {slab.pairs.size(), dim, dim * dim});
  }

  // A block of x, with a panel of zeros after each sample.
  void gather(T* x, Range batch) const {
    zero(x + blocks.length(), x_ld, batch.size(), kPanel<T>);
    copy({x, x_ld}, samples(call.x, call.dtype).at(batch.begin), batch.size(), blocks.length());
  }

  // Gives `use` the y of a band, which starts at `x` in such a block.
  template <class Use>
  void project(const T* x, int64_t rows, const T* w, const Slab& slab, Lookahead& ahead, Use use) const {
    RowTiles(rows, kTileRows<T>).for_each([&](int64_t b, int64_t height) {
      ahead.advance(height * slab.wide);
      const Strided<T> x_i{x + b * x_ld + slab.field * dim, x_ld};
      with_count<kTileRows<T>>(
          height, [&]<int Count>() { project_rows<Count>(x_i, Rows<const T>{w, ld}, dim, slab.wide, use); });
      use.step(height);
    });
  }

  // fn(band) for each band of a block's rows. Meanwhile `ahead` fetches what the next will touch of `tensor`.
  template <class Fn>
  void for_bands(Range batch, const Slab& slab, Input tensor, Lookahead& ahead, const Fn& fn) const {
    const int64_t bands = ceil_div(batch.size(), kBandSamples);
    for (int64_t band = 0; band < bands; ++band) {
      const Slab* next_slab = band + 1 < bands ? &slab : &slab + 1;
      const Range next = share(batch.size(), bands, (band + 1) % bands);
      ahead.start();
      if (next_slab < slabs + slab_count)
        ahead.add_rows(of_slab(tensor, batch.begin + next.begin, *next_slab), next.size(),
                       next_slab->columns);
      fn(share(batch.size(), bands, band));
    }
  }

  std::span<const Slab> all_slabs() const { return {slabs, slabs + slab_count}; }
};

// One worker's share of the backward.
template <class T>
struct Gradients {
  T *x, *dx, *t;  // of a block; t is one slab's
  T *w, *dx_i;    // a slab's W, and what a band of it adds to dx

  template <class Fn>
  static void for_arrays(const Plan<T>& plan, const Fn& fn) {
    fn(&Gradients::x, plan.blocks.most * plan.x_ld);
    fn(&Gradients::dx, plan.blocks.most * plan.x_ld);
    fn(&Gradients::t, plan.blocks.most * plan.ld);
    fn(&Gradients::w, plan.dim * plan.ld);
    fn(&Gradients::dx_i, kBandSamples * round_up(plan.dim, kLanes<T>));
  }

  // Leaves a band's t, and adds to its dx.
  void take_band(const PairwiseProductBackward& call, const Plan<T>& plan, Range batch, Range band,
                 const Slab& slab, Lookahead& ahead) const {
    const int64_t dim = plan.dim, ld = plan.ld, at = band.begin * plan.x_ld;
    const Source source = plan.of_slab(call.grad, batch.begin + band.begin, slab);
    T* own_t = t + band.begin * ld;
    Rows<const T> grad{static_cast<const T*>(source.data), source.ld};
    if (!plan.in_place(slab)) {
      plan.clear_last_panel(own_t, band.size(), slab);
      copy({own_t, ld}, source, band.size(), slab.columns);
      grad = {own_t, ld};
    }
    plan.project(x + at, band.size(), w, slab, ahead,
                 Unmultiply<T>{{x + at + slab.later, plan.x_ld}, grad, dx + at + slab.later, {own_t, ld}});
    if (!call.grad_x) return;
    const int64_t dx_i_ld = round_up(dim, kLanes<T>);
    for (int64_t b = 0; b < band.size(); b += kDotRows) {
      const int64_t rows = std::min<int64_t>(kDotRows, band.size() - b);
      ahead.advance(rows * slab.wide);
      dots(rows, dim, slab.columns, own_t + b * ld, ld, w, ld, dx_i + b * dx_i_ld, dx_i_ld);
    }
    for (int64_t b = 0; b < band.size(); ++b)
      add_to(dx + at + b * plan.x_ld + slab.field * dim, dx_i + b * dx_i_ld, dim);
  }
};

}  // namespace

template <class T>
void forward_by_pairs(const PairwiseProductForward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const Workers workers(runtime, plan.blocks.count(), plan.work());
  const auto xs = workers.scratch<T>(plan.blocks.most * plan.x_ld),
             ws = workers.scratch<T>(call.dim * plan.ld);
  const auto spares = workers.scratch<T>(kBandSamples * plan.ld);
  workers.deal([&](int64_t block, int64_t worker) {
    const Range batch = plan.blocks.block(block);
    plan.gather(xs[worker], batch);
    Lookahead ahead;
    for (const Slab& slab : plan.all_slabs()) {
      plan.pack_weights(ws[worker], slab);
      plan.for_bands(batch, slab, call.out, ahead, [&](Range band) {
        const T* x = xs[worker] + band.begin * plan.x_ld;
        const Target target = plan.of_slab(call.out, batch.begin + band.begin, slab);
        const Rows<T> out = plan.in_place(slab) ? Rows<T>{static_cast<T*>(target.data), target.ld}
                                                : Rows<T>{spares[worker], plan.ld};
        plan.project(x, band.size(), ws[worker], slab, ahead, Multiply<T>{{x + slab.later, plan.x_ld}, out});
        if (!plan.in_place(slab)) copy(target, {out.data, out.ld}, band.size(), slab.columns);
      });
    }
  });
}

template <class T>
void backward_by_pairs(const PairwiseProductBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  const int64_t dim = call.dim;
  const Partials<T> partials(runtime, call.grad_weight ? plan.sums_size : 0, plan.blocks.count(),
                             Budget::whole_parts, plan.blocks.count() > 2 ? kLeastBlocks : 1);
  const Workers workers(runtime, partials.parts(), 3 * plan.work());
  const auto scratch = workers.scratch<T>(carved_size<T, Gradients<T>>(plan));
  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    Gradients<T> mine;
    carve(mine, plan, scratch[worker]);
    partials.for_blocks(hand, [&](const auto& step) {
      const Range batch = plan.blocks.block(step.block);
      plan.gather(mine.x, batch);
      std::fill_n(mine.dx, batch.size() * plan.x_ld, T{});
      Lookahead ahead;
      for (const Slab& slab : plan.all_slabs()) {
        plan.pack_weights(mine.w, slab);
        plan.for_bands(batch, slab, call.grad, ahead,
                       [&](Range band) { mine.take_band(call, plan, batch, band, slab, ahead); });
        if (!call.grad_weight) continue;
        gemm<T>(dim, slab.wide, batch.size(), transposed<T>(mine.x + slab.field * dim, plan.x_ld), mine.t,
                plan.ld, partials[step.part] + slab.sums, slab.wide, {.add = step.add});
      }
      if (!call.grad_x) return;
      copy(samples(call.grad_x, call.dtype).at(batch.begin), {mine.dx, plan.x_ld}, batch.size(),
           plan.blocks.length());
    });
  });
  if (!call.grad_weight) return;
  const T* total = partials.total();
  Workers(runtime, plan.slab_count, plan.sums_size).split([&](Range mine, int64_t) {
    for (const Slab& slab : plan.all_slabs().subspan(mine.begin, mine.size())) {
      const Target matrices = Target{call.grad_weight, dim, call.dtype}.at(slab.pairs.begin * dim);
      copy_stack(matrices, {total + slab.sums, slab.wide}, dim, dim, {slab.pairs.size(), dim * dim, dim});
    }
  });
}

template decltype(forward_by_pairs<float>) forward_by_pairs<float>;
template decltype(forward_by_pairs<double>) forward_by_pairs<double>;
template decltype(backward_by_pairs<float>) backward_by_pairs<float>;
template decltype(backward_by_pairs<double>) backward_by_pairs<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
