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

    // The same, with wide multiplication and wide attention on tiles. Nothing if they do not work.
    std::optional<InstructionSet> with_tiles(const char* name, const TileKernels& tiles) const;
};

// Nothing unless it is built in and this CPU can run it.
std::optional<InstructionSet> find_instruction_set(const char* name);

}  // namespace llamakv
