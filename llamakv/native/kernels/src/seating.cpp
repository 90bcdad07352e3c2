#include "seating.h"

#include <algorithm>
#include <utility>

#if defined(__linux__)
#include <sched.h>
#include <sys/prctl.h>
#endif

namespace llamakv {

Seating::Seating()
    : cpus_(new std::atomic<int>[most_workers()]), timers_(new Timer[most_workers()]) {
    std::fill_n(cpus_.get(), most_workers(), -1);
}

#if defined(__linux__)

void Seating::check(int thread, int threads) {
    // Asking for the CPU may take a system call, so it is done only after a node that was slow.
    const auto now = std::chrono::steady_clock::now();
    if (now - std::exchange(timers_[thread].last_node, now) < std::chrono::microseconds(500))
        return;
    const int cpu = sched_getcpu();
    // If it has just moved, so may the others have, and they say so only by the next node.
    if (cpus_[thread] != cpu) {
        cpus_[thread] = cpu;
    } else if (cpu >= 0 && std::count(&cpus_[0], &cpus_[thread], cpu)) {
        move(threads);
    }
}

void Seating::move(int threads) const {
    // A seccomp filter may kill the process for setting an affinity, as systemd's can.
    cpu_set_t allowed;
    if (prctl(PR_GET_SECCOMP) || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t others = allowed;
    for (int i = 0; i < threads; i++) CPU_CLR(cpus_[i].load(), &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others))
        sched_setaffinity(0, sizeof allowed, &allowed);
}

#else

void Seating::check(int, int) {}

#endif

}  // namespace llamakv
