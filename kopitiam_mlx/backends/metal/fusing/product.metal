// One product of a fused kernel. It is matvec.metal, but it leaves each lane's `sum` to the statements that follow.
// When routed, a threadgroup takes one of a token's CHOICES experts, and SHARING neighbouring choices have one row of x.

const uint first_token = threadgroup_position_in_grid.y;
if (km_routed) {
  first.start = second.start = size_t(experts[first_token]) * rows;
}
const device KmIn* own_x = x + size_t(first_token / SHARING) * strips * km_strip;
const uint band = own_group * SIMDGROUPS + simdgroup_index_in_threadgroup;
const KmSum sum =
    km_row_sums<ROWS, km_routed ? 1 : TOKENS, NORMED>(first, second, own_x, norm_weights, epsilon, band, LANES, lane);

const uint token = (first_token + sum.token) / CHOICES;
const uint place = first_token % CHOICES * rows + sum.row;  // among the token's results
const bool is_held = sum.is_held;
