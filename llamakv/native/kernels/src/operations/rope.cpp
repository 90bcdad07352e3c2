// RoPE. Its angles are worked out once in a step, where llama.cpp does so twice in every layer.
#include <algorithm>
#include <array>

#include "floats.h"
#include "rope_table.h"

namespace llamakv {
namespace {

class Rope : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        if (!is_supported(node)) return false;
        const auto table = std::find_if(tables_.begin(), tables_.begin() + used_,
                                        [&](const RopeTable& each) { return each.suits(node); });
        if (table == tables_.end()) return false;
        if (table == tables_.begin() + used_) {
            table->reset(node);
            used_++;
        }
        shared_.takeovers.take(node, this).plan<RopeTable*>() = &*table;
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        RopeTable& table = *task.plan<RopeTable*>();
        table.fill(worker);
        kernels().rope(table.job(*task.node), worker);
    }

    void forget() override { used_ = 0; }

  private:
    bool is_supported(const Tensor& node) const {
        const auto params = params_of<RopeParams>(&node);
        const bool by_halves = params.mode == kRopeHalves || params.mode == kRopeSections ||
                               params.mode == kRopeInterleaved;
        const Tensor &positions = *node.src[kRopePositions], *divisors = node.src[kRopeDivisors];
        return (by_halves || params.mode == kRopeNeighbours) && params.size > 0 &&
               params.size % (kVectorFloats << by_halves) == 0 && node.ne[3] == 1 &&
               float_rows(node) && float_rows(*node.src[0]) && is_input(owner_of(positions)) &&
               (!divisors || is_input(*divisors)) && on_cpu_alone(node);
    }

    // Layers with a sliding window, and indexers, have settings of their own. DeepSeek 4.1 has
    // seven.
    std::array<RopeTable, 8> tables_;
    size_t used_ = 0;
};

}  // namespace

const Make make_rope = make<Rope>;

}  // namespace llamakv
