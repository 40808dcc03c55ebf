// How every kernel's body starts. `second` is up where `first` is gate, and is otherwise unused.

const uint rows = sizes[0];  // of one expert
const uint strips = sizes[1];
const uint tokens = sizes[2];

// Lanes index a codebook differently from each other, which is slow in constant memory.
if (KmFirst::codes == km_codebook || KmSecond::codes == km_codebook) {
  if (thread_index_in_threadgroup < 32) {
    codebooks[thread_index_in_threadgroup] = km_codebooks[thread_index_in_threadgroup];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

KmMatrix<KmFirst> first = {(const device uint*)first_codes, first_side, first_finish, codebooks, rows, strips, 0};
KmMatrix<KmSecond> second = {
    (const device uint*)second_codes, second_side, second_finish, codebooks + 16, rows, strips, 0};

// In an 8x8 simdgroup matrix a lane holds two neighbours of one row, so four lanes share a row.
const uint lane = thread_index_in_simdgroup;
const uint lane_row = (lane / 4 & 4) + lane / 2 % 4;
const uint lane_column = (lane / 4 & 2) * 2 + lane % 2 * 2;
