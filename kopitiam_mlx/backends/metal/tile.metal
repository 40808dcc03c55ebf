// The same result as matvec.metal for up to 8 * TOKEN_TILES tokens, with each weight decoded once for all of them.
// A threadgroup takes 8 * ROW_TILES rows. Its simdgroups share out the columns, and add up their sums at the end.
//
// In an 8x8 matrix a lane holds two neighbours of one row, so four lanes share a row. The order of a sum is free, so
// each of those lanes decodes a whole step of its own: in product number i, column 2 * j + part of the weights is
// weight 16 * part + i of the j-th of four steps. The rows of the inputs follow the same order.

constexpr int MATRICES = km_gated ? 2 : 1;
constexpr int ROWS = 8 * ROW_TILES;
constexpr int TOKENS = 8 * TOKEN_TILES;

threadgroup float partial[SIMDGROUPS * MATRICES * TOKENS * ROWS];
threadgroup float codebooks[32];
km_share_codebooks<KmFirst, KmSecond>(km_codebooks, codebooks, thread_index_in_threadgroup);

const uint tokens = x_shape[0];
const uint columns = x_shape[1];
const uint steps = columns / km_step;
const uint first_row = threadgroup_position_in_grid.x * ROWS;
const uint lane = thread_index_in_simdgroup;
const uint lane_row = (lane / 4 & 4) + lane / 2 % 4;
const uint lane_column = (lane / 4 & 2) * 2 + lane % 2 * 2;

simdgroup_matrix<float, 8, 8> sums[MATRICES * ROW_TILES * TOKEN_TILES];
KM_UNROLL
for (int i = 0; i < MATRICES * ROW_TILES * TOKEN_TILES; i++) {
  sums[i] = simdgroup_matrix<float, 8, 8>(0.0f);
}

for (uint start = 4 * simdgroup_index_in_threadgroup; start < steps; start += 4 * SIMDGROUPS) {
  // Past the last step, real weights meet inputs of zero.
  const uint weight_step = metal::min(start + lane_column / 2, steps - 1);
  const bool input_exists = start + lane_row / 2 < steps;
  const uint input_column = input_exists ? start * km_step + 16 * lane_row : 0;

  KmFirst first[ROW_TILES];
  KmSecond second[ROW_TILES];
  KM_UNROLL
  for (int r = 0; r < ROW_TILES; r++) {
    const size_t row = metal::min(first_row + 8 * r + lane_row, uint(rows - 1));
    first[r] = km_load<KmFirst>(first_codes, first_side, row, weight_step, columns);
    if (km_gated) {
      second[r] = km_load<KmSecond>(second_codes, second_side, row, weight_step, columns);
    }
  }

  KM_UNROLL
  for (int i = 0; i < 16; i++) {
    simdgroup_matrix<float, 8, 8> inputs[TOKEN_TILES];
    KM_UNROLL
    for (int j = 0; j < 2 * TOKEN_TILES; j++) {
      const uint token = metal::min(8 * (j / 2) + lane_column + j % 2, tokens - 1);
      inputs[j / 2].thread_elements()[j % 2] = input_exists ? float(x[token * columns + input_column + i]) : 0.0f;
    }
    KM_UNROLL
    for (int tile = 0; tile < MATRICES * ROW_TILES; tile++) {
      simdgroup_matrix<float, 8, 8> weights;
      KM_UNROLL
      for (int part = 0; part < 2; part++) {
        weights.thread_elements()[part] = tile < ROW_TILES
            ? km_weight(first[tile % ROW_TILES], 16 * part + i, codebooks)
            : km_weight(second[tile % ROW_TILES], 16 * part + i, codebooks + 16);
      }
      KM_UNROLL
      for (int t = 0; t < TOKEN_TILES; t++) {
        const int at = tile * TOKEN_TILES + t;
        simdgroup_multiply_accumulate(sums[at], weights, inputs[t], sums[at]);
      }
    }
  }
}

// partial is [simdgroup][matrix][token][row].
KM_UNROLL
for (int at = 0; at < MATRICES * ROW_TILES * TOKEN_TILES; at++) {
  const int tile = at / TOKEN_TILES;
  const uint plane = simdgroup_index_in_threadgroup * MATRICES + tile / ROW_TILES;
  const uint token = 8 * (at % TOKEN_TILES) + lane_column;
  const uint row = 8 * (tile % ROW_TILES) + lane_row;
  partial[(plane * TOKENS + token) * ROWS + row] = sums[at].thread_elements()[0];
  partial[(plane * TOKENS + token + 1) * ROWS + row] = sums[at].thread_elements()[1];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint output = thread_index_in_threadgroup; output < tokens * ROWS; output += 32 * SIMDGROUPS) {
  float totals[2] = {0.0f, 0.0f};
  KM_UNROLL
  for (int plane = 0; plane < SIMDGROUPS * MATRICES; plane++) {
    totals[plane % MATRICES] += partial[plane * TOKENS * ROWS + output];
  }
  const uint row = first_row + output % ROWS;
  if (row < uint(rows)) {
    const float result = km_result(totals[0], totals[1], first_finish, second_finish, row);
    y[size_t(output / ROWS) * rows + row] = static_cast<Out>(result);
  }
}
