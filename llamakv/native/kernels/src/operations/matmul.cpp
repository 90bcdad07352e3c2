// A matrix of weights times any number of tokens.
#include <algorithm>
#include <utility>

#include "gated_input.h"

namespace llamakv {
namespace {

// Converting so little costs less than waiting for another core to do it.
constexpr int64_t kPrivateTokens = 2;
constexpr size_t kPrivateBytes = 32768;
// With few tokens memory sets the pace, and one unbroken stream is the easiest to prefetch. With
// many, arithmetic does, and the faster cores should take more of it.
constexpr int64_t kTicketTokens = 96, kTicketsEach = 12;
constexpr int64_t kUnpackedInputBytes = 6 << 20;

class Matmul : public Operation {
  public:
    using Operation::Operation;
    using Role = WeightStore::Role;

    const char* isa() const override { return shared_.set.matmul.isa; }

    bool take(Tensor& node) override {
        const Tensor &matrix = *node.src[0], &input = *node.src[1];
        if (!is_plain_product(node) || matrix.ne[2] != 1) return false;
        const bool adapter = shared_.placement.is_adapter(matrix);
        if (!adapter && !shared_.placement.is_weight(matrix)) return false;
        Weights* weights =
            shared_.weights.find(matrix, input.rows(), adapter ? Role::kAdapter : Role::kMatrix);
        if (!weights) return false;
        const Multiplier& multiplier = weights->multiplier(input.rows());
        const Inputs inputs = weights->inputs(multiplier, input.rows());
        converted_.reserve(inputs.bytes());
        shared_.workspaces.reserve(most_workers() * weights->workspace_bytes());
        // Q, K and V share their input, and so do the gate and up projections.
        const bool ready = &input == shared_.unchanged && inputs.form == last_.form &&
                           inputs.blocks == last_.blocks;
        Task& task = shared_.takeovers.take(node, this);
        Task* gate = input.rows() > kPrivateTokens ? gate_that_gives(input, shared_) : nullptr;
        if (gate) Takeovers::set_skipped(*gate, true);
        task.plan<Plan>() = {weights, weights->workspace_bytes(), ready ? last_task_ : nullptr,
                             gate};
        last_task_ = &task;
        // We see no sign when a graph input, or the tensor under a view, changes.
        shared_.unchanged = input.op == Op::None || input.view_src ? nullptr : &input;
        last_ = inputs;
        return true;
    }

    bool prepare_for(Task& task, const Tokens& some, int64_t tokens) override {
        if (task.node->rows() != tokens) return false;
        const Weights& weights = *task.plan<Plan>().weights;
        converted_.reserve(weights.inputs(weights.multiplier(some.count), some.count).bytes());
        // Another node may read the gate's other rows.
        if (Task* gate = std::exchange(task.plan<Plan>().gate, nullptr))
            Takeovers::set_skipped(*gate, false);
        return true;
    }

    // Threads share a narrow product by its panels.
    bool is_small(Task& task) const override {
        return task.plan<Plan>().weights->panels() == 1 && task.node->rows() <= kPrivateTokens;
    }

    bool may_take_long(Task& task) const override {
        return !task.plan<Plan>().weights->is_quick(task.node->rows());
    }

    Bytes first_reads(Task& task, const Worker& worker) const override {
        const Weights& weights = *task.plan<Plan>().weights;
        return weights.copied(worker.share(weights.panels()));
    }

