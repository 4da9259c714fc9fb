// Working memory that a kernel keeps from call to call.
#pragma once

#include <cstdint>
#include <vector>

#include "problems.h"

class Scratch {
 public:
  // Room for `count` values, aligned for any vector. It ends the use of what was taken before.
  template <typename Value>
  Value* Take(int64_t count) {
    const size_t lines = count * sizeof(Value) / kLineBytes + 1;
    if (lines_.size() < lines) lines_.resize(lines);
    return reinterpret_cast<Value*>(lines_.data());
  }

 private:
  struct alignas(kLineBytes) Line { char bytes[kLineBytes]; };
  std::vector<Line> lines_;
};
