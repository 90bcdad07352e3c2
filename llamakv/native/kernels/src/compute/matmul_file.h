// Multiplies a few tokens by an expert that has no packed copy, as it lies in the file.
//
// Packing turns rows into lanes, which takes longer than a few products do. So here a row's columns
// lie along the lanes, each lane takes its group's scale, and a sum across them ends a product.
#pragma once

#include "panel_k.h"

namespace llamakv::ISA::file_rows {

constexpr int kColumns = kMaxInputBlock;  // Of a span: one long block, or eight of 32.
constexpr int kMostGroups = 16;
constexpr int kRows = 4, kChunkSpans = 8;  // A chunk is decoded once for all the tokens.
constexpr int64_t kLead = 8192;
constexpr int kMostTokens = kLanes == 16 ? 4 : 2;  // For more, packing pays.

// Each group has a scale of its own.
template <int kGroup, bool kMayOverflow>
struct Input {
    static constexpr int kValues = kColumns;
    int8_t values[kValues];
    float scales[kMostGroups], sums[kMostGroups];  // Of the rounded values. Spare ones are zero.

    INLINE void fill(const float* from) {
        for (int g = kValues / kGroup; g < kMostGroups; g++) scales[g] = sums[g] = 0;
        ROLLED
        for (int g = 0; g < kValues / kGroup; g++, from += kGroup) {
            Quad both;
            scales[g] = quantize<kGroup, kGroup>(from, full_range<kGroup, kMayOverflow>(from),
                                                 values + g * kGroup,
                                                 [&](int, Quad x) { both = add_neighbours(x); });
            sums[g] = (both[0] + both[2]) * scales[g];
        }
    }
};

// Part of a row. A weight is its level times its group's factor, less its group's offset.
template <class Block, int kBlockWeights>
class alignas(64) Span {
  public:
    using Code = Encoding<Block>;
    using Form = Input<Code::kGroup, kPairedRuns && (Code::kTopLevel > 127)>;
    static constexpr int kBlocks = kColumns / kBlockWeights;

    // A row's last span may have fewer blocks.
    INLINE void read(const Block* blocks, int count) {
        if constexpr (kBlocks == 1) {
            decode(*blocks, decoded_);
        } else {
            std::memset(scales_, 0, sizeof scales_);
            UNROLL
            for (int b = 0; b < kBlocks; b++) {
                if (b >= count) continue;
                DecodedBlock one;
                decode(blocks[b], one);
                Codes::read(one.codes).write(decoded_, b);
                scales_[0][b] = blocks[b].scale;
                if constexpr (Code::kHasMins) scales_[1][b] = blocks[b].least;
            }
        }
    }

    // After `read`, but not at once: a load would stall on the smaller stores that it spans.
    INLINE void find_factors() {
        UNROLL
        for (int g = 0; g < kGroups; g += kLanes) {
            auto floats = [&](const int8_t* all) { return to_floats(load_bytes(all + g)); };
            const Floats factors = kBlocks == 1
                                       ? floats(decoded_.group_scales) * to_float(decoded_.scale)
                                       : load_scales(scales_[0] + g);
            store(factors_ + g, factors);
            if constexpr (!Code::kHasMins) {
                store(offsets_ + g, factors * float(Code::kZero));
            } else if constexpr (kBlocks == 1) {
                store(offsets_ + g, floats(decoded_.group_mins) * to_float(decoded_.min_scale));
            } else {
                store(offsets_ + g, -load_scales(scales_[1] + g));
            }
        }
    }

    INLINE void add_product(Floats& sum, const Form& input) const {
        UNROLL
        for (int g = 0; g < kGroups; g += kLanes)
            sum -= load<Floats>(offsets_ + g) * load<Floats>(input.sums + g);
        add_from<0>(sum, input);
    }

  private:
    static constexpr int kGroups = kColumns / Code::kGroup;

    template <int kColumn>
    INLINE void add_from(Floats& sum, const Form& input) const {
        constexpr int kFirst = kColumn / Code::kGroup / kLanes * kLanes;
        const Floats scales = load<Floats>(factors_ + kFirst) * load<Floats>(input.scales + kFirst);
        auto group = [](int lane) { return (kColumn + 4 * lane) / Code::kGroup - kFirst; };
        const Ints levels = Code::levels(load<Ints>(decoded_.codes + kColumn));
        Ints dots = dot_bytes(Ints{}, levels, load<Ints>(input.values + kColumn));
        if (kPairedRuns) dots = add_scaled(Ints{}, dots, splat(0x10001));
        sum += to_floats(dots) * shuffle(scales, scales, group);
        if constexpr (kColumn + 4 * kLanes < kColumns) add_from<kColumn + 4 * kLanes>(sum, input);
    }

