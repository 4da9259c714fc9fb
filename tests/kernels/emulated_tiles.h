// Carries out AMX instructions on a processor that lacks them, by catching each as it is refused.
// So the kernels' own machine code is tested. It follows Intel's manual, and aborts where a
// processor would fault.
#pragma once

#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated {

struct Tile {
  int rows, bytes;
  uint8_t data[16][64];
};
inline thread_local Tile tiles[8];

inline void Require(bool condition) {
  if (!condition) std::abort();
}

template <typename Value>
Value At(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void Configure(const uint8_t* config) {
  Require(config[0] == 1);
  for (int at = 1; at < 64; ++at) Require(!config[at] || (16 <= at && at < 32) || (48 <= at && at < 56));
  for (int at = 0; at < 8; ++at) {
    tiles[at] = {config[48 + at], At<uint16_t>(config + 16 + 2 * at), {}};
    Require(tiles[at].rows <= 16 && tiles[at].bytes <= 64 && !tiles[at].rows == !tiles[at].bytes);
  }
}

inline Tile& Configured(int index) {
  Require(index < 8 && tiles[index].rows && tiles[index].bytes % 4 == 0);
  return tiles[index];
}

// `dot` gives the sum of the products within a word of each.
template <typename Sum, typename Dot>
void AddProducts(Tile& sums, const Tile& a, const Tile& b, Dot dot) {
  Require(&sums != &a && &sums != &b && &a != &b);
  Require(sums.rows == a.rows && sums.bytes == b.bytes && a.bytes == 4 * b.rows);
  for (int row = 0; row < sums.rows; ++row) {
    for (int at = 0; at < sums.bytes; at += 4) {
      Sum sum = At<Sum>(sums.data[row] + at);
      for (int k = 0; k < b.rows; ++k) sum += dot(a.data[row] + 4 * k, b.data[k] + at);
      std::memcpy(sums.data[row] + at, &sum, sizeof sum);
    }
  }
}

inline float DotPairs(const uint8_t* a, const uint8_t* b) {
  const auto widen = [](const uint8_t* from) {
    const uint32_t bits = At<uint16_t>(from) << 16;
    return At<float>(&bits);
  };
  return widen(a) * widen(b) + widen(a + 2) * widen(b + 2);
}

inline int32_t DotSignedByUnsigned(const uint8_t* a, const uint8_t* b) {
  int32_t sum = 0;
  for (int at = 0; at < 4; ++at) sum += int8_t(a[at]) * b[at];
  return sum;
}

inline void OnIllegalInstruction(int, siginfo_t*, void* context) {
  constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  enum Prefix { kNone, k66, kF3, kF2 };
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const uint8_t* const code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
  Require(code[0] == 0xc4 && (code[1] & 31) == 2);
  const int prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3];
  const int mod = code[4] >> 6, first = code[4] >> 3 & 7, second = code[4] & 7;
  const uint8_t* next = code + 5;

  int64_t address = 0, stride = 0;
  if (mod != 3) {
    int base = second;
    if (second == 4) {
      const int sib = *next++, index = (sib >> 3 & 7) | (~code[1] >> 3 & 8);
      stride = index == 4 ? 0 : registers[kRegisters[index]] << (sib >> 6);
      base = sib & 7;
    }
    const bool is_relative = mod == 0 && base == 5;
    if (mod == 1) address = int8_t(*next++);
    if (mod == 2 || is_relative) address = At<int32_t>(next), next += 4;
    address += is_relative ? int64_t(next) : registers[kRegisters[base | (~code[1] >> 2 & 8)]];
  }
  uint8_t* const memory = reinterpret_cast<uint8_t*>(address);

  if (opcode == 0x49 && prefix == kNone && mod != 3) {  // ldtilecfg
    Configure(memory + stride);
  } else if (opcode == 0x49 && prefix == kNone) {  // tilerelease
    std::memset(tiles, 0, sizeof tiles);
  } else if (opcode == 0x49 && prefix == kF2) {  // tilezero
    std::memset(Configured(first).data, 0, sizeof(Tile::data));
  } else if (opcode == 0x4b && (prefix == kF2 || prefix == kF3)) {  // tileloadd, tilestored
    Tile& tile = Configured(first);
    for (int row = 0; row < tile.rows; ++row) {
      if (prefix == kF2) std::memcpy(tile.data[row], memory + row * stride, tile.bytes);
      if (prefix == kF3) std::memcpy(memory + row * stride, tile.data[row], tile.bytes);
    }
  } else if (opcode == 0x5c && prefix == kF3) {  // tdpbf16ps
    AddProducts<float>(Configured(first), Configured(second), Configured(third), DotPairs);
  } else {  // tdpbsud
    Require(opcode == 0x5e && prefix == kF3);
    AddProducts<int32_t>(Configured(first), Configured(second), Configured(third), DotSignedByUnsigned);
  }
  registers[REG_RIP] = reinterpret_cast<greg_t>(next);
}

inline void CatchTileInstructions() {
  struct sigaction action = {};
  action.sa_sigaction = OnIllegalInstruction;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace emulated
