#include "takeovers.h"

namespace llamakv {

Task& Takeovers::take(Tensor& node, Operation* operation) {
    Record& record = returned_ && returned_->node == &node ? *returned_ : records_[&node];
    record.owner = this;
    record.part = part_;
    record.number = ++taken_;
    record.operation = operation;
    record.doer = &record;
    record.node = &node;
    record.only = nullptr;
    record.readers = 0;
    record.prelude = record.next = nullptr;
    record.in_own_prelude = false;
    record.op = node.op;
    std::memcpy(record.params, node.op_params, sizeof record.params);
    const CustomParams custom{compute, kAllThreads, &record};
    std::memcpy(node.op_params, &custom, sizeof custom);
    node.op = Op::Custom;
    return record;
}

void Takeovers::skip(Tensor& node, Task* doer) {
    take(node, nullptr).doer = doer;
    node.flags &= ~kCompute;
}

void Takeovers::set_skipped(Task& task, bool skipped) {
    task.node->flags = skipped ? task.node->flags & ~kCompute : task.node->flags | kCompute;
}

void Takeovers::count_reads(const Tensor& node) {
    for (const Tensor* source : node.src) {
        if (!source) continue;
        if (Task* task = record_of(*source)) task->readers++;
        if (Task* task = source->view_src ? record_of(*source->view_src) : nullptr) task->readers++;
    }
}

void Takeovers::give_back(Tensor& node) {
    Record* task = record_of(node);
    if (!task) return;
    returned_ = task;
    node.op = task->op;
    node.flags |= kCompute;
    std::memcpy(node.op_params, task->params, sizeof task->params);
}

Task* Takeovers::pending(const Tensor& node, Op op) const {
    Record* record = record_of(node);
    return record && record->op == op && record->part == part_ ? record : nullptr;
}

Op Takeovers::op_of(const Tensor& node) {
    const Task* task = record_of(node);
    return task ? task->op : node.op;
}

Takeovers::Record* Takeovers::record_of(const Tensor& node) {
    if (node.op != Op::Custom) return nullptr;
    const auto custom = params_of<CustomParams>(&node);
    return custom.function == compute ? static_cast<Record*>(custom.user) : nullptr;
}

bool Takeovers::computed_since() {
    if (!computed_) return false;
    computed_ = false;
    part_++;
    return true;
}

void Takeovers::compute(Tensor*, int thread, int threads, void* user) {
    Record& record = *static_cast<Record*>(user);
    Takeovers& owner = *record.owner;
    // Threads beyond those that have a workspace sit out.
    const int workers = threads < most_workers() ? threads : most_workers();
    if (thread >= workers) return;
    if (!owner.computed_) {
        // Only now is the graph known to be whole, and no thread is looking at its later nodes.
        if (thread == 0 && workers > 1) form_convoys(owner.history_, record, owner);
        Worker{owner.team_, thread, workers, record.number}.meet();
        if (thread == 0) owner.computed_ = true;
    }
    owner.runner_.run(record, owner.team_, thread, workers);
}

}  // namespace llamakv
