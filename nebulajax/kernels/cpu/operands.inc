// The operands that a matmul computes on its way, as `models.operands` defines them.

TARGET void Normalize(const float* x, const float* scale, float epsilon, int64_t size, float* out) {
  Floats squares = {};
  for (int64_t k = 0; k < size; k += kLanes) squares += Load(x + k) * Load(x + k);
  const float inverse = 1 / std::sqrt(Sum(squares) / size + epsilon);
  for (int64_t k = 0; k < size; k += kLanes)
    Store(out + k, Load(x + k) * inverse * Load(scale + k));
}

TARGET void Gate(const float* x, const Activation& own, int64_t size, float* out) {
  const Floats most = Splat(own.limit);
  for (int64_t k = 0; k < size; k += kLanes) {
    Floats gate = Load(x + k), up = Load(x + size + k);
    gate = gate > most ? most : gate, up = up > most ? most : up < -most ? -most : up;
    const Floats opened = gate * Sigmoid(gate * (own.linear + own.cubic * gate * gate));
    Store(out + k, opened * (up + own.shift));
  }
}
