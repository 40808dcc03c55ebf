/* The layout of a matrix, as PackedMatrix (mlx/packed.py) writes it. A "strip" here is 32 weights of one row.
 *
 *   codes:  [rows, strips, Strip::stored] words. Each strip is a little-endian bit stream of codes, or dense weights.
 *   side:   [rows, bytes]. A row has each block's scale and any minimum, and then the same for any groups.
 *   finish: words. Any lattice's points, the factor for each sum, and then any bias for each row.
 *
 * A stack of experts has its matrices one after another along the rows.
 */
// What every kernel shares: reading and decoding 32 weights of one row, which is a strip.
// MLX puts its own utils.h before this, so names here start with km_ or Km.

#define KM_CONSTANT static constant constexpr const
#define KM_UNROLL _Pragma("clang loop unroll(full)")

KM_CONSTANT int km_strip = 32;

enum KmCodes { km_integers, km_codebook, km_float32, km_float16, km_bfloat16 };
enum KmScales { km_none, km_f16, km_e8m0, km_ue4m3 };

// How a strip is stored if its codes come from a lattice: see formats/lattice.py.
template <int SIZE, int HIGH_BITS, int FLAGS, int REST_BYTES>
struct KmLattice {
  KM_CONSTANT int points = SIZE > 0 ? 32 / SIZE : 0;
  KM_CONSTANT int high_bits = HIGH_BITS;
  KM_CONSTANT int flags = FLAGS;
  KM_CONSTANT int rest_bytes = REST_BYTES;
  KM_CONSTANT int scale_bits = FLAGS > 0 ? 3 : 4;
  KM_CONSTANT int entries = SIZE > 0 ? 256 << HIGH_BITS : 0;
};

// Each half of a strip is scale * number + offset, where the number comes from the code.
template <
    int BITS, KmCodes CODES, KmScales SCALES, int BLOCK, int GROUP, bool GROUPED, bool HAS_MIN, int ZERO,
    typename ON = KmLattice<0, 0, 0, 0>>
struct KmStrip {
  using Lattice = ON;
  KM_CONSTANT int bits = BITS;
  KM_CONSTANT int stored = ON::points > 0 ? ON::points / 4 + (ON::flags > 0 ? 0 : 1) : BITS;  // words
  KM_CONSTANT KmCodes codes = CODES;
  KM_CONSTANT KmScales scales = SCALES;
  KM_CONSTANT bool has_min = HAS_MIN;
  KM_CONSTANT int zero = ZERO;
  // A strip's factors are two words of up to four bytes: its block's, and its groups' if it has any.
  KM_CONSTANT int fields = HAS_MIN ? 2 : 1;
  KM_CONSTANT int block_strips = BLOCK > 32 ? BLOCK / 32 : 1;
  KM_CONSTANT int blocks = BLOCK == 16 ? 2 : 1;
  KM_CONSTANT int groups = GROUPED ? 32 / GROUP : 0;
  KM_CONSTANT int block_bytes = blocks * fields * (SCALES == km_none ? 0 : SCALES == km_f16 ? 2 : 1);
  KM_CONSTANT int group_bytes = ON::points > 0 ? ON::rest_bytes : groups * fields;

  uint words[BITS];
  float scale[2];
  float offset[2];
  const threadgroup float* codebook;
};

template <typename Strip>
struct KmMatrix {
  const device uint* codes;
  const device uchar* side;
  const device uint* finish;
  const threadgroup float* codebook;
  uint rows;
  uint strips;
  size_t start;  // the first row of the chosen expert
};

// Tiles may hang over the edges. A row past the last is the last again, and a strip past the last decodes to zeros.
template <typename Strip>
METAL_FUNC size_t km_row(KmMatrix<Strip> matrix, uint row) {
  return matrix.start + metal::min(row, matrix.rows - 1);
}

template <typename Strip>
METAL_FUNC const device uchar* km_side(KmMatrix<Strip> matrix, uint row) {
  const uint bytes = matrix.strips / Strip::block_strips * Strip::block_bytes + matrix.strips * Strip::group_bytes;
  return matrix.side + km_row(matrix, row) * bytes;
}

template <int BYTES>
METAL_FUNC uint km_word(const device uchar* words, uint index) {
  if (BYTES == 4) {
    return ((const device uint*)words)[index];
  }
  if (BYTES == 3) {
    return uint(words[3 * index]) | uint(words[3 * index + 1]) << 8 | uint(words[3 * index + 2]) << 16;
  }
  return BYTES == 2 ? uint(((const device ushort*)words)[index]) : BYTES == 1 ? uint(words[index]) : 0u;
}

