// AFM's attention pooling with samples in the lanes; api/pairwise_attention.h has the formula.
//
// Every number of one sample's computation becomes a vector, so no lane is wasted on a ragged triangle and
// the softmax needs no sum across lanes. Threads take vectors of samples. The products with the weight are
// taken for a group of pairs at a time, a pair to each vector of a tile, and are used up while still in
// registers.
//
// With ds the gradient of a pair's score, and m = ds where a hidden unit is active and 0 elsewhere:
//
//   dv = (projection weight)^T m + scale attention grad
//   U = the sum of m v^T, and c = the sum of m, over pairs and samples
//   grad_weight = projection U,   grad_bias = projection c,   grad_projection = weight . U + bias c
#include <limits>
#include <optional>
#include <vector>

#include "cpu/common/exp.h"
#include "cpu/common/products.h"
#include "cpu/pairwise_attention/routes.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::attention;

template <class T>
struct Plan {
  static constexpr int N = kLanes<T>, kGroup = kTiles<T>.vectors, kRows = kTiles<T>.rows[kGroup];

  struct Pair {
    int64_t i, j;  // where its fields start in x
  };

  DType dtype;
  int64_t batch, fields, dim, width, count;
  int64_t
      padded;  // the pairs in whole groups. The extra ones are of field 0 with itself, and have no weight.
  RowTiles hidden_tiles, dim_tiles;
  const T *weight, *bias, *projection;
  Pair* pairs;

  Plan(const PairwiseAttention& call, Runtime& runtime)
      : dtype(call.dtype),
        batch(call.batch),
        fields(call.fields),
        dim(call.dim),
        width(call.width),
        count(fields * (fields - 1) / 2),
        padded(round_up(count, kGroup)),
        hidden_tiles(width, kRows),
        dim_tiles(dim, kRows),
        weight(real_parameter<T>(runtime, call.weight, dtype, width * dim)),
        bias(real_parameter<T>(runtime, call.bias, dtype, width)),
        projection(real_parameter<T>(runtime, call.projection, dtype, width)),
        pairs(runtime.scratch<Pair>(padded)) {
    Pair* next = pairs;
    for (int64_t i = 0; i < fields; ++i) {
      for (int64_t j = i + 1; j < fields; ++j) *next++ = {i * dim * N, j * dim * N};
    }
    std::fill(next, pairs + padded, Pair{});
  }

  int64_t blocks() const { return ceil_div(batch, N); }
  int64_t work() const { return blocks() * N * count * dim * (width + 4); }

  void read(T* to, Input tensor, Range some, int64_t length) const {
    to_lanes(to, samples(tensor, dtype), some, length);
  }
  void write(Output tensor, const T* from, Range some, int64_t length) const {
    from_lanes(samples(tensor, dtype), from, some, length);
  }

  // v[d,q] = x_i[d] x_j[d], for the group of pairs p + q.
  FASTCTR_INLINE void form(const T* x, int64_t p, T* v, int64_t ld) const {
    const T *left[kGroup], *right[kGroup];
    unroll<kGroup>([&](int q) FASTCTR_LAMBDA {
      left[q] = x + pairs[p + q].i;
      right[q] = x + pairs[p + q].j;
    });
    for (int64_t at = 0, end = dim * N; at < end; at += N, v += ld)
      unroll<kGroup>([&](int q)
                         FASTCTR_LAMBDA { store(v + q * N, load(left[q] + at) * load(right[q] + at)); });
  }

  // fn(a, hidden) for each row of weight v + bias, which has a vector for each pair of the group.
  template <class Fn>
  FASTCTR_INLINE void for_hidden(const T* v, int64_t ld, const Fn& fn) const {
    hidden_tiles.for_each([&](int64_t first, int64_t height) FASTCTR_LAMBDA {
      with_count<kRows>(height, [&]<int Rows>() FASTCTR_LAMBDA {
        Tile<Rows, kGroup, T> tile;
        tile.each([&](int i, int, Vec<T>& sum) FASTCTR_LAMBDA { sum = splat<N>(bias[first + i]); });
        tile.multiply(dim, {weight + first * dim, dim}, v, ld);
        unroll<Rows>([&](int i) FASTCTR_LAMBDA { fn(first + i, tile.sum[i]); });
      });
    });
  }
};

