// AVX-512 with VNNI. vector.h says what each name means.
#pragma once

#define ISA avx512

#include "zmm.h"

namespace llamakv::avx512 {

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

constexpr int kByteBias = 128;  // VNNI multiplies unsigned bytes by signed ones.
INLINE Ints dot_bytes(Ints sum, Ints w, Ints a) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(a)));
}

constexpr int kRunLimit = INT32_MAX;
INLINE Ints dot_small(Ints run, Ints w, Ints a) { return dot_bytes(run, w, a); }
INLINE Ints run_scale(Ints scale) { return scale; }
INLINE Ints add_scaled(Ints sum, Ints run, Ints scale) { return sum + run * scale; }

}  // namespace llamakv::avx512
