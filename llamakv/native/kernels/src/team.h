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

// Some of a step's tokens, in rising order.
struct Tokens {
    const int32_t* numbers;
    int64_t count;

    INLINE const int32_t* begin() const { return numbers; }
    INLINE const int32_t* end() const { return numbers + count; }
};

// How many threads get a workspace, and how finely work is cut. It depends on the machine and not
// on the thread count, so that results do not either.
int most_workers();
// Likewise for work that costs more the more finely it is cut. It is less only on a small machine.
int most_costly_parts();

struct Team {
    alignas(64) std::atomic<int> arrived{0};
    alignas(64) std::atomic<unsigned> round{0};
    alignas(64) std::atomic<int> tickets{0};
    alignas(64) std::atomic<uint64_t> led{0};  // The last node in which a thread called lead().

    // What is left of one thread's share. It is whole for any node but the one that it names.
    struct alignas(64) Share {
        std::atomic<uint64_t> left{0};
    };
    Share* const shares;  // One for each of most_workers().

    Team() : shares(new Share[most_workers()]) {}
    ~Team() { delete[] shares; }
};

// One turn of a loop that waits for another thread. `spins` starts at zero.
void spin(int& spins);

// One thread's place in the team.
struct Worker {
    Team& team;
    int index, count;
    uint64_t node;  // No other run of any node has this number.

    // Returns once every thread has called it, with tickets starting again from zero.
    void meet() const;
    // The two halves of that. await() takes what arrive() returned, and meanwhile calls `work`,
    // which returns false if there was none left.
    unsigned arrive() const;
    template <class Work>
    INLINE void await(unsigned round, Work work) const {
        for (int spins = 0; team.round.load(std::memory_order_acquire) == round;) {
            if (!work()) spin(spins);
        }
    }
    // Lets the other threads of this node go on from follow().
    INLINE void lead() const { team.led.store(node, std::memory_order_release); }
    // Waits for that, as await() does.
    template <class Work>
    INLINE void follow(Work work) const {
        for (int spins = 0; team.led.load(std::memory_order_acquire) != node;) {
            if (!work()) spin(spins);
        }
    }
    // Hands out 0, 1, 2... across the team, so that a slow core takes less of the work.
    int ticket() const;
    // The next few of `total` tickets, fewer as they run out, and then none. A core of half the
    // others' speed still finishes with them.
    Range tickets(int64_t total) const;
    // This thread's part of `total` equal items.
    Range share(int64_t total) const;

    // Calls work(items) until the team has had all `total`, at least `least` at a time if there are
    // so many. A thread goes through its own share in order, which keeps its reading one stream,
    // and then helps its neighbours from their far ends. A node may call this once.
    template <class Work>
    INLINE void share_and_help(int64_t total, int64_t least, Work work) const {
        const int64_t fit = total / (count * least);
        if (count == 1 || fit < 2) return work(share(total));
        const int parts = fit < kMostParts ? static_cast<int>(fit) : kMostParts;
        for (int i = 0; i < count && i <= kNeighbours; i++) {
            const int owner = (index + i) % count;
            for (Range some; (some = claim(owner, parts)).size();) {
                auto at = [&](int64_t part) {
                    return total * (owner * parts + part) / (count * parts);
                };
                work(Range{at(some.begin), at(some.end)});
            }
        }
    }

  private:
    static constexpr int kMostParts = 32, kNeighbours = 3;

    // Half of the parts that are left of that thread's share, rounded up.
    Range claim(int owner, int parts) const;
};

}  // namespace llamakv
