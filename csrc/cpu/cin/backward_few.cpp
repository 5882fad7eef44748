// The backward of a CIN layer with few columns, as for one sample; plan.h has the scheme.
//
// W and dW are then most of the work, so the lanes lie along T, and each is passed over once, as it is
// stored. Everything else is transposed instead: a "line" is one (sample, d) of hidden or x. Threads take
// slabs of rows k.
#include "cpu/cin/plan.h"
#include "cpu/common/partials.h"

namespace fastctr::cpu::FASTCTR_ISA {
namespace {

using namespace tuning::cin;

// [B,rows,D] as lines, `ld` apart and padded with zeros.
template <class T>
T* to_lines(const CinLayer& layer, Input tensor, int64_t rows, int64_t ld, Runtime& runtime) {
  T* lines = runtime.scratch<T>(layer.batch * layer.dim * ld);
  zero(lines + rows, ld, layer.batch * layer.dim, ld - rows);
  for (int64_t b = 0; b < layer.batch; ++b) {
    transpose({lines + b * layer.dim * ld, ld}, samples(tensor, layer.dtype).at(b).rows_of(layer.dim), rows,
              layer.dim);
  }
  return lines;
}

template <class T>
void from_lines(const CinLayer& layer, Output tensor, T* lines, int64_t rows, int64_t ld, bool add,
                Runtime& runtime) {
  if (add) add_to(lines, to_lines<T>(layer, tensor, rows, ld, runtime), layer.batch * layer.dim * ld);
  for (int64_t b = 0; b < layer.batch; ++b) {
    transpose(samples(tensor, layer.dtype).at(b).rows_of(layer.dim), {lines + b * layer.dim * ld, ld},
              layer.dim, rows);
  }
}

// dy^T, [N,H]: the two incoming gradients added, and masked by the ReLU.
template <class T>
const T* transposed_dy(const CinLayerBackward& call, int64_t span, int64_t ld, Runtime& runtime) {
  const int64_t maps = call.out_maps, size = call.batch * span * ld;
  T* dy = call.grad_maps ? to_lines<T>(call, call.grad_maps, maps, ld, runtime) : runtime.scratch<T>(size);
  if (!call.grad_maps) std::fill_n(dy, size, T{});
  if (call.grad_pooled) {
    T* pooled = runtime.scratch<T>(ld);
    std::fill(pooled + maps, pooled + ld, T{});
    for (int64_t b = 0; b < call.batch; ++b) {
      copy({pooled, 0}, samples(call.grad_pooled, call.dtype).at(b), 1, maps);
      for (int64_t n = b * span; n < (b + 1) * span; ++n) add_to(dy + n * ld, pooled, maps);
    }
  }
  if (call.relu) {
    for_vectors<T>(1, size, 0, [dy, y = to_lines<T>(call, call.maps, maps, ld, runtime)](int64_t at) {
      store(dy + at, load(y + at) <= 0 ? Vec<T>{} : load(dy + at));
    });
  }
  return dy;
}

// The rows k of a slab. It has whole vectors, so that it can be read and written where it is. With enough
// work for threads, the slabs are of one size and an even number.
int64_t slab_rows_of(const CinLayerBackward& call, int64_t columns, int64_t lanes) {
  const int64_t terms = std::max(kFewSlabElements / columns, kSumBlock);
  const int64_t most = std::clamp<int64_t>(terms / call.fields, 1, kSumBlock);
  const bool shared = columns * call.out_maps * call.in_maps * call.fields >= 4 * kThreadWork;
  const int64_t slabs = round_up(ceil_div(call.in_maps, most), shared ? 2 : 1);
  return round_up(ceil_div(call.in_maps, slabs), lanes / std::gcd(call.fields, lanes));
}

int64_t span_of(const CinLayerBackward& call) { return call.pools_first() ? 1 : call.dim; }

}  // namespace

template <class T>
void backward_few(const CinLayerBackward& call, Runtime& runtime) {
  constexpr int N = kLanes<T>;
  const int64_t fields = call.fields, maps = call.out_maps, lines = call.batch * call.dim;
  const int64_t columns = call.batch * span_of(call), depth = lines / columns;
  const int64_t ldx = round_up(fields, N), ldu = round_up(call.in_maps, N), ldy = padded_ld<T>(maps);
  const bool inputs = call.grad_hidden || call.grad_x;

  const T* dy = transposed_dy<T>(call, span_of(call), ldy, runtime);
  if (call.grad_bias) {
    T* sums = runtime.scratch<T>(maps);
    sum_rows({sums, 0}, {dy, ldy}, columns, maps);
    for (int64_t h = 0; h < maps; ++h) sums[h] *= depth;
    copy({call.grad_bias, 0, call.dtype}, {sums, 0}, 1, maps);
  }
  if (!inputs && !call.grad_weight) return;

  const T* x = to_lines<T>(call, call.x, fields, ldx, runtime);
  const T* u = call.hidden ? to_lines<T>(call, call.hidden, call.in_maps, ldu, runtime) : x;
  T* du = runtime.scratch<T>(lines * ldu);
  zero(du + call.in_maps, ldu, lines, ldu - call.in_maps);

  const int64_t slab_rows = slab_rows_of(call, columns, N);
  const int64_t most_rows = std::min(slab_rows, call.in_maps), slabs = ceil_div(call.in_maps, slab_rows);
  const int64_t ld = padded_ld<T>(most_rows * fields + N);
  const int64_t chunk = std::min<int64_t>(round_up(2 * columns, kLeastChunkMaps), kMostChunkMaps);
  const Partials<T> dxs(runtime, inputs ? lines * ldx : 0, slabs, Budget::whole_parts,
                        ceil_div(slabs, kFewParts));
  const Workers workers(runtime, dxs.parts(), 2 * (columns + 2) * maps * call.in_maps * fields);
  const auto zs = workers.scratch<T>(columns * ld), dzs = workers.scratch<T>(columns * ld);
  const auto blocks = workers.scratch<T>(std::min(chunk, maps) * ld);
  const auto squares = workers.scratch<T>(most_rows * ldx);

  workers.deal([&](int64_t part, int64_t worker) {
    T *z = zs[worker], *dz = dzs[worker], *block = blocks[worker], *square = squares[worker];
    for (int64_t first = dxs.blocks(part).begin, slab = first; slab < dxs.blocks(part).end; ++slab) {
      const Range rows = block_of(call.in_maps, slab_rows, slab);
      const int64_t terms = rows.size() * fields, wide = round_up(terms, N);
      const bool in_place = call.dtype == kDType<T> && terms == wide && columns <= kMostColumnsInPlace;
      const auto slab_of = [&](auto* weight, int64_t h) {
        return MatrixOf(weight, call.in_maps * fields, call.dtype).at(h, rows.begin * fields);
      };

      if (call.grad_weight) {
        zero(z + wide - N, ld, columns, N);
        for (int64_t n = 0; n < columns; ++n) {
          gemm(rows.size(), ldx, depth, transposed(u + n * depth * ldu + rows.begin, ldu),
               x + n * depth * ldx, ldx, square, ldx);
          copy({z + n * ld, fields}, {square, ldx}, rows.size(), fields);
        }
        for (int64_t h = 0; h < maps; h += chunk) {
          const int64_t count = std::min(chunk, maps - h);
          const Target stored = slab_of(call.grad_weight, h), dw = in_place ? stored : Target{block, ld};
          gemm(count, wide, columns, transposed(dy + h, ldy), z, ld, static_cast<T*>(dw.data), dw.ld);
          if (!in_place) copy(stored, dw, count, terms);
        }
      }
      if (!inputs) continue;

      if (!in_place) zero(block + wide - N, ld, std::min(chunk, maps), N);
      for (int64_t h = 0; h < maps; h += chunk) {
        const int64_t count = std::min(chunk, maps - h);
        const Source stored = slab_of(call.weight, h), w = in_place ? stored : Source{block, ld};
        if (!in_place) copy({block, ld}, stored, count, terms);
        gemm<T>(columns, wide, count, {dy + h, ldy}, static_cast<const T*>(w.data), w.ld, dz, ld,
                {.add = h > 0});
      }
      zero(dz + terms, ld, columns, N);
      for (int64_t n = 0; n < columns; ++n) {
        const int64_t at = n * depth * ldu + rows.begin;
        dots(depth, rows.size(), fields, x + n * depth * ldx, ldx, dz + n * ld, fields, du + at, ldu);
        // A row's last vector runs on into the next row of dz, and only fills the padding of dx.
        gemm<T>(depth, ldx, rows.size(), {u + at, ldu}, dz + n * ld, fields, dxs[part] + n * depth * ldx, ldx,
                {.add = slab > first});
      }
    }
  });

  if (call.grad_hidden)
    from_lines(call, call.grad_hidden, du, call.in_maps, ldu, call.add_to_hidden, runtime);
  if (!call.grad_x) return;
  T* dx = dxs.total();
  if (!call.hidden) add_to(dx, du, lines * ldx);
  from_lines(call, call.grad_x, dx, fields, ldx, call.add_to_x, runtime);
}

template decltype(backward_few<float>) backward_few<float>;
template decltype(backward_few<double>) backward_few<double>;

}  // namespace fastctr::cpu::FASTCTR_ISA
