#include "convoy.h"

#include <new>

#include "operations/operation.h"

namespace llamakv {
namespace {

// Is given the nodes that follow `first`, in order.
class Linker {
  public:
    explicit Linker(Task& first) { extend(first); }

    void add(Task& task) {
        if (!task.operation->is_small(task)) return link(task);
        (last_small_ ? last_small_->next : first_small_) = &task;
        last_small_ = &task;
    }

    // For a node of llama.cpp's. With no other task to take the small ones, the last of them does.
    void end_convoy() {
        if (last_small_) {
            last_small_->in_own_prelude = true;
            link(*last_small_);
        }
        end_ = nullptr;
    }

  private:
    void link(Task& task) {
        task.prelude = first_small_;
        for (Task* small = first_small_; small && small != &task; small = small->next)
            Takeovers::set_skipped(*small, true);
        first_small_ = last_small_ = nullptr;
        if (end_) {
            end_->next = &task;
            Takeovers::set_skipped(task, true);
        }
        extend(task);
    }

    void extend(Task& task) {
        length_ = end_ ? length_ + 1 : 1;
        end_ = length_ == kLongest || task.operation->may_take_long(task) ? nullptr : &task;
    }

    // About six layers. ggml can abort a step only between convoys.
    static constexpr int kLongest = 64;

    Task* end_ = nullptr;  // Of the convoy that the next task may join.
    int length_ = 0;
    Task *first_small_ = nullptr, *last_small_ = nullptr;
};

// A stream has several in each recurrent layer, and each would end a convoy.
void skip_empty(Tensor& node, Takeovers& takeovers) {
    try {
        takeovers.skip(node);
    } catch (const std::bad_alloc&) {
    }
}

// Fetches a few lines, so that its thread soon looks again whether the wait is over.
bool fetch_some(Bytes& bytes) {
    if (bytes.begin >= bytes.end) return false;
    for (int line = 0; line < 16; line++, bytes.begin += 64) __builtin_prefetch(bytes.begin, 0, 2);
    return true;
}

}  // namespace

void form_convoys(const History& history, Task& first, Takeovers& takeovers) noexcept {
    Linker linker(first);
    for (size_t distance = history.distance_to(*first.node).value_or(0); distance--;) {
        Tensor& node = *history.behind(distance);
        if (!(node.flags & kCompute)) continue;
        if (!elements(node)) {
            skip_empty(node, takeovers);
        } else if (Task* task = Takeovers::task_of(node)) {
            linker.add(*task);
        } else {
            linker.end_convoy();
        }
    }
    linker.end_convoy();
}

void ConvoyRunner::run(Task& first, Team& team, int thread, int threads) {
    for (Task* task = &first; task; task = task->next) {
        const Worker worker{team, thread, threads, task->number};
        seating_.check(thread, threads);
        const bool follows = task->prelude && thread;
        Bytes ahead = task->operation->first_reads(*task, worker);
        auto fetch = [&] { return fetch_some(ahead); };
        if (task != &first) {
            const unsigned round = worker.arrive();
            // The thread that runs a prelude waits for all, and they for it.
            if (!follows) worker.await(round, fetch);
        }
        for (Task* small = thread ? nullptr : task->prelude; small; small = small->next)
            run_task(*small, Worker{solo_, 0, 1, small->number});
        if (task->in_own_prelude) return;
        if (task->prelude) follows ? worker.follow(fetch) : worker.lead();
        run_task(*task, worker);
    }
}

void ConvoyRunner::run_task(Task& task, const Worker& worker) const {
    task.operation->run(task, worker);
    if (observer_ && !worker.index) observer_(task.node, worker.count);
}

}  // namespace llamakv
