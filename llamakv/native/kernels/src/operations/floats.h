// The base of the operations on rows of floats.
#pragma once

#include "operation.h"

namespace llamakv {

class FloatOperation : public Operation {
  public:
    using Operation::Operation;

    const char* isa() const override { return shared_.set.floats.isa; }

    bool is_small(Task& task) const override { return elements(*task.node) <= kSmall; }

  protected:
    static constexpr int64_t kSmall = 8192;
    static constexpr int kVectorFloats = 16;  // Of the widest instruction set.

    const FloatKernels& kernels() const { return shared_.set.floats.kernels; }

    // These nodes have no weights or cache to show where they run. With a GPU, the CPU's nodes are
    // in pinned memory, where that GPU's may be too, so those are left.
    bool on_cpu_alone(const Tensor& node) const { return shared_.placement.cpu_only(node); }

    // The task that is yet to compute this node's first source, if that is an `op` just before the
    // node, and the node overwrites it. Then nothing else reads the source, so the task can do this
    // node's work too.
    Task* overwritten_task(const Tensor& node, Op op) const {
        const Tensor& source = *node.src[0];
        const bool in_place = source.data == node.data && contiguous_floats(node);
        const Task* task = shared_.takeovers.pending(source, op);
        return task && in_place && &source == shared_.history.last() ? task->doer : nullptr;
    }

    // Whether the source is as large as the node, or one row for all of its rows.
    static bool spans(const Tensor& source, const Tensor& node) {
        const bool whole = std::equal(node.ne + 1, node.ne + 4, source.ne + 1);
        return float_rows(source) && source.ne[0] == node.ne[0] && (whole || source.rows() == 1);
    }

    // The node's second source, if that is an input and one row for all.
    static const float* shared_row(const Tensor& node) {
        const Tensor& row = *node.src[1];
        const bool fits = float_rows(row) && row.rows() == 1 && row.ne[0] == node.ne[0];
        return fits && is_input(row) ? row.at<float>(0) : nullptr;
    }
};

// An operation whose nodes are never run: another node's task does their work.
class Fusion : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    void run(Task&, const Worker&) final {}
};

}  // namespace llamakv
