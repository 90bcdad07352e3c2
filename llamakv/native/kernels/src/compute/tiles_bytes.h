// Multiplication on tiles in bytes, at twice bfloat16's rate, for blocks of 256 weights.
//
// The inputs are quantized as on vectors. A row's block of weights is rounded to bytes under one
// scale, and shorter blocks are first rotated into one. The sums leave the tiles after each block,
// to be scaled. tiles_matmul.h says what each member is for.
#pragma once

#include "rotation.h"
#include "tiles.h"

namespace llamakv::ISA::TILES {

struct InBytes {
    static constexpr int kColumns = 256, kSteps = kColumns / sizeof(Ints), kBatches = 512 / kLanes;

    struct alignas(sizeof(Ints)) Input {
        static constexpr int kValues = 256;
        int8_t values[kValues];
        float scale;

        INLINE void fill(const float* from) {
            const float range = full_range<kValues>(from);
            scale = quantize<kValues, kValues>(from, range, values, [](int, Quad) {});
        }
    };

    struct Block {
        Tile tiles[kSteps][2];
        Floats scales[2];
    };

    template <class Panel, class Between>
    static INLINE void unpack(const Panel* from, Block& to, Between between) {
        ROLLED
        for (int half = 0; half < 2; half++) {
            auto keep = [&](int strip, int step, Ints four) {
                if (step == 0) between();
                const unsigned row = 8 * strip + step;
                to.tiles[row / kLanes][half][row % kLanes] = four;
            };
            to.scales[half] = round_to_bytes(from, half, keep);
        }
    }

    // Each block's products are scaled while the tiles work on the next.
    template <bool kTall, class Between>
    INLINE void add(const Input* inputs, int64_t batch, const Block* weights, int blocks,
                    Tile* sums, bool first, Between between) {
        constexpr int kTokens = (kTall ? 2 : 1) * kLanes;
        auto scale = [&](int b, int step) __attribute__((always_inline)) {
            const Floats left = weights[b].scales[0], right = weights[b].scales[1];
            auto all = [&](auto fresh) __attribute__((always_inline)) {
                UNROLL
                for (int t = step * kTokens / kSteps; t < (step + 1) * kTokens / kSteps; t++) {
                    const float own = inputs[t / kLanes * batch + b * kLanes + t % kLanes].scale;
                    const int at = t / kLanes * 2 * kLanes + t % kLanes;
                    const Ints* dots = reinterpret_cast<const Ints*>(products_) + at;
                    Floats* to = reinterpret_cast<Floats*>(sums) + at;
                    to[0] = (fresh ? Floats{} : to[0]) + to_floats(dots[0]) * (left * own);
                    to[kLanes] =
                        (fresh ? Floats{} : to[kLanes]) + to_floats(dots[kLanes]) * (right * own);
                }
            };
            (first && b == 0) ? all(Count<1>{}) : all(Count<0>{});
        };
        for (int b = 0; b < blocks; b++) {
            Square<kTall>::zero();
            UNROLL
            for (int step = 0; step < kSteps; step++) {
                const Input* left = inputs + b * kLanes;
                Square<kTall>::template add<Operands::kStreamedBytes>(
                    left->values + step * sizeof(Ints), left[batch].values + step * sizeof(Ints),
                    weights[b].tiles[step][0], weights[b].tiles[step][1], sizeof(Input));
                if (b) scale(b - 1, step);
                between();
            }
            Square<kTall>::store(products_);
        }
        UNROLL
        for (int step = 0; step < kSteps; step++) scale(blocks - 1, step);
    }

  private:
    Tile products_[4];
};

}  // namespace llamakv::ISA::TILES
