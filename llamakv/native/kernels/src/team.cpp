#include "team.h"

#include <algorithm>
#include <thread>

namespace llamakv {
namespace {

// Past this many spins the awaited thread has probably lost its core, and may need ours.
constexpr int kSpinsBeforeYield = 2000;

void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
}

}  // namespace

int most_workers() {
    static const int count = std::max(12u, std::thread::hardware_concurrency());
    return count;
}

void Worker::meet() const {
    const unsigned round = team.round.load(std::memory_order_relaxed);
    if (team.arrived.fetch_add(1, std::memory_order_acq_rel) == count - 1) {
        team.arrived.store(0, std::memory_order_relaxed);
        team.tickets.store(0, std::memory_order_relaxed);
        team.round.store(round + 1, std::memory_order_release);
        return;
    }
    for (int spins = 0; team.round.load(std::memory_order_acquire) == round;) {
        if (spins < kSpinsBeforeYield) {
            spins++;
            relax();
        } else {
            std::this_thread::yield();
        }
    }
}

int Worker::ticket() const { return team.tickets.fetch_add(1, std::memory_order_relaxed); }

Range Worker::share(int64_t total) const { return Range{0, total}.part(index, count); }

}  // namespace llamakv
