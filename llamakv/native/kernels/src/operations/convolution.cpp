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
        shared_.takeovers.take(node, this).plan<ConvolutionJob>() = {};
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        if (task.op == Op::GetRows)
            return kernels().gather_columns(*task.node, task.plan<int64_t>(), worker);
        const ConvolutionJob& job = task.plan<ConvolutionJob>();
        const bool fused = job.node != nullptr;
        // Both give a thread the same channels, so none overwrites tokens that another is joining.
        if (!fused || task.readers > kFusedReaders) kernels().join_columns(*task.node, worker);
        if (fused) kernels().convolve_fused(job, worker);
    }

  private:
    // The convolution, the view of the last columns, and their copy.
    static constexpr int kFusedReaders = 3;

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
        Task* join = shared_.takeovers.pending(*node.src[0], Op::Concat);
        if (Task* save = join ? save_to_fuse(*join->node, node) : nullptr) {
            shared_.takeovers.skip(node, join);
            Takeovers::set_skipped(*save, true);
            join->plan<ConvolutionJob>() = {&node, false, save->node->at<float>(0)};
        } else {
            shared_.takeovers.take(node, this).plan<ConvolutionJob>() = {&node, false, nullptr};
        }
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().convolve(task.plan<ConvolutionJob>(), worker);
    }

  private:
    // The copy of the last columns, if the join can do its work and the convolution's. That must
    // happen at the join, as the memory of its sources is free for other nodes afterwards.
    Task* save_to_fuse(const Tensor& joined, const Tensor& node) const {
        const History& history = shared_.history;
        const size_t distance = history.distance_to(joined).value_or(0);
        if (!shared_.placement.cpu_is_alone() || joined.flags & kOutput || !distance ||
            !has_own_memory(node, joined)) {
            return nullptr;
        }
        for (size_t between = 0; between < distance; between++) {
            if (touches(*history.behind(between), node)) return nullptr;
        }
        Task* save = shared_.takeovers.pending(*history.behind(distance - 1), Op::Copy);
        const bool fits = save && save->operation && save->node->flags & kCompute &&
                          saves_last_columns(*save->node, joined);
        return fits ? save : nullptr;
    }

    // Whether the results overwrite nothing that is yet to be read. A token's may replace its own.
    static bool has_own_memory(const Tensor& node, const Tensor& joined) {
        const Tensor &kept = *joined.src[0], &fresh = *joined.src[1], &taps = *node.src[1];
        const bool in_place = node.data == fresh.data && node.nb[1] == fresh.nb[0] &&
                              (node.ne[2] == 1 || node.nb[2] == fresh.nb[2]);
        return is_input(taps) && kept.ne[0] == taps.ne[0] - 1 && !overlap(node, kept) &&
               (in_place || !overlap(node, fresh));
    }

    static bool touches(const Tensor& other, const Tensor& node) {
        auto overlaps = [&](const Tensor* tensor) { return tensor && overlap(*tensor, node); };
        return overlaps(&other) || std::any_of(other.src, std::end(other.src), overlaps);
    }

    static bool saves_last_columns(const Tensor& copy, const Tensor& joined) {
        const Tensor &last = *copy.src[0], &kept = *joined.src[0], &fresh = *joined.src[1];
        return last.view_src == &joined && last.at<float>(0) == joined.at<float>(0) + fresh.ne[0] &&
               std::equal(last.ne, last.ne + 4, kept.ne) &&
               std::equal(last.nb, last.nb + 3, joined.nb) && contiguous_floats(copy) &&
               !overlap(copy, kept) && !overlap(copy, fresh);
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
