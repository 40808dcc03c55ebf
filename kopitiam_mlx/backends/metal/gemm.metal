/* The product for many tokens, whose speed is bound by arithmetic.
 *
 * Layout: x is [tokens, 32 * strips], and y is [tokens, rows]. When routed, experts is [tokens], in sorted order.
 * weights.metal describes the matrices.
 * Loop: for every 32 columns, each thread decodes 16 weights and reads 8 values of x into its registers. Between two
 * barriers it only stores them, in a [64, 32] tile of weights and a [32, 32] tile of x. Each of four simdgroups then
 * multiplies its quarter into 2 x 4 accumulators of 8x8, in float32.
 */
// The same result as matvec.metal for any number of tokens, through tiles in threadgroup memory.
// A threadgroup of 128 takes 32 tokens and 64 rows of weights: when gated, 32 of gate and then the same 32 of up.
// When routed, the tokens are sorted by expert, and a threadgroup takes all those of one expert, 32 at a time.
//
// Each thread reads one of two strips of one row. A tile's 32 columns are the first halves of both, then the second.

constexpr int ROWS = km_gated ? 32 : 64;

// x keeps its own type, so that no value of it can overflow. kernels.py chooses the type of the weights.
using Weight = metal::conditional_t<HALF_WEIGHTS != 0, half, metal::conditional_t<BFLOAT_WEIGHTS != 0, bfloat, float>>;

// As in llama.cpp, a tile is made of whole 8x8 blocks, so a simdgroup reads 64 neighbours and needs no padding.
threadgroup Weight weight_tile[64 * 32];  // [column / 8][row / 8][column % 8][row % 8]
threadgroup KmIn input_tile[32 * 32];  // [column / 8][token / 8][token % 8][column % 8]

const uint me = thread_index_in_threadgroup;
const uint first_row = threadgroup_position_in_grid.x * ROWS;
const uint group = threadgroup_position_in_grid.y;
const uint begin = km_routed ? km_first_token_of(group, experts, tokens) : 32 * group;
const uint end = km_routed ? km_first_token_of(group + 1, experts, tokens) : metal::min(begin + 32, tokens);
first.start = second.start = km_routed ? size_t(group) * rows : 0;

// A simdgroup takes 16 tokens, and 16 rows from each half of the tile, so that gate and up meet in one lane.
const uint own_tokens = simdgroup_index_in_threadgroup / 2 * 16;
const uint own_rows = simdgroup_index_in_threadgroup % 2 * 16;
const bool reads_second = me / 2 >= ROWS;
const uint weights_start = me % 2 * 1024 + me / 16 * 64 + me / 2 % 8;
const uint inputs_start = me % 4 * 256 + me / 4 * 8;
const uint in_block = lane_row * 8 + lane_column;

for (uint first_token = begin; first_token < end; first_token += 32) {
  const uint x_rows[1] = {metal::min(first_token + me / 4, end - 1)};
  simdgroup_matrix<float, 8, 8> sums[2][4];
  KM_UNROLL
  for (int at = 0; at < 8; at++) {
    sums[at / 4][at % 4] = simdgroup_matrix<float, 8, 8>(0.0f);
  }

  for (uint start = 0; start < strips; start += 2) {
    KmFirst first_strip;
    KmSecond second_strip;
    if (reads_second) {
      second_strip = km_load(second, first_row + me / 2 - ROWS, start + me % 2);
    } else {
      first_strip = km_load(first, first_row + me / 2, start + me % 2);
    }
    KM_UNROLL
    for (int from = 0; from < km_strip; from += 16) {
      KmIn values[1][8];
      km_read(values, x, x_rows, strips, start + me / 2 % 2, from + me % 2 * 8);
      Weight decoded[16];
      if (reads_second) {
        km_decode_sixteen(decoded, second_strip, from);
      } else {
        km_decode_sixteen(decoded, first_strip, from);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);  // The last tiles have been used, so they can be overwritten.
      KM_UNROLL
      for (int i = 0; i < 16; i++) {
        weight_tile[weights_start + i / 8 * 512 + i % 8 * 8] = decoded[i];
      }
      KM_UNROLL
      for (int i = 0; i < 8; i++) {
        input_tile[inputs_start + i] = values[0][i];
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);  // These tiles are complete.
      if (first_token + own_tokens >= end) {
        continue;
      }
      KM_UNROLL
      for (int k = 0; k < 32; k += 8) {
        simdgroup_matrix<float, 8, 8> inputs[2];
        simdgroup_matrix<float, 8, 8> weights[4];
        KM_UNROLL
        for (int at = 0; at < 4; at++) {
          const uint input_block = 32 * k + 8 * own_tokens + 64 * (at / 2);
          const uint weight_block = 64 * k + 256 * (at / 2) + 8 * own_rows + 64 * (at % 2);
          inputs[at / 2].thread_elements()[at % 2] = float(input_tile[input_block + in_block + at % 2]);
          weights[at].thread_elements()[0] = float(weight_tile[weight_block + in_block]);
          weights[at].thread_elements()[1] = float(weight_tile[weight_block + in_block + 1]);
        }
        KM_UNROLL
        for (int at = 0; at < 8; at++) {
          simdgroup_multiply_accumulate(sums[at / 4][at % 4], inputs[at / 4], weights[at % 4], sums[at / 4][at % 4]);
        }
      }
    }
  }

  KM_UNROLL
  for (int at = 0; at < ROWS / 4; at++) {
    const int part = at % 2;
    const int t = at / 2 % 2;
    const int r = at / 4;
    const uint token = first_token + own_tokens + 8 * t + lane_row;
    const uint row = first_row + 32 * (r / 2) + own_rows + 8 * (r % 2) + lane_column + part;
    const float one = sums[t][r].thread_elements()[part];
    const float other = sums[t][(r + 2) % 4].thread_elements()[part];
    if (token < end && row < rows) {
      y[size_t(token) * rows + row] = km_result(first, second, one, other, row);
    }
  }
}
