// How ggml's threads cooperate inside one of our nodes. ggml gives a custom op no barrier.
#pragma once

#include <atomic>
#include <cstdint>

namespace llamakv {

struct Range {
    int64_t begin, end;
};

struct Team {
    alignas(64) std::atomic<int> arrived{0};
    alignas(64) std::atomic<unsigned> round{0};
    alignas(64) std::atomic<int> tickets{0};
};

// One thread's place in the team.
struct Worker {
    Team& team;
    int index, count;

    // Returns once every thread has called it, with tickets starting again from zero.
    void meet() const;
    // Hands out 0, 1, 2... across the team, so that a slow core takes less of the work.
    int ticket() const;
    // This thread's part of `total` equal items.
    Range share(int64_t total) const;
};

}  // namespace llamakv
