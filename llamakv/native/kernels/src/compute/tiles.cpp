// The kernels on tiles, which add to those on the vectors that they are compiled with.
#include "tiles_attention.h"
#include "tiles_matmul.h"

namespace llamakv::TILES {
namespace {

using namespace ISA;
using namespace ISA::TILES;

// Multiplies small whole numbers, whose products are exact.
bool work() {
    typedef int32_t Words[kLanes][kLanes];
    auto left = [](int m, int k) { return float((m * 7 + k * 3) % 11 - 5); };
    auto right = [](int k, int n) { return float((k * 5 + n * 2) % 13 - 6); };
    auto pair = [](float low, float high) { return to_bfloat_pairs(splat(low), splat(high))[0]; };
    alignas(64) Words a, b;
    for (int i = 0; i < kLanes; i++) {
        for (int j = 0; j < kLanes; j++) {
            a[i][j] = pair(left(i, 2 * j), left(i, 2 * j + 1));
            b[i][j] = pair(right(2 * i, j), right(2 * i + 1, j));
        }
    }
    Tile sums[4];
    const TileScope scope;
    Square<>::zero();
    Square<>::add(a, a, b, b);
    Square<>::store(sums);
    for (int at = 0; at < 4 * kLanes * kLanes; at++) {
        const int tile = at / (kLanes * kLanes), m = at / kLanes % kLanes, n = at % kLanes;
        float expected = 0;
        for (int k = 0; k < 2 * kLanes; k++) expected += left(m, k) * right(k, n);
        if (Floats(sums[tile][m])[n] != expected) return false;
    }
    for (int i = 0; i < kLanes; i++) {
        for (int j = 0; j < kLanes; j++) a[i][j] = 0xff & (i - j), b[i][j] = 0xff & (i - 2 * j);
    }
    Square<false>::zero();
    Square<false>::add<Operands::kStreamedBytes>(a, a, b, b);
    Square<false>::store(sums);
    for (int at = 0; at < kLanes * kLanes; at++) {
        const int m = at / kLanes, n = at % kLanes;
        int expected = 0;
        for (int k = 0; k < kLanes; k++) expected += (m - k) * (k - 2 * n);
        if (sums[0][m][n] != expected) return false;
    }
    return true;
}

}  // namespace

extern const TileKernels tile_kernels;
const TileKernels tile_kernels{work, for_type<OnTiles>, attend_on_tiles, sizeof(TileAttention)};

}  // namespace llamakv::TILES
