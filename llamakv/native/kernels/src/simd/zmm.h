// What AVX-512 with and without VNNI have in common: all but the dot products.
#pragma once

#include <immintrin.h>

namespace llamakv::ISA {

constexpr int kLanes = 16, kRegisters = 32;
typedef float Floats __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));

INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Ints round_to_int(Floats x) { return Ints(_mm512_cvtps_epi32(x)); }
INLINE float max_of(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }

INLINE void store_sums(float* to, Floats a, Floats b, Floats c, Floats d) {
    const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    const __m512 four = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    const __m256 two = _mm512_castps512_ps256(four) + _mm512_extractf32x8_ps(four, 1);
    _mm_storeu_ps(to, _mm256_castps256_ps128(two) + _mm256_extractf128_ps(two, 1));
}

INLINE float to_float(Half x) { return _cvtsh_ss(x); }
INLINE Floats splat_half(Half x) { return _mm512_cvtph_ps(_mm256_set1_epi16(x)); }
INLINE Floats load_halves(const Half* from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
INLINE void store_halves(Half* to, Floats x) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Ints load_bytes(const int8_t* from) {
    return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
INLINE Ints load_byte_pairs(const int8_t* from) {
    return Ints(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
}
INLINE void store_bytes(int8_t* to, Ints x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(x)));
}

INLINE Ints multiply_fractions(Ints a, Ints b) {
    return Ints(_mm512_mulhrs_epi16(__m512i(a), __m512i(b)));
}

INLINE Ints look_up(const void* table, Ints x) {
    const __m128i entries = _mm_loadu_si128(static_cast<const __m128i*>(table));
    return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), __m512i(x)));
}

// Single instructions for some functions of vector.h.
constexpr Ints kLaneStarts = Ints{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101;
template <int kFrom, int kTo>
INLINE Ints move_byte(Ints x, int top) {
    const __m512i picks = __m512i(kLaneStarts + kFrom * 0x01010101);
    return Ints(_mm512_mask_shuffle_epi8(_mm512_set1_epi32(top << 24), 0x1111111111111111u << kTo,
                                         __m512i(x), picks));
}
INLINE Ints high_halves(Ints low, Ints high) {
    const __m512i picks = __m512i(kLaneStarts + 0x0302);
    return Ints(_mm512_mask_shuffle_epi8(__m512i(high), 0x3333333333333333u, __m512i(low), picks));
}
INLINE Ints high_bytes(Ints low, Ints high) {
    const __m512i picks = __m512i(kLaneStarts + 0x030001);
    return Ints(_mm512_mask_shuffle_epi8(__m512i(high), 0x5555555555555555u, __m512i(low), picks));
}
INLINE Ints twice(Ints x) {
    return Ints(_mm512_shuffle_epi8(__m512i(x), __m512i(kLaneStarts + 0x01000100)));
}
INLINE Floats scale_nibbles(Ints x, Floats scale) {
    constexpr Floats kValues{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    return _mm512_permutexvar_ps(__m512i(x), kValues * scale);
}

constexpr Ints kZipLow{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
INLINE Ints zip_low(Ints a, Ints b) {
    return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(kZipLow), __m512i(b)));
}
INLINE Ints zip_high(Ints a, Ints b) {
    return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(kZipLow + 8), __m512i(b)));
}

}  // namespace llamakv::ISA
