// What the statements that writing.py generates can call. All of their arithmetic is in float32.

// The graph's elementwise functions. Maximum and minimum are written so that NaN stays NaN.
METAL_FUNC float km_add(float a, float b) { return a + b; }
METAL_FUNC float km_subtract(float a, float b) { return a - b; }
METAL_FUNC float km_multiply(float a, float b) { return a * b; }
METAL_FUNC float km_divide(float a, float b) { return a / b; }
METAL_FUNC float km_maximum(float a, float b) { return a > b || a != a ? a : b; }
METAL_FUNC float km_minimum(float a, float b) { return a < b || a != a ? a : b; }
METAL_FUNC float km_negative(float a) { return -a; }
METAL_FUNC float km_abs(float a) { return metal::abs(a); }
METAL_FUNC float km_square(float a) { return a * a; }
METAL_FUNC float km_sqrt(float a) { return metal::precise::sqrt(a); }
METAL_FUNC float km_rsqrt(float a) { return metal::precise::rsqrt(a); }
METAL_FUNC float km_exp(float a) { return metal::precise::exp(a); }
METAL_FUNC float km_tanh(float a) { return metal::precise::tanh(a); }

METAL_FUNC float km_sigmoid(float a) {
  const float small = km_exp(-metal::abs(a));
  return (a < 0.0f ? small : 1.0f) / (1.0f + small);
}

// Metal has no log1p. Adding 1 would lose most of a small number's digits, so that takes the series.
METAL_FUNC float km_logaddexp(float a, float b) {
  const float small = km_exp(-metal::abs(a - b));
  const float series = small * (1.0f - small * (0.5f - small / 3.0f));
  return km_maximum(a, b) + (small < 0.01f ? series : metal::precise::log(1.0f + small));
}

// One of a pair, turned by RoPE.
METAL_FUNC float km_rotated(float own, float partner, bool is_first, float angle) {
  return own * metal::precise::cos(angle) + (is_first ? -partner : partner) * metal::precise::sin(angle);
}

// A row of what a convolution sees: first its EARLIER rows of history, and then the step's tokens.
// The pointers' types are left open, because MLX puts a small array in constant memory.
template <uint EARLIER, uint CHANNELS, typename History, typename Rows>
METAL_FUNC float km_window(History history, Rows x, uint row, uint channel) {
  return row < EARLIER ? float(history[row * CHANNELS + channel]) : float(x[(row - EARLIER) * CHANNELS + channel]);
}

// A team is the TEAM threads that share a row: one simdgroup, or a whole threadgroup. Each member gets the result.
template <uint TEAM, bool IS_MAX>
METAL_FUNC float km_reduced(float own, threadgroup float* scratch, uint member) {
  float result = IS_MAX ? metal::simd_max(own) : metal::simd_sum(own);
  if (TEAM > 32) {
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The last reduction has been read.
    if (member % 32 == 0) {
      scratch[member / 32] = result;
    }
    metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // This one has been written.
    result = scratch[0];
    for (uint simdgroup = 1; simdgroup < TEAM / 32; simdgroup++) {
      result = IS_MAX ? km_maximum(result, scratch[simdgroup]) : result + scratch[simdgroup];
    }
  }
  return result;
}

// A whole number that sorts as the float does. Even NaN gets a place, so that a router never names an unknown expert.
METAL_FUNC uint km_sort_key(float value) {
  const uint bits = value == 0.0f ? 0u : as_type<uint>(value);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A stable argsort by a threadgroup, in which each key's place is the number of keys that go before it.
template <uint TEAM, uint COUNT>
METAL_FUNC void km_sort(const threadgroup uint* keys, threadgroup uint* order, uint member) {
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The keys have been written.
  for (uint index = member; index < COUNT; index += TEAM) {
    const uint key = keys[index];
    uint place = 0;
    for (uint other = 0; other < COUNT; other++) {
      place += uint(keys[other] < key || (keys[other] == key && other < index));
    }
    order[place] = index;
  }
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);  // The order has been written.
}
