// Wide multiplication with VNNI, for Q3_K to Q6_K.
//
// Scaling each group's sums takes the ports that multiply. So a row's block is first rounded to
// bytes under one scale, as on tiles, and its 256 products then add up with nothing in between.
#pragma once

#include "panel_k.h"

namespace llamakv::ISA::in_bytes {

using Input = Activations<256, kByteBias, 256, 256>;

constexpr int kTokensAtOnce = kRegisters == 32 ? 12 : 6;
constexpr int kFewestTokens = 64;  // With fewer, rounding costs more than it saves.
constexpr int kChunkBlocks = 32;   // So many stay in the L2 cache.

// Whole bytes would overflow paired runs, and NEON is not timed. IQ4_XS would be 7% faster, but
// SmolLM2-135M's perplexity rises by 0.2 to 0.3%.
template <class Panel>
constexpr bool kSuits = kByteBias && !kPairedRuns && Panel::Input::kValues == 256 &&
                        !std::is_same_v<typename Panel::Source, BlockIQ4_XS>;

struct Block {
    UnpackedStrip strips[8];
    Floats scales[2];
};

template <class Panel>
void round_blocks(const char* panel, int64_t blocks, Block* to) {
    const auto* from = reinterpret_cast<const Panel*>(panel);
    for (const Block* end = to + blocks; to < end; from++, to++) {
        for (int half = 0; half < 2; half++) {
            to->scales[half] = from->byte_scale(half);
            const Floats inverse = 1.0f / to->scales[half];
            ROLLED
            for (int s = 0; s < 8; s++) {
                from->bytes(s, half, inverse, [&](int step, Ints four) {
                    to->strips[s].bytes[step][half] = four ^ int32_t(kByteBias * 0x01010101u);
                });
            }
        }
    }
}

// Adds the product of some blocks and one batch to each token's sums.
template <int kTokens>
__attribute__((noinline)) void add(const Block* block, int64_t blocks, const Input* inputs,
                                   Floats (*sums)[2], Lookahead ahead) {
    for (const Block* end = block + blocks; block < end; block++, inputs += kTokens) {
        Ints dots[kTokens][2];
        UNROLL
        for (int t = 0; t < kTokens; t++) dots[t][0] = dots[t][1] = inputs[t].start(0);
        ROLLED
        for (int s = 0; s < 8; s++) {
            ahead.pass<192>();
            add_products<32>(block->strips[s], s, 0, inputs, dots);
        }
        UNROLL
        for (int t = 0; t < kTokens; t++) {
            UNROLL
            for (int half = 0; half < 2; half++) {
                sums[t][half] +=
                    to_floats(dots[t][half]) * (block->scales[half] * inputs[t].scales[0]);
            }
        }
    }
}

inline void multiply(const Product& product, int64_t block_bytes,
                     void (*round)(const char*, int64_t, Block*), Block* chunk) {
    const Inputs& inputs = product.inputs;
    const int64_t batches = product.batches.size();
    const char* packed = product.panels;
    for (int64_t row = product.rows.begin; row < product.rows.end; row += kPanelRows) {
        const int64_t rows = smaller<int64_t>(kPanelRows, product.rows.end - row);
        auto copy_rows = [&](void* to, const void* from) {
            if (rows == kPanelRows) return void(std::memcpy(to, from, 4 * kPanelRows));
            std::memcpy(to, from, 4 * rows);
        };
        for (int64_t first = 0; first < inputs.blocks; first += kChunkBlocks) {
            const int64_t blocks = smaller<int64_t>(kChunkBlocks, inputs.blocks - first);
            round(packed, blocks, chunk);
            packed += blocks * block_bytes;
            for (int64_t b = 0; b < batches; b++) {
                const Range tokens = inputs.batch(product.batches.begin + b);
                Floats sums[kTokensAtOnce][2] = {};
                float* results[kTokensAtOnce];
                for (int t = 0; t < tokens.size(); t++) {
                    results[t] = product.result(tokens.begin + t) + row;
                    prefetch_results(results[t]);
                    if (first) copy_rows(sums[t], results[t]);
                }
                const auto* batch = reinterpret_cast<const Input*>(inputs.data) +
                                    tokens.begin * inputs.blocks + first * tokens.size();
                // Each batch fetches its share of the next chunk.
                const Lookahead ahead{packed + blocks * block_bytes * b / batches,
                                      divide_up(block_bytes, 24 * batches)};
                with_count<kTokensAtOnce>(tokens.size(), [&](auto count) {
                    add<count.value>(chunk, blocks, batch, sums, ahead);
                });
                for (int t = 0; t < tokens.size(); t++) copy_rows(results[t], sums[t]);
            }
        }
    }
}

template <class Panel>
struct Rounded {
    static void run(const Product& product, char* workspace) {
        multiply(product, sizeof(Panel), round_blocks<Panel>, reinterpret_cast<Block*>(workspace));
    }

    static constexpr Multiplier kValue{&kFormOf<Input, kTokensAtOnce, false>,
                                       kFewestTokens,
                                       1,
                                       INT32_MAX,
                                       kChunkBlocks * sizeof(Block),
                                       run};
};

}  // namespace llamakv::ISA::in_bytes