template <typename Strip>
METAL_FUNC uint km_block_word(KmMatrix<Strip> matrix, uint row, uint index) {
  return km_word<Strip::block_bytes>(km_side(matrix, row), metal::min(index, matrix.strips - 1) / Strip::block_strips);
}

template <typename Strip>
METAL_FUNC float km_block_factor(uint word, int field) {
  if (Strip::scales == km_f16) {
    return float(as_type<half>(ushort(word >> (16 * field))));
  }
  const uint byte = (word >> (8 * field)) & 0xFF;
  if (Strip::scales == km_ue4m3) {
    return float(as_type<half>(ushort(byte << 7))) * 128.0f;
  }
  return Strip::scales == km_none ? 1.0f : as_type<float>(byte < 2 ? 0x200000u << byte : (byte - 1) << 23);
}

METAL_FUNC float km_group_factor(uint word, int field) {
  return float(as_type<int8_t>(uchar(word >> (8 * field))));
}

// Four words at a time, then two, then one. A packed vector needs only a word's alignment.
template <typename Strip>
METAL_FUNC void km_load_codes(thread Strip& strip, const device uint* words) {
  KM_UNROLL
  for (int i = 0; i < Strip::stored; i += 4) {
    const int left = Strip::stored - i;
    uint4 loaded = uint4(0u);
    if (Strip::stored % 4 == 0) {
      loaded = *(const device uint4*)(words + i);
    } else if (left >= 4) {
      loaded = uint4(*(const device packed_uint4*)(words + i));
    } else if (left >= 2) {
      loaded.xy = uint2(*(const device packed_uint2*)(words + i));
    }
    KM_UNROLL
    for (int j = 0; j < 4 && j < left; j++) {
      strip.words[i + j] = left < 4 && j == left / 2 * 2 ? words[i + j] : loaded[j];
    }
  }
}

// Replaces a lattice's stored words by its codes. Returns the groups' scales, a byte for each.
template <typename Strip>
METAL_FUNC uint km_look_up(thread Strip& strip, uint rest, const device uint* points) {
  using On = typename Strip::Lattice;
  const uint low[2] = {strip.words[0], strip.words[1 % Strip::stored]};
  const uint signs = strip.words[Strip::stored - 1];
  const uint flags = rest >> (On::points * On::high_bits);
  KM_UNROLL
  for (int word = 0; word < 4; word++) {
    uint codes = On::flags > 0 ? 0u - ((flags >> (On::flags > 1 ? word : 0)) & 1u) : signs >> word;
    codes = (codes & 0x11111111u) << 3;
    KM_UNROLL
    for (int part = 0; part < On::points / 4; part++) {
      const int point = word * (On::points / 4) + part;
      const uint high = (rest >> (point * On::high_bits)) & ((1u << On::high_bits) - 1u);
      codes |= points[((low[point / 4] >> (8 * (point % 4))) & 0xFFu) | high << 8] << (16 * part);
    }
    strip.words[word % Strip::bits] = codes;
  }
  const uint scales = flags >> On::flags;
  const uint mask = (1u << On::scale_bits) - 1u;
  return ((scales & mask) | ((scales >> On::scale_bits) & mask) << 8) * 2u + 0x0101u;
}

template <typename Strip>
METAL_FUNC Strip km_load(KmMatrix<Strip> matrix, uint row, uint index, uint block_word) {
  const uint held = metal::min(index, matrix.strips - 1);
  Strip strip;
  strip.codebook = matrix.codebook;
  km_load_codes(strip, matrix.codes + (km_row(matrix, row) * matrix.strips + held) * Strip::stored);
  const device uchar* groups = km_side(matrix, row) + matrix.strips / Strip::block_strips * Strip::block_bytes;
  uint group_word = km_word<Strip::group_bytes>(groups, held);
  if (Strip::Lattice::points > 0) {
    group_word = km_look_up(strip, group_word, matrix.finish);
  }
  KM_UNROLL
  for (int part = 0; part < 2; part++) {
    float scale = km_block_factor<Strip>(block_word, Strip::blocks == 2 ? part : 0);
    float minimum = Strip::has_min ? km_block_factor<Strip>(block_word, 1) : 0.0f;
    if (Strip::groups > 0) {
      const int field = Strip::groups == 2 ? part * Strip::fields : 0;
      scale *= km_group_factor(group_word, field);
      minimum *= km_group_factor(group_word, field + 1);
    }
    strip.scale[part] = index == held ? scale : 0.0f;
    strip.offset[part] = index != held ? 0.0f : Strip::has_min ? -minimum : -float(Strip::zero) * scale;
  }
  return strip;
}

