// What every kernel shares: decoding 32 weights of one row.
// The layout is PackedMatrix's. MLX puts its own utils.h before this, so names here start with km_ or Km.

#define KM_CONSTANT static constant constexpr const
#define KM_UNROLL _Pragma("clang loop unroll(full)")

KM_CONSTANT int km_step = 32;

enum KmCodes { km_integers, km_codebook, km_float32, km_float16, km_bfloat16 };
enum KmScales { km_none, km_f16, km_e8m0, km_ue4m3 };

// One step of one row. Each half of it is scale * number + offset, where the number comes from the code.
template <int BITS, KmCodes CODES, KmScales SCALES, int BLOCK, int GROUP, bool GROUPED, bool HAS_MIN, int ZERO>
struct KmStep {
  KM_CONSTANT int bits = BITS;
  KM_CONSTANT KmCodes codes = CODES;
  KM_CONSTANT KmScales scales = SCALES;
  KM_CONSTANT int block = BLOCK;
  KM_CONSTANT int group = GROUP;
  KM_CONSTANT bool grouped = GROUPED;
  KM_CONSTANT bool has_min = HAS_MIN;
  KM_CONSTANT int zero = ZERO;

  uint words[BITS];
  float scale[2];
  float offset[2];
};

template <typename Step>
METAL_FUNC float km_block_factor(const device uchar* field, uint index) {
  if (Step::scales == km_f16) {
    return float(((const device half*)field)[index]);
  }
  const uint byte = field[index];
  if (Step::scales == km_ue4m3) {
    return float(as_type<half>(ushort(byte << 7))) * 128.0f;
  }
  return as_type<float>(byte < 2 ? 0x200000u << byte : (byte - 1) << 23);
}

// The widest loads that a step's alignment allows.
template <typename Step>
METAL_FUNC void km_load_words(thread Step& step, const device uint* words) {
  constexpr int width = Step::bits % 4 == 0 ? 4 : Step::bits % 2 == 0 ? 2 : 1;
  KM_UNROLL
  for (int i = 0; i < Step::bits; i += width) {
    uint4 loaded = uint4(0u);
    if (width == 4) {
      loaded = *(const device uint4*)(words + i);
    } else if (width == 2) {
      loaded.xy = *(const device uint2*)(words + i);
    } else {
      loaded.x = words[i];
    }
    KM_UNROLL
    for (int j = 0; j < width; j++) {
      step.words[i + j] = loaded[j];
    }
  }
}

template <typename Step, typename Code>
METAL_FUNC Step km_load(const device Code* codes, const device uchar* side, size_t row, uint index, uint columns) {
  Step step;
  km_load_words(step, (const device uint*)codes + (row * (columns / km_step) + index) * Step::bits);

  constexpr uint fields = Step::has_min ? 2 : 1;
  const uint block_bytes = columns / Step::block * (Step::scales == km_f16 ? 2 : Step::scales == km_none ? 0 : 1);
  const uint group_bytes = Step::grouped ? columns / Step::group : 0;
  const device uchar* blocks = side + row * (fields * (block_bytes + group_bytes));
  const device int8_t* groups = (const device int8_t*)(blocks + fields * block_bytes);
  KM_UNROLL
  for (int part = 0; part < 2; part++) {
    const uint column = index * km_step + (Step::group == 16 ? 16 * part : 0);
    const uint block = column / Step::block;
    const uint group = column / Step::group;
    float scale = Step::scales == km_none ? 1.0f : km_block_factor<Step>(blocks, block);
    float minimum = Step::has_min ? km_block_factor<Step>(blocks + block_bytes, block) : 0.0f;
    if (Step::grouped) {
      scale *= float(groups[group]);
      minimum *= Step::has_min ? float(groups[group_bytes + group]) : 0.0f;
    }
    step.scale[part] = scale;
    step.offset[part] = Step::has_min ? -minimum : -float(Step::zero) * scale;
  }
  return step;
}

template <typename Step>
METAL_FUNC float km_number(thread const Step& step, int i, const threadgroup float* codebook) {
  const int word = i * Step::bits / 32;
  const int shift = i * Step::bits % 32;
  uint code = step.words[word] >> shift;
  if (Step::codes == km_float32) {
    return as_type<float>(code);
  } else if (Step::codes == km_float16) {
    return float(as_type<half>(ushort(code)));
  } else if (Step::codes == km_bfloat16) {
    return as_type<float>(code << 16);
  }
  if (shift + Step::bits > 32) {
    code |= step.words[(word + 1) % Step::bits] << (32 - shift);
  }
  code &= 0xFFFFFFFFu >> (32 - Step::bits);
  return Step::codes == km_codebook ? codebook[code] : float(code);
}

template <typename Step>
METAL_FUNC float km_weight(thread const Step& step, int i, const threadgroup float* codebook) {
  return step.scale[i / 16] * km_number(step, i, codebook) + step.offset[i / 16];
}

// The step's weights times x, with each scale and offset applied once. x_sums holds the sum of each half of x.
template <typename Step>
METAL_FUNC float km_dot(
    thread const Step& step,
    thread const float* x,
    thread const float* x_sums,
    const threadgroup float* codebook) {
  float sums[2] = {0.0f, 0.0f};
  KM_UNROLL
  for (int i = 0; i < km_step; i++) {
    const int shift = i * Step::bits % 32;
    if (Step::codes == km_integers && shift + Step::bits <= 32) {
      // Leave the code where it is and scale x, which all rows share. That saves a shift for each weight.
      const uint in_place = step.words[i * Step::bits / 32] & (0xFFFFFFFFu >> (32 - Step::bits) << shift);
      sums[i / 16] += float(in_place) * (x[i] * (1.0f / float(1u << shift)));
    } else {
      sums[i / 16] += km_number(step, i, codebook) * x[i];
    }
  }
  const float scaled = step.scale[0] * sums[0] + step.scale[1] * sums[1];
  if (Step::has_min || Step::zero != 0) {
    return scaled + step.offset[0] * x_sums[0] + step.offset[1] * x_sums[1];
  }
  return scaled;
}

// Lanes index a codebook differently from each other, which is slow in constant memory.
template <typename First, typename Second>
METAL_FUNC void km_share_codebooks(const constant float* values, threadgroup float* table, uint thread_index) {
  if (First::codes == km_codebook || Second::codes == km_codebook) {
    if (thread_index < 32) {
      table[thread_index] = values[thread_index];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }
}
