// A plain C++ model of the tile instructions in simd/amx.h, after Intel's instruction set
// reference. A tile is as wide and as tall as a vector has lanes, so with AVX-512 it has AMX's own
// shape.
#pragma once

#include <cstdlib>

#include "simd/vector.h"

namespace llamakv::ISA {

struct TileRegisters {
    bool configured = false;
    uint32_t words[8][kLanes][kLanes];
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

// The instruction takes a denormal number for zero.
inline float from_bfloat(uint32_t bits) {
    bits = bits & 0x7f80 ? bits << 16 : 0;
    return load<float>(&bits);
}

inline void add_products(int sums, int left, int right) {
    auto &c = tile(sums), &a = tile(left), &b = tile(right);
    for (int m = 0; m < kLanes; m++) {
        for (int n = 0; n < kLanes; n++) {
            float sum = load<float>(&c[m][n]);
            for (int k = 0; k < kLanes; k++) {
                sum += from_bfloat(a[m][k] & 0xffff) * from_bfloat(b[k][n] & 0xffff);
                sum += from_bfloat(a[m][k] >> 16) * from_bfloat(b[k][n] >> 16);
            }
            store(&c[m][n], sum);
        }
    }
}

inline void add_byte_products(int sums, int left, int right) {
    auto &c = tile(sums), &a = tile(left), &b = tile(right);
    for (int m = 0; m < kLanes; m++) {
        for (int n = 0; n < kLanes; n++) {
            for (int k = 0; k < kLanes; k++) {
                for (int bit = 0; bit < 32; bit += 8) {
                    c[m][n] += int8_t(a[m][k] >> bit) * int8_t(b[k][n] >> bit);
                }
            }
        }
    }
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
    for (int row = 0; row < kLanes; row++) {
        std::memcpy(tile(kTile)[row], static_cast<const char*>(from) + row * stride, sizeof(Ints));
    }
}

template <int kTile>
void tile_store(void* to) {
    std::memcpy(to, tile(kTile), sizeof tile(kTile));
}

template <int kSums, int kLeft, int kRight, bool kBytes = false>
void tile_dot() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
    (kBytes ? add_byte_products : add_products)(kSums, kLeft, kRight);
}

}  // namespace llamakv::ISA
