// The backward of a CIN layer, in two independent passes; plan.h has the scheme.
//
// For hidden and x, threads take blocks of columns. For W, they take a part of the columns and a group of
// rows k.
#include "cpu/cin/plan.h"
#include "cpu/common/partials.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::cin;

// Builds dy, [H,N], for a block: the two incoming gradients added, and masked by the ReLU.
template <class T>
void load_dy(const CinLayerBackward& call, const CinPlan<T>& plan, Range batch, T* dy, T* spare) {
  const int64_t maps = call.out_maps;
  const auto merge = [&](Input tensor, const auto& combine) {
    plan.load(spare, tensor, {0, maps}, batch);
    for_vectors<T>(maps, plan.columns(batch), plan.ld,
                   [=](int64_t at) { store(dy + at, combine(load(dy + at), load(spare + at))); });
  };
  if (call.grad_pooled) {
    plan.spread(dy, call.grad_pooled, {0, maps}, batch, spare);
    if (call.grad_maps) merge(call.grad_maps, [](Vec<T> g, Vec<T> more) { return g + more; });
  } else {
    plan.load(dy, call.grad_maps, {0, maps}, batch);
  }
  if (call.relu) merge(call.maps, [](Vec<T> g, Vec<T> y) { return y <= 0 ? Vec<T>{} : g; });
}

// Adds what `load_dy` reads.
void expect_dy(const CinLayerBackward& call, Lookahead& ahead) {
  ahead.add(call.grad_pooled, call.dtype, call.out_maps);
  for (const Input& maps : {call.grad_maps, call.maps}) ahead.add(maps, call.dtype, call.out_maps * call.dim);
}

template <class T>
void backward_inputs(const CinLayerBackward& call, Runtime& runtime) {
  const CinPlan<T> plan(call, pools_first(call), kInputColumns);
  const Pairs& pairs = plan.pairs;
  const int64_t maps = call.out_maps, x_size = plan.x_size(), hidden_size = plan.hidden_size();

  const int64_t slab = plan.layout.depth > 1 ? kDeepSlab : kInputSlab;
  plan.take_routes();

  const Source weight = plan.weight(runtime);
  T* flipped = runtime.scratch<T>(pairs.count() * maps);
  Workers(runtime, ceil_div(pairs.count(), kTransposedTerms), 4 * pairs.count() * maps)
      .split([&](Range strips, int64_t) {
        for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
          const Range terms = block_of(pairs.count(), kTransposedTerms, strip);
          transpose({flipped + terms.begin * maps, maps}, weight.at(0, terms.begin), maps, terms.size());
        }
      });

  const Workers workers(runtime, plan.blocks(), plan.work());
  const auto hiddens = workers.scratch<T>(hidden_size), grad_hiddens = workers.scratch<T>(hidden_size);
  const auto xs = workers.scratch<T>(x_size), grad_xs = workers.scratch<T>(x_size);
  const auto settled_xs = workers.scratch<T>(pairs.rows > kSumBlock ? x_size : 0);
  const auto dys = workers.scratch<T>(maps * plan.ld), spares = workers.scratch<T>(maps * plan.ld);
  const auto dzs = workers.scratch<T>(std::max(slab, call.fields) * kStrip<T>);

  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    for (Lookahead ahead; hand; hand.advance()) {
      const Range batch = plan.batch(hand.task), all_rows{0, pairs.rows}, all_fields{0, pairs.fields};
      plan.expect(ahead, hand.next);
      expect_dy(call, ahead);
      ahead.add_samples(call.grad_hidden, call.dtype, call.in_maps * call.dim, batch);
      ahead.add_samples(call.grad_x, call.dtype, call.fields * call.dim, batch);
      T *x = xs[worker], *dx = grad_xs[worker], *dy = dys[worker], *dz = dzs[worker],
        *settled = settled_xs[worker];
      T* du = call.hidden ? grad_hiddens[worker] : dx;
      const T* u = plan.load_inputs(hiddens[worker], x, all_rows, batch);
      load_dy(call, plan, batch, dy, spares[worker]);
      std::fill_n(du, hidden_size, T{});
      std::fill_n(dx, x_size, T{});
      if (settled) std::fill_n(settled, x_size, T{});
      if (call.grad_hidden && call.add_to_hidden) plan.load(du, call.grad_hidden, all_rows, batch);
      if (call.grad_x && call.add_to_x) plan.load(dx, call.grad_x, all_fields, batch);

      // Every row k adds to dx, so after each kSumBlock rows its sum moves on to `settled`.
      for (int64_t first = 0; first < pairs.rows; first += kSumBlock) {
        for (int64_t k = first, end = std::min(pairs.rows, first + kSumBlock); k < end;) {
          const Range rows = pairs.slab(k, end, slab), terms = pairs.terms(rows);
          plan.for_strips(batch, [&](int64_t n, int64_t columns) {
            gemm<T>(terms.size(), columns, maps, {flipped + terms.begin * maps, maps}, dy + n, plan.ld, dz,
                    kStrip<T>, {.ahead = &ahead});
            unform_products(pairs, rows, plan.layout, u + n, x + n, dz, kStrip<T>, columns, du + n, dx + n);
          });
          k = rows.end;
        }
        for (int64_t at = 0; settled && at < x_size; ++at) settled[at] += std::exchange(dx[at], T{});
      }
      if (call.grad_hidden) plan.store(call.grad_hidden, du, all_rows, batch);
      if (call.grad_x) plan.store(call.grad_x, settled ? settled : dx, all_fields, batch);
    }
  });
}

