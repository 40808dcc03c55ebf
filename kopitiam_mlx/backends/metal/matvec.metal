/* The product for a few tokens. sums.metal has its loop, and weights.metal describes the matrices.
 *
 * Layout: x is [tokens, 32 * strips], and y is [tokens, rows]. When routed, experts is [tokens], and sizes[3]
 * neighbouring tokens share one row of x. A threadgroup then takes one choice of an expert, which counts as one token.
 */
const uint first_token = threadgroup_position_in_grid.y;
const uint band = threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup;
const uint lanes = km_routed ? sizes[4] : 32;
if (km_routed) {
  first.start = second.start = size_t(experts[first_token]) * rows;
}
const device KmIn* own_x = x + size_t(first_token / sizes[3]) * strips * km_strip;

const KmSum sum = km_row_sums<ROWS, TOKENS, false>(first, second, own_x, nullptr, 0.0f, band, lanes, lane);
if (sum.is_held) {
  y[size_t(first_token + sum.token) * rows + sum.row] = sum.value;
}
