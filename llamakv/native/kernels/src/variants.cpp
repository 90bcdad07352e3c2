// Matches the instruction sets that are built in with those that this CPU has.
#include <cstring>

#include "jobs.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace llamakv {

#if defined(__x86_64__)

namespace avx512 {
extern const Variant variant;
}
namespace avx2 {
extern const Variant variant;
}

static bool has_avx2() {
    unsigned a, b, c, d;  // Older Clang's __builtin_cpu_supports does not know F16C.
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static bool has_avx512() {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}

const Variant* find_variant(const char* isa) {
    if (!std::strcmp(isa, "avx512") && has_avx512()) return &avx512::variant;
    if (!std::strcmp(isa, "avx2") && has_avx2()) return &avx2::variant;
    return nullptr;
}

#else

namespace neon {
extern const Variant variant;
}

static bool has_dot_product() {
#if defined(__APPLE__)
    int has = 0;
    size_t size = sizeof has;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &has, &size, nullptr, 0) == 0 && has;
#else
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
}

const Variant* find_variant(const char* isa) {
    return !std::strcmp(isa, "neon") && has_dot_product() ? &neon::variant : nullptr;
}

#endif

}  // namespace llamakv
