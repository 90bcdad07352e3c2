// Wide multiplication with VNNI, for weights of under eight bits.
//
// Scaling each group's sums takes the ports that multiply. So 256 weights of a row are first
// rounded to bytes under one scale, and their products then add up with nothing in between.
#pragma once

#include "panel_k.h"
#include "rotation.h"

namespace llamakv::ISA::in_bytes {

using Input = Activations<256, kByteBias, 256, 256>;

// So many tokens' sums stay in registers from block to block. A token takes two for its sums and
// two for its products, and the weights and an input take three.
constexpr int kHeldTokens = (kRegisters - 3) / 4;
// A batch of those reads the weights more often than a full one, and yet is 3% faster on Zen 5.
// Intel's CPUs, whose L2 cache is slower, are not timed.
constexpr int kMostTokens = kRegisters == 32 ? 12 : 6;
constexpr int kTokensOnAmd = kRegisters == 32 ? kHeldTokens : kMostTokens;
// With fewer, rounding costs more than it saves.
constexpr int kFewestTokens = 64, kFewestRotatedTokens = 96;
constexpr int kChunkBlocks = 32;  // So many stay in the L2 cache.
// A second panel finds the batch's inputs and the pages of its results cached. More gain little.
constexpr int kChunkPanels = 2;
// Reading the inputs from the L3 cache costs less than rounding the weights once more.
constexpr int64_t kCachedInputBytes = 6 << 20;
// More of them do not stay in the L2 cache, and Intel's L3 is too slow to wait for.
constexpr int64_t kNearInputBytes = 1280 << 10;

// Whole bytes would overflow paired runs, and NEON is not timed.
template <class Panel, class Block = typename Panel::Source>
constexpr bool kSuits =
    kByteBias && !kPairedRuns && (kRoundsWell<Block> || rotation::kSuits<Block>);

// So many of a panel's blocks make one of bytes. Several are rotated first.
template <class Panel>
constexpr int kJoined = Input::kValues / Panel::Input::kValues;

struct Block {
    UnpackedStrip strips[8];
    Floats scales[2];
};

template <class Panel>
void round_blocks(const char* panel, int64_t blocks, Block* to) {
    const auto* from = reinterpret_cast<const Panel*>(panel);
    for (const Block* end = to + blocks; to < end; from += kJoined<Panel>, to++) {
        ROLLED
        for (int half = 0; half < 2; half++) {
            auto keep = [&](int strip, int step, Ints four) {
                to->strips[strip].bytes[step][half] = four ^ int32_t(kByteBias * 0x01010101u);
            };
            to->scales[half] = round_to_bytes(from, half, keep);
        }
    }
}

template <int kBytes>
INLINE void prefetch_part(const void* whole, int part) {
    UNROLL
    for (int at = 0; at < kBytes; at += 64)
        prefetch(static_cast<const char*>(whole) + part * kBytes + at);
}

// Adds the product of some blocks and one batch to each token's results, or starts them with it.
// Inputs that are `far` are prefetched.
template <int kTokens>
__attribute__((noinline)) void add(const Block* block, int64_t blocks, const Input* inputs,
                                   bool starts, bool far, float* const* results, Lookahead ahead) {
    static constexpr float kZeros[kPanelRows] = {};
    // Sums that are not held go straight from the results to the stack, and from there back.
    constexpr bool kHeld = kTokens <= kHeldTokens;
    Floats sums[kTokens][2];
    UNROLL
    for (int t = 0; kHeld && t < kTokens; t++) {
        const float* from = starts ? kZeros : results[t];
        sums[t][0] = load<Floats>(from), sums[t][1] = load<Floats>(from + kLanes);
    }
    for (int64_t b = 0; b < blocks; b++, block++, inputs += kTokens) {
        Ints dots[kTokens][2];
        UNROLL
        for (int t = 0; t < kTokens; t++) dots[t][0] = dots[t][1] = inputs[t].start(0);
        ROLLED
        for (int s = 0; s < 8; s++) {
            ahead.pass<192>();
            if (far) prefetch_part<kTokens * sizeof(Input) / 8>(inputs + 2 * kTokens, s);
            if (const int64_t t = 8 * b + s; t < kTokens) prefetch_results(results[t]);
            add_products<32>(block->strips[s], s, 0, inputs, dots);
        }
        UNROLL
        for (int t = 0; t < kTokens; t++) {
            float* own = reinterpret_cast<float*>(sums[t]);
            const float* from = kHeld || b ? own : starts ? kZeros : results[t];
            float* to = kHeld || b + 1 < blocks ? own : results[t];
            UNROLL
            for (int half = 0; half < 2; half++) {
                const Floats scale = block->scales[half] * inputs[t].scales[0];
                store(to + half * kLanes,
                      load<Floats>(from + half * kLanes) + to_floats(dots[t][half]) * scale);
            }
        }
    }
    UNROLL
    for (int t = 0; kHeld && t < kTokens; t++) {
        store(results[t], sums[t][0]);
        store(results[t] + kLanes, sums[t][1]);
    }
}

INLINE void add_batch(const Block* panel, int64_t blocks, const Input* inputs, int tokens,
                      bool starts, bool far, float* const* results, Lookahead ahead) {
    with_count<kMostTokens>(tokens, [&](auto count) {
        add<count.value>(panel, blocks, inputs, starts, far, results, ahead);
    });
}

// The same for a matrix's last panel, when it has only so many rows.
__attribute__((noinline)) inline void add_batch(const Block* panel, int64_t blocks,
                                                const Input* inputs, int tokens, bool starts,
                                                float* const* results, int64_t rows) {
    float whole[kMostTokens][kPanelRows] = {}, *to[kMostTokens];
    for (int t = 0; t < tokens; t++) {
        to[t] = whole[t];
        if (!starts) std::memcpy(to[t], results[t], 4 * rows);
    }
    add_batch(panel, blocks, inputs, tokens, starts, false, to,
              {reinterpret_cast<const char*>(panel), 0});
    for (int t = 0; t < tokens; t++) std::memcpy(results[t], to[t], 4 * rows);
}

// Rounds a chunk of the weights, and runs all the batches through it. A chunk is a few whole
// panels, or a part of one.
inline void multiply(const Product& product, int64_t block_bytes,
                     void (*round)(const char*, int64_t, Block*), Block* chunk) {
    const Inputs& inputs = product.inputs;
    const int64_t batches = product.batches.size(), all = inputs.batches(), room = inputs.room();
    const int64_t height =
        kPanelRows * (kChunkPanels * inputs.blocks <= kChunkBlocks ? kChunkPanels : 1);
    const bool far = batches * inputs.form->batch_tokens * inputs.blocks * int64_t{sizeof(Input)} >
                     kNearInputBytes;
    const char* packed = product.panels;
    for (int64_t top = product.rows.begin; top < product.rows.end; top += height) {
        const int64_t rows = smaller(height, product.rows.end - top);
        const int64_t panels = divide_up(rows, kPanelRows), passes = panels * batches;
        for (int64_t first = 0; first < inputs.blocks; first += kChunkBlocks) {
            const int64_t blocks = smaller<int64_t>(kChunkBlocks, inputs.blocks - first);
            round(packed, panels * blocks, chunk);
            packed += panels * blocks * block_bytes;
            // Each pass fetches its share of the next chunk.
            Lookahead ahead{packed, divide_up(block_bytes, 24 * batches)};
            const int64_t share = panels * blocks * block_bytes / passes;
            Range tokens{0, inputs.batch(product.batches.begin).begin};
            for (int64_t b = product.batches.begin; b < product.batches.end; b++) {
                tokens = {tokens.end, room * (b + 1) / all};  // inputs.batch(b), in one division
                const auto* batch = reinterpret_cast<const Input*>(inputs.data) +
                                    tokens.begin * inputs.blocks + first * tokens.size();
                const int count = tokens.size();
                float* results[kMostTokens];
                for (int t = 0; t < count; t++) results[t] = product.result(tokens.begin + t) + top;
                const Block* panel = chunk;
                for (int64_t left = rows; left > 0; left -= kPanelRows, panel += blocks) {
                    if (left < kPanelRows) {
                        add_batch(panel, blocks, batch, count, first == 0, results, left);
                        break;
                    }
                    add_batch(panel, blocks, batch, count, first == 0, far && panel == chunk,
                              results, ahead);
                    for (int t = 0; t < count; t++) results[t] += kPanelRows;
                    ahead.next += share;
                }
            }
        }
    }
}

template <class Panel, int kBatchTokens>
struct Rounded {
    static constexpr bool kRotates = kJoined<Panel> > 1;
    using Form = std::conditional_t<kRotates, rotation::Rotated<Input>, Input>;

    static void run(const Product& product, char* workspace) {
        multiply(product, kJoined<Panel> * sizeof(Panel), round_blocks<Panel>,
                 reinterpret_cast<Block*>(workspace));
    }

    static constexpr Multiplier kValue{&kFormOf<Form, kBatchTokens, false>,
                                       kRotates ? kFewestRotatedTokens : kFewestTokens,
                                       kChunkPanels,
                                       INT32_MAX,
                                       kChunkBlocks * sizeof(Block),
                                       run,
                                       kCachedInputBytes};
};

}  // namespace llamakv::ISA::in_bytes
