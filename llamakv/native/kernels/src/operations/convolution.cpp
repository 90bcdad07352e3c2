// A recurrent layer's short convolution, with the copies of its columns and the SiLU.
#include "floats.h"

namespace llamakv {
namespace {

class ColumnJoin : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor& fresh = *node.src[1];
        const bool transposed = fresh.type == Type::F32 && fresh.nb[1] == sizeof(float);
        if (node.op_params[0] != 0 || !transposed || !contiguous_floats(*node.src[0]) ||
            node.ne[1] % kVectorFloats || node.ne[3] != 1 || !on_cpu_alone(node)) {
            return false;
        }
        if (const Tensor& kept = *node.src[0]; is_gathered(kept)) {
            shared_.takeovers.take(*kept.view_src, this).plan<int64_t>() = kept.ne[0];
        }
        shared_.takeovers.take(node, this);
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        if (task.op == Op::Concat) return kernels().join_columns(*task.node, worker);
        kernels().gather_columns(*task.node, task.plan<int64_t>(), worker);
    }

  private:
    // Whether each sequence's columns are a row that a GET_ROWS takes from a cache.
    bool is_gathered(const Tensor& kept) const {
        const Tensor* gather = kept.view_src;
        if (!gather || gather->op != Op::GetRows) return false;
        const Tensor &cache = *gather->src[0], &ids = *gather->src[1];
        return gather->ne[0] == kept.ne[0] * kept.ne[1] && float_rows(cache) && ids.rows() == 1 &&
               ids.nb[0] == sizeof(int32_t) && shared_.placement.on_cpu(*gather) &&
               on_cpu_alone(*gather);
    }
};

class Convolution : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor& taps = *node.src[1];
        if (!contiguous_floats(*node.src[0]) || !contiguous_floats(taps) || node.src[2] ||
            (taps.ne[0] != 3 && taps.ne[0] != 4) || node.ne[0] % kVectorFloats ||
            !on_cpu_alone(node)) {
            return false;
        }
        shared_.takeovers.take(node, this).plan<ConvolutionJob>() = {&node, false};
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().convolve(task.plan<ConvolutionJob>(), worker);
    }
};

class ColumnCopy : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor& from = *node.src[0];
        if (!float_rows(from) || (from.ne[0] != 2 && from.ne[0] != 3) || from.ne[3] != 1 ||
            from.ne[1] % kVectorFloats || !contiguous_floats(node) || !on_cpu_alone(node) ||
            !shared_.placement.cpu_only(from)) {
            return false;
        }
        shared_.takeovers.take(node, this);
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().copy_columns(*task.node, worker);
    }
};

class ConvolutionSilu : public Fusion {
  public:
    using Fusion::Fusion;

    bool take(Tensor& node) override {
        Task* convolution = overwritten_task(node, Op::Convolution);
        if (!convolution || node.op_params[0] != kSilu) return false;
        shared_.takeovers.skip(node);
        convolution->plan<ConvolutionJob>().silu = true;
        return true;
    }
};

}  // namespace

const Make make_column_join = make<ColumnJoin>;
const Make make_column_copy = make<ColumnCopy>;
const Make make_convolution = make<Convolution>;
const Make make_convolution_silu = make<ConvolutionSilu>;

}  // namespace llamakv
