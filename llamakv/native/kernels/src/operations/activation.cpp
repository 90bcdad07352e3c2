// Activations, and gates. The multiplication after a gate can compute it as it goes. A plain
// product of two tensors counts as a gate with no function.
#include <optional>

#include "floats.h"

namespace llamakv {
namespace {

class Activations : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const auto params = params_of<ActivationParams>(&node);
        const Tensor* factors = node.src[1] ? node.src[1] : node.src[0];
        const auto function = function_of(node.op, params.function);
        const bool one_row = node.op == Op::Unary && node.ne[0] % kVectorFloats &&
                             contiguous_floats(*node.src[0]) && contiguous_floats(node);
        if (!function || !float_rows(*node.src[0]) || !float_rows(*factors) || !float_rows(node) ||
            (one_row ? elements(node) : node.ne[0]) % kVectorFloats ||
            (node.op == Op::Mul && !spans(*factors, node)) || !on_cpu_alone(node)) {
            return false;
        }
        ActivationJob job{&node, factors, *function, params.alpha, params.limit, 0, 0, one_row};
        // A gate with one source has its factors in the other half of each row.
        if (node.op == Op::Gate && !node.src[1]) {
            (params.swapped ? job.input_at : job.factors_at) = node.ne[0];
        }
        shared_.takeovers.take(node, this).plan<ActivationJob>() = job;
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().activate(task.plan<ActivationJob>(), worker);
    }

  private:
    static std::optional<Activation> function_of(Op op, int32_t number) {
        if (op == Op::Mul) return Activation::kProduct;
        if (op == Op::Unary && number == kSilu) return Activation::kSilu;
        if (op == Op::Unary && number == kSoftplus) return Activation::kSoftplus;
        if (op == Op::Unary && number == kTanh) return Activation::kTanh;
        if (op == Op::Unary && number == kSigmoid) return Activation::kSigmoid;
        if (op == Op::Unary && number == kGelu) return Activation::kGelu;
        if (op == Op::Unary && number == kGeluQuick) return Activation::kQuickGelu;
        if (op == Op::Unary && number == kGeluErf) return Activation::kExactGelu;
        if (op == Op::Gate && number == kGeglu) return Activation::kGatedGelu;
        if (op == Op::Gate && number == kSwiglu) return Activation::kSwiglu;
        if (op == Op::Gate && number == kSwigluOai) return Activation::kClampedSwiglu;
        return std::nullopt;
    }
};

}  // namespace

const Make make_activation = make<Activations>;

}  // namespace llamakv
