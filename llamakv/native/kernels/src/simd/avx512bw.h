// AVX-512 without VNNI, as on Skylake servers. The arithmetic is that of avx2.h, twice as wide.
#pragma once

#define ISA avx512bw

#include "zmm.h"

namespace llamakv::avx512bw {

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

constexpr int kByteBias = 0;
INLINE Ints dot_bytes(Ints sum, Ints w, Ints a) {
    const __mmask64 negative = _mm512_movepi8_mask(__m512i(w));
    const __m512i signed_a = _mm512_mask_sub_epi8(__m512i(a), negative, __m512i{}, __m512i(a));
    const __m512i products = _mm512_maddubs_epi16(_mm512_abs_epi8(__m512i(w)), signed_a);
    return dot_pairs(sum, Ints(products), Ints(_mm512_set1_epi16(1)));
}

constexpr int kRunLimit = 2 * INT16_MAX;
INLINE Ints dot_small(Ints run, Ints w, Ints a) {
    return Ints(_mm512_add_epi16(__m512i(run), _mm512_maddubs_epi16(__m512i(w), __m512i(a))));
}
INLINE Ints run_scale(Ints scale) {
    return Ints(_mm512_shuffle_epi8(__m512i(scale), __m512i(kLaneStarts + 0x01000100)));
}
INLINE Ints add_scaled(Ints sum, Ints run, Ints scale) { return dot_pairs(sum, run, scale); }

}  // namespace llamakv::avx512bw
