// A mixture of experts' multiplication, in which each token names a few of many matrices.
//
// Every input is converted once. The picks are then grouped by expert, so that its weights are read
// once, by the multiplier that suits its number of tokens. Threads take stretches of equal cost.
//
// Latent attention has a matrix for each head. That is the same work, with every token picking all.
#include "experts.h"

#include <algorithm>

#include "gated_input.h"

namespace llamakv {
namespace {

constexpr int64_t kGatheredTokens = 128;  // An expert takes at most this many at a time.
constexpr int64_t kReadingCost = 12;      // Reading an expert costs about as much as these tokens.

class Experts : public Operation {
  public:
    using Operation::Operation;
    using Plan = ExpertsPlan;
    using Role = WeightStore::Role;

    const char* isa() const override { return shared_.set.matmul.isa; }

    bool take(Tensor& node) override {
        const Tensor &matrices = *node.src[0], &input = *node.src[1];
        if (!is_plain_product(node) || !shared_.placement.is_weight(matrices)) return false;
        const bool routed = node.op == Op::MulMatId;
        if (!routed && (matrices.ne[2] == 1 || matrices.ne[2] != node.ne[2])) return false;
        // An expert gets each token at most once. A picked one also has its share of the rest.
        const int64_t tokens = tokens_of(node, node.op);
        const int64_t usual = routed ? 1 + (tokens - 1) * node.ne[1] / matrices.ne[2] : tokens;
        Weights* weights =
            shared_.weights.find(matrices, usual, routed ? Role::kExperts : Role::kMatrix);
        if (!weights) return false;
        Plan plan{};
        plan.weights = weights;
        // In a wide step, too few experts would gain from a form for the fewest tokens.
        const int64_t packed = weights->fewest_packed_tokens();
        list_multipliers(plan, !routed ? tokens : usual >= 3 * packed ? packed : 1, tokens);
        plan.gate = routed ? gate_that_gives(input, shared_) : nullptr;
        size_t bytes = whole_lines(sizeof(int32_t) * (matrices.ne[2] + 2 + 2 * node.rows()));
        for (int i = 0; i < plan.multiplier_count; i++) {
            const Inputs gathered = weights->inputs(*plan.multipliers[i], kGatheredTokens);
            plan.converted_at[i] = bytes;
            if (routed) bytes += whole_lines(input.rows() * gathered.token_bytes());
            plan.gathered_bytes = std::max(plan.gathered_bytes, whole_lines(gathered.bytes()));
        }
        plan.workspaces_at = bytes;
        plan.workspace_bytes = plan.gathered_bytes + weights->workspace_bytes();
        shared_.workspaces.reserve(bytes + most_workers() * plan.workspace_bytes);
        shared_.takeovers.take(node, this).plan<Plan>() = plan;
        if (plan.gate) Takeovers::set_skipped(*plan.gate, true);
        return true;
    }

    bool may_take_long(Task& task) const override {
        return !task.plan<Plan>().weights->is_quick(tokens_of(*task.node, task.op));
    }

