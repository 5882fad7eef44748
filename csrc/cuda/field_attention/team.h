// One head of one sample on FMA, for any size and dtype.
//
// A team of threads copies the head's matrices to a workspace, filled up with zeros to multiples of four.
// Each thread then takes 4 x 4 sums of a product at a time. The scores exist for a strip of queries at a
// time.
#pragma once

#include "cuda/common/samples.h"
#include "cuda/common/workspace.h"
#include "cuda/field_attention/registers.h"

namespace fastctr::gpu::self_attention {

inline constexpr int kQuad = 4, kTeamsThreads = 128, kStrip = 64;

// A call, and how its blocks are laid out. `InShared` promises that the workspace is in shared memory, and
// that 32 bits can index a sample.
template <class RealType, bool InShared, int Matrices>
struct Teams {
  using Real = RealType;
  using Index = std::conditional_t<InShared, int, int64_t>;
  static constexpr bool kInShared = InShared, kBackward = Matrices > kGrad;
  static constexpr int kMatrices = Matrices;

  FieldAttention call;
  Input grad;
  Output result;
  bool wide;  // whether every row of every head is aligned to four elements
  int64_t fields = round_up(call.fields, kQuad), dim = round_up(call.dim, kQuad);
  int64_t strip = at_most(kStrip, fields);
  // An odd number of quads, so that adjacent lines are in different banks.
  int64_t pitch = dim | kQuad, score_pitch = fields | kQuad;
  // A head has its matrices, then one or two strips of scores, then the sums that the backward carries from
  // strip to strip.
  int64_t scores_at = Matrices * fields * pitch;
  int64_t carried_at = scores_at + (kBackward ? 2 : 1) * strip * score_pitch;
  int64_t head_size = carried_at + (kBackward && fields > strip ? 2 * fields * pitch : 0);
  int team_bits = 3;  // a team has 2^team_bits threads
  Workspace workspace;

  // Gives a team a thread for each 4 x 4 of the smallest product. It gets more if the block's heads would
  // leave a multiprocessor too few blocks to hide their waits.
  void choose_team() {
    constexpr int kWantedBlocks = 4;
    const int64_t tiles = strip / kQuad * std::min(fields, dim) / kQuad;
    const int64_t head_bytes = head_size * static_cast<int64_t>(sizeof(Real));
    const int64_t room = shared_limit() / kWantedBlocks;
    while (heads_a_block() > 1 && (1 << team_bits < tiles || heads_a_block() * head_bytes > room))
      ++team_bits;
    workspace.reserve<Real>(heads_a_block() * head_size);
  }

  FASTCTR_HOST_DEVICE int heads_a_block() const { return kTeamsThreads >> team_bits; }
  FASTCTR_HOST_DEVICE int64_t all_heads() const { return call.batch * call.heads; }
};

// The sums of `add(sums, k)` for every fourth k below `count`. They are taken in blocks, to keep their
// digits.
template <class Real, int N, class Index, class Add>
FASTCTR_DEVICE Vec<Real, N> sum_in_blocks(Index count, Add add) {
  constexpr int kBlock = 128;
  Vec<Real, N> total{};
#pragma unroll 1
  for (Index first = 0; first < count; first += kBlock) {
    Vec<Real, N> sums{};
    const Index end = min(count, first + kBlock);
#pragma unroll 1
    for (Index k = first; k < end; k += kQuad) add(sums, k);
#pragma unroll
    for (int e = 0; e < N; ++e) total[e] += sums[e];
  }
  return total;
}

// One factor of a product, with `size` rows. A thread's four are adjacent if the depth is the outer axis, and
// otherwise spread out, so that adjacent threads read different banks.
template <class Real, class Index, Depth Order>
struct Factor {
  const Real* data;
  Index pitch, size;

  FASTCTR_DEVICE Index row(Index tile, int e) const {
    return Order == Depth::inner ? tile + e * (size / kQuad) : tile * kQuad + e;
  }

