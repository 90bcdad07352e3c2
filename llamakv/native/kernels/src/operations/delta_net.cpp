// A gated delta net, and the copies of its states.
#include "floats.h"

namespace llamakv {
namespace {

class DeltaNet : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor& values = *node.src[kDeltaValues];
        for (int source = 0; source <= kStates; source++) {
            if (!float_rows(*node.src[source])) return false;
        }
        const bool one_state = node.op_params[0] == 1, one_decay = node.src[kLogDecays]->ne[0] == 1;
        const bool fits = values.ne[0] % kVectorFloats == 0 && values.ne[0] <= kMaxHeadSize;
        if (!one_state || !one_decay || !fits || !on_cpu_alone(node)) return false;
        // The result holds the outputs, and then the new states.
        shared_.takeovers.take(node, this).plan<DeltaNetJob>() = {
            &node, node.src[kStates]->at<float>(0), node.at<float>(0) + elements(values)};
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().delta_net(task.plan<DeltaNetJob>(), worker);
    }
};

// llama.cpp gathers a delta net's states from their cache, and copies the new ones back. When each
// goes back to where it came from, both nodes are skipped and the states are updated in place.
class StateCopy : public Fusion {
  public:
    using Fusion::Fusion;

    bool take(Tensor& node) override {
        const Tensor &from = *node.src[0], &to = *node.src[1];
        Task* task =
            from.view_src ? shared_.takeovers.pending(*from.view_src, Op::DeltaNet) : nullptr;
        if (!task) return false;
        DeltaNetJob& job = task->plan<DeltaNetJob>();
        const Tensor& states = *job.node->src[kStates];
        if (from.at<float>(0) != job.new_states || elements(from) != elements(states) ||
            !contiguous_floats(from) || !contiguous_floats(to) || !is_gathered_from(states, to)) {
            return false;
        }
        shared_.takeovers.skip(node);
        job.old_states = job.new_states = to.at<float>(0);
        shared_.takeovers.skip(*states.view_src);
        return true;
    }

  private:
    // Whether `states` is all that a GET_ROWS gathers, from the rows of `place` in their order.
    static bool is_gathered_from(const Tensor& states, const Tensor& place) {
        const Tensor* gather = states.view_src;
        if (!gather || gather->op != Op::GetRows || elements(*gather) != elements(states)) {
            return false;
        }
        const Tensor &cache = *gather->src[0], &ids = *gather->src[1];
        if (!contiguous_floats(cache) || !is_input(ids.view_src ? *ids.view_src : ids))
            return false;
        for (int64_t i = 0; i < ids.ne[0]; i++) {
            const float* expected = place.at<float>(0) + i * cache.ne[0];
            if (cache.at<float>(ids.at<int32_t>(0)[i]) != expected) return false;
        }
        return ids.rows() == 1;
    }
};

}  // namespace

const Make make_delta_net = make<DeltaNet>;
const Make make_state_copy = make<StateCopy>;

}  // namespace llamakv
