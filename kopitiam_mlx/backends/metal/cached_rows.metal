// Reading a KV buffer, in which each row is one head of one token. `read` gives four neighbouring numbers.

template <typename Number, int SIZE>
struct KmPlainRows {
  const device Number* numbers;

  METAL_FUNC void read(thread float (&quad)[4], uint row, uint column) const {
    for (uint i = 0; i < 4; i++) {
      quad[i] = float(numbers[size_t(row) * SIZE + column + i]);
    }
  }
};

// MLX's affine form in 8 bits, as mlx/quantized.py stores it.
template <int SIZE, int GROUP>
struct KmQuantizedRows {
  const device uint* codes;
  const device float* scales;
  const device float* biases;

  METAL_FUNC void read(thread float (&quad)[4], uint row, uint column) const {
    const size_t place = size_t(row) * SIZE + column;
    const uint word = codes[place / 4];
    const float scale = scales[place / GROUP];
    const float bias = biases[place / GROUP];
    for (uint i = 0; i < 4; i++) {
      quad[i] = scale * float(word >> (8 * i) & 0xFF) + bias;
    }
  }
};