// Writes dW from its transpose over the plan's pairs, [T,H] with rows `ld` apart.
template <class T>
void store_grad_weight(const CinLayerBackward& call, const CinPlan<T>& plan, const T* flipped, int64_t ld,
                       Runtime& runtime) {
  const int64_t n = call.fields, terms = plan.pairs.count();
  const Target grad{call.grad_weight, call.in_maps * n, call.dtype};
  const Workers workers(runtime, ceil_div(call.out_maps, kLine<T>), 8 * call.out_maps * terms);
  const int64_t square_ld = padded_ld<T>(n + kLanes<T>);
  const auto triangles = workers.scratch<T>(plan.folded() ? kLine<T> * terms + kLanes<T> : 0);
  const auto squares = workers.scratch<T>(plan.folded() ? (n + 4) * square_ld : 0);
  workers.deal([&](int64_t strip, int64_t worker) {
    const Range maps = block_of(call.out_maps, kLine<T>, strip);
    const Source source{flipped + maps.begin, ld};
    if (!plan.folded()) return transpose(grad.at(maps.begin), source, terms, maps.size());
    T *next = triangles[worker], *square = squares[worker];
    store(next + maps.size() * terms, Vec<T>{});
    std::fill_n(square, (n + 4) * square_ld, T{});
    transpose({next, terms}, source, terms, maps.size());
    for (int64_t h = maps.begin; h < maps.end; ++h, next += terms) {
      symmetrise<T>(plan.pairs, next, square, square_ld, /*diagonal_factor=*/1);
      copy(grad.at(h).rows_of(n), {square, square_ld}, n, n);
    }
  });
}