    void run(Task& task, const Worker& worker) override {
        const Plan& plan = task.plan<Plan>();
        const Tensor& node = *task.node;
        const int64_t experts = node.src[0]->ne[2];
        plan.weights->fill_copy(worker);
        auto* indices = reinterpret_cast<int32_t*>(shared_.workspaces.data());
        const Groups groups{indices, indices + experts + 2, indices + experts + 2 + node.rows(),
                            task.op == Op::MulMatId};
        if (worker.index == 0) (groups.routed ? group_by_expert : group_by_head)(node, groups);
        if (groups.routed) convert_inputs(plan, node, worker);
        worker.meet();
        if (worker.index == 0 && groups.starts[experts] < node.rows()) clear_empty_slots(node);

        auto cost_of = [&](int64_t expert) {
            const int64_t tokens = groups.of(expert).size();
            return tokens ? std::max(tokens, kReadingCost) + tokens : 0;
        };
        Range all{0, 0};
        for (int64_t expert = 0; expert < experts; expert++) all.end += cost_of(expert);
        // A stretch's ends fall inside experts, at the panel that has that share of their cost.
        const int64_t panels = plan.weights->panels();
        all.end *= panels;
        const Multiplier& widest = *plan.multipliers[plan.multiplier_count - 1];
        const int64_t least = plan.weights->least_panels(widest, 1) * (kReadingCost + 1);
        worker.share_and_help(all.end, least, [&](Range stretch) {
            for (int64_t expert = 0, passed = 0; expert < experts && passed < stretch.end;
                 expert++) {
                const int64_t cost = cost_of(expert);
                auto panel_at = [&](int64_t at) {
                    return std::clamp<int64_t>((at - passed) / cost, 0, panels);
                };
                if (cost && passed + cost * panels > stretch.begin) {
                    multiply(plan, node, groups, expert,
                             {panel_at(stretch.begin), panel_at(stretch.end)}, worker);
                }
                passed += cost * panels;
            }
        });
    }

  private:
    // The picks in the order of their experts, each with its row of the result and of the input.
    struct Groups {
        int32_t *starts, *result_rows, *input_rows;
        bool routed;  // Heads share no inputs, so each converts its own.

        Range of(int64_t expert) const { return {starts[expert], starts[expert + 1]}; }
    };

    static int64_t tokens_of(const Tensor& node, Op op) {
        return op == Op::MulMatId ? node.ne[2] : node.ne[1] * node.ne[3];
    }

    static void list_multipliers(Plan& plan, int64_t fewest, int64_t most) {
        const int64_t packed = std::clamp(plan.weights->fewest_packed_tokens(), fewest, most);
        for (const int64_t tokens : {fewest, packed, most}) {
            const Multiplier* own = &plan.weights->multiplier_for_few(tokens);
            if (!plan.multiplier_count || own != plan.multipliers[plan.multiplier_count - 1])
                plan.multipliers[plan.multiplier_count++] = own;
        }
    }

    // If the step has no form for the multiplier that suits so many tokens, it gets the first.
    static int choose_multiplier(const Plan& plan, int64_t tokens) {
        const Multiplier* suited = &plan.weights->multiplier_for_few(tokens);
        int index = plan.multiplier_count - 1;
        while (index && plan.multipliers[index] != suited) index--;
        return index;
    }

    static void group_by_head(const Tensor& node, const Groups& groups) {
        const int64_t heads = node.ne[2], each = node.rows() / heads;
        for (int64_t head = 0; head <= heads; head++) groups.starts[head] = head * each;
        for (int64_t place = 0; place < node.rows(); place++) {
            const int64_t head = place / each, slice = place % each / node.ne[1];
            groups.result_rows[place] = groups.input_rows[place] =
                (slice * heads + head) * node.ne[1] + place % node.ne[1];
        }
    }

    // Calls function(token, slot, expert). -1 is how llama.cpp leaves a slot empty.
    template <class Function>
    static void for_each_slot(const Tensor& node, Function function) {
        const Tensor& ids = *node.src[2];
        for (int64_t token = 0; token < ids.ne[1]; token++) {
            for (int64_t slot = 0; slot < ids.ne[0]; slot++) {
                const auto expert =
                    *reinterpret_cast<const int32_t*>(ids.at<char>(token) + slot * ids.nb[0]);
                function(token, slot, expert < node.src[0]->ne[2] ? expert : -1);
            }
        }
    }

