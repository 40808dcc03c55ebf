// y[token] = First(x[token]), or activation(First(x[token])) * Second(x[token]) when gated.
// A simdgroup takes ROWS rows. Its lanes take every 32nd step, and hold that step of x in registers for all rows.
// When routed, each token has its own expert among matrices that are stacked along the rows.

threadgroup float codebooks[32];
km_share_codebooks<KmFirst, KmSecond>(km_codebooks, codebooks, thread_index_in_threadgroup);

const uint columns = x_shape[1];
const uint token = threadgroup_position_in_grid.y;
const uint first_row = (threadgroup_position_in_grid.x * SIMDGROUPS + simdgroup_index_in_threadgroup) * ROWS;
const size_t expert_row = ROUTED ? size_t(experts[token]) * rows : 0;

float first_sums[ROWS] = {0.0f};
float second_sums[ROWS] = {0.0f};
for (uint index = thread_index_in_simdgroup; index < columns / km_step; index += 32) {
  float inputs[km_step];
  float input_sums[2] = {0.0f, 0.0f};
  KM_UNROLL
  for (int i = 0; i < km_step; i++) {
    inputs[i] = float(x[size_t(token) * columns + index * km_step + i]);
    input_sums[i / 16] += inputs[i];
  }
  KM_UNROLL
  for (int r = 0; r < ROWS; r++) {
    const size_t row = expert_row + metal::min(first_row + r, uint(rows - 1));
    const KmFirst first = km_load<KmFirst>(first_codes, first_side, row, index, columns);
    first_sums[r] += km_dot(first, inputs, input_sums, codebooks);
    if (km_gated) {
      const KmSecond second = km_load<KmSecond>(second_codes, second_side, row, index, columns);
      second_sums[r] += km_dot(second, inputs, input_sums, codebooks + 16);
    }
  }
}

KM_UNROLL
for (int r = 0; r < ROWS; r++) {
  const uint row = first_row + r;
  const float first = simd_sum(first_sums[r]);
  const float second = km_gated ? simd_sum(second_sums[r]) : 0.0f;
  if (thread_index_in_simdgroup == 0 && row < uint(rows)) {
    y[size_t(token) * rows + row] = static_cast<Out>(km_result(first, second, first_finish, second_finish, row));
  }
}
