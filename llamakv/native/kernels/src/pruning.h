// Spares the last layer the tokens that give no logits.
//
// llama.cpp picks out those that do only after that layer's attention. For the others, their keys
// and values are all that is needed. So we work back from the picking, through the nodes that keep
// each token to itself and that nothing else reads, and have ours compute only the picked tokens.
#pragma once

#include <array>

#include "placement.h"
#include "takeovers.h"

namespace llamakv {

class Pruning {
  public:
    Pruning(const Placement& placement, const Takeovers& takeovers, const History& history)
        : placement_(placement), takeovers_(takeovers), history_(history) {}

    // For each node that computes anything, once it is the last of the history.
    void on_node(const Tensor& node) noexcept;
    // The nodes that it has seen have been computed.
    void forget() { pruned_count_ = 0; }
    // How many of the last graph's nodes compute only the picked tokens.
    int pruned_tasks() const;

  private:
    static constexpr size_t kReach = 64;  // It goes back by so many nodes at most.

    struct Pruned {
        const Tensor* node;
        Task* task;  // Null if it is llama.cpp's.
    };

    size_t distance_to_sources(const Tensor& node) const;
    bool is_pruned(const Tensor& node) const;
    bool reads_pruned(const Tensor& node) const;
    bool picks_tokens(const Tensor& node) const;
    void prune_before(const Tensor& picking);
    bool is_read_only_where_picked(size_t distance, int64_t tokens) const;
    void undo();

    const Placement& placement_;
    const Takeovers& takeovers_;
    const History& history_;
    std::array<Pruned, kReach> pruned_{};
    size_t pruned_count_ = 0;
    Tokens picked_{};
};

}  // namespace llamakv