// The sum of term(at) over `count` vectors, with `at` the offset of each.
template <class T, class Term>
FASTCTR_INLINE Vec<T> sum_of(int64_t count, const Term& term) {
  return sum_in_runs<Vec<T>>(count, [&](int64_t n) FASTCTR_LAMBDA { return term(n * kLanes<T>); });
}

// to[at] = term(at), likewise.
template <class T, class Term>
FASTCTR_INLINE void assign(T* to, int64_t count, const Term& term) {
  for (int64_t at = 0; at < count * kLanes<T>; at += kLanes<T>) store(to + at, term(at));
}

// `a` gets the softmax of the scores. `v` has room for a group's products.
template <class T>
void attend(const Plan<T> plan, const T* x, T* v, T* a) {
  constexpr int N = kLanes<T>, kGroup = Plan<T>::kGroup;
  for (int64_t p = 0; p < plan.count; p += kGroup) {
    plan.form(x, p, v, kGroup * N);
    T* scores = a + p * N;
    Vec<T> sum[kGroup] = {};
    plan.for_hidden(v, kGroup * N, [&](int64_t row, const auto& hidden) FASTCTR_LAMBDA {
      unroll<kGroup>([&](int q) FASTCTR_LAMBDA { sum[q] += plan.projection[row] * relu(hidden[q]); });
    });
    unroll<kGroup>([&](int q) FASTCTR_LAMBDA { store(scores + q * N, sum[q]); });
  }
  Vec<T> peak = splat<N>(std::numeric_limits<T>::lowest());
  for (int64_t p = 0; p < plan.count; ++p) peak = load(a + p * N) > peak ? load(a + p * N) : peak;
  assign(a, plan.count, [=](int64_t at) FASTCTR_LAMBDA { return exp_of_nonpositive(load(a + at) - peak); });
  const Vec<T> total = sum_of<T>(plan.count, [=](int64_t at) FASTCTR_LAMBDA { return load(a + at); });
  assign(a, plan.count, [=](int64_t at) FASTCTR_LAMBDA { return load(a + at) / total; });
}

// out = the sum over i of x_i times the sum over j > i of a_ij x_j.
template <class T>
void pool(const Plan<T> plan, const T* x, const T* a, T* out) {
  constexpr int N = kLanes<T>;
  plan.dim_tiles.for_each([&](int64_t d, int64_t height) {
    with_count<Plan<T>::kRows>(height, [&]<int Rows>() {
      const int64_t field = plan.dim * N;
      const T *weight = a, *end = x + plan.fields * field + d * N;
      Vec<T> total[Rows] = {};
      for (const T* x_i = x + d * N; x_i + field < end; x_i += field) {
        Vec<T> sum[Rows] = {};
        for (const T* x_j = x_i + field; x_j < end; x_j += field, weight += N)
          unroll<Rows>([&](int r) FASTCTR_LAMBDA { sum[r] += load(weight) * load(x_j + r * N); });
        unroll<Rows>([&](int r) FASTCTR_LAMBDA { total[r] += sum[r] * load(x_i + r * N); });
      }
      unroll<Rows>([&](int r) FASTCTR_LAMBDA { store(out + (d + r) * N, total[r]); });
    });
  });
}

// One worker's backward, a vector of samples at a time.
template <class T>
class Backward {
 public:
  static constexpr int N = kLanes<T>, kGroup = Plan<T>::kGroup;

