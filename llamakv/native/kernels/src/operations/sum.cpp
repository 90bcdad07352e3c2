// An addition, with those that follow it: a bias and a residual, or the outputs of all the experts.
#include "floats.h"

namespace llamakv {
namespace {

class Sum : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        if (!spans(*node.src[0], node) || !spans(*node.src[1], node) || !float_rows(node) ||
            node.ne[0] % kVectorFloats || !on_cpu_alone(node)) {
            return false;
        }
        Task* first = overwritten_task(node, Op::Add);
        const int terms = first && first->op == Op::Add ? first->plan<SumJob>().terms : kMaxTerms;
        if (terms < kMaxTerms && !overlap(*node.src[1], node)) {
            shared_.takeovers.skip(node, first);
            first->plan<SumJob>() = {&node, terms + 1};
        } else {
            shared_.takeovers.take(node, this).plan<SumJob>() = {&node, 2};
        }
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().add_up(task.plan<SumJob>(), worker);
    }
};

}  // namespace

const Make make_sum = make<Sum>;

}  // namespace llamakv
