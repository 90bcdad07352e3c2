// What AVX2 and AVX-VNNI have in common: all but the dot products.
#pragma once

#include <immintrin.h>

namespace llamakv::ISA {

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
INLINE Floats splat_half(Half x) { return _mm256_cvtph_ps(_mm_set1_epi16(x)); }
INLINE Floats load_halves(const Half* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
INLINE void store_halves(Half* to, Floats x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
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

INLINE Ints multiply_fractions(Ints a, Ints b) {
    return Ints(_mm256_mulhrs_epi16(__m256i(a), __m256i(b)));
}

INLINE Ints look_up(const void* table, Ints x) {
    const __m128i entries = _mm_loadu_si128(static_cast<const __m128i*>(table));
    return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), __m256i(x)));
}

template <int kHalves>
INLINE Ints zip(Ints a, Ints b) {
    return Ints(_mm256_permute2x128_si256(_mm256_unpacklo_epi32(__m256i(a), __m256i(b)),
                                          _mm256_unpackhi_epi32(__m256i(a), __m256i(b)), kHalves));
}
INLINE Ints zip_low(Ints a, Ints b) { return zip<0x20>(a, b); }
INLINE Ints zip_high(Ints a, Ints b) { return zip<0x31>(a, b); }

}  // namespace llamakv::ISA
