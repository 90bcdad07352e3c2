// A gated delta net, and the copies of its states.
#include <algorithm>
#include <deque>
#include <vector>

#include "floats.h"

namespace llamakv {
namespace {

class DeltaNet : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor& values = *node.src[kDeltaValues];
        for (int source = 0; source <= kStates; source++) {
            if (!float_rows(*node.src[source])) return false;
        }
        const bool one_state = node.op_params[0] == 1, one_decay = node.src[kLogDecays]->ne[0] == 1;
        const bool fits = values.ne[0] % kVectorFloats == 0 && values.ne[0] <= kMaxStateSize;
        if (!one_state || !one_decay || !fits || !on_cpu_alone(node)) return false;
        shared_.takeovers.take(node, this).plan<DeltaNetJob>() = {&node, nullptr};
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        kernels().delta_net(task.plan<DeltaNetJob>(), worker);
    }
};

// llama.cpp gathers a delta net's states from their cache, with those of the bystanders that lie
// among them, and copies them all back to consecutive rows. Instead, the delta net reads and writes
// the cache itself, a bystander is copied only if it moves, and a state is gathered only if its row
// is to be overwritten with another.
class StateCopy : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    bool take(Tensor& node) override {
        const Tensor &from = *node.src[0], &to = *node.src[1];
        if (!from.view_src || !contiguous_floats(from) || !contiguous_floats(to)) return false;
        if (from.view_src->op == Op::GetRows) bystanders_ = &node;
        Task* task = shared_.takeovers.pending(*from.view_src, Op::DeltaNet);
        if (!task) return false;
        const Tensor &net = *task->node, &states = *net.src[kStates];
        if (from.at<float>(0) != net.at<float>(0) + elements(*net.src[kDeltaValues]) ||
            elements(from) != elements(states) || !is_gathered(states, to)) {
            return false;
        }
        Tensor& gather = *states.view_src;
        const Tensor &cache = *gather.src[0], &ids = *gather.src[1];
        const int64_t size = cache.ne[0], updated = states.ne[3];
        float* const first = to.at<float>(0);
        auto source = [&](int64_t i) { return cache.at<float>(ids.at<int32_t>(0)[i]); };
        Moves &gathered = moves_.emplace_back(), &moved = moves_.emplace_back(),
              &advanced = moves_.emplace_back();
        for (int64_t i = 0; i < ids.ne[0]; i++) {
            StateMove move{source(i), first + i * size};
            const int64_t heir = (move.from - first) / size;
            const bool overwritten = heir >= 0 && heir < ids.ne[0] && heir != i &&
                                     (heir < updated || source(heir) != move.from);
            if (overwritten) {
                gathered.push_back({move.from, gather.at<float>(i)});
                move.from = gather.at<float>(i);
            }
            if (i < updated || move.from != move.to)
                (i < updated ? advanced : moved).push_back(move);
        }
        // In this order, the graph stays right if any step fails.
        shared_.takeovers.skip(node);
        task->plan<DeltaNetJob>().states = advanced.data();
        if (ids.ne[0] > updated) replace(*bystanders_, moved, size);
        replace(gather, gathered, size);
        return true;
    }

    void run(Task& task, const Worker& worker) override {
        const Plan& plan = task.plan<Plan>();
        const Range mine = worker.share(plan.size);
        for (const auto& [from, to] : *plan.moves) {
            std::copy(from + mine.begin, from + mine.end, to + mine.begin);
        }
    }

    void forget() override {
        moves_.clear();
        bystanders_ = nullptr;
    }

  private:
    using Moves = std::vector<StateMove>;

    struct Plan {
        const Moves* moves;
        int64_t size;
    };

    void replace(Tensor& node, const Moves& moves, int64_t size) {
        if (moves.empty()) return shared_.takeovers.skip(node);
        shared_.takeovers.take(node, this).plan<Plan>() = {&moves, size};
    }

    // Whether `states` are the first rows that a GET_ROWS takes from the cache in which `place`
    // lies, and any others are copied to the rows after that place.
    bool is_gathered(const Tensor& states, const Tensor& place) const {
        const Tensor* gather = states.view_src;
        if (!gather || gather->op != Op::GetRows || gather->data != states.data) return false;
        const Tensor &cache = *gather->src[0], &ids = *gather->src[1];
        if (!contiguous_floats(cache) || elements(states) != states.ne[3] * cache.ne[0] ||
            (cache.view_src ? cache.view_src : &cache) != place.view_src ||
            (place.at<float>(0) - cache.at<float>(0)) % cache.ne[0] || ids.rows() != 1 ||
            !is_input(ids.view_src ? *ids.view_src : ids)) {
            return false;
        }
        const int64_t rest = elements(*gather) - elements(states);
        return !rest || (bystanders_ && elements(*bystanders_) == rest &&
                         bystanders_->src[0]->at<float>(0) == gather->at<float>(states.ne[3]) &&
                         bystanders_->at<float>(0) == place.at<float>(0) + elements(states));
    }

    std::deque<Moves> moves_;
    Tensor* bystanders_ = nullptr;  // The latest copy from a GET_ROWS.
};

}  // namespace

const Make make_delta_net = make<DeltaNet>;
const Make make_state_copy = make<StateCopy>;

}  // namespace llamakv
