// A router's F32 weights times any number of tokens, which scores each expert.
#include "floats.h"

namespace llamakv {
namespace {

class Router : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor& matrix = *node.src[0];
        // The name also fits the single row that gates a shared expert.
        if (!std::strstr(matrix.name, ".ffn_gate_inp") || !is_plain_product(node) ||
            !shared_.placement.is_weight(matrix) || !contiguous_floats(matrix) ||
            matrix.rows() != matrix.ne[1] || matrix.ne[0] % kVectorFloats) {
            return false;
        }
        shared_.takeovers.take(node, this);
        return true;
    }

    bool is_small(Task& task) const override {
        return elements(*task.node) * task.node->src[0]->ne[0] <= kSmallProducts;
    }

    Bytes first_reads(Task& task, const Worker& worker) const override {
        const Tensor& matrix = *task.node->src[0];
        const Range rows = rows_of(*task.node, worker);
        return {matrix.at<char>(rows.begin), matrix.at<char>(rows.end)};
    }

    void run(Task& task, const Worker& worker) override {
        const Tensor& node = *task.node;
        const int64_t tokens = node.rows();
        kernels().score_experts(node, rows_of(node, worker),
                                shares_tokens(node) ? worker.share(tokens) : Range{0, tokens});
    }

  private:
    static constexpr int64_t kSmallProducts = 32768;

    // Each thread reads all of the smaller side, and its share of the larger.
    static bool shares_tokens(const Tensor& node) { return node.rows() > node.ne[0]; }

    static Range rows_of(const Tensor& node, const Worker& worker) {
        if (shares_tokens(node)) return {0, node.ne[0]};
        const Range groups = worker.share(divide_up(node.ne[0], kRouterRows));
        return {std::min(groups.begin * kRouterRows, node.ne[0]),
                std::min(groups.end * kRouterRows, node.ne[0])};
    }
};

}  // namespace

const Make make_router = make<Router>;

}  // namespace llamakv
