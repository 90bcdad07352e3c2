// AVX-512 with VNNI. vector.h says what each name means.
#pragma once

#define ISA avx512

#include "zmm.h"

namespace llamakv::avx512 {

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

constexpr int kByteBias = 128;  // VNNI multiplies unsigned bytes by signed ones.
constexpr bool kPairedRuns = false;
INLINE Ints dot_bytes(Ints sum, Ints w, Ints a) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(a)));
}
INLINE Ints run_scale(Ints pairs, int i) {
    return Ints(_mm512_slli_epi32(__m512i(pairs), i ? 0 : 16)) >> 16;
}
INLINE Ints add_scaled(Ints sum, Ints run, Ints scale) { return sum + run * scale; }

}  // namespace llamakv::avx512