  // values[e][d] is at `row(tile, e)` and the depth k + d.
  FASTCTR_DEVICE void read(Real (&values)[kQuad][kQuad], Index tile, Index k) const {
    constexpr bool kInner = Order == Depth::inner;
#pragma unroll
    for (int line = 0; line < kQuad; ++line) {
      const auto run =
          load<kQuad>(data + (kInner ? row(tile, line) * pitch + k : (k + line) * pitch + row(tile, 0)));
#pragma unroll
      for (int e = 0; e < kQuad; ++e) values[kInner ? line : e][kInner ? e : line] = run[e];
    }
  }
};

template <class Layout>
class HeadTeam {
 public:
  using Real = typename Layout::Real;
  using Index = typename Layout::Index;
  using Quad = Vec<Real, kQuad>;
  using Tile = Vec<Real, kQuad * kQuad>;  // row by row
  template <Depth Order>
  using Side = Factor<Real, Index, Order>;

  // The block's heads start at `first`. A team past the last head does nothing.
  FASTCTR_DEVICE HeadTeam(const Layout& layout, int64_t first)
      : fields(layout.fields),
        dim(layout.dim),
        pitch(layout.pitch),
        score_pitch(layout.score_pitch),
        layout_(layout),
        width_(layout.call.heads * layout.call.dim) {
    const int own = threadIdx.x >> layout.team_bits;
    const int64_t head = first + own;
    active_ = head < layout.all_heads();
    const int64_t b = head / layout.call.heads, left = (head - b * layout.call.heads) * layout.call.dim;
    qkv_at_ = b * layout.call.qkv.stride + left;
    grad_at_ = b * layout.grad.stride + left;
    result_at_ = b * layout.result.stride + left;
    arrays_ = layout.workspace.template array<Real, Layout::kInShared>(0) +
              own * static_cast<Index>(layout.head_size);
  }

  const Index fields, dim, pitch, score_pitch;  // all multiples of four

  FASTCTR_DEVICE Real* line(int matrix, Index field) const {
    return arrays_ + (matrix * fields + field) * pitch;
  }
  FASTCTR_DEVICE Real* scores(int which) const {
    return arrays_ + static_cast<Index>(layout_.scores_at + which * layout_.strip * layout_.score_pitch);
  }
  FASTCTR_DEVICE Real* carried(Matrix matrix) const {
    return arrays_ + static_cast<Index>(layout_.carried_at) + (matrix - kKeys) * fields * pitch;
  }

  // Shares out the indices below `count`.
  template <class Visit>
  FASTCTR_DEVICE void each(Index count, Visit visit) const {
    const int threads = 1 << layout_.team_bits;
#pragma unroll 1
    for (Index n = active_ ? threadIdx.x & (threads - 1) : count; n < count; n += threads) visit(n);
  }

  // Shares out the cells of a grid.
  template <class Visit>
  FASTCTR_DEVICE void each(Index rows, Index columns, Visit visit) const {
    using Unsigned = std::make_unsigned_t<Index>;
    each(rows * columns, [&](Index n) {
      const Index row = static_cast<Unsigned>(n) / static_cast<Unsigned>(columns);
      visit(row, n - row * columns);
    });
  }

