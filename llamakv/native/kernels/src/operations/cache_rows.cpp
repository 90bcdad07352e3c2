// Stores a step's keys or values in a cache of halves. llama.cpp is as fast, but a node of its own
// would break the prelude before attention.
#include "floats.h"

namespace llamakv {
namespace {

class CacheRows : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor &rows = *node.src[0], &places = *node.src[1];
        if (node.type != Type::F16 || node.nb[0] != sizeof(Half) || node.ne[0] < kVectorFloats ||
            !float_rows(rows) || rows.rows() != rows.ne[1] || places.type != Type::I64 ||
            places.nb[0] != sizeof(int64_t) || !on_cpu_alone(node)) {
            return false;
        }
        shared_.takeovers.take(node, this);
        return true;
    }

    bool is_small(Task& task) const override { return elements(*task.node->src[0]) <= kSmall; }

    void run(Task& task, const Worker& worker) override {
        kernels().store_rows(*task.node, worker);
    }
};

}  // namespace

const Make make_cache_rows = make<CacheRows>;

}  // namespace llamakv