    static void group_by_expert(const Tensor& node, const Groups& groups) {
        const int64_t experts = node.src[0]->ne[2], inputs_each = node.src[1]->ne[1];
        // A counting sort. Counts are kept two places on, so that placing leaves each start in
        // place.
        std::fill_n(groups.starts, experts + 2, 0);
        for_each_slot(node, [&](int64_t, int64_t, int32_t expert) {
            if (expert >= 0) groups.starts[expert + 2]++;
        });
        for (int64_t i = 2; i < experts + 2; i++) groups.starts[i] += groups.starts[i - 1];
        for_each_slot(node, [&](int64_t token, int64_t slot, int32_t expert) {
            if (expert < 0) return;
            const int32_t place = groups.starts[expert + 1]++;
            groups.result_rows[place] = static_cast<int32_t>(token * node.ne[1] + slot);
            groups.input_rows[place] =
                static_cast<int32_t>(token * inputs_each + slot % inputs_each);
        });
    }

    static void clear_empty_slots(const Tensor& node) {
        for_each_slot(node, [&](int64_t token, int64_t slot, int32_t expert) {
            if (expert < 0) std::fill_n(node.at<float>(slot, token), node.ne[0], 0.0f);
        });
    }

    void convert_inputs(const Plan& plan, const Tensor& node, const Worker& worker) const {
        const Tensor& input = *node.src[1];
        const Range mine = worker.share(input.rows());
        for (int64_t row = mine.begin; row < mine.end; row++) {
            const float* from =
                plan.gate ? gated_row(*plan.gate, row, mine.begin, shared_) : input.row<float>(row);
            for (int i = 0; i < plan.multiplier_count; i++) {
                const Inputs one = plan.weights->inputs(*plan.multipliers[i], 1);
                plan.weights->convert(*one.form, from, converted(plan, i) + row * one.token_bytes(),
                                      one.form->block_bytes);
            }
        }
    }

    char* converted(const Plan& plan, int multiplier) const {
        return shared_.workspaces.data() + plan.converted_at[multiplier];
    }

    void multiply(const Plan& plan, const Tensor& node, const Groups& groups, int64_t expert,
                  Range panels, const Worker& worker) const {
        const Weights& weights = *plan.weights;
        char* own =
            shared_.workspaces.data() + plan.workspaces_at + worker.index * plan.workspace_bytes;
        const Range all = groups.of(expert);
        const int64_t parts = panels.size() ? divide_up(all.size(), kGatheredTokens) : 0;
        const bool uncached = shared_.weights.outgrow_caches(worker.count);
        for (int64_t part = 0; part < parts; part++) {
            const Range picks = all.part(part, parts);
            const int index = choose_multiplier(plan, picks.size());
            const Multiplier& chosen = *plan.multipliers[index];
            const Inputs inputs = weights.inputs(chosen, picks.size(), own);
            for_each_token(inputs, {0, picks.size()}, [&](int64_t i, char* to, size_t stride) {
                const int64_t row = groups.input_rows[picks.begin + i];
                if (groups.routed) {
                    inputs.form->copy(converted(plan, index) + row * inputs.token_bytes(),
                                      inputs.blocks, to, stride);
                } else {
                    weights.convert(*inputs.form, node.src[1]->row<float>(row), to, stride);
                }
            });
            const Range batches{0, inputs.batches()};
            const int32_t* rows = groups.result_rows + picks.begin;
            const Product product{nullptr, {}, inputs, batches, &node, rows, uncached};
            weights.multiply(chosen, product, expert, panels, own + plan.gathered_bytes);
            if (plan.biases || plan.factors) finish(plan, product, expert, weights.rows_of(panels));
        }
    }

    void finish(const Plan& plan, const Product& product, int64_t expert, Range columns) const {
        const float* bias = plan.biases ? plan.biases->at<float>(expert) : nullptr;
        for (int64_t i = 0; i < product.inputs.tokens; i++) {
            const float factor =
                plan.factors ? *plan.factors->row<float>(product.result_rows[i]) : 1;
            shared_.set.floats.kernels.shift_and_scale(product.result(i), bias, factor, columns);
        }
    }
};

}  // namespace

const Make make_experts = make<Experts>;

}  // namespace llamakv
