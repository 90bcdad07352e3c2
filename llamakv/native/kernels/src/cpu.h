// Which instructions this CPU and its system let us run.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace llamakv::cpu {

#if defined(__x86_64__)

// Older compilers' __builtin_cpu_supports knows neither F16C, AVX-VNNI nor AMX.
struct Leaf {
    unsigned a = 0, b = 0, c = 0, d = 0;
    Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
};

inline bool has_avx2() {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           (Leaf(1, 0).c & bit_F16C);
}

inline bool has_avx_vnni() { return has_avx2() && Leaf(7, 0).a >= 1 && (Leaf(7, 1).a & 1 << 4); }

inline bool has_avx512bw() {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

inline bool has_avx512() { return has_avx512bw() && __builtin_cpu_supports("avx512vnni"); }

// Linux gives a process the tiles' state only when it asks.
inline bool enable_amx() {
#if defined(LLAMAKV_TILE_MODEL)
    return true;
#elif defined(__linux__)
    constexpr unsigned kAllOfAmx = 1 << 25 | 1 << 24 | 1 << 22;
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return (Leaf(7, 0).d & kAllOfAmx) == kAllOfAmx &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

#else

inline bool has_dot_product() {
#if defined(__APPLE__)
    int has = 0;
    size_t size = sizeof has;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) == 0 && has;
#else
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
}

#endif

}  // namespace llamakv::cpu
