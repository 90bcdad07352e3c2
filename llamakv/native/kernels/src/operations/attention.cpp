// Flash attention.
#include <algorithm>

#include "attention_plan.h"
#include "operation.h"

namespace llamakv {
namespace {

bool cache_rows(const Tensor& cache) {
    const bool contiguous = (cache.type == Type::F16 && cache.nb[0] == sizeof(Half)) ||
                            (cache.type == Type::Q8_0 && cache.nb[0] == sizeof(BlockQ8_0));
    return contiguous && cache.ne[0] % 16 == 0 && cache.ne[0] <= kMaxHeadSize;
}

class Attention : public Operation {
  public:
    using Operation::Operation;

    const char* isa() const override { return shared_.set.attention.isa; }

    bool take(Tensor& node) override {
        if (!supports(node)) return false;
        const AttentionPlan& plan = plan_for(node);
        if (!plan.usable()) return false;
        shared_.workspaces.reserve(plan.scratch_bytes(node));
        shared_.takeovers.take(node, this).plan<const AttentionPlan*>() = &plan;
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        const AttentionJob job = task.plan<const AttentionPlan*>()->job(
            *task.node, task.params_as<AttentionParams>(), shared_.workspaces.data());
        kernels().attend(job, worker, kernels().on_tiles);
    }

    void forget() override { plans_.clear(); }

  private:
    const AttentionKernels& kernels() const { return shared_.set.attention.kernels; }

    bool supports(const Tensor& node) const {
        const Tensor &q = *node.src[kQueries], &k = *node.src[kKeys], &v = *node.src[kValues];
        const Tensor *mask = node.src[kMask], *lists = node.src[kCellLists];
        const auto params = params_of<AttentionParams>(&node);
        const bool alibi = params.max_bias != 0;
        if (alibi || !elements(k) || !mask || node.src[kCellLists + 1]) return false;
        return float_rows(node) && float_rows(q) && cache_rows(k) && cache_rows(v) &&
               k.ne[1] == v.ne[1] && k.ne[2] == v.ne[2] && k.ne[3] == v.ne[3] &&
               q.ne[2] % k.ne[2] == 0 && q.ne[3] % k.ne[3] == 0 &&  //
               is_input(*mask) && mask->type == Type::F16 && mask->ne[1] >= q.ne[1] &&
               mask->ne[2] == 1 && (lists ? is_input(*lists) : mask->ne[0] == k.ne[1]) &&
               shared_.placement.cpu_only(k);
    }

    AttentionPlan& plan_for(const Tensor& node) {
        // A graph that was abandoned before any of our nodes ran leaves its plans behind. If it is
        // reused, we meet a plan's first node again. If another is built in its place, the mask
        // lacks the mark that we leave in its op_params, which an input has no other use for.
        Tensor& mask = *node.src[kMask];
        auto stale = [&](const auto& plan) {
            return plan->mask == &mask && (plan->first_node == &node || !mask.op_params[0]);
        };
        plans_.erase(std::remove_if(plans_.begin(), plans_.end(), stale), plans_.end());
        mask.op_params[0] = 1;
        for (const auto& plan : plans_) {
            if (plan->mask == &mask && plan->fits(node)) return *plan;
        }
        return *plans_.emplace_back(std::make_unique<AttentionPlan>(node, kernels()));
    }

    std::vector<std::unique_ptr<AttentionPlan>> plans_;
};

}  // namespace

const Make make_attention = make<Attention>;

}  // namespace llamakv
