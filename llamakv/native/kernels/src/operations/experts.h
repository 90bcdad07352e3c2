// What the experts' multiplication shares with the nodes that it absorbs.
#pragma once

#include "operation.h"

namespace llamakv {

struct ExpertsPlan {
    static constexpr int kMostMultipliers = 3;

    Weights* weights;
    const Multiplier* multipliers[kMostMultipliers];  // Those that an expert may need,
    int multiplier_count;                             // from the narrowest on.
    // Where things lie in the workspaces, after the groups.
    size_t converted_at[kMostMultipliers];  // For each multiplier.
    size_t workspaces_at, workspace_bytes, gathered_bytes;
    // The nodes that are skipped. Any may be null.
    Task* gate;             // It gives the inputs.
    const Tensor* biases;   // A row for each expert, which is added to its results.
    const Tensor* factors;  // A number for each pick, which then multiplies them.
};

}  // namespace llamakv
