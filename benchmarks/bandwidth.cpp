// Probes for bandwidth.py. They run on OpenMP's threads, which are llama.cpp's too.
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <iterator>

#include "memory.h"
#include "reading.h"

// The seconds that a cache line takes from the first thread to the second.
extern "C" double hand_over_seconds() {
    constexpr int kPasses = 4000;
    alignas(64) std::atomic<int> passes{0};
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(2)
    for (int mine = omp_get_thread_num(); mine < kPasses; mine += omp_get_num_threads()) {
        while (passes.load(std::memory_order_acquire) != mine) continue;
        passes.store(mine + 1, std::memory_order_release);
    }
    return (omp_get_wtime() - start) / kPasses;
}

// In bytes a second, by the fastest way. Each has a stretch of its own, so that none is cached.
extern "C" double bandwidth(int threads) {
    constexpr size_t kStretch = 256 << 20, kBytes = std::size(llamakv::ISA::kWaysToRead) * kStretch;
    static const llamakv::Pages pages(kBytes);
    static const void* const filled = std::memset(pages.data(), 1, kBytes);
    const char* stretch = static_cast<const char*>(filled);
    const size_t length = kStretch / threads / 4096 * 4096;
    double best = 0;
    for (const auto read : llamakv::ISA::kWaysToRead) {
        const double start = omp_get_wtime();
#pragma omp parallel for num_threads(threads)
        for (int part = 0; part < threads; part++) read(stretch + part * length, length, 1, 4096);
        best = std::max(best, length * threads / (omp_get_wtime() - start));
        stretch += kStretch;
    }
    return best;
}