    float factors_[kMostGroups], offsets_[kMostGroups];
    DecodedBlock decoded_;
    // Only for blocks of 32: their scales, and then their minimums.
    decltype(Block::scale) scales_[1 + Code::kHasMins][kMostGroups];
};

template <class Panel>
struct Multiplication {
    using Block = typename Panel::Source;
    static constexpr int kBlockWeights = Panel::Input::kValues;
    using Own = Span<Block, kBlockWeights>;
    using Form = typename Own::Form;
    using Chunk = Own[kRows][kChunkSpans];
    static constexpr int64_t kSpanBytes = Own::kBlocks * sizeof(Block);

    static void run(const Product& product, char* workspace) {
        Chunk& chunk = *reinterpret_cast<Chunk*>(workspace);
        const Inputs& inputs = product.inputs;
        const char* top = product.panels;
        start_stream<Fetch::kIntoL2>(top, kLead);
        for (int64_t row = product.rows.begin; row < product.rows.end; row += kRows) {
            const int rows = smaller<int64_t>(kRows, product.rows.end - row);
            for (int64_t first = 0; first < inputs.blocks; first += kChunkSpans) {
                const int spans = smaller<int64_t>(kChunkSpans, inputs.blocks - first);
                read(product, top, rows, first, spans, chunk);
                for (int64_t token = product.batches.begin; token < product.batches.end; token++) {
                    const Form* own = reinterpret_cast<const Form*>(inputs.data) + first;
                    add(chunk, rows, spans, own + token * inputs.blocks, first == 0,
                        product.result(token) + row);
                }
            }
            top += kRows * product.row_stride;
        }
    }

    // The last row stands in for any after it.
    static INLINE void read(const Product& product, const char* top, int rows, int64_t first,
                            int spans, Chunk& chunk) {
        const char* ahead = top + kLead + first * kRows * kSpanBytes;
        const int64_t blocks = product.columns / kBlockWeights;
        ROLLED
        for (int r = 0; r < kRows; r++) {
            const auto* own =
                reinterpret_cast<const Block*>(top + smaller(r, rows - 1) * product.row_stride);
            ROLLED
            for (int s = 0; s < spans; s++, ahead += kSpanBytes) {
                UNROLL
                for (int at = 0; at < kSpanBytes; at += 64) prefetch<Fetch::kIntoL1>(ahead + at);
                const int64_t at = (first + s) * Own::kBlocks;
                if (blocks - at >= Own::kBlocks) {
                    chunk[r][s].read(own + at, Own::kBlocks);  // This has no branch for each block.
                } else {
                    chunk[r][s].read(own + at, blocks - at);
                }
            }
        }
        ROLLED
        for (int s = 0; s < spans; s++) {
            UNROLL
            for (int r = 0; r < kRows; r++) chunk[r][s].find_factors();
        }
    }

    // Adds the product of a chunk and one token to its results, or starts them with it.
    static INLINE void add(const Chunk& chunk, int rows, int spans, const Form* input, bool starts,
                           float* results) {
        Floats sums[kRows] = {};
        ROLLED
        for (int s = 0; s < spans; s++) {
            UNROLL
            for (int r = 0; r < kRows; r++) chunk[r][s].add_product(sums[r], input[s]);
        }
        float four[kRows];
        store_sums(four, sums[0], sums[1], sums[2], sums[3]);
        if (rows == kRows) {
            store(results, starts ? load<Quad>(four) : load<Quad>(results) + load<Quad>(four));
        } else {
            for (int r = 0; r < rows; r++) results[r] = starts ? four[r] : results[r] + four[r];
        }
    }

    static constexpr Multiplier kValue{&kFormOf<Form, 1, false>,
                                       1,
                                       1,
                                       INT32_MAX,
                                       sizeof(Chunk),
                                       run,
                                       INT32_MAX,
                                       nullptr,
                                       kMostTokens};
};

// llama.cpp reads floats as fast as memory gives them, and decodes a codebook as fast as we do.
// NEON goes without, as it is not timed.
template <class Panel, class Block = typename Panel::Source>
constexpr bool kSuits = kLanes > 4 && (sizeof(Block) < 2 * Panel::Input::kValues) &&
                        kPackedBytes<Block> == sizeof(Block);

}  // namespace llamakv::ISA::file_rows
