// Takes over nodes of one context's graphs.
//
// llama.cpp shows the hook every node of a graph, in order and on one thread, after it has set the
// inputs and before it computes any of them. All that can fail happens then: a node that we cannot
// take, or find no memory for, is left as it was. One that we take becomes a custom op.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "foresight.h"
#include "operations/operation.h"
#include "pruning.h"

namespace llamakv {

class Hook {
  public:
    Hook(const InstructionSet& set, Lookup lookup);

    Placement& placement() { return shared_.placement; }
    WeightStore& weights() { return shared_.weights; }
    const Pruning& pruning() const { return pruning_; }
    void observe(Observer observer) { shared_.takeovers.observe(observer); }
    void on_node(Tensor& node) noexcept;
    // Such as "matmul:amx" if that row of the table has taken a node, "" if not, null past the end.
    const char* running(size_t row) const;

  private:
    struct Row {
        Op op;
        std::unique_ptr<Operation> operation;
        std::string label;
    };

    // To each row for its op in turn, until one takes it.
    void offer(Tensor& node) noexcept;

    Shared shared_;
    Pruning pruning_{shared_.placement, shared_.takeovers, shared_.history};
    Foresight foresight_;
    std::vector<Row> rows_;
    std::atomic<unsigned> running_{0};  // A bit for each row.
};

}  // namespace llamakv
