// The vectors that compute/ is written in. Arithmetic comes from the compiler's vector extensions.
// What they lack comes from one header per instruction set, each of which defines:
//
//   kLanes, kRegisters           32-bit lanes in a vector, and vector registers
//   Floats, Ints                 the vectors; Ints also carries bytes and 16-bit pairs
//   max(a, b), round_to_int(x)   per lane, as is sqrt(x)
//   max_of(x), sum_of(x)         across the lanes
//   store_sums(p, a, b, c, d)    p[0..3] = sum_of(a), ... sum_of(d)
//   to_float(Half)               splat_half gives it in every lane
//   load_halves(p)               kLanes halves, widened; store_halves rounds them again
//   load_bytes(p)                kLanes signed bytes, widened; store_bytes narrows them again
//   load_byte_pairs(p)           2 * kLanes signed bytes, widened to a 16-bit pair per lane
//   multiply_fractions(a, b)     per 16-bit half, a * b / 32768, rounded
//   look_up(table, x)            each byte of `x`, which is under 16, replaced from 16 bytes
//   zip_low(a, b)                a[0], b[0], a[1], b[1]... and zip_high from the middle on
//   dot_pairs(sum, a, b)         per lane, sum + the dot product of two 16-bit pairs; `b` has the
//                                same pair in every lane
//   dot_bytes(run, w, a)         per lane, run + the dot product of four bytes; `a` is within
//                                +-127, and a signed `w` is stored with kByteBias added
//   kPairedRuns                  whether a run is two 16-bit sums, of two products a step each. The
//                                sums wrap around, but a step's two products must not overflow.
//   run_scale(pairs, i)          half i of each 16-bit pair, in the form that add_scaled takes
//   add_scaled(sum, run, scale)  per lane, sum + run * scale
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "../ggml_layout.h"

// Arrays of accumulators stay in registers only if every loop over them is unrolled.
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

#if defined(__AVX512VNNI__)
#include "avx512.h"
#elif defined(__AVX512BW__)
#include "avx512bw.h"
#elif defined(__AVXVNNI__)
#include "avxvnni.h"
#elif defined(__AVX2__)
#include "avx2.h"
#else
#include "neon.h"
#endif

namespace llamakv::ISA {

template <class Vector>
INLINE Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void store(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

typedef uint32_t Unsigned __attribute__((vector_size(sizeof(Ints))));

INLINE Ints shift_left(Ints x, int bits) { return Ints(Unsigned(x) << bits); }

// Two lists of this length fit 16 bits, and their dot product is below 2^30 (Cauchy-Schwarz).
constexpr float kLength = 32700;

// Rounds each lane of `low` and `high` to the two halves of a 16-bit pair.
INLINE Ints round_to_pairs(Floats low, Floats high) {
    return (round_to_int(low) & 0xffff) | shift_left(round_to_int(high), 16);
}

#if !defined(__AVX512BW__)
// Byte kFrom of each lane, moved to byte kTo. Any byte above it becomes `top`, and those below
// zero.
template <int kFrom, int kTo>
INLINE Ints move_byte(Ints x, int top) {
    const Ints moved = kTo > kFrom ? shift_left(x, 8 * (kTo - kFrom)) : x >> 8 * (kFrom - kTo);
    return (moved & int32_t(0xffu << 8 * kTo)) | top << 24;
}

// The high halves of each lane of `low` and `high`, as a 16-bit pair.
INLINE Ints high_halves(Ints low, Ints high) { return (low >> 16 & 0xffff) | (high & -0x10000); }

// Likewise the high bytes of each 16-bit half.
INLINE Ints high_bytes(Ints low, Ints high) { return (low >> 8 & 0xff00ff) | (high & ~0xff00ff); }

// The low half of each lane, in both halves.
INLINE Ints twice(Ints x) { return high_halves(shift_left(x, 16), shift_left(x, 16)); }

// The lowest four bits of each lane, less 8, times a scale that is the same in every lane.
INLINE Floats scale_nibbles(Ints x, Floats scale) { return to_floats((x & 15) - 8) * scale; }
#endif

template <class Pick, int... kIndices>
INLINE Floats shuffle(Floats a, Floats b, Pick pick, std::integer_sequence<int, kIndices...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, pick(kIndices)...);
#else
    return __builtin_shuffle(a, b, Ints{pick(kIndices)...});
#endif
}

// Lane i becomes lane pick(i), which is a constant, of `a` followed by `b`.
template <class Pick>
INLINE Floats shuffle(Floats a, Floats b, Pick pick) {
    return shuffle(a, b, pick, std::make_integer_sequence<int, kLanes>{});
}

INLINE void transpose(Ints (&rows)[kLanes]) {
    UNROLL
    for (int round = 1; round < kLanes; round *= 2) {
        Ints zipped[kLanes];
        UNROLL
        for (int i = 0; i < kLanes / 2; i++) {
            zipped[2 * i] = zip_low(rows[i], rows[i + kLanes / 2]);
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + kLanes / 2]);
        }
        UNROLL
        for (int i = 0; i < kLanes; i++) rows[i] = zipped[i];
    }
}

