// The nodes that overwrite the experts' results: each expert's bias, and the weight that the router
// gave each pick. The experts' task applies both while its results are still cached.
#include "experts.h"
#include "floats.h"

namespace llamakv {
namespace {

class ExpertFusion : public Fusion {
  public:
    using Fusion::Fusion;

    const char* isa() const override { return shared_.set.matmul.isa; }

  protected:
    // The experts' task, if the node overwrites an `op` that it computes.
    Task* experts_under(const Tensor& node, Op op) const {
        const bool fits = node.ne[0] % kVectorFloats == 0 && on_cpu_alone(node);
        return fits ? overwritten_task(node, op) : nullptr;
    }
};

class ExpertBiases : public ExpertFusion {
  public:
    using ExpertFusion::ExpertFusion;

    bool take(Tensor& node) override {
        Task* experts = experts_under(node, Op::MulMatId);
        const Tensor& biases = *node.src[1];
        if (!experts || node.src[2] != experts->node->src[2] || !float_rows(biases) ||
            !is_input(biases) || biases.ne[1] != experts->node->src[0]->ne[2]) {
            return false;
        }
        shared_.takeovers.skip(node, experts);
        experts->plan<ExpertsPlan>().biases = &biases;
        return true;
    }
};

class ExpertFactors : public ExpertFusion {
  public:
    using ExpertFusion::ExpertFusion;

    bool take(Tensor& node) override {
        Task* experts = experts_under(node, Op::MulMatId);
        if (!experts) experts = experts_under(node, Op::AddId);
        const Tensor& factors = *node.src[1];
        if (!experts || factors.type != Type::F32 || factors.ne[0] != 1 ||
            !std::equal(node.ne + 1, node.ne + 4, factors.ne + 1) || overlap(factors, node)) {
            return false;
        }
        shared_.takeovers.skip(node, experts);
        experts->plan<ExpertsPlan>().factors = &factors;
        return true;
    }
};

}  // namespace

const Make make_expert_biases = make<ExpertBiases>;
const Make make_expert_factors = make<ExpertFactors>;

}  // namespace llamakv
