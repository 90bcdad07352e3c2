// Multiplication on tiles in bfloat16, for floats and for weights in blocks of 32. The sums stay
// in the tiles for a whole chunk. tiles_matmul.h says what each member is for.
#pragma once

#include "panel.h"
#include "tiles.h"

namespace llamakv::ISA::TILES {

struct InBfloat {
    struct Input {
        static constexpr int kValues = 2 * kLanes;  // A row of a tile.
        Ints pairs;

        INLINE void fill(const float* from) {
            typedef uint16_t Words __attribute__((vector_size(2 * kLanes)));
            for (int half = 0; half < 2; half++) {
                const Ints wide = rounded(load<Floats>(from + half * kLanes)) >> 16;
                store(reinterpret_cast<Words*>(&pairs) + half,
                      __builtin_convertvector(wide, Words));
            }
        }
    };

    struct Chunk {
        Tile tiles[kChunkStrips * 32 / Input::kValues][2];
    };

    template <class Panel>
    static INLINE void unpack(const Panel& block, int, Chunk& to, int place) {
        for (int half = 0; half < 2; half++) {
            block.weights(half, [&](int pair, Floats even, Floats odd) {
                to.tiles[16 / kLanes * place + pair / kLanes][half][pair % kLanes] =
                    to_bfloat_pairs(even, odd);
            });
        }
    }

    static constexpr int steps(int strips) { return strips * 32 / Input::kValues; }

    template <bool kTall, class Between>
    INLINE void add(const char* inputs, int64_t batch_bytes, const Chunk& weights, int strips,
                    Tile* sums, bool first, Between between) {
        first ? Square<kTall>::zero() : Square<kTall>::load(sums);
        for (int step = 0; step < steps(strips); step++, inputs += sizeof(Tile)) {
            Square<kTall>::template add<Operands::kStreamedBfloats>(
                inputs, inputs + batch_bytes, weights.tiles[step][0], weights.tiles[step][1]);
            between();
        }
        Square<kTall>::store(sums);
    }
};

}  // namespace llamakv::ISA::TILES
