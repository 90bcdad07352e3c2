// RMS norm, fused with the multiplication by weights or by a number that follows it.
#include "floats.h"

namespace llamakv {
namespace {

class Norm : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        if (!float_rows(*node.src[0]) || !contiguous_floats(node) || node.ne[0] % kVectorFloats ||
            !on_cpu_alone(node)) {
            return false;
        }
        Task& task = shared_.takeovers.take(node, this);
        task.plan<NormJob>() = {&node, task.params_as<float>(), 1, nullptr};
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().normalize(task.plan<NormJob>(), worker);
    }
};

class NormWeights : public Fusion {
  public:
    using Fusion::Fusion;

    bool take(Tensor& node) override {
        const Tensor& weights = *node.src[1];
        Task* norm = overwritten_task(node, Op::RmsNorm);
        if (!norm || !is_input(weights) || !float_rows(weights) || weights.rows() != 1 ||
            weights.ne[0] != node.ne[0]) {
            return false;
        }
        shared_.takeovers.skip(node);
        norm->plan<NormJob>().weights = weights.at<float>(0);
        return true;
    }
};

class NormScale : public Fusion {
  public:
    using Fusion::Fusion;

    bool take(Tensor& node) override {
        const auto params = params_of<ScaleParams>(&node);
        Task* norm = overwritten_task(node, Op::RmsNorm);
        if (!norm || params.bias != 0) return false;
        shared_.takeovers.skip(node);
        norm->plan<NormJob>().scale = params.scale;
        return true;
    }
};

}  // namespace

const Make make_norm = make<Norm>;
const Make make_norm_weights = make<NormWeights>;
const Make make_norm_scale = make<NormScale>;

}  // namespace llamakv