  // Copies the head's matrices to the workspace. A barrier must follow.
  FASTCTR_DEVICE void stage() const {
    const FieldAttention& call = layout_.call;
    with_storage<Real>(call.dtype, [&]<class T>(Tag<T>) {
      each(fields, dim / kQuad, [&](Index field, Index quad) {
        const Index d = quad * kQuad;
        const auto source = [&](int m) {
          return m == kGrad ? static_cast<const T*>(layout_.grad.data) + grad_at_ + place(field, 1, 0, d)
                            : static_cast<const T*>(call.qkv.data) + qkv_at_ + place(field, 3, m, d);
        };
        if constexpr (Layout::kInShared && std::is_same_v<T, float>) {
          if (layout_.wide) {
#pragma unroll
            for (int m = 0; m < Layout::kMatrices; ++m)
              fetch_or_clear<kQuad>(line(m, field) + d, source(m), is_field(field));
            return;
          }
        }
        Fetched<T> values[Layout::kMatrices][kQuad];
#pragma unroll
        for (int n = 0; n < Layout::kMatrices * kQuad; ++n) {
          const int m = n / kQuad, e = n % kQuad;
          if (is_field(field) && is_column(d + e)) values[m][e].fetch(source(m) + e);
        }
#pragma unroll
        for (int m = 0; m < Layout::kMatrices; ++m)
          store(line(m, field) + d, Quad{values[m][0][0], values[m][1][0], values[m][2][0], values[m][3][0]});
      });
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // Calls `sink(down, across, tile)` with the product a b^T at the rows `a.row(down, r)` and the columns
  // `b.row(across, e)`.
  template <Depth OrderA, Depth OrderB, class Sink>
  FASTCTR_DEVICE void multiply(Side<OrderA> a, Side<OrderB> b, Index depth, Sink sink) const {
    each(a.size / kQuad, b.size / kQuad, [&](Index down, Index across) {
      const auto add = [&](Tile& sums, Index k) {
        Real left[kQuad][kQuad], right[kQuad][kQuad];
        a.read(left, down, k);
        b.read(right, across, k);
#pragma unroll
        for (int d = 0; d < kQuad; ++d) {
#pragma unroll
          for (int e = 0; e < kQuad * kQuad; ++e) sums[e] += left[e / kQuad][d] * right[e % kQuad][d];
        }
      };
      sink(down, across, sum_in_blocks<Real, kQuad * kQuad>(depth, add));
    });
  }

  // scores = factor a b^T, for `rows` of a from `top` on
  FASTCTR_DEVICE void score(Real* scores, Matrix a, Matrix b, Index top, Index rows, Real factor) const {
    const Side<Depth::inner> own{line(a, top), pitch, rows}, all{line(b, 0), pitch, fields};
    multiply(own, all, dim, [&](Index down, Index across, const Tile& tile) {
#pragma unroll
      for (int e = 0; e < kQuad * kQuad; ++e)
        scores[own.row(down, e / kQuad) * score_pitch + all.row(across, e % kQuad)] = factor * tile[e];
    });
  }

  static FASTCTR_DEVICE Quad row_of(const Tile& tile, int r) {
    return {tile[r * kQuad], tile[r * kQuad + 1], tile[r * kQuad + 2], tile[r * kQuad + 3]};
  }

  // Writes as much of a tile as lies inside a result. Its corner is (field, d), and its rows are `step`
  // apart.
  FASTCTR_DEVICE void write(int index, Index field, Index step, Index d, const Tile& tile) const {
    constexpr int kResults = Layout::kBackward ? 3 : 1;
    with_storage<Real>(layout_.call.dtype, [&]<class T>(Tag<T>) {
      const auto target = [&](int r) {
        return static_cast<T*>(layout_.result.data) + result_at_ +
               place(field + r * step, kResults, index, d);
      };
      if constexpr (std::is_same_v<T, float>) {
        if (layout_.wide) {
#pragma unroll
          for (int r = 0; r < kQuad; ++r) {
            if (is_field(field + r * step)) store_global(target(r), row_of(tile, r));
          }
          return;
        }
      }
#pragma unroll
      for (int n = 0; n < kQuad * kQuad; ++n) {
        const int r = n / kQuad, e = n % kQuad;
        if (is_field(field + r * step) && is_column(d + e)) target(r)[e] = narrow<T>(tile[n]);
      }
    });
  }

 private:
  FASTCTR_DEVICE bool is_field(Index field) const { return field < static_cast<Index>(layout_.call.fields); }
  FASTCTR_DEVICE bool is_column(Index d) const { return d < static_cast<Index>(layout_.call.dim); }

  // From the head's first element, in a sample of [F,matrices,H,D].
  FASTCTR_DEVICE Index place(Index field, int matrices, int matrix, Index d) const {
    return (field * matrices + matrix) * width_ + d;
  }

  const Layout& layout_;
  const Index width_;  // H D
  Real* arrays_;
  int64_t qkv_at_, grad_at_, result_at_;  // the head's first element in each tensor
  bool active_;
};

}  // namespace fastctr::gpu::self_attention
