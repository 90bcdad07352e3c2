// Flash attention.
#include <algorithm>

#include "attention_plan.h"
#include "operation.h"
#include "padded_heads.h"

namespace llamakv {
namespace {

bool cache_rows(const Tensor& cache) {
    const bool contiguous = (cache.type == Type::F16 && cache.nb[0] == sizeof(Half)) ||
                            (cache.type == Type::Q8_0 && cache.nb[0] == sizeof(BlockQ8_0)) ||
                            (cache.type == Type::Q4_0 && cache.nb[0] == sizeof(BlockQ4_0));
    return contiguous && cache.ne[0] <= kMaxHeadSize;
}

// With no mask, every token sees every cell.
bool is_plain_mask(const Tensor& node) {
    const Tensor *mask = node.src[kMask], *lists = node.src[kCellLists];
    if (!mask) return !lists;
    return is_input(*mask) && mask->type == Type::F16 && mask->ne[1] >= node.src[kQueries]->ne[1] &&
           mask->ne[2] == 1 && (lists ? is_input(*lists) : mask->ne[0] == node.src[kKeys]->ne[1]);
}

class Attention : public Operation {
  public:
    using Operation::Operation;

    const char* isa() const override { return shared_.set.attention.isa; }

    bool take(Tensor& node) override {
        if (!supports(node)) return false;
        const AttentionPlan& plan = plan_for(node);
        if (!plan.usable()) return false;
        const PaddedHeads padded(node, nullptr);
        shared_.workspaces.reserve(padded.bytes() + plan.scratch_bytes(padded.node()));
        shared_.takeovers.take(node, this).plan<Plans>() = {&plan, nullptr};
        return true;
    }

    bool prepare_for(Task& task, const Tokens& some, int64_t tokens) override {
        const Tensor& node = *task.node;
        if (node.ne[2] * node.ne[3] != tokens || PaddedHeads::needed(node)) return false;
        const auto& plan =
            pruned_plans_.emplace_back(std::make_unique<AttentionPlan>(node, kernels(), &some));
        shared_.workspaces.reserve(plan->scratch_bytes(node));
        task.plan<Plans>().pruned = plan.get();
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        const AttentionPlan& plan =
            task.only ? *task.plan<Plans>().pruned : *task.plan<Plans>().whole;
        auto attend = [&](const Tensor& node, char* scratch) {
            const AttentionJob job = plan.job(node, task.params_as<AttentionParams>(), scratch);
            kernels().attend(job, worker, kernels().on_tiles);
        };
        char* memory = shared_.workspaces.data();
        if (!PaddedHeads::needed(*task.node)) return attend(*task.node, memory);
        const PaddedHeads padded(*task.node, memory);
        padded.copy_sources(worker);
        worker.meet();
        attend(padded.node(), memory + padded.bytes());
        worker.meet();
        padded.copy_result(worker);
    }

    void forget() override {
        plans_.clear();
        pruned_plans_.clear();
    }

  private:
    struct Plans {
        const AttentionPlan *whole, *pruned;
    };

    const AttentionKernels& kernels() const { return shared_.set.attention.kernels; }

    bool supports(const Tensor& node) const {
        const Tensor &q = *node.src[kQueries], &k = *node.src[kKeys], &v = *node.src[kValues];
        const auto params = params_of<AttentionParams>(&node);
        const bool alibi = params.max_bias != 0;
        if (alibi || !elements(k) || node.src[kCellLists + 1]) return false;
        if (PaddedHeads::needed(node) && 2 * q.ne[1] < k.ne[1]) return false;
        return float_rows(node) && float_rows(q) && cache_rows(k) && cache_rows(v) &&
               k.ne[1] == v.ne[1] && k.ne[2] == v.ne[2] && k.ne[3] == v.ne[3] &&
               q.ne[2] % k.ne[2] == 0 && q.ne[3] % k.ne[3] == 0 && is_plain_mask(node) &&
               shared_.placement.cpu_only(k);
    }

    AttentionPlan& plan_for(const Tensor& node) {
        // A graph that was abandoned before any of our nodes ran leaves its plans behind. If it is
        // reused, we meet a plan's first node again. If another is built in its place, the mask
        // lacks the mark that we leave in its op_params, which an input has no other use for.
        if (Tensor* mask = node.src[kMask]) {
            auto stale = [&](const auto& plan) {
                return plan->mask == mask && (plan->first_node == &node || !mask->op_params[0]);
            };
            plans_.erase(std::remove_if(plans_.begin(), plans_.end(), stale), plans_.end());
            mask->op_params[0] = 1;
        }
        for (const auto& plan : plans_) {
            if (plan->fits(node)) return *plan;
        }
        return *plans_.emplace_back(std::make_unique<AttentionPlan>(node, kernels()));
    }

    std::vector<std::unique_ptr<AttentionPlan>> plans_, pruned_plans_;
};

}  // namespace

const Make make_attention = make<Attention>;

}  // namespace llamakv
