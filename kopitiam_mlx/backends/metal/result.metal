// An output from a row's sums. The constants come from the variant, which is written just before this.

METAL_FUNC float km_finish(float sum, const device float* finish, bool biased, uint row) {
  return biased ? sum * finish[0] + finish[1 + row] : sum * finish[0];
}

// gate * sigmoid(gate * (linear + cubic * gate^2)) * up. The exponent is never positive, so nothing overflows.
METAL_FUNC float km_activate(float gate, float up) {
  const float z = gate * (km_linear + km_cubic * gate * gate);
  const float small = metal::precise::exp(-metal::abs(z));
  return gate * ((z < 0.0f ? small : 1.0f) / (1.0f + small)) * up;
}

METAL_FUNC float km_result(
    float first,
    float second,
    const device float* first_finish,
    const device float* second_finish,
    uint row) {
  const float value = km_finish(first, first_finish, km_first_biased, row);
  if (!km_gated) {
    return value;
  }
  return km_activate(value, km_finish(second, second_finish, km_second_biased, row));
}