template <class T>
constexpr T smaller(T a, T b) {
    return a < b ? a : b;
}

// How a stream of reads is prefetched. A non-temporal prefetch asks the CPU not to keep the lines
// after their use. kByMaker is into the L1 cache on AMD's CPUs, and into the L2 cache on others.
enum class Fetch { kByMaker, kIntoL2, kIntoL1, kNonTemporal, kStaggered, kStaggeredByEight };

constexpr int streams_of(Fetch fetch) {
    return fetch == Fetch::kStaggered ? 16 : fetch == Fetch::kStaggeredByEight ? 8 : 1;
}

// A page is cut into kStreams runs. Each is moved on by its own number of pages, down to none for
// the last. One stream so becomes several, each in a page of its own, and still has every line
// once.
template <int kStreams>
INLINE const char* staggered(const char* address) {
    return address + (~reinterpret_cast<uintptr_t>(address) & (4096 - 4096 / kStreams)) * kStreams;
}

INLINE bool is_amd() {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// Zen 3 reads eight streams faster than one. A later Zen does not, and may be forced to AVX2.
INLINE bool is_early_zen() {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
    return is_amd() && !__builtin_cpu_supports("avx512f");
#else
    return false;
#endif
}

template <Fetch kFetch = Fetch::kByMaker>
INLINE void prefetch(const void* address) {
    if constexpr (kFetch == Fetch::kByMaker) {
        return is_amd() ? prefetch<Fetch::kIntoL1>(address) : prefetch<Fetch::kIntoL2>(address);
    }
    address = staggered<streams_of(kFetch)>(static_cast<const char*>(address));
    constexpr int kLocality = kFetch == Fetch::kNonTemporal ? 0 : kFetch == Fetch::kIntoL2 ? 2 : 3;
    __builtin_prefetch(address, 0, kLocality);
}

// For a stream with no gaps, of many pages.
INLINE void prefetch_stream(const void* address) {
    return is_early_zen() ? prefetch<Fetch::kStaggeredByEight>(address) : prefetch(address);
}

// Fetches what a stream that prefetches `lead` bytes ahead would miss at its start.
template <Fetch kFetch>
void start_stream(const char* start, int64_t lead) {
    constexpr int kStreams = streams_of(kFetch), kRun = 4096 / kStreams;
    if (kStreams == 1) {
        constexpr Fetch kBurst = kFetch == Fetch::kIntoL1 ? Fetch::kIntoL2 : kFetch;
        for (int64_t at = 0; at < lead; at += 64) prefetch<kBurst>(start + at);
        return;
    }
    const char* run = start - reinterpret_cast<uintptr_t>(start) % kRun - (kStreams - 1) * 4096;
    for (; run < start + lead; run += kRun) {
        if (staggered<kStreams>(run) + kRun <= start) continue;
        for (int at = 0; at < kRun; at += 64) prefetch<kFetch>(run + at);
    }
}

// `factor` times 2 to the x, for x up to 127, within 4e-6 of it. From -127 down it is exactly zero.
INLINE Floats exp2(Floats x, float factor = 1) {
    constexpr float kRounder =
        12582912.0f + 127;  // Adding it leaves round(x) + 127 in the low bits.
    x = max(splat(-127.0f), x);
    const Floats rounded = x + kRounder, f = x - (rounded - kRounder);
    // A polynomial fit of 2 to the f on [-0.5, 0.5]. A constant factor folds into it for free.
    Floats power = factor * 9.58285e-3f * f + factor * 5.590642e-2f;
    power = ((power * f + factor * 0.24024099f) * f + factor * 0.69312419f) * f + factor;
    return power * Floats(shift_left(Ints(rounded), 23));
}

constexpr float kLog2E = 1.44269504f;

INLINE Floats tanh(Floats x) {
    const Floats e = exp2(abs(x) * (-2 * kLog2E)), far = (1.0f - e) / (1.0f + e), xx = x * x;
    // Near zero 1 - e cancels, so take the series there.
    const Floats near = x + x * xx * (-1.0f / 3 + xx * (2.0f / 15 - xx * (17.0f / 315)));
    return xx < 0.0625f ? near : x < 0.0f ? -far : far;
}

// Calls function(Count<n>{}) for a run-time n from 1 to kMax, so that it can size arrays with it.
template <int kValue>
struct Count {
    static constexpr int value = kValue;
    constexpr operator int() const { return kValue; }
};

template <int kMax, class Function>
INLINE void with_count(int n, Function function) {
    if constexpr (kMax > 1) {
        if (n < kMax) return with_count<kMax - 1>(n, function);
    }
    function(Count<kMax>{});
}

}  // namespace llamakv::ISA
