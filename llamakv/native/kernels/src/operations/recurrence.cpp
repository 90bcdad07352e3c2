// The recurrences of a gated delta net and of Mamba-2.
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
        const bool fits = values.ne[0] % kVectorFloats == 0 && values.ne[0] <= kMaxStateSize;
        if (!one_state || !one_decay || !fits || !on_cpu_alone(node)) return false;
        shared_.takeovers.take(node, this).plan<RecurrenceJob>() = {&node, nullptr};
        return true;
    }

    Bytes first_reads(Task& task, const Worker& worker) const override {
        const StateMove* moves = task.plan<RecurrenceJob>().states;
        const Tensor& states = *task.node->src[kStates];
        if (!moves || states.ne[3] != 1) return {};
        const Range mine = worker.share(elements(states) * sizeof(float));
        const auto* start = reinterpret_cast<const char*>(moves->from);
        return {start + mine.begin, start + mine.end};
    }

    void run(Task& task, const Worker& worker) override {
        kernels().delta_net(task.plan<RecurrenceJob>(), worker);
    }
};

class Scan : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor& states = *node.src[kScanStates];
        for (int source = 0; source < kScanIds; source++) {
            if (!float_rows(*node.src[source])) return false;
        }
        const bool one_state = node.op_params[0] == 1, one_decay = node.src[kScanRates]->ne[0] == 1;
        const bool fits = states.ne[0] % kVectorFloats == 0 && states.ne[1] % 4 == 0 &&
                          states.ne[1] <= kMaxStateSize;
        if (!one_state || !one_decay || !fits || !on_cpu_alone(node)) return false;
        shared_.takeovers.take(node, this).plan<RecurrenceJob>() = {&node, nullptr};
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().scan(task.plan<RecurrenceJob>(), worker);
    }
};

}  // namespace

const Make make_delta_net = make<DeltaNet>;
const Make make_scan = make<Scan>;

}  // namespace llamakv
