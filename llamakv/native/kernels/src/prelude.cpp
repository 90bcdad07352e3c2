#include "prelude.h"

#include <new>

#include "operations/operation.h"

namespace llamakv {
namespace {

// Small tasks in a row, linked by `next`.
class SmallTasks {
  public:
    void add(Task& task) {
        (last_ ? last_->next : first_) = &task;
        last_ = &task;
    }

    // With no other task to take them, the last one does.
    void hand_to(Task* host) {
        if (!first_) return;
        if (!host) (host = last_)->in_own_prelude = true;
        host->prelude = first_;
        for (Task* task = first_; task && task != host; task = task->next)
            Takeovers::set_skipped(*task, true);
        first_ = last_ = nullptr;
    }

  private:
    Task *first_ = nullptr, *last_ = nullptr;
};

// A stream has several in each recurrent layer, and each has a barrier.
void skip_empty(Tensor& node, Takeovers& takeovers) {
    try {
        takeovers.skip(node);
    } catch (const std::bad_alloc&) {
    }
}

void wait_for_prelude(Task& task, const Worker& worker) {
    auto [next, end] = task.operation->first_reads(task, worker);
    worker.follow([&] {
        if (next >= end) return false;
        for (int line = 0; line < 16; line++, next += 64) __builtin_prefetch(next, 0, 2);
        return true;
    });
}

}  // namespace

void form_preludes(const History& history, const Tensor& first, Takeovers& takeovers) noexcept {
    SmallTasks small;
    for (size_t distance = history.distance_to(first).value_or(0); distance--;) {
        Tensor& node = *history.behind(distance);
        if (!(node.flags & kCompute)) continue;
        Task* task = Takeovers::task_of(node);
        if (!elements(node)) {
            skip_empty(node, takeovers);
        } else if (task && task->operation->is_small(*task)) {
            small.add(*task);
        } else {
            small.hand_to(task);
        }
    }
    small.hand_to(nullptr);
}

void run_with_prelude(Task& task, const Worker& worker, Team& solo) {
    for (Task* each = worker.index ? nullptr : task.prelude; each; each = each->next)
        each->operation->run(*each, Worker{solo, 0, 1, worker.node});
    if (task.in_own_prelude) return;
    if (task.prelude) worker.index ? wait_for_prelude(task, worker) : worker.lead();
    task.operation->run(task, worker);
}

}  // namespace llamakv
