// The second half of drawing tokens: a threadgroup applies one row's filters, and runs the race among what they keep.
//
// table: for each row, the vocabulary's size, the count of blocks, the place in all_logits of its array, its row there,
// and then its DrawRule (runner/drawing.py). summaries: from summaries.metal. tokens, log_totals: [rows].

const uint number = threadgroup_position_in_grid.y;
const device uint* entry = table + number * KM_TABLE_COLUMNS;
const uint vocabulary = entry[0];
const uint blocks = entry[1];
const float temperature = as_type<float>(entry[4]);
const uint top_k = entry[5];
const float top_p = as_type<float>(entry[6]);
float depth = as_type<float>(entry[7]);

threadgroup float scratch[KM_SIMDGROUPS];
KmRow row = {
    all_logits[entry[2]] + size_t(entry[3]) * vocabulary,
    summaries + number * blocks * 2,
    scratch,
    vocabulary,
    blocks,
    simdgroup_index_in_threadgroup,
    thread_index_in_simdgroup,
    -KM_LARGEST};

for (uint block = thread_index_in_threadgroup; block < blocks; block += KM_SIMDGROUPS * 32) {
  row.greatest = metal::max(row.summaries[block * 2], row.greatest);
}
row.greatest = row.max_of_all(row.greatest);
float total = 0.0f;
for (uint block = thread_index_in_threadgroup; block < blocks; block += KM_SIMDGROUPS * 32) {
  total += row.summaries[block * 2 + 1] * metal::precise::exp(-row.depth_of_block(block));
}
total = row.sum_of_all(total);
const float log_total = row.greatest + metal::precise::log(total);

// Logits that aren't finite get no search. The host refuses their draw when it reads the total.
if (total > 0.0f && total < KM_LARGEST) {
  if (top_k != 0) {
    // Top-p is a share of all that top-k keeps, even of those that min-p drops.
    const float most_depth = top_p < 1.0f ? metal::max(depth, KM_NEGLIGIBLE) : depth;
    const float top_k_depth = km_depth_past(row, true, float(top_k) - 0.5f, most_depth);
    total = km_tally(row, top_k_depth).weight;
    depth = metal::min(depth, top_k_depth);
  }
  if (top_p < 1.0f) {
    depth = km_depth_past(row, false, metal::min(top_p, KM_MOST_TOP_P) * total, depth);
  }
}

// With no candidate at all the token is 0, because the next step may look it up before the host has refused it.
KmRace race = {temperature, entry[8], entry[9], -1.0f, 0};
row.visit(depth, race);
const bool is_leading = race.quotient == row.max_of_all(race.quotient);
const float winner = row.min_of_all(is_leading ? float(race.leader) : KM_LARGEST);
if (thread_index_in_threadgroup == 0) {
  tokens[number] = uint(winner);
  log_totals[number] = log_total;
}
