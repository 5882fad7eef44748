// The forward of a CIN layer; plan.h has the scheme. Threads take blocks of columns, and when there are too
// few of those, groups of maps as well.
#include "cpu/cin/plan.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::cin;

// Turns the sums y of a block, for some of the maps, into the layer's outputs.
template <class T>
class Epilogue {
 public:
  Epilogue(const CinLayerForward& call, const CinPlan<T>& plan, Runtime& runtime, const Workers& workers)
      : call_(call),
        plan_(plan),
        spares_(workers.scratch<T>(call.pooled && plan.span > 1 ? plan.spare_size(call.out_maps) : 0)),
        bias_(real_parameter<T>(runtime, call.bias, call.dtype, call.out_maps)) {}

  void operator()(T* y, Range maps, Range batch, int64_t worker) const {
    for (int64_t h = 0; (bias_ || call_.relu) && h < maps.size(); ++h) {
      const T bias = bias_ ? bias_[maps.begin + h] * plan_.layout.depth : 0;
      for_vectors<T>(1, plan_.columns(batch), 0, [=, row = y + h * plan_.ld, clip = call_.relu](int64_t n) {
        store(row + n, clip ? relu(load(row + n) + bias) : load(row + n) + bias);
      });
    }
    if (call_.maps) plan_.store(call_.maps, y, maps, batch);
    if (call_.pooled) plan_.pool(call_.pooled, y, maps, batch, spares_[worker]);
  }

 private:
  const CinLayerForward& call_;
  const CinPlan<T>& plan_;
  Arrays<T> spares_;
  const T* bias_;
};

template <class T>
void forward_blocks(const CinLayerForward& call, const CinPlan<T>& plan, Runtime& runtime) {
  const Pairs& pairs = plan.pairs;
  const Source stored = plan.weight(runtime);
  const T* weight = real_parameter<T>(runtime, stored.data, stored.dtype, call.out_maps * pairs.count());
  const int64_t slab = plan.layout.depth > 1 ? kDeepSlab : kForwardSlab;
  const int64_t spare_threads = Workers::worthwhile(runtime, plan.work()) / plan.blocks();
  const int64_t groups = std::clamp<int64_t>(spare_threads, 1, ceil_div(call.out_maps, kLeastGroupMaps));
  const Workers workers(runtime, plan.blocks() * groups, plan.work());
  const auto hiddens = workers.scratch<T>(plan.hidden_size()), xs = workers.scratch<T>(plan.x_size());
  const auto ys = workers.scratch<T>(ceil_div(call.out_maps, groups) * plan.ld);
  const auto zs = workers.scratch<T>(std::max(slab, call.fields) * kStrip<T>);
  const Epilogue<T> finish(call, plan, runtime, workers);

  workers.deal_ahead([&](Workers::Hand hand, int64_t worker) {
    for (Lookahead ahead; hand; hand.advance()) {
      const Range batch = plan.batch(hand.task / groups),
                  maps = share(call.out_maps, groups, hand.task % groups);
      plan.expect(ahead, hand.next / groups);
      ahead.add_samples(call.maps, call.dtype, call.out_maps * call.dim, batch);
      T *x = xs[worker], *y = ys[worker], *z = zs[worker];
      const T* hidden = plan.load_inputs(hiddens[worker], x, {0, pairs.rows}, batch);
      for (int64_t k = 0; k < pairs.rows;) {
        const Range rows = pairs.slab(k, pairs.rows, slab), terms = pairs.terms(rows);
        const T* w = weight + maps.begin * pairs.count() + terms.begin;
        plan.for_strips(batch, [&](int64_t n, int64_t columns) {
          form_products(pairs, rows, plan.layout, hidden + n, x + n, z, kStrip<T>, columns);
          gemm<T>(maps.size(), columns, terms.size(), {w, pairs.count()}, z, kStrip<T>, y + n, plan.ld,
                  {.add = k > 0, .ahead = &ahead});
        });
        k = rows.end;
      }
      finish(y, maps, batch, worker);
    }
  });
}