  // U, c, and room for a third array.
  static int64_t sums_size(const Plan<T>& plan) {
    return round_up(plan.width * (plan.dim + 2), std::max(N, 4));
  }
  static int64_t slab_ld() { return padded_ld<T>(kAcrossSlab * N); }

  template <class Fn>
  static void for_arrays(const Plan<T>& plan, const Fn& fn) {
    using Self = Backward;
    for (auto fields : {&Self::x_, &Self::dx_}) fn(fields, plan.fields * plan.dim * N);
    for (auto row : {&Self::attention_, &Self::scaled_, &Self::ds_, &Self::spare_}) fn(row, plan.padded * N);
    for (auto vector : {&Self::grad_, &Self::weighted_}) fn(vector, plan.dim * N);
    fn(&Self::v_, plan.dim * slab_ld());
    fn(&Self::m_, plan.width * slab_ld());
    fn(&Self::lane_sums_, round_up(plan.width * (plan.dim + 1), 4) * N);
  }

  // `back` is projection weight, [A,D].
  Backward(const PairwiseAttentionBackward& call, const Plan<T>& plan, const T* back, T* scratch)
      : call_(call), plan_(plan), back_(back) {
    carve(*this, plan, scratch);
  }

  // Adds U and c to `sums`.
  void run(Range batch, T* sums) {
    const Plan<T>& plan = plan_;
    const int64_t size = plan.fields * plan.dim, ld = slab_ld();
    const bool parameters = call_.grad_weight || call_.grad_bias || call_.grad_projection;
    plan.read(x_, call_.x, batch, size);
    plan.read(grad_, call_.grad, batch, plan.dim);
    through_softmax(batch);
    if (!call_.grad_x && !parameters) return;

    std::fill_n(dx_, size * N, T{});
    std::fill_n(lane_sums_ + plan.width * plan.dim * N, plan.width * N, T{});
    for (int64_t first = 0; first < plan.count; first += kAcrossSlab) {
      const int64_t slab = std::min(kAcrossSlab, plan.count - first);
      for (int64_t place = 0; place < slab; place += kGroup) {
        through_relu(first + place, v_ + place * N, m_ + place * N);
        if (call_.grad_x) through_products(first + place, m_ + place * N);
      }
      if (!call_.grad_weight && !call_.grad_projection) continue;
      form_products({plan.width, plan.dim, Pairs::full}, {0, plan.width}, {slab, ld, N}, m_, v_, lane_sums_,
                    N, N, first > 0);
    }
    if (call_.grad_x) plan.write(call_.grad_x, dx_, batch, size);
    for (int64_t n = 0; parameters && n < plan.width * (plan.dim + 1); n += 4) {
      const T* lanes = lane_sums_ + n * N;
      store(sums + n, load<4>(sums + n) +
                          sum_lanes(load(lanes), load(lanes + N), load(lanes + 2 * N), load(lanes + 3 * N)));
    }
  }

 private:
  // Sets ds, the gradient of the scores, and scaled = scale * attention. Writes the gradient of scale.
  void through_softmax(Range batch) {
    const Plan<T> plan = plan_;
    const int64_t all = plan.count, dim = plan.dim;
    T *a = attention_, *ds = ds_, *scaled = scaled_, *spare = spare_;
    for (int64_t i = 0, p = 0; i + 1 < plan.fields; ++i) {  // first ds = grad . v
      const T* x_i = x_ + i * dim * N;
      const int64_t later = plan.fields - 1 - i;
      assign(weighted_, dim, [=, g = grad_](int64_t at) { return load(g + at) * load(x_i + at); });
      dot_with_fields(weighted_, x_i + dim * N, later, ds + p * N);
      p += later;
    }
    plan.read(a, call_.attention, batch, all);
    if (call_.grad_scale) {
      assign(spare, all, [=](int64_t at) { return load(a + at) * load(ds + at); });
      plan.write(call_.grad_scale, spare, batch, all);
    }
    if (call_.scale) {
      plan.read(scaled, call_.scale, batch, all);
      assign(ds, all, [=](int64_t at) { return load(ds + at) * load(scaled + at); });
      assign(scaled, all, [=](int64_t at) { return load(a + at) * load(scaled + at); });
    }
    if (call_.grad_attention) {
      plan.read(spare, call_.grad_attention, batch, all);
      add_to(ds, spare, all * N);
    }
    const Vec<T> mean = sum_of<T>(all, [=](int64_t at) { return load(a + at) * load(ds + at); });
    assign(ds, all, [=](int64_t at) { return load(a + at) * (load(ds + at) - mean); });
    const Vec<T> excess = sum_of<T>(all, [=](int64_t at) { return load(ds + at); });  // see routes.h
    assign(ds, all, [=](int64_t at) { return load(ds + at) - load(a + at) * excess; });
  }

