// One instruction set's kernels. `instruction_sets.h` sets the macros that this ends by clearing.

#include "vector.inc"
#include "matmul.inc"
#include "attention.inc"

constexpr InstructionSet kInstructionSet = {
    kLanes,          kPanel,           kTileRows,        Multiply<BFloat16>, Multiply<Float16>,
    Multiply<float>, Multiply<int8_t>, Attend<BFloat16>, Attend<float>};

#undef TARGET
#undef LANES
#undef HAS_X86_CONVERSIONS
