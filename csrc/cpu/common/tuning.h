// Every tile size and threshold of the CPU kernels, with its reason.
//
// The sizes for AVX2 and AVX-512 were chosen by timing, on a core with 48 KB of L1 and 1.25 MB of L2. NEON's
// follow from its 32 registers, and were not timed. None may depend on the threads, since most of them set
// the order of a sum.
//
// docs/glossary.md defines the words used here and in the kernels, such as tile, strip, panel and slab.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/common/isa.h"

namespace fastctr::cpu::FASTCTR_ISA {

template <class T>
struct ByIsa {
  T sse2, neon, avx2, avx512;
};

// The value for the instruction set being compiled. Any other baseline than NEON counts as SSE2.
template <class T = int>
consteval T by_isa(ByIsa<T> values) {
  if (Isa::FASTCTR_ISA == Isa::avx512) return values.avx512;
  if (Isa::FASTCTR_ISA == Isa::avx2) return values.avx2;
#ifdef __aarch64__
  return values.neon;
#else
  return values.sse2;
#endif
}

// ---- Registers

inline constexpr int kVectorBytes = by_isa({.sse2 = 16, .neon = 16, .avx2 = 32, .avx512 = 64});

// The tiles of a matrix product. One of r rows by v vectors takes r v + v + 1 registers, and r + v loads for
// r v multiply-adds. It needs at least 8 sums to hide their latency.
struct TileShapes {
  int vectors;  // of a strip, where the columns leave the choice
  int widest;   // for a last strip, which would otherwise be a single vector
  int rows[5];  // the most, by the number of vectors
};

inline constexpr TileShapes kFloatTiles = by_isa<TileShapes>({
    .sse2 = {2, 2, {0, 6, 6}},            // 16 registers
    .neon = {4, 4, {0, 8, 8, 6, 5}},      // 32, of which each row's factor takes one
    .avx2 = {2, 3, {0, 8, 6, 4}},         // 16
    .avx512 = {4, 4, {0, 12, 12, 8, 6}},  // 32
});

// Each shape is compiled by itself. float64 is for checking gradients, and makes do with few.
template <class T>
inline constexpr TileShapes kTiles = std::is_same_v<T, float> ? kFloatTiles : TileShapes{2, 2, {0, 4, 4}};

// A tile of up to this many sums takes two terms in each turn of its loop, whose upkeep would otherwise show.
inline constexpr int kMostUnrolledSums = by_isa({.sse2 = 12, .neon = 0, .avx2 = 12, .avx512 = 0});

// A tile of one vector loads its factors in pairs from this many terms, which repay sorting out the lanes,
// and pairs of rows from this many rows. It is 0 where loads keep up with the multiply-adds anyway.
inline constexpr int kLeastPairedDepth = by_isa({.sse2 = 0, .neon = 0, .avx2 = 0, .avx512 = 8}),
                     kLeastPairedRows = 6;

// Where both factors are vectors, as in `dots` and `form_products`, a tile is this many rows by four columns,
// whose lanes `dots` adds up together. It takes 5 r + 1 registers.
inline constexpr int kDotRows = by_isa({.sse2 = 3, .neon = 4, .avx2 = 3, .avx512 = 4});

// `unform_products` keeps r rows by c values of the depth twice, as factors and as sums: 2 r c + r + 2
// registers.
struct TileShape {
  int rows, columns;
};

template <class T>
inline constexpr TileShape kUnformTile =
    std::is_same_v<T, float>
        ? by_isa<TileShape>({.sse2 = {2, 2}, .neon = {3, 4}, .avx2 = {2, 3}, .avx512 = {3, 4}})
        : TileShape{1, 2};

// Up to this many terms, a tile is over too soon to hide a call or a fetch of its own.
inline constexpr int64_t kShortDepth = 32;

// An exponential is a long chain of dependent steps, so this many vectors go through it in turn.
inline constexpr int kExponentials = by_isa({.sse2 = 3, .neon = 5, .avx2 = 4, .avx512 = 5});

// ---- Accuracy

// Long sums are taken in blocks of this many terms, which keeps float32 within a few roundings.
inline constexpr int64_t kSumBlock = 256;

// Equal terms all round the same way, and one-hot inputs and the gradient of a mean are full of them. A sum
// that may meet them goes in runs of this many terms, and a Cascade adds up the runs.
inline constexpr int64_t kSumRun = 16;

// ---- Threads and memory

// The multiply-adds that repay the microseconds of waking a thread.
inline constexpr int64_t kThreadWork = 1 << 16;

// An output of this many bytes would not stay in cache, so it is written past it.
inline constexpr int64_t kStreamBytes = 4 << 20;

// The most that is fetched ahead for the next block. More would push this one out of L2.
inline constexpr int64_t kMostAheadBytes = 512 << 10;

// Elements of scratch past which a kernel gives up some speed to use less.
inline constexpr int64_t kLargeScratch = 8 << 20;

// The numbers of one tensor in a block with whole samples in the lanes. With its gradient it takes half of
// L2.
inline constexpr int64_t kDeepBlockElements =
    by_isa({.sse2 = 40'000, .neon = 40'000, .avx2 = 40'000, .avx512 = 80'000});

// The most parts of a sum over the batch, and so the most threads that it keeps busy.
inline constexpr int64_t kMostParts = 64;

// The elements of all the partial sums together, unless accuracy needs more parts. An op whose threads can
// only take whole parts gets more than one that can also cut a part into groups.
enum class Budget : int64_t { grouped = 4 << 20, whole_parts = 16 << 20 };

// ---- The ops

namespace tuning {

namespace graph {

// By samples. A block fills its tiles, and has enough terms for a tile of a weight's gradient.
inline constexpr int64_t kBlockSamples = 24;
// Of a part, if that leaves two. Its sums are as large as the weights, and cost about a block to write and
// add up.
inline constexpr int64_t kLeastBlocks = 3;
// Fewer samples do not repay transposing the weights.
inline constexpr int64_t kLeastToTranspose = 8;

// By fields, from this D and this many numbers in a weight. By samples, three copies of the weights and two
// gradients would then push a block out of L2.
inline constexpr int64_t kLeastLargeDim = 32, kLeastLargeWeight = 1 << 16;
// The block that all threads then share.
inline constexpr int64_t kSharedSamples = 128;

// The middle step takes small samples together, as far as this many of their numbers, which stay in L1.
inline constexpr int64_t kEdgeElements = 4096;

}  // namespace graph

namespace factorized {

// The rows (b,d) of a block and the columns h of a slab, which keep y in L1. The backward has more rows,
// since they are the terms of a tile of theta's gradient.
inline constexpr int64_t kForwardRows = 48, kBackwardRows = 96, kSlabColumns = 64;
// Of a part, whose sums cost about a tenth of a block to write and add up.
inline constexpr int64_t kLeastBlocks = 2;

}  // namespace factorized

namespace cin {

// The columns of a block. W is read once for each, and a gradient of W has them as the terms of its tiles.
inline constexpr int64_t kForwardColumns = 128, kInputColumns = 128, kWeightColumns = kSumBlock;
// The pairs of a slab, which keep a strip of z or dz in or near L1. Half or twice as many do about as well.
inline constexpr int64_t kForwardSlab = kSumBlock, kInputSlab = 160, kWeightSlab = 80;
// With depth, each slab reads all of x from L2, so it needs several rows.
inline constexpr int64_t kDeepSlab = 480;
// The samples that a block with depth keeps, so as not to read W too often.
inline constexpr int64_t kLeastDeepColumns = 64;
// Threads that split the maps each form the same products, which this many maps repay.
inline constexpr int64_t kLeastGroupMaps = 24;
// The pairs of W that one task transposes.
inline constexpr int64_t kTransposedTerms = 64;
// With fewer columns, folding W costs more than it saves.
inline constexpr int64_t kLeastFoldColumns = 64;

// A layer that pools first keeps the lanes along D from this D, and this multiple of F. Its products then
// cost less than turning hidden on its side. W has at most this many pairs, since it is read for each small
// block.
inline constexpr int64_t kLeastLongRow = 16, kLongRowFactor = 2, kMostLongRowTerms = 4096;
// That block, whose hidden stays in L2, and the blocks of a part, if that leaves two.
inline constexpr int64_t kLongRowSamples = 32, kLeastLongRowBlocks = 4;

// With fewer columns than a vector and a half, the forward puts the pairs in the lanes.
template <class T>
inline constexpr int64_t kLeastForwardColumns = 3 * kVectorBytes / sizeof(T) / 2;
// So does the backward, up to this many columns and (sample, d), since it then need not transpose W and dW.
inline constexpr int64_t kMostFewColumns = 128, kMostFewLines = 512;
// It uses W where it is up to this many columns. With more, a copy whose rows share no cache sets repays
// itself.
inline constexpr int64_t kMostColumnsInPlace = 16;
// Its slab of z, unless that makes the rows short, and the maps of W that it takes at a time. Together they
// fit L1.
inline constexpr int64_t kFewSlabElements = 2048, kLeastChunkMaps = 12, kMostChunkMaps = 96;
// Its parts of dx, which have little work to repay them.
inline constexpr int64_t kFewParts = 16;

}  // namespace cin

namespace cross {

// The samples of a block, which stay in L1 between the dot products and the write. The backward has more,
// since they are the terms of a tile of the weights' gradient.
inline constexpr int64_t kForwardSamples = 2 * kDotRows, kBackwardSamples = 24;

}  // namespace cross

namespace inner {

// Samples go in the lanes up to this D. Past it the forward's dot products are long enough to repay adding up
// their lanes, and the backward's rows fill enough of a vector.
inline constexpr int64_t kMostForwardAcrossDim = by_isa({.sse2 = 16, .neon = 16, .avx2 = 47, .avx512 = 47});
inline constexpr int64_t kMostBackwardAcrossDim = by_isa({.sse2 = 3, .neon = 3, .avx2 = 7, .avx512 = 8});
// They do so from half a vector of them.
template <class T>
inline constexpr int64_t kLeastAcrossSamples = kVectorBytes / sizeof(T) / 2;
// With more fields, the products of a vector of samples would leave L2.
inline constexpr int64_t kMostAcrossFields = 128;
// Within samples, the backward takes small ones together, as far as this many numbers of scratch, which stay
// in L1.
inline constexpr int64_t kBlockElements = 6144;

}  // namespace inner

namespace bilinear {

// The samples of a block, as far as kDeepBlockElements allows: a strip, or a few narrow ones.
inline constexpr int64_t kBlockSamples = by_isa({.sse2 = 32, .neon = 32, .avx2 = 32, .avx512 = 64});
// With fewer samples than a vector, half of a panel would be padding, and the lanes lie along D.
template <class T>
inline constexpr int64_t kLeastBlockSamples = kVectorBytes / sizeof(T);
// The numbers of x or W for the pairs that one call of a tile takes, which stay in L1.
inline constexpr int64_t kSlabElements = 8192;
// For W's gradient: the samples and the columns of a slab of grad x, which stays in L2, and the blocks of a
// part.
inline constexpr int64_t kWeightSamples = 128, kWeightColumns = 128, kLeastBlocks = 2;
// With up to this many samples, matrices of at least this D are most of the backward's work.
inline constexpr int64_t kMostFewSamples = 128, kLeastLargeDim = 32;
// The parts of dx on that route, each as large as x.
inline constexpr int64_t kFewParts = 8;

}  // namespace bilinear

namespace attention {

// Samples go in the lanes from two vectors of them, or from one where a sample is too little work for a
// thread.
inline constexpr int64_t kLeastVectors = 2, kFewFields = 12;
// Beyond these, the arrays of a vector of samples would leave L2: those over the pairs, x, and W's gradient.
inline constexpr int64_t kMostFields = 64, kMostSampleElements = 4096, kMostWeightElements = 4096;
// There the pairs of a slab are the terms of a tile of W's gradient: a whole number of any tile's vectors.
inline constexpr int64_t kAcrossSlab = 24;
// Within one sample, the pairs of a slab, whose products and hidden layer stay in L1.
inline constexpr int64_t kWithinSlab = 192;

}  // namespace attention

namespace field_attention {

// Samples go in the lanes from half a vector of them, for short heads or few fields, whose own rows would
// leave lanes empty.
template <class T>
inline constexpr int64_t kLeastAcrossSamples = kVectorBytes / sizeof(T) / 2;
inline constexpr int64_t kSmallDim = by_isa({.sse2 = 7, .neon = 7, .avx2 = 15, .avx512 = 15}),
                         kFewFields = 12;
// Beyond these, one head of a vector of samples would leave L2.
inline constexpr int64_t kMostAcrossFields = 64, kMostAcrossDim = 24;
// There both factors are vectors, so a tile of r by c takes r c + r + 1 registers.
template <class T>
inline constexpr TileShape kAcrossTile = std::is_same_v<T, float> ? TileShape{kDotRows, 4} : TileShape{2, 2};
// The numbers of qkv that are turned on their side at a time, which stay in L2 beside the block itself.
inline constexpr int64_t kGroupElements = 16'384;

// Within a sample, the queries of a slab, and its scores where that leaves room for several heads. With their
// gradient they stay in L1.
inline constexpr int64_t kSlabQueries = 64, kSlabElements = 2048;
// The terms of a score that are added in one chain. A softmax magnifies the rounding of a longer one.
inline constexpr int64_t kScoreTerms = 64;

}  // namespace field_attention

namespace product {

// By pairs. A slab's columns and a band's samples keep W and t in L1.
inline constexpr int64_t kSlabColumns = 128, kBandSamples = 12;
// The samples of a block. They repay packing W, and are the terms of a tile of its gradient.
inline constexpr int64_t kBlockSamples = 72;

// From this D, packing the matrices is not repaid by up to half as many samples, or by this many. That
// route's parts of dx are each as large as x.
inline constexpr int64_t kLeastLargeDim = 20, kMostFewSamples = 128, kFewParts = 8;

// By fields. The samples of a block, which are the rows or the terms of a tile.
inline constexpr int64_t kFieldBlockSamples = 12;
// The products of a slab, which stay in L1.
inline constexpr int64_t kSlabElements = 2048;

// By pairs and by fields, the blocks of a part, whose sums are as large as W.
inline constexpr int64_t kLeastBlocks = 2;

}  // namespace product

namespace target {

// The samples of a block, whose queries are the rows or the terms of a tile, and the blocks of a part.
inline constexpr int64_t kBlockSamples = 12, kLeastBlocks = 2;
// The rows of a slab of dM, which stays in L1 with three more arrays of its size: a whole number of any
// tile's.
inline constexpr int64_t kSlabRows = 24;

}  // namespace target

namespace gru {

// The samples of a block. The backward has more, since they are the terms of a tile of a weight's gradient.
inline constexpr int64_t kForwardSamples = 24, kBackwardSamples = 72;
// Of a part, whose sums are as large as the weights.
inline constexpr int64_t kLeastBlocks = 16;

}  // namespace gru

namespace field_aware {

// The sums that all threads together keep for ids that are not summed in the gradient itself.
inline constexpr int64_t kSumBytes = 14 << 20;
// The results of a block, which stay in L1.
inline constexpr int64_t kBlockResults = 1024;
// The lookups by which fetching a row of the gradient runs ahead: about the latency of memory.
inline constexpr int64_t kLookupsAhead = 4;
// Whole rows of the table are fetched ahead if the pairs are at least this fraction of F squared.
inline constexpr int64_t kFetchDivisor = 4;

}  // namespace field_aware

namespace bi {

// A gradient that is streamed goes through a block of about this many numbers in L1, unless a sample would
// leave L2.
inline constexpr int64_t kBlockElements = 1024, kMostStagedSample = 1 << 15;

}  // namespace bi

namespace rows {

// The ids that are grouped together, whose hash table then stays in L1.
inline constexpr int64_t kPartRows = 2048;
// The cache lines of an update, and the ids of a lookup, by which fetching runs ahead: about the latency of
// memory.
inline constexpr int64_t kLinesAhead = 16, kLookupsAhead = 32;

}  // namespace rows

}  // namespace tuning

}  // namespace fastctr::cpu::FASTCTR_ISA
