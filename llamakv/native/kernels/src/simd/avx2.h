// AVX2 with FMA and F16C. vector.h says what each name means.
#pragma once

#define ISA avx2

#include "ymm.h"

namespace llamakv::avx2 {

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

constexpr int kByteBias = 128;  // Unsigned bytes multiply signed ones.
constexpr bool kPairedRuns = true;
INLINE Ints dot_bytes(Ints run, Ints w, Ints a) {
    return Ints(_mm256_add_epi16(__m256i(run), _mm256_maddubs_epi16(__m256i(w), __m256i(a))));
}
INLINE Ints run_scale(Ints pairs, int i) {
    constexpr Ints kFirst = Ints{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x01000100;
    static constexpr Ints kPicks[2] = {kFirst, kFirst + 0x02020202};
    return Ints(_mm256_shuffle_epi8(__m256i(pairs), __m256i(kPicks[i])));
}
INLINE Ints add_scaled(Ints sum, Ints run, Ints scale) { return dot_pairs(sum, run, scale); }

}  // namespace llamakv::avx2
