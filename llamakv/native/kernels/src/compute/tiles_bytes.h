// Multiplication on tiles in bytes, at twice bfloat16's rate, for weights in blocks of 256.
//
// The inputs are quantized as on vectors. A row's block of weights is rounded to bytes under one
// scale. The sums leave the tiles after each block, to be scaled. tiles_matmul.h says what each
// member is for.
#pragma once

#include "panel.h"
#include "tiles.h"

namespace llamakv::ISA::TILES {

struct InBytes {
    static constexpr int kBlockStrips = 8, kBlockSteps = 256 / sizeof(Ints);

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
        Tile tiles[kBlockSteps][2];
        Floats scales[2], inverses[2];
    };
    using Chunk = Block[kChunkStrips / kBlockStrips];

    template <class Panel>
    static INLINE void unpack(const Panel& block, int strip, Chunk& chunk, int place) {
        Block& to = chunk[place / kBlockStrips];
        for (int half = 0; half < 2; half++) {
            if (strip == 0) {
                to.scales[half] = block.byte_scale(half);
                to.inverses[half] = 1.0f / to.scales[half];
            }
            Ints* rows = &to.tiles[strip * 8 / kLanes][half][strip * 8 % kLanes];
            block.bytes(strip, half, to.inverses[half], [&](int step, Ints four) {
                rows[step / kLanes * 2 * kLanes + step % kLanes] = four;
            });
        }
    }

    static constexpr int steps(int strips) { return strips / kBlockStrips * kBlockSteps; }

    // Each block's products are scaled while the tiles work on the next.
    template <bool kTall, class Between>
    INLINE void add(const char* inputs, int64_t batch_bytes, const Chunk& weights, int strips,
                    Tile* sums, bool first, Between between) {
        constexpr int kTokens = (kTall ? 2 : 1) * kLanes;
        const int blocks = strips / kBlockStrips;
        auto scale = [&](int b, int begin, int end) {
            const Floats left = weights[b].scales[0], right = weights[b].scales[1];
            for (int t = begin; t < end; t++) {
                const auto* batch =
                    reinterpret_cast<const Input*>(inputs + t / kLanes * batch_bytes);
                const float own = batch[b * kLanes + t % kLanes].scale;
                const int at = t / kLanes * 2 * kLanes + t % kLanes;
                const Ints* dots = reinterpret_cast<const Ints*>(products_) + at;
                Floats* to = reinterpret_cast<Floats*>(sums) + at;
                const bool fresh = first && b == 0;
                to[0] = (fresh ? Floats{} : to[0]) + to_floats(dots[0]) * (left * own);
                to[kLanes] =
                    (fresh ? Floats{} : to[kLanes]) + to_floats(dots[kLanes]) * (right * own);
            }
        };
        for (int b = 0; b < blocks; b++) {
            Square<kTall>::zero();
            for (int step = 0; step < kBlockSteps; step++) {
                const char* left = inputs + b * kLanes * sizeof(Input) + step * sizeof(Ints);
                Square<kTall>::template add<Operands::kStreamedBytes>(
                    left, left + batch_bytes, weights[b].tiles[step][0], weights[b].tiles[step][1],
                    sizeof(Input));
                if (b)
                    scale(b - 1, kTokens * step / kBlockSteps, kTokens * (step + 1) / kBlockSteps);
                between();
            }
            Square<kTall>::store(products_);
        }
        scale(blocks - 1, 0, kTokens);
    }

  private:
    Tile products_[4];
};

}  // namespace llamakv::ISA::TILES
