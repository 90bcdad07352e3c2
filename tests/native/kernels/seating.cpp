// One thread plays two that share its CPU. Prints in how many of 20 rounds it moved, whether its
// affinity is as it was, and whether it has a seccomp filter. With an argument, it first gets one
// that kills it for setting an affinity.
#include "seating.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <chrono>
#include <cstdio>
#include <iterator>

namespace {

void compute_a_slow_node() {
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
    while (std::chrono::steady_clock::now() < end) continue;
}

bool forbid_affinities() {
    sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sched_setaffinity, 0, 1),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    const sock_fprog program{std::size(rules), rules};
    return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
           !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

}  // namespace

int main(int argc, char**) {
    if (argc > 1 && !forbid_affinities()) return 2;
    cpu_set_t before, after;
    sched_getaffinity(0, sizeof before, &before);
    int moves = 0;
    for (int round = 0; round < 20; round++) {
        llamakv::Seating seating;
        int cpu = 0;
        for (const int thread : {0, 1, 1}) {
            compute_a_slow_node();
            cpu = sched_getcpu();
            seating.check(thread, 2);
        }
        moves += sched_getcpu() != cpu;
    }
    sched_getaffinity(0, sizeof after, &after);
    std::printf("%d %d %d\n", moves, CPU_EQUAL(&before, &after), prctl(PR_GET_SECCOMP) != 0);
}
