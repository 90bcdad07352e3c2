// Spares a narrow step most of ggml's barriers, at which a thread can only wait.
//
// Our nodes in a row become a convoy: ggml calls the first, and skips the rest. Between them, a
// thread that is early fetches what it will read next.
//
// A small node takes less time than even our barrier does. So those in a row become the prelude of
// the next node, and one thread computes them while the others fetch.
#pragma once

#include "history.h"
#include "seating.h"
#include "team.h"

namespace llamakv {

struct Task;
class Takeovers;

// From `first` on, which is running. By then no operation will change any of the tasks.
void form_convoys(const History& history, Task& first, Takeovers& takeovers) noexcept;

// Is told on the first thread when that has done its part of a node, and how many threads share it.
using Observer = void (*)(const Tensor* node, int threads);

class ConvoyRunner {
  public:
    void observe(Observer observer) { observer_ = observer; }
    // Called on each thread. It leaves the last barrier to ggml.
    void run(Task& first, Team& team, int thread, int threads);

  private:
    void run_task(Task& task, const Worker& worker) const;

    Team solo_;
    Seating seating_;
    Observer observer_ = nullptr;
};

}  // namespace llamakv
