// The sort with which a router ranks its experts for each token.
#include "floats.h"

namespace llamakv {
namespace {

class Sort : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        if (node.op_params[0] != kDescending || !float_rows(*node.src[0]) ||
            node.ne[0] % kVectorFloats || node.ne[0] > kMaxSorted || !on_cpu_alone(node)) {
            return false;
        }
        shared_.takeovers.take(node, this);
        return true;
    }

    void run(Task& task, const Worker& worker) override { kernels().sort_rows(*task.node, worker); }
};

}  // namespace

const Make make_sort = make<Sort>;

}  // namespace llamakv