// z^T as [N,T], for all the columns there are.
template <class T>
const T* transposed_products(const CinPlan<T>& plan, Runtime& runtime) {
  const CinLayer& layer = plan.layer;
  const int64_t rows = layer.in_maps, fields = layer.fields, dim = layer.dim, terms = rows * fields;
  T* z = runtime.scratch<T>(layer.batch * plan.span * terms);
  T *u = runtime.scratch<T>(rows * dim), *x = runtime.scratch<T>(fields * dim);
  for (int64_t b = 0; b < layer.batch; ++b) {
    const Source hidden = samples(layer.hidden ? layer.hidden : layer.x, layer.dtype).at(b).rows_of(dim);
    const Source first = samples(layer.x, layer.dtype).at(b).rows_of(dim);
    if (plan.layout.depth > 1) {
      dots(rows, fields, dim, as_real(hidden, rows * dim, u), dim, as_real(first, fields * dim, x), dim,
           z + b * terms, fields);
      continue;
    }
    transpose({u, rows}, hidden, rows, dim);
    transpose({x, fields}, first, fields, dim);
    with_width<kLanes<T>>(fields, [&]<int N>() {
      for (int64_t d = 0; d < dim; ++d) {
        for (int64_t k = 0; k < rows; ++k) {
          T* row = z + (b * dim + d) * terms + k * fields;
          cover<N>(fields, [&](int64_t f) { store(row + f, u[d * rows + k] * load<N>(x + d * fields + f)); });
        }
      }
    });
  }
  return z;
}

// Too few columns to fill a panel, as in serving one request: the lanes lie along T, and W is read once, as
// it is.
template <class T>
void forward_few(const CinLayerForward& call, const CinPlan<T>& plan, Runtime& runtime) {
  constexpr int64_t kMaps = 4;  // a tile of `dots`
  const Range batch{0, call.batch};
  const int64_t columns = plan.columns(batch), terms = plan.pairs.count(),
                tiles = ceil_div(call.out_maps, kMaps);
  const T* z = transposed_products(plan, runtime);
  const Source weight = plan.weight(runtime);
  const Workers workers(runtime, tiles, (columns + 1) * call.out_maps * terms);
  const bool one_row = columns == 1 && terms >= kLanes<T>;
  const auto spares = workers.scratch<T>(one_row ? 0 : spare_for<T>(call.dtype, kMaps * terms));
  T* y = runtime.scratch<T>(call.out_maps * plan.ld);
  const Epilogue<T> finish(call, plan, runtime, workers);

  workers.split([&](Range mine, int64_t worker) {
    const Range maps{mine.begin * kMaps, std::min(mine.end * kMaps, call.out_maps)};
    zero(y + maps.begin * plan.ld, plan.ld, maps.size(), kPanel<T>);
    for (int64_t h = maps.begin; h < maps.end; h += kMaps) {
      const int64_t count = std::min(kMaps, maps.end - h);
      T tile[kPanel<T> * kMaps];
      if (one_row) {
        row_dots(count, terms, z, weight.at(h), tile);
      } else {
        dots(columns, count, terms, z, terms, as_real(weight.at(h), count * terms, spares[worker]), terms,
             tile, kMaps);
      }
      transpose({y + h * plan.ld, plan.ld}, {tile, kMaps}, columns, count);
    }
    finish(y + maps.begin * plan.ld, maps, batch, worker);
  });
}

template <class T>
Route route_of(const CinPlan<T>& plan) {
  return plan.all_columns() < kLeastForwardColumns<T> ? Route::cin_forward_few : Route::cin_forward_blocks;
}

template <class T>
void forward(const CinLayerForward& call, Runtime& runtime) {
  const CinPlan<T> plan(call, pools_first(call), kForwardColumns);
  plan.take_routes();
  if (take(route_of(plan)) == Route::cin_forward_few) return forward_few(call, plan, runtime);
  forward_blocks(call, plan, runtime);
}

}  // namespace
}  // namespace fastctr::cpu::FASTCTR_ISA

FASTCTR_CPU_KERNEL(CinLayerForward, forward<Real<S>>)
