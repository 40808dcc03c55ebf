// The downs of all of one token's CHOICES experts, for the same BAND rows. The simdgroups share out the experts, and
// leave their results in `terms`, [CHOICES, BAND], for the statements that follow to weigh and add up.

const uint token = threadgroup_position_in_grid.y;
for (uint choice = simdgroup_index_in_threadgroup; choice < CHOICES; choice += SIMDGROUPS) {
  first.start = size_t(experts[token * CHOICES + choice]) * rows;
  const device KmIn* own_x = x + size_t(token * CHOICES + choice) * strips * km_strip;
  const KmSum sum = km_row_sums<ROWS, 1, false>(first, second, own_x, nullptr, 0.0f, own_group, LANES, lane);
  if (sum.is_held) {
    terms[choice * BAND + sum.row % BAND] = sum.value;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

const uint place = own_group * BAND + thread_index_in_threadgroup;
const bool is_held = thread_index_in_threadgroup < BAND && place < rows;
