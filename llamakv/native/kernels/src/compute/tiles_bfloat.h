// Multiplication on tiles in bfloat16, for the weights that are not rounded to bytes. The sums
// stay in the tiles for a whole chunk. tiles_matmul.h says what each member is for.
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

    // AMX takes a Block in one step, and a narrower model of it in several.
    static constexpr int kColumns = 32, kSteps = kColumns / Input::kValues, kBatches = 256 / kLanes;

    struct Block {
        Tile tiles[kSteps][2];
    };

    template <class Panel, class Between>
    static INLINE void unpack(const Panel* from, Block& to, Between between) {
        for (int half = 0; half < 2; half++) {
            between();
            from->weights(half, [&](int pair, Floats even, Floats odd) {
                to.tiles[pair / kLanes][half][pair % kLanes] = to_bfloat_pairs(even, odd);
            });
        }
    }

    template <bool kTall, class Between>
    INLINE void add(const Input* inputs, int64_t batch, const Block* weights, int blocks,
                    Tile* sums, bool first, Between between) {
        first ? Square<kTall>::zero() : Square<kTall>::load(sums);
        for (const Block* end = weights + blocks; weights < end; weights++) {
            for (int step = 0; step < kSteps; step++, inputs += kLanes) {
                Square<kTall>::template add<Operands::kStreamedBfloats>(
                    inputs, inputs + batch, weights->tiles[step][0], weights->tiles[step][1]);
                between();
            }
        }
        Square<kTall>::store(sums);
    }
};

}  // namespace llamakv::ISA::TILES
