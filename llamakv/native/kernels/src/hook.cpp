#include "hook.h"

#include <algorithm>
#include <cstring>
#include <new>

namespace llamakv {

// What a node that we have taken holds in its op_params.
struct Hook::Takeover {
    CustomParams custom;
    char displaced[sizeof(CustomParams)];  // The node's own parameters all fit here.
    void* detail;                          // Its AttentionPlan or PackedWeights.
    Op op;
    bool activations_ready;

    static Takeover of(const Tensor& node) {
        static_assert(sizeof(Takeover) == sizeof node.op_params);
        Takeover takeover;
        std::memcpy(&takeover, node.op_params, sizeof takeover);
        return takeover;
    }
};

void Hook::on_node(Tensor& node) noexcept {
    if (computed_) {
        computed_ = false;
        plans_.clear();
        last_input_ = nullptr;
    }
    // Only its own node, or a view of it, writes a tensor that is still to be read.
    if (&node == last_input_ || node.view_src == last_input_) last_input_ = nullptr;
    // A reused graph comes back as we left it, but with new inputs.
    if (node.op == Op::Custom) give_back(node);
    try {
        if (node.op == Op::FlashAttention && support_.attention(node)) take_attention(node);
        if (node.op == Op::MulMat && support_.matmul(node)) take_matmul(node);
    } catch (const std::bad_alloc&) {
        // The node is untouched, so llama.cpp computes it.
    }
}

void Hook::give_back(Tensor& node) {
    const Takeover takeover = Takeover::of(node);
    if (takeover.custom.function != compute) return;
    node.op = takeover.op;
    std::memset(node.op_params, 0, sizeof node.op_params);
    std::memcpy(node.op_params, takeover.displaced, sizeof takeover.displaced);
}

void Hook::take(Tensor& node, Kernel kernel, void* detail, bool activations_ready) {
    Takeover takeover{{compute, kAllThreads, this}, {}, detail, node.op, activations_ready};
    std::memcpy(takeover.displaced, node.op_params, sizeof takeover.displaced);
    std::memcpy(node.op_params, &takeover, sizeof takeover);
    node.op = Op::Custom;
    if (!(running() & kernel)) running_ |= kernel;
}

void Hook::take_attention(Tensor& node) {
    AttentionPlan& plan = plan_for(node);
    if (!plan.usable()) return;
    attention_scratch_.reserve(plan.scratch_bytes(node));
    take(node, kAttention, &plan);
}

AttentionPlan& Hook::plan_for(const Tensor& node) {
    // A graph that was abandoned before any of our nodes ran leaves its plans behind. If it is
    // reused, we meet a plan's first node again. If another is built in its place, the mask lacks
    // the mark that we leave in its op_params, which an input has no other use for.
    Tensor& mask = *node.src[kMask];
    auto stale = [&](const auto& plan) {
        return plan->mask == &mask && (plan->first_node == &node || !mask.op_params[0]);
    };
    plans_.erase(std::remove_if(plans_.begin(), plans_.end(), stale), plans_.end());
    mask.op_params[0] = 1;
    for (const auto& plan : plans_) {
        if (plan->mask == &mask && plan->fits(node)) return *plan;
    }
    return *plans_.emplace_back(std::make_unique<AttentionPlan>(node, variant_));
}

void Hook::take_matmul(Tensor& node) {
    const Tensor &weights = *node.src[0], &input = *node.src[1];
    activations_.reserve(
        variant_.activation_bytes(weights, input.ne[1] * input.ne[2] * input.ne[3]));
    PackedWeights* copy = packed(weights);
    if (!copy) return;
    // Q, K and V share their input, and so do the gate and up projections.
    const bool for_q8 = weights.type == Type::Q8_0;
    take(node, kMatmul, copy, &input == last_input_ && for_q8 == last_input_for_q8_);
    // We see no sign when a graph input, or the tensor under a view, changes.
    last_input_ = input.op == Op::None || input.view_src ? nullptr : &input;
    last_input_for_q8_ = for_q8;
}

PackedWeights* Hook::packed(const Tensor& weights) {
    const auto key = std::make_tuple(weights.data, weights.type, weights.ne[0], weights.ne[1]);
    if (auto found = weights_.find(key); found != weights_.end()) return &found->second;
    const size_t bytes = variant_.packed_bytes(weights);
    if (bytes > packing_budget_) return nullptr;
    const PackedWeights copy{arena_.allocate(bytes), false};
    packing_budget_ -= bytes;
    return &weights_.emplace(key, copy).first->second;
}

void Hook::compute(Tensor* node, int thread, int threads, void* user) {
    Hook& hook = *static_cast<Hook*>(user);
    const Takeover takeover = Takeover::of(*node);
    const Worker worker{hook.team_, thread, threads};
    // Reading first keeps the cache line shared between the cores.
    if (thread == 0 && !hook.computed_) hook.computed_ = true;
    if (takeover.op == Op::MulMat) {
        hook.variant_.multiply({node, static_cast<PackedWeights*>(takeover.detail),
                                hook.activations_.data(), takeover.activations_ready},
                               worker);
        return;
    }
    AttentionParams params;
    std::memcpy(&params, takeover.displaced, sizeof params);
    const auto& plan = *static_cast<const AttentionPlan*>(takeover.detail);
    hook.variant_.attend(plan.job(*node, params, hook.attention_scratch_.data()), worker);
}

}  // namespace llamakv
