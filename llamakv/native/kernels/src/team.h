// How ggml's threads cooperate inside one of our nodes. ggml gives a custom op no barrier.
#pragma once

#include <atomic>
#include <cstdint>

#include "ggml_layout.h"

namespace llamakv {

INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
    int64_t begin, end;

    INLINE int64_t size() const { return end - begin; }
    // One of `count` equal parts.
    INLINE Range part(int64_t index, int64_t count) const {
        return {begin + size() * index / count, begin + size() * (index + 1) / count};
    }
};

// How many threads get a workspace, and how finely work is cut. It depends on the machine and not
// on the thread count, so that results do not either.
int most_workers();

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