template <typename Strip>
METAL_FUNC Strip km_load(KmMatrix<Strip> matrix, uint row, uint index) {
  return km_load(matrix, row, index, km_block_word(matrix, row, index));
}

// One strip of two or four rows, STRIDE apart. Lanes that differ only by 1 or by APART have the same rows, and are in
// the same block if blocks are long. Then each reads one row's block word, and takes the rest from the others.
template <int STRIDE, int APART, typename Strip, int ROWS>
METAL_FUNC void km_load_rows(thread Strip (&strips)[ROWS], KmMatrix<Strip> matrix, uint row, uint index, uint lane) {
  constexpr bool shared = Strip::block_strips >= 4;
  const uint own_row = row + (lane % 2 + lane / APART % 2 * 2) % ROWS * STRIDE;
  const uint own_word = shared ? km_block_word(matrix, own_row, index) : 0u;
  KM_UNROLL
  for (int r = 0; r < ROWS; r++) {
    const ushort reader = ushort((lane & ~uint(1 + APART)) + r % 2 + r / 2 * APART);
    strips[r] = shared ? km_load(matrix, row + r * STRIDE, index, metal::simd_shuffle(own_word, reader))
                      : km_load(matrix, row + r * STRIDE, index);
  }
}

template <typename Strip>
METAL_FUNC float km_number(thread const Strip& strip, int i) {
  const int word = i * Strip::bits / 32;
  const int shift = i * Strip::bits % 32;
  uint code = strip.words[word] >> shift;
  if (Strip::codes == km_float32) {
    return as_type<float>(code);
  } else if (Strip::codes == km_float16) {
    return float(as_type<half>(ushort(code)));
  } else if (Strip::codes == km_bfloat16) {
    return as_type<float>(code << 16);
  }
  if (shift + Strip::bits > 32) {
    code |= strip.words[(word + 1) % Strip::bits] << (32 - shift);
  }
  code &= 0xFFFFFFFFu >> (32 - Strip::bits);
  return Strip::codes == km_codebook ? strip.codebook[code] : float(code);
}

template <typename Strip>
METAL_FUNC float km_weight(thread const Strip& strip, int i) {
  return strip.scale[i / 16] * km_number(strip, i) + strip.offset[i / 16];
}

template <typename T, typename Strip>
METAL_FUNC void km_decode_sixteen(thread T (&target)[16], thread const Strip& strip, int from) {
  KM_UNROLL
  for (int i = 0; i < 16; i++) {
    target[i] = static_cast<T>(km_weight(strip, from + i));
  }
}

// Adds weights `from` and on, times each token's x. Each is decoded once, and scaled only after it is summed.
template <typename Strip, typename T, int TOKENS, int COUNT>
METAL_FUNC void km_add_dots(
    thread float (&totals)[TOKENS],
    thread const Strip& strip,
    int from,
    thread const T (&x)[TOKENS][COUNT]) {
  float dots[TOKENS] = {0.0f};
  float x_sums[TOKENS] = {0.0f};
  KM_UNROLL
  for (int i = from; i < from + COUNT; i++) {
    // Leave the code where it is and scale x, which all rows share. That saves a shift for each weight.
    const int shift = i * Strip::bits % 32;
    const bool in_place = Strip::codes == km_integers && shift + Strip::bits <= 32;
    const uint mask = 0xFFFFFFFFu >> (32 - Strip::bits) << shift;
    const float number = in_place ? float(strip.words[i * Strip::bits / 32] & mask) : km_number(strip, i);
    KM_UNROLL
    for (int t = 0; t < TOKENS; t++) {
      const float input = float(x[t][i - from]);
      dots[t] += number * (in_place ? input * (1.0f / float(1u << shift)) : input);
      x_sums[t] += input;
      if (i % 16 == 15 || i == from + COUNT - 1) {
        totals[t] += strip.scale[i / 16] * dots[t];
        totals[t] += Strip::has_min || Strip::zero != 0 ? strip.offset[i / 16] * x_sums[t] : 0.0f;
        dots[t] = x_sums[t] = 0.0f;
      }
    }
  }
}