  // out[j] = u . x[j], for `count` fields, four at a time.
  void dot_with_fields(const T* u, const T* x, int64_t count, T* out) const {
    const int64_t field = plan_.dim * N;
    for (int64_t j = 0; j < count; j += 4) {
      with_count<4>(count - j, [&]<int Count>() {
        Vec<T> sum[Count] = {};
        for (int64_t at = 0; at < field; at += N)
          unroll<Count>([&](int q)
                            FASTCTR_LAMBDA { sum[q] += load(u + at) * load(x + (j + q) * field + at); });
        unroll<Count>([&](int q) FASTCTR_LAMBDA { store(out + (j + q) * N, sum[q]); });
      });
    }
  }

  // Forms v and m for the group of pairs from p, and adds to c.
  [[gnu::noinline]] void through_relu(int64_t p, T* v, T* m) {
    const Plan<T>& plan = plan_;
    const int64_t ld = slab_ld();
    const T* ds = ds_ + p * N;
    T* c = lane_sums_ + plan.width * plan.dim * N;
    plan.form(x_, p, v, ld);
    plan.for_hidden(v, ld, [=](int64_t a, const auto& hidden) FASTCTR_LAMBDA {
      Vec<T> sum;
      unroll<kGroup>([&](int q) FASTCTR_LAMBDA {
        const Vec<T> incoming = load(ds + q * N), active = hidden[q] <= 0 ? Vec<T>{} : incoming;
        store(m + a * ld + q * N, active);
        sum = q == 0 ? active : sum + active;
      });
      store(c + a * N, load(c + a * N) + sum);
    });
  }

  // From the group's m its dv, and from that the gradients of both fields of each pair.
  [[gnu::noinline]] void through_products(int64_t p, const T* m) {
    const Plan<T>& plan = plan_;
    const T* scaled = (call_.scale ? scaled_ : attention_) + p * N;
    plan.dim_tiles.for_each([&](int64_t d, int64_t height) FASTCTR_LAMBDA {
      with_count<Plan<T>::kRows>(height, [&]<int Rows>() FASTCTR_LAMBDA {
        Tile<Rows, kGroup, T> dv;
        dv.each([&](int r, int q, Vec<T>& sum)
                    FASTCTR_LAMBDA { sum = load(scaled + q * N) * load(grad_ + (d + r) * N); });
        dv.multiply(plan.width, transposed(back_ + d, plan.dim), m, slab_ld());
        const T* x = x_ + d * N;
        T* dx = dx_ + d * N;
        unroll<kGroup>([&](int q) FASTCTR_LAMBDA {
          const auto add = [&](T* to, const T* other) FASTCTR_LAMBDA {
            unroll<Rows>([&](int r) FASTCTR_LAMBDA {
              store(to + r * N, load(to + r * N) + dv.sum[r][q] * load(other + r * N));
            });
          };
          const auto pair = plan.pairs[p + q];
          add(dx + pair.i, x + pair.j);
          add(dx + pair.j, x + pair.i);
        });
      });
    });
  }

