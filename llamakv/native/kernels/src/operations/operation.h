// What it takes to compute one kind of node. hook.cpp has the table of them.
#pragma once

#include <memory>

#include "../instruction_sets.h"
#include "../placement.h"
#include "../takeovers.h"
#include "weights.h"

namespace llamakv {

// What the operations of one context share.
struct Shared {
    const InstructionSet set;
    Placement placement;
    History history{};
    Takeovers takeovers{history};
    WeightStore weights{set.matmul.kernels};
    Scratch workspaces{};  // A node may use it as it likes, and keeps nothing in it.
    // The hook clears this when a node may write to that tensor.
    const Tensor* unchanged = nullptr;
};

class Operation {
  public:
    explicit Operation(Shared& shared) : shared_(shared) {}
    virtual ~Operation() = default;

    virtual const char* isa() const = 0;
    // Does all that can fail, and then takes the node over, or leaves it. It is given only nodes
    // that are not empty, and whose tensors are all in the CPU's memory. It may throw bad_alloc.
    virtual bool take(Tensor& node) = 0;
    // Does all that can fail for a task that may be told to compute `only` these tokens, of so
    // many. It then writes zeros for the others. False if it cannot. It may throw bad_alloc.
    virtual bool prepare_for(Task&, const Tokens&, int64_t) { return false; }
    // Whether one thread does the task sooner than several, with their barrier.
    virtual bool is_small(Task&) const { return false; }
    // Such a task ends its convoy, since ggml asks whether to abort only between convoys.
    virtual bool may_take_long(Task&) const { return false; }
    // What this thread of the task reads first from memory, and may fetch while it waits.
    virtual Bytes first_reads(Task&, const Worker&) const { return {}; }
    // Called on each of ggml's threads.
    virtual void run(Task& task, const Worker& worker) = 0;
    // The nodes that it has taken have been computed, so what it noted about them is stale.
    virtual void forget() {}

  protected:
    Shared& shared_;
};

using Make = std::unique_ptr<Operation> (*)(Shared&);

template <class Kind>
std::unique_ptr<Operation> make(Shared& shared) {
    return std::make_unique<Kind>(shared);
}

extern const Make make_attention, make_matmul, make_lookup, make_hadamard;
extern const Make make_router, make_experts, make_expert_biases, make_expert_factors;
extern const Make make_delta_net, make_delta_net_copy, make_scan, make_scan_copy;
extern const Make make_column_join, make_column_copy, make_convolution, make_convolution_silu;
extern const Make make_norm, make_norm_weights, make_norm_scale, make_norm_bias;
extern const Make make_row_scale, make_sum, make_activation, make_sort, make_padding, make_halving;
extern const Make make_rope, make_cache_rows;

}  // namespace llamakv
