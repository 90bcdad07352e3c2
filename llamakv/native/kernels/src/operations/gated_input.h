// A gate, such as SwiGLU, that the multiplication after it computes as it converts its inputs.
//
// The product may be where the gate's sources were, so threads must meet before they write it.
#pragma once

#include "operation.h"

namespace llamakv {

// Null unless a gate gives this input, and may be left to the node that is being taken.
inline Task* gate_that_gives(const Tensor& input, const Shared& shared) {
    // With another device, a node that reads the gate might come after this one has been computed.
    const bool fits = &input == shared.history.last() && !(input.flags & kOutput) &&
                      shared.placement.cpu_is_alone();
    return fits ? shared.takeovers.pending(input, Op::Gate) : nullptr;
}

// If no other node reads them, a thread's rows all go to one `spare` row, which stays cached.
inline const float* gated_row(Task& gate, int64_t row, int64_t spare, const Shared& shared) {
    float* to = gate.node->row<float>(gate.readers == 1 ? spare : row);
    shared.set.floats.kernels.activate_stretch(gate.plan<ActivationJob>(), row,
                                               {0, gate.node->ne[0]}, to);
    return to;
}

}  // namespace llamakv
