// One head's state, taken through TOKENS tokens by one threadgroup: the gated delta rule, or a state-space scan.
//
// The statements before this have put the head's inputs in threadgroup memory: queries and keys are [TOKENS, KEY_SIZE],
// values are [TOKENS, VALUE_SIZE], and decays and rates are [TOKENS]. Those after it read `results`, which are like
// the values. A simdgroup holds ROWS rows of the state at a time, so that their loads overlap. Lane i has columns i,
// i + 32 and so on.

threadgroup_barrier(mem_flags::mem_threadgroup);  // The inputs have been written.
constexpr uint ROWS = 4;
constexpr uint PER_LANE = (KEY_SIZE + 31) / 32;
for (uint first_row = simdgroup_index_in_threadgroup * ROWS; first_row < VALUE_SIZE; first_row += SIMDGROUPS * ROWS) {
  const uint start = (head * VALUE_SIZE + first_row) * KEY_SIZE;
  float held[ROWS][PER_LANE];
  for (uint at = 0; at < ROWS * PER_LANE; at++) {
    const uint r = at / PER_LANE;
    const uint column = member + 32 * (at % PER_LANE);
    const bool is_inside = first_row + r < VALUE_SIZE && column < KEY_SIZE;
    held[r][at % PER_LANE] = is_inside ? state[start + r * KEY_SIZE + column] : 0.0f;
  }

  for (uint token = 0; token < TOKENS; token++) {
    float key[PER_LANE];
    float query[PER_LANE];
    for (uint i = 0; i < PER_LANE; i++) {
      const uint column = member + 32 * i;
      key[i] = column < KEY_SIZE ? keys[token * KEY_SIZE + column] : 0.0f;
      query[i] = column < KEY_SIZE ? queries[token * KEY_SIZE + column] : 0.0f;
    }
    for (uint r = 0; r < ROWS; r++) {
      const bool is_inside = first_row + r < VALUE_SIZE;
      float recalled = 0.0f;
      for (uint i = 0; i < PER_LANE; i++) {
        held[r][i] *= decays[token];
        recalled += held[r][i] * key[i];
      }
      float added = is_inside ? values[token * VALUE_SIZE + first_row + r] : 0.0f;
      if (IS_DELTA) {
        added = (added - simd_sum(recalled)) * rates[token];
      }
      float result = 0.0f;
      for (uint i = 0; i < PER_LANE; i++) {
        held[r][i] += added * key[i];
        result += held[r][i] * query[i];
      }
      result = simd_sum(result);
      if (member == 0 && is_inside) {
        results[token * VALUE_SIZE + first_row + r] = result;
      }
    }
  }

  for (uint at = 0; at < ROWS * PER_LANE; at++) {
    const uint r = at / PER_LANE;
    const uint column = member + 32 * (at % PER_LANE);
    if (first_row + r < VALUE_SIZE && column < KEY_SIZE) {
      new_state[start + r * KEY_SIZE + column] = held[r][at % PER_LANE];
    }
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);  // The results have been written.
