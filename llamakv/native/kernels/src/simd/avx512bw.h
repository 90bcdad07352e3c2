// AVX-512 without VNNI, as on Skylake servers. The arithmetic is that of avx2.h, twice as wide.
#pragma once

#define ISA avx512bw

#include "zmm.h"

namespace llamakv::avx512bw {

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

constexpr int kByteBias = 128;
constexpr bool kPairedRuns = true;
INLINE Ints dot_bytes(Ints run, Ints w, Ints a) {
    return Ints(_mm512_add_epi16(__m512i(run), _mm512_maddubs_epi16(__m512i(w), __m512i(a))));
}
INLINE Ints run_scale(Ints pairs, int i) {
    static constexpr Ints kPicks[2] = {kLaneStarts + 0x01000100, kLaneStarts + 0x03020302};
    return Ints(_mm512_shuffle_epi8(__m512i(pairs), __m512i(kPicks[i])));
}
INLINE Ints add_scaled(Ints sum, Ints run, Ints scale) { return dot_pairs(sum, run, scale); }

}  // namespace llamakv::avx512bw
