// As `sampling.best`, for one row.

TARGET Best FindBest(const float* scores, int64_t size) {
  const int64_t whole = size / kLanes * kLanes;
  float tail[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    tail[lane] = whole + lane < size ? scores[whole + lane] : -INFINITY;
  }
  Floats peaks = Load(tail), unordered = peaks;
  for (int64_t at = 0; at < whole; at += kLanes) {
    const Floats own = Load(scores + at);
    peaks = own > peaks ? own : peaks, unordered = own != own ? own : unordered;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (std::isnan(unordered[lane])) return {0, NAN, 0};
  }
  const float peak = Largest(peaks);
  const int32_t first = std::find(scores, scores + size, peak) - scores;
  if (std::isinf(peak)) return {first, peak, 0};
  Floats totals = Exp(Load(tail) - peak);
  for (int64_t at = 0; at < whole; at += kLanes) totals += Exp(Load(scores + at) - peak);
  return {first, peak, 1 / Sum(totals)};
}
