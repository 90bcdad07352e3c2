// Keeps ggml's threads off each other's CPUs.
//
// Linux may wake two of them on one CPU, most often while something else has the other. Each then
// spins at every barrier until its time slice ends, and a step of 3 ms takes 150.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>

#include "team.h"

namespace llamakv {

class Seating {
  public:
    Seating();

    // For each thread, at each node. It moves if an earlier one has its CPU, and another CPU that
    // it may use has none of them. It may afterwards use the same CPUs as before.
    void check(int thread, int threads);

  private:
    struct alignas(64) Timer {
        std::chrono::steady_clock::time_point last_node;
    };

    void move(int threads) const;

    const std::unique_ptr<std::atomic<int>[]>
        cpus_;  // Where each thread was after its last slow node.
    const std::unique_ptr<Timer[]> timers_;
};

}  // namespace llamakv
