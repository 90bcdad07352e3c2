// AVX2 with FMA and F16C. vector.h says what each name means.
#pragma once

#include <immintrin.h>

#define ISA avx2

namespace llamakv::avx2 {

constexpr int kLanes = 8, kRegisters = 16;
typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));

INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Ints round_to_int(Floats x) { return Ints(_mm256_cvtps_epi32(x)); }

INLINE float max_of(Floats x) {
    __m128 top = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    top = _mm_max_ps(top, _mm_movehl_ps(top, top));
    return _mm_cvtss_f32(_mm_max_ss(top, _mm_movehdup_ps(top)));
}

INLINE float sum_of(Floats x) {
    __m128 sum = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

INLINE void store_sums(float* to, Floats a, Floats b, Floats c, Floats d) {
    const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    const __m256 two = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    _mm_storeu_ps(to, _mm256_castps256_ps128(two) + _mm256_extractf128_ps(two, 1));
}

INLINE float to_float(Half x) { return _cvtsh_ss(x); }
INLINE Floats load_halves(const Half* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
INLINE Ints load_bytes(const int8_t* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
INLINE Ints load_byte_pairs(const int8_t* from) {
    return Ints(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
INLINE void store_bytes(int8_t* to, Ints x) {
    const __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)),
                                          _mm256_extracti128_si256(__m256i(x), 1));
    _mm_storeu_si64(to, _mm_packs_epi16(words, words));
}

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
