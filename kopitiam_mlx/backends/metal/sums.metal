/* The loop of a product for a few tokens, whose speed is bound by reading the weights. matvec.metal and the fused
 * products share it.
 *
 * A simdgroup is divided into teams of `lanes` lanes, and each team takes ROWS rows. A row of fewer than 32 strips, as
 * in an expert's down, would leave a whole simdgroup's lanes idle, so only routed products have smaller teams.
 * In each pass, a lane loads one strip of each of its team's rows, and adds its dot products with x to float
 * accumulators. It decodes each weight once for all the tokens.
 */
// The one element of the result that a lane ends up with.
struct KmSum {
  KmOut value;
  uint row;
  uint token;
  bool is_held;  // A team has more lanes than results, and its rows may hang over the edge.
};

METAL_FUNC float km_team_sum(float value, uint lanes) {
  if (!km_routed) {
    return metal::simd_sum(value);
  }
  for (uint apart = lanes / 2; apart > 0; apart /= 2) {
    value += metal::simd_shuffle_xor(value, ushort(apart));
  }
  return value;
}

// First(x), or activation(First(x)) * Second(x) when gated, for the rows of the `band`th simdgroup and TOKENS rows of x.
// If NORMED, x goes through an RMS norm first. The norm's factor is the same for a whole row, so it is applied last.
template <int ROWS, int TOKENS, bool NORMED>
METAL_FUNC KmSum km_row_sums(
    KmMatrix<KmFirst> first,
    KmMatrix<KmSecond> second,
    const device KmIn* x,
    const device KmIn* norm_weights,
    float epsilon,
    uint band,
    uint lanes,
    uint lane) {
  constexpr int PART = TOKENS == 1 ? 32 : TOKENS == 2 ? 16 : 8;  // So at most 32 values of x are held at a time.
  const uint strips = first.strips;
  const uint member = lane & (lanes - 1);
  const uint first_row = (band * 32 + lane) / lanes * ROWS;
  const uint only_row[1] = {0};
  uint x_rows[TOKENS];
  KM_UNROLL
  for (int t = 0; t < TOKENS; t++) {
    x_rows[t] = uint(t);
  }

  float first_sums[ROWS][TOKENS] = {{0.0f}};
  float second_sums[ROWS][TOKENS] = {{0.0f}};
  float squares[TOKENS] = {0.0f};
  for (uint start = 0; start < strips; start += lanes) {
    const uint strip = start + member;
    KmFirst firsts[ROWS];
    KmSecond seconds[ROWS];
    km_load_rows<1, 2>(firsts, first, first_row, strip, lane);
    if (km_gated) {
      km_load_rows<1, 2>(seconds, second, first_row, strip, lane);
    }
    KM_UNROLL
    for (int from = 0; from < km_strip; from += PART) {
      KmIn stored[TOKENS][PART];
      KmIn weights[1][PART];
      km_read(stored, x, x_rows, strips, strip, from);
      if (NORMED) {
        km_read(weights, norm_weights, only_row, strips, strip, from);
      }
      float inputs[TOKENS][PART];
      KM_UNROLL
      for (int at = 0; at < TOKENS * PART; at++) {
        const float input = float(stored[at / PART][at % PART]);
        squares[at / PART] += NORMED && strip < strips ? input * input : 0.0f;
        inputs[at / PART][at % PART] = NORMED ? input * float(weights[0][at % PART]) : input;
      }
      KM_UNROLL
      for (int r = 0; r < ROWS; r++) {
        km_add_dots(first_sums[r], firsts[r], from, inputs);
        if (km_gated) {
          km_add_dots(second_sums[r], seconds[r], from, inputs);
        }
      }
    }
  }

  float one = 0.0f;
  float other = 0.0f;
  KM_UNROLL
  for (int t = 0; t < TOKENS; t++) {
    const float mean_square = NORMED ? km_team_sum(squares[t], lanes) / float(strips * km_strip) : 1.0f;
    const float factor = NORMED ? metal::precise::rsqrt(mean_square + epsilon) : 1.0f;
    KM_UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float first_sum = km_team_sum(first_sums[r][t], lanes);
      const float second_sum = km_gated ? km_team_sum(second_sums[r][t], lanes) : 0.0f;
      if (member == uint(t * ROWS + r)) {
        one = first_sum * factor;
        other = second_sum * factor;
      }
    }
  }
  const uint row = first_row + member % ROWS;
  const KmOut value = km_result(first, second, one, other, metal::min(row, first.rows - 1));
  return {value, row, member / ROWS, member < ROWS * TOKENS && row < first.rows};
}
