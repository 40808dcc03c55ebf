// y[i] = First[ids[i]]: whole rows, for a lookup or to feed mx.matmul. One thread writes one step.

threadgroup float codebooks[32];
km_share_codebooks<KmFirst, KmFirst>(km_codebooks, codebooks, thread_index_in_threadgroup);

const uint index = thread_position_in_grid.x;
const uint output = thread_position_in_grid.y;
if (index < uint(columns) / km_step) {
  // An id past the end reads the last row, and nothing outside the buffer.
  const size_t row = metal::min(uint(ids[output]), uint(rows - 1));
  const KmFirst step = km_load<KmFirst>(first_codes, first_side, row, index, uint(columns));
  KM_UNROLL
  for (int i = 0; i < km_step; i++) {
    const float weight = km_weight(step, i, codebooks) * first_finish[0];
    y[size_t(output) * columns + index * km_step + i] = static_cast<Out>(weight);
  }
}
