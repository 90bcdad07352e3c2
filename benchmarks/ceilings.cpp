// Measures the machine's ceilings for ceilings.py: prints read bandwidth in bytes a second, then
// multiply-adds a second for weights and for attention. Usage: ceilings THREADS
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "memory.h"
#include "reading.h"

#if defined(WITH_TILES)
#include "compute/tiles.h"
#include "cpu.h"
#endif

namespace {

using namespace llamakv;
using namespace llamakv::ISA;

constexpr int kTrials = 5;
constexpr size_t kBytes = size_t{1} << 30;  // Far more than any cache holds.
constexpr long kRounds = 20'000'000;
constexpr int kChains = 12;  // Independent sums, enough to hide an instruction's latency.

// The least time that `work(thread)` takes on all threads at once.
template <class Work>
double best_seconds(int threads, Work work) {
    double best = 1e30;
    for (int trial = 0; trial < kTrials; trial++) {
        const auto start = std::chrono::steady_clock::now();
        std::vector<std::thread> pool;
        for (int thread = 0; thread < threads; thread++) pool.emplace_back(work, thread);
        for (std::thread& thread : pool) thread.join();
        const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
        best = std::min(best, took.count());
    }
    return best;
}

// CPUs differ in how many streams at once they read best, and in how far ahead to fetch.
double best_bandwidth(int threads) {
    const Pages pages(kBytes);
    std::memset(pages.data(), 1, kBytes);
    double best = 0;
    for (const auto read : kWaysToRead) {
        for (int way = 0; way < 9; way++) {
            const int streams = 1 << way / 3, lead = 2048 << way % 3;
            const size_t length = kBytes / threads / streams / 4096 * 4096;
            const double seconds = best_seconds(threads, [&](int thread) {
                read(pages.data() + length * streams * thread, length, streams, lead);
            });
            best = std::max(best, length * streams * threads / seconds);
        }
    }
    return best;
}

template <class Step>
double lane_steps(int threads, Step step) {
    const double seconds = best_seconds(threads, [&](int) {
        Ints sums[kChains] = {}, operand{};
        for (long round = 0; round < kRounds; round++) {
            UNROLL
            for (int i = 0; i < kChains; i++) {
                opaque(operand);
                sums[i] = step(sums[i], operand);
                opaque(sums[i]);
            }
        }
    });
    return 1.0 * kRounds * kChains * kLanes * threads / seconds;
}

}  // namespace

int main(int argc, char** argv) {
    const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
    if (threads < 1) return std::fputs("Usage: ceilings THREADS\n", stderr), 2;
#if defined(WITH_TILES)
    if (!cpu::enable_amx()) return 1;
    const double seconds = best_seconds(threads, [](int) {
        const TileScope scope;
        for (long round = 0; round < kRounds / 20; round++) {
            tile_dot<0, 4, 6>(), tile_dot<1, 4, 7>(), tile_dot<2, 5, 6>(), tile_dot<3, 5, 7>();
        }
    });
    const double rate = kRounds / 20 * 4.0 * 16 * 16 * 32 * threads / seconds;
    std::printf("%g %g %g\n", best_bandwidth(threads), rate, rate);
#else
    const double bytes = lane_steps(threads, [](Ints sum, Ints x) { return dot_bytes(sum, x, x); });
    const double words = lane_steps(threads, [](Ints sum, Ints x) { return dot_pairs(sum, x, x); });
    std::printf("%g %g %g\n", best_bandwidth(threads), 4 * bytes, 2 * words);
#endif
}
