// AVX2 with AVX-VNNI, as on Intel's laptops since Alder Lake. vector.h says what each name means.
#pragma once

#define ISA avxvnni

#include "ymm.h"

namespace llamakv::avxvnni {

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)));
}

constexpr int kByteBias = 128;  // VNNI multiplies unsigned bytes by signed ones.
constexpr bool kPairedRuns = false;
INLINE Ints dot_bytes(Ints sum, Ints w, Ints a) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(a)));
}
INLINE Ints run_scale(Ints pairs, int i) {
    return Ints(_mm256_slli_epi32(__m256i(pairs), i ? 0 : 16)) >> 16;
}
INLINE Ints add_scaled(Ints sum, Ints run, Ints scale) { return sum + run * scale; }

}  // namespace llamakv::avxvnni
