// AVX2 with FMA and F16C. vector.h says what each name means.
#pragma once

#define ISA avx2

#include "ymm.h"

namespace llamakv::avx2 {

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

// Biased weights would saturate the 16-bit products, so their signs move to the activations.
constexpr int kByteBias = 0;
INLINE Ints dot_bytes(Ints sum, Ints w, Ints a) {
    const __m256i products =
        _mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(w)), _mm256_sign_epi8(__m256i(a), __m256i(w)));
    return dot_pairs(sum, Ints(products), Ints(_mm256_set1_epi16(1)));
}

// A run is a 16-bit pair per lane, and each half takes two of the four products.
constexpr int kRunLimit = 2 * INT16_MAX;
INLINE Ints dot_small(Ints run, Ints w, Ints a) {
    return Ints(_mm256_add_epi16(__m256i(run), _mm256_maddubs_epi16(__m256i(w), __m256i(a))));
}
INLINE Ints run_scale(Ints scale) {
    return Ints(_mm256_blend_epi16(__m256i(scale), _mm256_slli_epi32(__m256i(scale), 16), 0xaa));
}
INLINE Ints add_scaled(Ints sum, Ints run, Ints scale) { return dot_pairs(sum, run, scale); }

}  // namespace llamakv::avx2
