// The copies of a recurrent layer's states.
//
// llama.cpp gathers the states from their cache, with those of the bystanders that lie among them,
// and copies them all back to consecutive rows. Instead, the recurrence reads and writes the cache
// itself, and a bystander is copied only if it moves.
#include <algorithm>
#include <deque>
#include <vector>

#include "floats.h"

namespace llamakv {
namespace {

// The rows that states come from, and the consecutive ones to which they go.
struct Rows {
    const Tensor& ids;
    const float* cache;
    float* first;
    int64_t size, updated;  // Those after the updated ones are bystanders.

    int64_t count() const { return ids.ne[0]; }
    StateMove move(int64_t i) const {
        return {cache + ids.at<int32_t>(0)[i] * size, first + i * size};
    }

    // Whether another state goes to the row that this one comes from.
    bool overwritten(int64_t i) const {
        const int64_t heir = (move(i).from - first) / size;
        return heir >= 0 && heir < count() && heir != i &&
               (heir < updated || move(heir).from != move(i).from);
    }
};

class StateCopy : public FloatOperation {
  public:
    using FloatOperation::FloatOperation;

    void run(Task& task, const Worker& worker) override {
        const Plan& plan = task.plan<Plan>();
        const Range mine = worker.share(plan.size);
        for (const auto& [from, to] : *plan.moves) {
            std::copy(from + mine.begin, from + mine.end, to + mine.begin);
        }
    }

    void forget() override { moves_.clear(); }

  protected:
    using Moves = std::vector<StateMove>;

    // They last until the graph has run.
    Moves& new_moves() { return moves_.emplace_back(); }

    void replace(Tensor& node, const Moves& moves, int64_t size) {
        if (moves.empty()) return shared_.takeovers.skip(node);
        shared_.takeovers.take(node, this).plan<Plan>() = {&moves, size};
    }

  private:
    struct Plan {
        const Moves* moves;
        int64_t size;
    };

    std::deque<Moves> moves_;
};

// A delta net's gather comes first, so it is left with the states whose rows are overwritten.
class DeltaNetCopy : public StateCopy {
  public:
    using StateCopy::StateCopy;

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
        const Tensor& cache = *gather.src[0];
        const int64_t size = cache.ne[0], updated = states.ne[3];
        const Rows rows{*gather.src[1], cache.at<float>(0), to.at<float>(0), size, updated};
        Moves &gathered = new_moves(), &moved = new_moves(), &advanced = new_moves();
        for (int64_t i = 0; i < rows.count(); i++) {
            StateMove move = rows.move(i);
            if (rows.overwritten(i)) {
                gathered.push_back({move.from, gather.at<float>(i)});
                move.from = gather.at<float>(i);
            }
            if (i < updated || move.from != move.to)
                (i < updated ? advanced : moved).push_back(move);
        }
        // In this order, the graph stays right if any step fails.
        shared_.takeovers.skip(node);
        task->plan<RecurrenceJob>().states = advanced.data();
        if (rows.count() > updated) replace(*bystanders_, moved, size);
        replace(gather, gathered, size);
        return true;
    }

    void forget() override {
        StateCopy::forget();
        bystanders_ = nullptr;
    }

  private:
    // Whether `states` are the first rows that a GET_ROWS takes from the cache in which `place`
    // lies, and any others are copied to the rows after that place.
    bool is_gathered(const Tensor& states, const Tensor& place) const {
        const Tensor* gather = states.view_src;
        if (!gather || gather->op != Op::GetRows || gather->data != states.data) return false;
        const Tensor &cache = *gather->src[0], &ids = *gather->src[1];
        if (!contiguous_floats(cache) || elements(states) != states.ne[3] * cache.ne[0] ||
            &owner_of(cache) != place.view_src ||
            (place.at<float>(0) - cache.at<float>(0)) % cache.ne[0] || ids.rows() != 1 ||
            !is_input(owner_of(ids))) {
            return false;
        }
        const int64_t rest = elements(*gather) - elements(states);
        return !rest || (bystanders_ && elements(*bystanders_) == rest &&
                         bystanders_->src[0]->at<float>(0) == gather->at<float>(states.ne[3]) &&
                         bystanders_->at<float>(0) == place.at<float>(0) + elements(states));
    }

    Tensor* bystanders_ = nullptr;  // The latest copy from a GET_ROWS.
};

// A scan is followed by a gather of all the states but the first, a copy of the bystanders among
// those, and this copy. That gather is too late to save a state, so where one is in another's way,
// all three stay as they are.
class ScanCopy : public StateCopy {
  public:
    using StateCopy::StateCopy;

    bool take(Tensor& node) override {
        const Tensor &from = *node.src[0], &to = *node.src[1];
        Task* task = from.view_src ? shared_.takeovers.pending(*from.view_src, Op::Scan) : nullptr;
        if (!task || !contiguous_floats(from) || !contiguous_floats(to)) return false;
        const Tensor &scan = *task->node, &cache = *scan.src[kScanStates],
                     &ids = *scan.src[kScanIds];
        const Rows rows{owner_of(ids), cache.at<float>(0), to.at<float>(0),
                        elements(cache) / cache.ne[3], ids.ne[0]};
        if (from.at<float>(0) != scan.at<float>(0) + elements(*scan.src[kScanInputs]) ||
            elements(from) != rows.updated * rows.size || &owner_of(cache) != to.view_src ||
            (rows.first - rows.cache) % rows.size || !is_input(rows.ids) ||
            rows.ids.data != ids.data) {
            return false;
        }
        Tensor& bystanders = *shared_.history.last();
        if (!copies_bystanders(bystanders, rows)) return false;
        Moves &moved = new_moves(), &advanced = new_moves();
        for (int64_t i = 0; i < rows.count(); i++) {
            if (rows.overwritten(i)) return false;
            const StateMove move = rows.move(i);
            if (i < rows.updated || move.from != move.to)
                (i < rows.updated ? advanced : moved).push_back(move);
        }
        // In this order, the graph stays right if any step fails.
        replace(bystanders, moved, rows.size);
        shared_.takeovers.skip(*bystanders.src[0]->view_src);
        shared_.takeovers.skip(node);
        task->plan<RecurrenceJob>().states = advanced.data();
        return true;
    }

  private:
    // There may be none.
    static bool copies_bystanders(const Tensor& copy, const Rows& rows) {
        const Tensor* gather = copy.op == Op::Copy ? copy.src[0]->view_src : nullptr;
        if (!gather || gather->op != Op::GetRows) return false;
        const Tensor& ids = *gather->src[1];
        const int64_t count = rows.count() - rows.updated;
        if (&owner_of(ids) != &rows.ids || ids.ne[0] != rows.count() - 1 ||
            elements(copy) != count * rows.size) {
            return false;
        }
        return !count || (gather->src[0]->at<float>(0) == rows.cache &&
                          ids.at<int32_t>(0) == rows.ids.at<int32_t>(0) + 1 &&
                          copy.src[0]->at<float>(0) == gather->at<float>(rows.updated - 1) &&
                          copy.at<float>(0) == rows.move(rows.updated).to);
    }
};

}  // namespace

const Make make_delta_net_copy = make<DeltaNetCopy>;
const Make make_scan_copy = make<ScanCopy>;

}  // namespace llamakv
