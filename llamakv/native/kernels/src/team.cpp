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

int most_costly_parts() {
    static const int cores = std::thread::hardware_concurrency();
    return cores ? std::min(most_workers(), 2 * cores) : most_workers();
}

void spin(int& spins) {
    if (spins < kSpinsBeforeYield) {
        spins++;
        relax();
    } else {
        std::this_thread::yield();
    }
}

unsigned Worker::arrive() const {
    const unsigned round = team.round.load(std::memory_order_relaxed);
    if (team.arrived.fetch_add(1, std::memory_order_acq_rel) == count - 1) {
        team.arrived.store(0, std::memory_order_relaxed);
        team.tickets.store(0, std::memory_order_relaxed);
        team.round.store(round + 1, std::memory_order_release);
    }
    return round;
}

void Worker::meet() const {
    await(arrive(), [] { return false; });
}

int Worker::ticket() const { return team.tickets.fetch_add(1, std::memory_order_relaxed); }

Range Worker::tickets(int64_t total) const {
    for (int first = team.tickets.load(std::memory_order_relaxed);;) {
        const int end = first + static_cast<int>(divide_up(total - first, 2 * count));
        if (team.tickets.compare_exchange_weak(first, end, std::memory_order_relaxed)) {
            return {first, end};
        }
    }
}

Range Worker::share(int64_t total) const { return Range{0, total}.part(index, count); }

Range Worker::claim(int owner, int parts) const {
    std::atomic<uint64_t>& left = team.shares[owner].left;
    for (uint64_t seen = left.load(std::memory_order_relaxed);;) {
        // The node, the first part that is left, and the end of those, with a byte for each part.
        const uint64_t now = seen >> 16 == node ? seen : node << 16 | parts;
        const int begin = now >> 8 & 255, end = now & 255;
        const int half = (end - begin + 1) / 2;
        if (!half) return {0, 0};
        const uint64_t next = owner == index ? now + 256 * half : now - half;
        if (left.compare_exchange_weak(seen, next, std::memory_order_relaxed)) {
            return owner == index ? Range{begin, begin + half} : Range{end - half, end};
        }
    }
}

}  // namespace llamakv
