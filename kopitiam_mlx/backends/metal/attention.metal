// Attention for a few tokens of several sequences, each of which has its own buffers.
//
// queries: [the step's tokens, heads, KEY_SIZE]. y: [the table's tokens, heads, VALUE_SIZE].
// numbers: the scale, the cap or zero, and then each head's sink.
// table: for each token, the counts of heads and key heads, and then its KeyRanges (mlx/shared_step.py).
// all_keys and all_values list the buffers. The first is the tails, [rows, key heads, size], and each of the others is
// one sequence's own, [key heads, rows, size].
//
// A threadgroup serves one head of one token. Its threads form teams of TEAM lanes, which take the keys by turns and
// each keep a running softmax. A lane has every TEAM'th quad of a head's numbers. The teams are merged at the end.

constexpr uint TEAMS = SIMDGROUPS * 32 / TEAM;
constexpr uint KEY_QUADS = (KEY_SIZE / 4 + TEAM - 1) / TEAM;  // for each lane
constexpr uint VALUE_QUADS = (VALUE_SIZE / 4 + TEAM - 1) / TEAM;
constexpr float LOWEST = -1e30f;  // It is finite, so that the difference of two is a number.

const uint head = threadgroup_position_in_grid.x;
const device uint* entry = table + threadgroup_position_in_grid.y * TABLE_COLUMNS;
const uint heads = entry[0];
const uint key_heads = entry[1];
const uint token = entry[2];
const uint own_buffer = 1 + entry[3];
const uint key_head = head / (heads / key_heads);
const uint first_own = key_head * entry[4] + entry[5];
const uint own_count = entry[6];
const uint first_tail = entry[7];
const uint count = own_count + entry[8];

const KmKeys own_keys = all_keys[own_buffer];
const KmValues own_values = all_values[own_buffer];
const float scale = numbers[0];
const float cap = numbers[1];
const uint simdgroup = simdgroup_index_in_threadgroup;
const uint team = thread_index_in_threadgroup / TEAM;
const uint member = thread_index_in_threadgroup % TEAM;

float query[KEY_QUADS * 4];
for (uint i = 0; i < KEY_QUADS * 4; i++) {
  const uint column = (member + i / 4 * TEAM) * 4 + i % 4;
  query[i] = column < KEY_SIZE ? scale * float(queries[(token * heads + head) * KEY_SIZE + column]) : 0.0f;
}

float greatest = LOWEST;
float total = 0.0f;
float sums[VALUE_QUADS * 4] = {};
for (uint start = 0; start < count; start += TEAMS) {
  // A team past the end reads the last key and gives it no weight, so that every lane reaches the shuffles.
  const bool is_real = start + team < count;
  const uint key = metal::min(start + team, count - 1);
  const bool is_own = key < own_count;
  const uint row = is_own ? first_own + key : (first_tail + key - own_count) * key_heads + key_head;
  const KmKeys keys = is_own ? own_keys : all_keys[0];
  const KmValues values = is_own ? own_values : all_values[0];

  float quad[4];
  float score = 0.0f;
  for (uint i = 0; i < KEY_QUADS; i++) {
    const uint column = (member + i * TEAM) * 4;
    if (column < KEY_SIZE) {
      keys.read(quad, row, column);
      for (uint j = 0; j < 4; j++) {
        score += query[i * 4 + j] * quad[j];
      }
    }
  }
  for (ushort distance = 1; distance < TEAM; distance *= 2) {
    score += simd_shuffle_xor(score, distance);
  }
  if (cap > 0.0f) {
    score = cap * metal::precise::tanh(score / cap);
  }

  const float new_greatest = is_real ? metal::max(greatest, score) : greatest;
  const float kept = metal::exp(greatest - new_greatest);
  const float weight = is_real ? metal::exp(score - new_greatest) : 0.0f;
  greatest = new_greatest;
  total = total * kept + weight;
  for (uint i = 0; i < VALUE_QUADS; i++) {
    const uint column = (member + i * TEAM) * 4;
    if (column < VALUE_SIZE) {
      values.read(quad, row, column);
      for (uint j = 0; j < 4; j++) {
        sums[i * 4 + j] = sums[i * 4 + j] * kept + weight * quad[j];
      }
    }
  }
}

// Merge the teams of each simdgroup.
threadgroup float greatest_of[SIMDGROUPS];
threadgroup float total_of[SIMDGROUPS];
threadgroup float sums_of[SIMDGROUPS * VALUE_SIZE];
const float simdgroup_greatest = simd_max(greatest);
const float team_factor = metal::exp(greatest - simdgroup_greatest);
const float simdgroup_total = simd_sum(member == 0 ? total * team_factor : 0.0f);
if (thread_index_in_simdgroup == 0) {
  greatest_of[simdgroup] = simdgroup_greatest;
  total_of[simdgroup] = simdgroup_total;
}
for (uint i = 0; i < VALUE_QUADS * 4; i++) {
  float sum = sums[i] * team_factor;
  for (ushort distance = TEAM; distance < 32; distance *= 2) {
    sum += simd_shuffle_xor(sum, distance);
  }
  const uint column = (member + i / 4 * TEAM) * 4 + i % 4;
  if (thread_index_in_simdgroup < TEAM && column < VALUE_SIZE) {
    sums_of[simdgroup * VALUE_SIZE + column] = sum;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Merge the simdgroups and the sink, which is one more key whose value is zero.
const float sink = numbers[2 + head];
float overall_greatest = sink;
for (uint i = 0; i < SIMDGROUPS; i++) {
  overall_greatest = metal::max(overall_greatest, greatest_of[i]);
}
for (uint column = thread_index_in_threadgroup; column < VALUE_SIZE; column += SIMDGROUPS * 32) {
  float overall_total = metal::exp(sink - overall_greatest);
  float sum = 0.0f;
  for (uint i = 0; i < SIMDGROUPS; i++) {
    const float factor = metal::exp(greatest_of[i] - overall_greatest);
    overall_total += total_of[i] * factor;
    sum += sums_of[i * VALUE_SIZE + column] * factor;
  }
  y[(threadgroup_position_in_grid.y * heads + head) * VALUE_SIZE + column] = KmNumber(sum / overall_total);
}
