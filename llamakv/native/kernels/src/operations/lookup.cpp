// Looks tokens up in embeddings that also give the logits, and so have a packed copy.
// The file's own pages may have been evicted, and each token would then wait for the disk.
#include "operation.h"

namespace llamakv {
namespace {

class TokenLookup : public Operation {
  public:
    using Operation::Operation;

    const char* isa() const override { return shared_.set.matmul.isa; }

    bool take(Tensor& node) override {
        const Tensor &table = *node.src[0], &tokens = *node.src[1];
        if (table.ne[2] != 1 || tokens.type != Type::I32 || tokens.rows() != 1 ||
            !float_rows(node) || !shared_.placement.is_weight(table)) {
            return false;
        }
        const Weights* weights = shared_.weights.copy_of(table);
        if (weights) shared_.takeovers.take(node, this).plan<const Weights*>() = weights;
        return weights;
    }

    void run(Task& task, const Worker& worker) override {
        const Tensor &node = *task.node, &tokens = *node.src[1];
        const Range mine = worker.share(tokens.ne[0]);
        for (int64_t i = mine.begin; i < mine.end; i++) {
            const int32_t token = *reinterpret_cast<const int32_t*>(tokens.data + i * tokens.nb[0]);
            task.plan<const Weights*>()->read_row(token, node.at<float>(i));
        }
    }
};

}  // namespace

const Make make_lookup = make<TokenLookup>;

}  // namespace llamakv