  const PairwiseAttentionBackward& call_;
  const Plan<T>& plan_;
  const T* back_;
  T *x_, *dx_;                             // [F,D]
  T *attention_, *scaled_, *ds_, *spare_;  // over the pairs, with zeros for the extra ones
  T *grad_, *weighted_;                    // [D]: grad, and grad x_i
  T *v_, *m_;                              // [D,slab] and [A,slab]
  T* lane_sums_;                           // U and c, before their lanes are added up
};

// Turns U and c, in place, into the gradients of the weight, the bias and the projection.
template <class T>
void finish_sums(const Plan<T>& plan, T* sums) {
  T *c = sums + plan.width * plan.dim, *grad_projection = c + plan.width;
  for (int64_t a = 0; a < plan.width; ++a) {
    T* u = sums + a * plan.dim;
    grad_projection[a] = dot(plan.dim, plan.weight + a * plan.dim, u) + plan.bias[a] * c[a];
    for (int64_t d = 0; d < plan.dim; ++d) u[d] *= plan.projection[a];
    c[a] *= plan.projection[a];
  }
}

}  // namespace

template <class T>
void forward_across(const PairwiseAttentionForward& call, Runtime& runtime) {
  constexpr int N = kLanes<T>;
  const Plan<T> plan(call, runtime);
  const int64_t size = plan.fields * plan.dim;
  const Workers workers(runtime, plan.blocks(), plan.work());
  const auto xs = workers.scratch<T>(size * N), vs = workers.scratch<T>(plan.dim * Plan<T>::kGroup * N);
  const auto attentions = workers.scratch<T>(plan.padded * N);
  const auto scales = workers.scratch<T>(call.scale ? plan.count * N : 0);
  workers.deal([&](int64_t block, int64_t worker) {
    const Range batch = block_of(call.batch, N, block);
    T *x = xs[worker], *v = vs[worker], *a = attentions[worker], *scale = scales[worker];
    plan.read(x, call.x, batch, size);
    attend(plan, x, v, a);
    plan.write(call.attention, a, batch, plan.count);
    if (call.scale) {
      plan.read(scale, call.scale, batch, plan.count);
      assign(a, plan.count, [=](int64_t at) { return load(a + at) * load(scale + at); });
    }
    pool(plan, x, a, v);
    plan.write(call.out, v, batch, plan.dim);
  });
}

template <class T>
void backward_across(const PairwiseAttentionBackward& call, Runtime& runtime) {
  const Plan<T> plan(call, runtime);
  T* back = runtime.scratch<T>(plan.width * plan.dim);
  for (int64_t a = 0; a < plan.width; ++a) {
    for (int64_t at = a * plan.dim; at < (a + 1) * plan.dim; ++at)
      back[at] = plan.projection[a] * plan.weight[at];
  }
  const int64_t size = Backward<T>::sums_size(plan);
  const Partials<T> partials(runtime, size, plan.blocks(), Budget::whole_parts);
  const Workers workers(runtime, partials.parts(), 3 * plan.work());
  const auto scratch = workers.scratch<T>(carved_size<T, Backward<T>>(plan));
  std::vector<std::optional<Backward<T>>> states(workers.count());
  workers.deal([&](int64_t part, int64_t worker) {
    if (!states[worker]) states[worker].emplace(call, plan, back, scratch[worker]);
    std::fill_n(partials[part], size, T{});
    for (int64_t block = partials.blocks(part).begin; block < partials.blocks(part).end; ++block)
      states[worker]->run(block_of(call.batch, kLanes<T>, block), partials[part]);
  });
  T* total = partials.total();
  finish_sums(plan, total);
  store_parameter_gradients(call, total);
}

template decltype(forward_across<float>) forward_across<float>;
template decltype(forward_across<double>) forward_across<double>;
template decltype(backward_across<float>) backward_across<float>;
template decltype(backward_across<double>) backward_across<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
