// One row of logits, as the threads of a threadgroup look through it together. Every thread must make every call.
//
// A token's depth is how far its logit lies under the greatest. Each filter keeps the tokens down to some depth, which is
// found by bisection, so nothing is sorted. A pass reads only the blocks whose greatest logit is shallow enough.

METAL_FUNC float km_weight(float depth) {
  return metal::precise::exp(-metal::min(depth, KM_NEGLIGIBLE));
}

// What one pass finds of the tokens down to some depth.
struct KmTally {
  float count;
  float weight;
  float deepest;
  float next;  // the least depth of any other token

  METAL_FUNC void take(uint token, float depth) {
    count += 1.0f;
    weight += km_weight(depth);
    deepest = metal::max(depth, deepest);
  }

  METAL_FUNC void pass_over(float depth) {
    next = depth < next ? depth : next;
  }
};

struct KmRow {
  const device float* logits;
  const device float* summaries;
  threadgroup float* scratch;  // a number for each simdgroup
  uint vocabulary;
  uint blocks;
  uint simdgroup;
  uint lane;
  float greatest;

  // Gives lane i the value of simdgroup i, and any further lane `otherwise`.
  METAL_FUNC float exchanged(float value, float otherwise) const {
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (lane == 0) {
      scratch[simdgroup] = value;
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return lane < KM_SIMDGROUPS ? scratch[lane] : otherwise;
  }

  METAL_FUNC float sum_of_all(float value) const {
    return simd_sum(exchanged(simd_sum(value), 0.0f));
  }

  METAL_FUNC float max_of_all(float value) const {
    return simd_max(exchanged(simd_max(value), -KM_LARGEST));
  }

  METAL_FUNC float min_of_all(float value) const {
    return -max_of_all(-value);
  }

  // Neighbouring blocks go to different simdgroups, because the likely tokens often have neighbouring ids.
  METAL_FUNC uint block_of(uint first_block, uint of_lane) const {
    return first_block + of_lane * KM_SIMDGROUPS + simdgroup;
  }

  METAL_FUNC float depth_of_block(uint block) const {
    return block < blocks ? greatest - summaries[block * 2] : KM_LARGEST;
  }

  // Shows the visitor each token of each block that reaches up to this depth, and the depth of each other block.
  template <typename Visitor>
  METAL_FUNC void visit(float most_depth, thread Visitor& visitor) const {
    for (uint first_block = 0; first_block < blocks; first_block += KM_SIMDGROUPS * 32) {
      const float block_depth = depth_of_block(block_of(first_block, lane));
      const bool is_needed = block_depth <= most_depth;
      if (!is_needed) {
        visitor.pass_over(block_depth);
      }
      for (uint lanes = simd_sum(uint(is_needed) << lane); lanes != 0; lanes &= lanes - 1) {
        const uint start = block_of(first_block, metal::ctz(lanes)) * KM_BLOCK;
        for (uint token = start + lane; token < metal::min(start + KM_BLOCK, vocabulary); token += 32) {
          const float depth = greatest - logits[token];
          if (depth <= most_depth) {
            visitor.take(token, depth);
          } else {
            visitor.pass_over(depth);
          }
        }
      }
    }
  }
};

METAL_FUNC KmTally km_tally(thread const KmRow& row, float most_depth) {
  KmTally own = {0.0f, 0.0f, 0.0f, KM_LARGEST};
  row.visit(most_depth, own);
  return {row.sum_of_all(own.count), row.sum_of_all(own.weight), row.max_of_all(own.deepest), row.min_of_all(own.next)};
}

// The least depth down to which the tokens' count or weight is over the target, or `most_depth` if that is less.
// Each pass moves a bound to a real token's depth. Probes start shallow, where a pass reads few blocks.
METAL_FUNC float km_depth_past(thread const KmRow& row, bool is_count, float target, float most_depth) {
  float low = 0.0f;
  float high = most_depth;
  while (low < high) {
    const float middle = metal::min(0.5f * (low + high), 1.25f * low + 2.0f);
    const KmTally tally = km_tally(row, middle < high ? middle : low);
    if ((is_count ? tally.count : tally.weight) > target) {
      high = tally.deepest;
    } else {
      low = tally.next;
    }
  }
  return high;
}

// `-log(1 - uniform)`. Subtracting a small sample from 1 would lose its precision, so those take the series.
METAL_FUNC float km_exponential_sample(uint token, uint first_key, uint second_key) {
  const uint hashed = km_hash(km_hash(token ^ first_key) ^ second_key);
  const float u = metal::min(float(hashed >> 1 | 1) * KM_UNIFORM_SCALE, KM_MOST_UNIFORM);
  const float series = u * (1.0f + u * (1.0f / 2 + u * (1.0f / 3 + u * (1.0f / 4 + u * (1.0f / 5 + u / 6)))));
  return u < 0.0625f ? series : -metal::precise::log(1.0f - u);
}

// One thread's leader in the race. The greatest quotient wins, and of equals the first token.
struct KmRace {
  float temperature;
  uint first_key;
  uint second_key;
  float quotient;
  uint leader;

  METAL_FUNC void take(uint token, float depth) {
    float own = 1.0f;
    if (temperature > 0.0f) {
      own = km_weight(depth / temperature) / km_exponential_sample(token, first_key, second_key);
    }
    if (own > quotient || (own == quotient && token < leader)) {
      quotient = own;
      leader = token;
    }
  }

  METAL_FUNC void pass_over(float depth) {}
};
