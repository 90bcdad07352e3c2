// NEON with the dot-product extension. vector.h says what each name means.
#pragma once

#include <arm_neon.h>

#define ISA neon

namespace llamakv::neon {

constexpr int kLanes = 4, kRegisters = 32;
using Floats = float32x4_t;
using Ints = int32x4_t;

INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
INLINE Ints round_to_int(Floats x) { return vcvtnq_s32_f32(x); }
INLINE float max_of(Floats x) { return vmaxvq_f32(x); }
INLINE float sum_of(Floats x) { return vaddvq_f32(x); }

INLINE void store_sums(float* to, Floats a, Floats b, Floats c, Floats d) {
    vst1q_f32(to, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

INLINE float to_float(Half x) {
    __fp16 half;
    std::memcpy(&half, &x, sizeof x);
    return half;
}
INLINE Floats splat_half(Half x) { return vdupq_n_f32(to_float(x)); }
INLINE Floats load_halves(const Half* from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
INLINE void store_halves(Half* to, Floats x) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}
INLINE Ints load_bytes(const int8_t* from) {
    int32_t four;
    std::memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}
INLINE Ints load_byte_pairs(const int8_t* from) {
    return vreinterpretq_s32_s16(vmovl_s8(vld1_s8(from)));
}
INLINE void store_bytes(int8_t* to, Ints x) {
    const int16x4_t words = vmovn_s32(x);
    const int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    std::memcpy(to, &bytes, kLanes);
}

INLINE Ints multiply_fractions(Ints a, Ints b) {
    return vreinterpretq_s32_s16(vqrdmulhq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)));
}

INLINE Ints look_up(const void* table, Ints x) {
    const uint8x16_t entries = vld1q_u8(static_cast<const uint8_t*>(table));
    return vreinterpretq_s32_u8(vqtbl1q_u8(entries, vreinterpretq_u8_s32(x)));
}
INLINE Ints zip_low(Ints a, Ints b) { return vzip1q_s32(a, b); }
INLINE Ints zip_high(Ints a, Ints b) { return vzip2q_s32(a, b); }

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
    const int16x4_t pair = vreinterpret_s16_s32(vget_low_s32(b));
    return vmlal_lane_s16(vmlal_lane_s16(sum, vmovn_s32(a), pair, 0), vshrn_n_s32(a, 16), pair, 1);
}

constexpr int kByteBias = 0;
constexpr bool kPairedRuns = false;
INLINE Ints dot_bytes(Ints sum, Ints w, Ints a) {
    return vdotq_s32(sum, vreinterpretq_s8_s32(w), vreinterpretq_s8_s32(a));
}
INLINE Ints run_scale(Ints pairs, int i) { return vshlq_s32(pairs, vdupq_n_s32(i ? 0 : 16)) >> 16; }
INLINE Ints add_scaled(Ints sum, Ints run, Ints scale) { return vmlaq_s32(sum, run, scale); }

}  // namespace llamakv::neon