// A partial sum is dW^T, [T,H], and then a row for the bias. Without dW, it is that row alone.
template <class T>
void backward_parameters(const CinLayerBackward& call, Runtime& runtime) {
  const CinPlan<T> plan(call, pools_first(call), kWeightColumns);
  const Pairs& pairs = plan.pairs;
  const int64_t maps = call.out_maps, wide = round_up(maps, kLanes<T>), ld = padded_ld<T>(wide);
  const int64_t bias_at = call.grad_weight ? pairs.count() * wide : 0;
  const Partials<T> partials(runtime, bias_at + wide, plan.blocks(), Budget::grouped,
                             /*least_blocks=*/ceil_div(2 * kWeightColumns, plan.block_samples * plan.span));
  const int64_t groups =
      call.grad_weight ? std::min(partials.groups_for(Workers::worthwhile(runtime, plan.work())), pairs.rows)
                       : 1;
  const Workers workers(runtime, partials.parts() * groups, plan.work());
  const bool plain = plan.span == 1 && !call.relu && !call.grad_maps;  // dy^T is grad_pooled as it is
  const int64_t slab = plan.layout.depth > 1 ? kDeepSlab : kWeightSlab;
  const int64_t most_columns = plan.block_samples * plan.span;
  const auto hiddens = workers.scratch<T>(plan.hidden_size()), xs = workers.scratch<T>(plan.x_size());
  const auto dys = workers.scratch<T>(plain ? 0 : maps * plan.ld),
             spares = workers.scratch<T>(plain ? 0 : maps * plan.ld);
  const auto bias_totals = workers.scratch<double>(call.grad_bias ? wide : 0);
  const auto flippeds = workers.scratch<T>(most_columns * ld),
             bias_sums = workers.scratch<T>(call.grad_bias ? maps : 0);
  const auto zs = workers.scratch<T>(std::max(slab, call.fields) * plan.ld);

  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    for (Lookahead ahead; hand; hand.advance()) {
      const int64_t task = hand.task;
      const Range mine = pairs.share_rows(groups, task % groups);
      T *partial = partials[task / groups], *x = xs[worker], *z = zs[worker];
      T *flipped = flippeds[worker], *bias_sum = bias_sums[worker];
      zero(flipped + maps, ld, most_columns, wide - maps);
      double* bias_total = bias_totals[worker];  // every block's sum is the same for the gradient of a mean
      if (call.grad_bias) std::fill_n(bias_total, wide, 0.0);

      partials.for_blocks(task / groups, hand.next / groups, [&](const auto& step) {
        const Range batch = plan.batch(step.block);
        plan.expect(ahead, step.next);
        expect_dy(call, ahead);
        const int64_t columns = plan.columns(batch);
        if (plain) {
          copy({flipped, ld}, samples(call.grad_pooled, call.dtype).at(batch.begin), columns, maps);
        } else {
          load_dy(call, plan, batch, dys[worker], spares[worker]);
          transpose({flipped, ld}, {dys[worker], plan.ld}, maps, columns);
        }
        if (call.grad_bias && task % groups == 0) {
          sum_rows({bias_sum, 0}, {flipped, ld}, columns, maps);
          for (int64_t h = 0; h < maps; ++h) bias_total[h] += bias_sum[h] * plan.layout.depth;
        }
        if (!call.grad_weight || mine.size() == 0) return;

        const T* u = plan.load_inputs(hiddens[worker], x, mine, batch);
        for (int64_t k = mine.begin; k < mine.end;) {
          const Range rows = pairs.slab(k, mine.end, slab), terms = pairs.terms(rows);
          plan.for_strips(batch, [&](int64_t n, int64_t some) {
            form_products(pairs, rows, plan.layout, u + n, x + n, z + n, plan.ld, some);
          });
          gemm<T>(terms.size(), wide, columns, {z, plan.ld}, flipped, ld, partial + terms.begin * wide, wide,
                  {.add = step.add, .ahead = &ahead});
          k = rows.end;
        }
      });
      for (int64_t h = 0; task % groups == 0 && h < wide; ++h)
        partial[bias_at + h] = call.grad_bias ? bias_total[h] : 0;
    }
  });

  const T* total = partials.total();
  if (call.grad_bias) copy({call.grad_bias, 0, call.dtype}, {total + bias_at, 0}, 1, maps);
  if (call.grad_weight) store_grad_weight(call, plan, total, wide, runtime);
}

Route route_of(const CinLayerBackward& call) {
  const int64_t lines = call.batch * call.dim, columns = call.pools_first() ? call.batch : lines;
  const bool short_sum = call.out_maps <= kLeastChunkMaps * kSumBlock;  // dz is a running sum over the chunks
  return columns <= kMostFewColumns && lines <= kMostFewLines && short_sum ? Route::cin_backward_few
                                                                           : Route::cin_backward_blocks;
}

template <class T>
void backward(const CinLayerBackward& call, Runtime& runtime) {
  if (take(route_of(call)) == Route::cin_backward_few) return backward_few<T>(call, runtime);
  if (call.grad_hidden || call.grad_x) backward_inputs<T>(call, runtime);
  if (call.grad_weight || call.grad_bias) backward_parameters<T>(call, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(CinLayerBackward, backward<Real<S>>)