    void run(Task& task, const Worker& worker) override {
        const Plan& plan = task.plan<Plan>();
        Weights& weights = *plan.weights;
        weights.fill_copy(worker);
        const Tensor& input = *task.node->src[1];
        const int64_t tokens = task.only ? task.only->count : input.rows();
        const int32_t* rows = task.only ? task.only->numbers : nullptr;
        const bool ready = plan.before && !plan.before->only && !task.only;
        if (task.only) clear_other_rows(*task.node, *task.only, worker);
        if (!tokens) return;
        const Multiplier& multiplier = weights.multiplier(tokens);
        Inputs inputs = weights.inputs(multiplier, tokens, converted_.data());
        auto convert = [&](Range wanted) {
            for_each_token(inputs, wanted, [&](int64_t token, char* to, size_t stride) {
                const float* row = plan.gate ? gated_row(*plan.gate, token, wanted.begin, shared_)
                                             : input.row<float>(rows ? rows[token] : token);
                weights.convert(*inputs.form, row, to, stride);
            });
        };
        const bool by_ticket = tokens >= kTicketTokens;
        // Whether the last matmul kept its inputs private depends only on them and their form.
        alignas(64) char own[kPrivateBytes];
        if (tokens <= kPrivateTokens && tokens * inputs.token_bytes() <= sizeof own) {
            inputs.data = own;
            convert({0, tokens});
        } else {
            if (!ready) convert(worker.share(tokens));
            if (by_ticket || !ready) worker.meet();
        }

        char* workspace = shared_.workspaces.data() + worker.index * plan.workspace_bytes;
        const bool uncached = shared_.weights.outgrow_caches(worker.count);
        auto multiply = [&](Range panels, Range batches) {
            const Product product{nullptr, {}, inputs, batches, task.node, rows, uncached};
            weights.multiply(multiplier, product, 0, panels, workspace);
        };
        const Range panels{0, weights.panels()}, batches{0, inputs.batches()};
        if (!by_ticket) {
            return worker.share_and_help(panels.end, weights.least_panels(multiplier, tokens),
                                         [&](Range some) { multiply(some, batches); });
        }
        const auto [groups, parts] = cut(multiplier, weights, inputs, worker.count);
        // Groups in a row make one product, since a multiplier fetches the panels after its own.
        for (Range tasks; (tasks = worker.tickets(groups * parts)).size();) {
            for (int64_t part = tasks.begin / groups; part * groups < tasks.end; part++) {
                const int64_t first = std::max<int64_t>(tasks.begin - part * groups, 0);
                const int64_t last = std::min(tasks.end - part * groups, groups) - 1;
                multiply({panels.part(first, groups).begin, panels.part(last, groups).end},
                         batches.part(part, parts));
            }
        }
    }

    void forget() override { shared_.unchanged = nullptr; }

  private:
    struct Plan {
        Weights* weights;
        size_t workspace_bytes;
        const Task* before;  // The last matmul, if it has the same inputs in the same form.
        Task* gate;  // If not null, it is skipped, and each of its rows is computed as it is
                     // converted.
    };

    static void clear_other_rows(const Tensor& node, const Tokens& kept, const Worker& worker) {
        const Range mine = worker.share(node.rows());
        for (int64_t row = mine.begin; row < mine.end; row++) {
            if (!std::binary_search(kept.begin(), kept.end(), row))
                std::fill_n(node.row<float>(row), node.ne[0], 0.0f);
        }
    }

    // Into how many groups of panels and parts of the batches. A multiplier that takes several
    // panels at once has work to repeat for every part, so it gets fewer tasks.
    static std::pair<int64_t, int64_t> cut(const Multiplier& multiplier, const Weights& weights,
                                           const Inputs& inputs, int threads) {
        const int64_t panels = weights.panels(), batches = inputs.batches();
        const int64_t wanted = threads * (multiplier.task_panels > 1 ? 2 : kTicketsEach);
        const int64_t rounds = divide_up(panels, int64_t{multiplier.task_panels} * threads);
        const int64_t groups = std::min(panels, std::max(wanted, rounds * threads));
        // Without a copy, each part packs the weights anew, which costs more than the L3 cache
        // does.
        const int64_t cached_bytes =
            std::max(multiplier.cached_bytes, weights.has_copy() ? 0 : kUnpackedInputBytes);
        const int64_t cached = std::min(divide_up(inputs.bytes(), cached_bytes), batches / 8);
        // A part gets too few tokens for its multiplier only to keep a thread from idling.
        const int64_t most =
            std::max(divide_up(threads, groups), inputs.tokens / multiplier.min_tokens);
        const int64_t parts = std::max({std::min(divide_up(wanted, groups), most),
                                        divide_up(batches, multiplier.task_batches), cached});
        return {groups, std::min(parts, batches)};
    }

    Scratch converted_;
    const Task* last_task_ = nullptr;
    Inputs last_{};  // How the last matmul has its inputs converted, and how far padded.
};

}  // namespace

const Make make_matmul = make<Matmul>;

}  // namespace llamakv
