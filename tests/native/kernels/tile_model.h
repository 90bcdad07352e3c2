// A plain C++ model of the tile instructions in simd/amx.h, after Intel's instruction set
// reference. A tile is as wide and as tall as a vector has lanes, so with AVX-512 it has AMX's own
// shape.
#pragma once

#include <cstdlib>
#include <type_traits>

#include "simd/vector.h"

namespace llamakv::ISA {

struct TileRegisters {
    bool configured = false;
    alignas(sizeof(Ints)) uint32_t words[8][kLanes][kLanes];
};
inline thread_local TileRegisters tile_registers;

struct TileScope {
    TileScope() {
        // AMX would zero the tiles. NaNs show up a kernel that reads one before it has set it.
        std::memset(tile_registers.words, 0xff, sizeof tile_registers.words);
        tile_registers.configured = true;
    }
    ~TileScope() { tile_registers.configured = false; }
};

inline auto& tile(int index) {
    if (!tile_registers.configured) std::abort();  // The CPU raises SIGILL.
    return tile_registers.words[index];
}

// The low (0) or high (1) half of each word. The instruction takes a denormal number for zero.
INLINE Ints bfloats(Ints words, int half) {
    const Ints bits = shift_left(words >> 16 * half, 16);
    return bits & ((bits & 0x7f800000) != 0);
}

INLINE Ints signed_bytes(Ints words, int byte) { return shift_left(words, 24 - 8 * byte) >> 24; }

// sums[m][n] += left[m][k] * right[k][n], for each k and each of a word's kParts numbers in turn.
template <class Vector, int kParts, Ints kPart(Ints, int)>
__attribute__((noinline)) void add_tile_products(int sums, int left, int right) {
    auto &c = tile(sums), &a = tile(left), &b = tile(right);
    using Number = std::decay_t<decltype(Vector{}[0])>;
    Number lefts[kParts][kLanes][kLanes];
    Vector rights[kParts][kLanes], totals[kLanes];
    ROLLED
    for (int row = 0; row < kLanes; row++) {
        UNROLL
        for (int part = 0; part < kParts; part++) {
            store(lefts[part][row], kPart(load<Ints>(a[row]), part));
            rights[part][row] = Vector(kPart(load<Ints>(b[row]), part));
        }
    }
    UNROLL
    for (int m = 0; m < kLanes; m++) totals[m] = load<Vector>(c[m]);
    ROLLED
    for (int k = 0; k < kLanes; k++) {
        UNROLL
        for (int part = 0; part < kParts; part++) {
            UNROLL
            for (int m = 0; m < kLanes; m++) totals[m] += lefts[part][m][k] * rights[part][k];
        }
    }
    UNROLL
    for (int m = 0; m < kLanes; m++) store(c[m], totals[m]);
}

template <int kTile>
void tile_zero() {
    std::memset(tile(kTile), 0, sizeof tile(kTile));
}

template <int kTile>
void tile_load(const void* from) {
    std::memcpy(tile(kTile), from, sizeof tile(kTile));
}

template <int kTile>
void tile_stream(const void* from, int64_t stride) {
    auto& rows = tile(kTile);
    for (int row = 0; row < kLanes; row++) {
        std::memcpy(rows[row], static_cast<const char*>(from) + row * stride, sizeof(Ints));
    }
}

template <int kTile>
void tile_store(void* to) {
    std::memcpy(to, tile(kTile), sizeof tile(kTile));
}

template <int kSums, int kLeft, int kRight, bool kBytes = false>
void tile_dot() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
    if (kBytes) return add_tile_products<Ints, 4, signed_bytes>(kSums, kLeft, kRight);
    add_tile_products<Floats, 2, bfloats>(kSums, kLeft, kRight);
}

}  // namespace llamakv::ISA
