// Takes over nodes of one context's graphs.
//
// llama.cpp shows the hook every node of a graph, in order and on one thread, after it has set the
// inputs and before it computes any of them. All that can fail happens then: a node that we cannot
// take, or find no memory for, is left as it was. One that we take becomes a custom op.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "attention_plan.h"
#include "memory.h"
#include "support.h"

namespace llamakv {

class Hook {
  public:
    enum Kernel : unsigned { kAttention = 1, kMatmul = 2 };

    Hook(const Variant& variant, Lookup lookup) : variant_(variant), support_(lookup) {}

    void allow_packing(size_t bytes) { packing_budget_ = bytes; }
    void on_node(Tensor& node) noexcept;
    unsigned running() const { return running_.load(std::memory_order_relaxed); }

  private:
    struct Takeover;

    void give_back(Tensor& node);
    void take(Tensor& node, Kernel kernel, void* detail, bool activations_ready = false);
    void take_attention(Tensor& node);
    void take_matmul(Tensor& node);
    AttentionPlan& plan_for(const Tensor& node);
    PackedWeights* packed(const Tensor& weights);
    static void compute(Tensor* node, int thread, int threads, void* hook);

    const Variant& variant_;
    const Support support_;
    Team team_;
    std::atomic<unsigned> running_{0};
    bool computed_ = false;  // A node has run since the hook was last called.

    std::vector<std::unique_ptr<AttentionPlan>> plans_;
    Scratch attention_scratch_;

    std::map<std::tuple<const char*, Type, int64_t, int64_t>, PackedWeights> weights_;
    Arena arena_;
    size_t packing_budget_ = 0;
    Scratch activations_;
    const Tensor* last_input_ = nullptr;  // What activations_ will hold by this point of the graph,
    bool last_input_for_q8_ = false;      // and in which of the two forms.
};

}  // namespace llamakv
