// Which instruction set's kernels compute each family of operations.
#pragma once

#include <optional>

#include "jobs.h"

namespace llamakv {

template <class Kernels>
struct Choice {
    const char* isa;
    Kernels kernels;
};

struct InstructionSet {
    Choice<MatmulKernels> matmul;
    Choice<AttentionKernels> attention;
    Choice<FloatKernels> floats;
    // Whether it gives a known product. On a faulty virtual CPU, finding that out may crash.
    bool (*works)() = [] { return true; };

    // The same, with wide multiplication and wide attention on tiles.
    InstructionSet with_tiles(const char* name, const TileKernels& tiles) const;
};

// Nothing unless it is built in and this CPU claims to run it. None of its instructions is run.
std::optional<InstructionSet> find_instruction_set(const char* name);

}  // namespace llamakv
