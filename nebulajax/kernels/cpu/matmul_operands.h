// Checks a matmul's optional operands against each other, and describes them to the kernels.
#pragma once

#include <algorithm>
#include <optional>

#include "problems.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

inline bool Holds(const ffi::AnyBuffer& buffer, ffi::DataType type, int64_t count) {
  return buffer.element_type() == type && static_cast<int64_t>(buffer.element_count()) == count;
}

inline std::optional<Format> FloatFormatOf(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Format::kFloat32;
    case ffi::F16: return Format::kFloat16;
    case ffi::U16: return Format::kBFloat16;
    case ffi::U8: return Format::kFloat8;
    default: return std::nullopt;
  }
}

class MatmulOperands {
 public:
  using Operand = std::optional<ffi::AnyBuffer>;

  Operand choices;  // Each token's, from a stack of matrices.

  // `present` has a bit for each operand, in the order below.
  MatmulOperands(ffi::RemainingArgs given, int64_t present) {
    size_t next = 0;
    for (Operand* operand : {&choices, &norm_scale_, &scales_, &fine_scales_, &offsets_,
                             &fine_offsets_, &levels_, &grid_table_, &grid_fields_}) {
      if (present & 1) {
        if (const auto buffer = given.get<ffi::AnyBuffer>(next++); buffer.has_value()) *operand = *buffer;
      }
      present >>= 1;
    }
  }

  // Fills in `problem`, whose sizes are set. Returns nothing if the operands do not fit them.
  std::optional<Format> Describe(const ffi::AnyBuffer& weights, int64_t matrices,
                                 Matmul& problem) const {
    if (problem.inner % kGroup != 0) return std::nullopt;
    if (norm_scale_) {
      if (!Holds(*norm_scale_, ffi::F32, problem.inner) || problem.gating) return std::nullopt;
      problem.norm_scale = static_cast<const float*>(norm_scale_->untyped_data());
    }
    problem.weight_bytes = weights.size_bytes() / matrices;
    const int64_t row_bits = 8 * problem.weight_bytes / problem.columns;
    const int bits = row_bits / problem.inner;
    if (!grid_table_ && row_bits % problem.inner != 0) return std::nullopt;
    const bool is_words = weights.element_type() == ffi::U32;
    if (!scales_) {
      if (is_words) return bits == 16 ? std::optional(Format::kPairs) : std::nullopt;
      const bool fits = bits > 8 && bits == 8 * int(ffi::ByteWidth(weights.element_type()));
      return fits ? FloatFormatOf(weights) : std::nullopt;
    }

    const int fine_bytes_a_group = bits == 3 || bits == 6 ? 2 : 1;
    const bool may_have_offsets = bits == 2 || bits == 4 || bits == 5;
    if (!TakeFactor(scales_, fine_scales_, matrices, fine_bytes_a_group, problem, problem.scales) ||
        !TakeFactor(offsets_, fine_offsets_, matrices, fine_bytes_a_group, problem, problem.offsets) ||
        (offsets_ && (levels_ || grid_table_ || !may_have_offsets))) {
      return std::nullopt;
    }
    if (!is_words) return bits == 8 ? FloatFormatOf(weights) : std::nullopt;
    if (grid_table_) return TakeGrid(row_bits / 32, problem);
    if (levels_) return bits == 4 ? TakeLevels(problem) : std::nullopt;
    switch (bits) {
      case 2: return Format::kCodes2;
      case 3: return Format::kCodes3;
      case 4: return Format::kCodes4;
      case 5: return Format::kCodes5;
      case 6: return Format::kCodes6;
      case 8: return Format::kCodes8;
      default: return std::nullopt;
    }
  }

 private:
  static bool TakeFactor(const Operand& coarse, const Operand& fine, int64_t matrices,
                         int fine_bytes_a_group, const Matmul& problem, Factor& factor) {
    if (!coarse) return true;
    const int64_t count = coarse->element_count() / (matrices * problem.columns);
    const std::optional<Format> format = FloatFormatOf(*coarse);
    if (count == 0 || problem.inner % (count * kGroup) != 0 || !format) return false;
    factor = {*format, coarse->untyped_data(), problem.inner / count};
    factor.coarse_bytes = coarse->size_bytes() / matrices;
    if (!fine) return true;
    factor.fine = static_cast<const int8_t*>(fine->untyped_data());
    factor.fine_bytes = problem.columns * problem.inner / kGroup * fine_bytes_a_group;
    return format == Format::kFloat16 && int64_t(fine->size_bytes()) == matrices * factor.fine_bytes;
  }

  std::optional<Format> TakeLevels(Matmul& problem) const {
    if (!Holds(*levels_, ffi::S8, 16)) return std::nullopt;
    problem.levels = static_cast<const int8_t*>(levels_->untyped_data());
    const auto is_small = [](int8_t level) { return -16 <= level && level < 16; };
    const bool are_small = std::all_of(problem.levels, problem.levels + 16, is_small);
    return are_small ? Format::kSmallLevels : Format::kLevels;
  }

  std::optional<Format> TakeGrid(int64_t row_words, Matmul& problem) const {
    if (!grid_fields_ || problem.scales.format != Format::kFloat16) return std::nullopt;
    Grid& grid = problem.grid;
    grid.table = static_cast<const uint32_t*>(grid_table_->untyped_data());
    grid.points = grid_table_->size_bytes() / (2 * sizeof(uint32_t));
    grid.fields = static_cast<const Octet*>(grid_fields_->untyped_data());
    grid.octets = grid_fields_->size_bytes() / sizeof(Octet);
    grid.words = row_words * problem.scales.span / problem.inner;
    const bool fits = 8 * grid.octets == problem.scales.span && 32 % grid.octets == 0;
    return fits ? std::optional(Format::kGrid) : std::nullopt;
  }

  Operand norm_scale_, scales_, fine_scales_, offsets_, fine_offsets_;
  Operand levels_, grid_table_, grid_fields_;
};
