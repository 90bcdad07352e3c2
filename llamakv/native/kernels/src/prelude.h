// Spares a narrow step the barriers between its small nodes.
//
// Such a node takes less time than a barrier does. So those in a row become the prelude of our next
// node: ggml skips them, and one thread computes them when that node starts. Meanwhile the other
// threads fetch what they will read first.
#pragma once

#include "history.h"
#include "takeovers.h"

namespace llamakv {

// For the nodes after `first`, which is running. By then no operation will change any of them.
void form_preludes(const History& history, const Tensor& first, Takeovers& takeovers) noexcept;

// Runs the task's prelude, if any, and then the task. `solo` is a team for one thread.
void run_with_prelude(Task& task, const Worker& worker, Team& solo);

}  // namespace llamakv
