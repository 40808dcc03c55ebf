// The first half of drawing tokens: for each block of KM_BLOCK logits, the greatest, and the sum of exp(logit - greatest).
//
// table, all_logits: as in drawing.metal. summaries: [rows, blocks, 2]. A simdgroup takes one block.

const uint row = threadgroup_position_in_grid.y;
const device uint* entry = table + row * KM_TABLE_COLUMNS;
const uint vocabulary = entry[0];
const uint blocks = entry[1];
const device float* logits = all_logits[entry[2]] + size_t(entry[3]) * vocabulary;
const uint block = threadgroup_position_in_grid.x * KM_SIMDGROUPS + simdgroup_index_in_threadgroup;
const uint first = block * KM_BLOCK + thread_index_in_simdgroup;
const uint end = metal::min((block + 1) * KM_BLOCK, vocabulary);

// It starts finite, so that a block of minus infinities has a total of zero. A NaN or an infinity spoils the total.
float greatest = -KM_LARGEST;
for (uint token = first; token < end; token += 32) {
  greatest = metal::max(logits[token], greatest);
}
greatest = simd_max(greatest);

float total = 0.0f;
for (uint token = first; token < end; token += 32) {
  total += metal::precise::exp(logits[token] - greatest);
}
total = simd_sum(total);

if (thread_index_in_simdgroup == 0) {
  summaries[(row * blocks + block) * 2] = greatest;
  summaries[(row * blocks + block) * 2 + 1] = total;
}
