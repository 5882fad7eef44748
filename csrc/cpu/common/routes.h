// The routes of the CPU kernels: the schemes among which an op chooses by its sizes.
//
// An op chooses in a function named `route_of`, with its thresholds from tuning.h, and passes the result
// through `take`. `fastctr bench` prints the routes taken, and tests/ops/test_routes.py reaches each of them.
#pragma once

#include <string>
#include <vector>

#define FASTCTR_CPU_ROUTES(ROUTE)           \
  ROUTE(cin, forward_blocks)                \
  ROUTE(cin, forward_few)                   \
  ROUTE(cin, forward_long_rows)             \
  ROUTE(cin, backward_blocks)               \
  ROUTE(cin, backward_few)                  \
  ROUTE(cin, backward_long_rows)            \
  ROUTE(cin, folded)                        \
  ROUTE(cin, pooled_first)                  \
  ROUTE(field_attention, across)            \
  ROUTE(field_attention, within)            \
  ROUTE(field_aware_inner, all_pairs)       \
  ROUTE(field_aware_inner, listed_pairs)    \
  ROUTE(graph_propagate, by_samples)        \
  ROUTE(graph_propagate, by_fields)         \
  ROUTE(pairwise_attention, across)         \
  ROUTE(pairwise_attention, within)         \
  ROUTE(pairwise_bilinear, forward_blocks)  \
  ROUTE(pairwise_bilinear, forward_few)     \
  ROUTE(pairwise_bilinear, backward_blocks) \
  ROUTE(pairwise_bilinear, backward_few)    \
  ROUTE(pairwise_inner, forward_across)     \
  ROUTE(pairwise_inner, forward_dots)       \
  ROUTE(pairwise_inner, backward_across)    \
  ROUTE(pairwise_inner, backward_within)    \
  ROUTE(pairwise_product, by_fields)        \
  ROUTE(pairwise_product, by_pairs)         \
  ROUTE(pairwise_product, few)

namespace fastctr::cpu {

enum class Route {
#define FASTCTR_ENUMERATOR(op, name) op##_##name,
  FASTCTR_CPU_ROUTES(FASTCTR_ENUMERATOR)
#undef FASTCTR_ENUMERATOR
};

// Notes that this thread takes `route`, and returns it.
Route take(Route route);

// As "op.name": all the routes, and those that this thread has taken since it last asked.
std::vector<std::string> routes();
std::vector<std::string> routes_taken();

}  // namespace fastctr::cpu
