// Multiplies packed weights on tiles.
//
// A panel's weights are unpacked a chunk of columns at a time, into the L1 cache, and all the
// tokens run through that chunk. The next chunk is unpacked meanwhile, so that vectors and tiles
// work at once. A Precision says what the tiles multiply:
//
//   Input, Chunk                  a block of one token's inputs, and a panel's unpacked chunk
//   unpack(block, strip, to, i)   unpacks 32 columns of a panel's block, as strip i of the chunk
//   add<kTall>(...)               adds a chunk's product with two batches of inputs to their sums,
//                                 and calls between() after each of steps(strips) steps
#pragma once

#include <new>

#include "panels.h"
#include "tiles_bfloat.h"
#include "tiles_bytes.h"

namespace llamakv::ISA::TILES {

template <class Precision>
class TileMatmul {
    using Unpacked = typename Precision::Chunk;

  public:
    struct Unpacker {
        int64_t block_strips, block_bytes;
        void (*unpack)(const char* panel, int64_t strip, Unpacked& to);
    };

    static constexpr int kPanels = 16, kBatches = 16;

    TileMatmul(const Product& product, const Unpacker& unpacker)
        : product_(product),
          unpacker_(unpacker),
          strips_(product.inputs.blocks * Precision::Input::kValues / 32),
          strip_bytes_(unpacker.block_bytes / unpacker.block_strips),
          panel_bytes_(strips_ / unpacker.block_strips * unpacker.block_bytes),
          panels_(divide_up(product.rows.size(), kPanelRows)),
          squares_(divide_up(product.batches.size(), 2)),
          // Few tokens stay in the cache anyway, so the weights can be read in order.
          group_(squares_ <= 2 ? 1 : kPanels),
          batch_bytes_(kLanes * product.inputs.token_bytes()),
          inputs_(product.inputs.data + product.batches.begin * batch_bytes_) {
        const int64_t first = product.batches.begin * kLanes;
        tokens_ = smaller(product.batches.end * kLanes, product.inputs.tokens) - first;
        for (int64_t t = 0; t < tokens_; t++) results_[t] = product.result(first + t);
    }

    void run() {
        const TileScope scope;
        Chunk chunk{0, 0};
        next_ = chunk, later_ = after(next_);
        for (done_ = 0; done_ < length(next_);) unpack_strip(unpacked_[0]);
        for (int side = 0; chunk.panel < panels_; side ^= 1, chunk = next_) {
            next_ = later_, later_ = after(later_);
            done_ = owed_ = 0;
            for (int square = 0; square < squares_; square++) {
                2 * square + 1 < product_.batches.size() ? multiply<true>(chunk, square, side)
                                                         : multiply<false>(chunk, square, side);
            }
        }
    }

  private:
    static constexpr int64_t kStripInputBytes =
        32 * kLanes * sizeof(typename Precision::Input) / Precision::Input::kValues;
    // Each panel of a group fetches its share of the inputs' next chunk, and each step its part.
    static constexpr int64_t kShareBytes = kChunkStrips * kStripInputBytes / kPanels;
    static constexpr int64_t kStepBytes = kShareBytes / Precision::steps(kChunkStrips);

    struct Chunk {
        int64_t panel, strip;
    };

    // All the panels of a group meet a chunk of the inputs while it is in the L2 cache.
    Chunk after(Chunk chunk) const {
        const int64_t first = chunk.panel / group_ * group_;
        if (chunk.panel >= panels_) return chunk;
        if (chunk.panel + 1 < smaller(first + group_, panels_))
            return {chunk.panel + 1, chunk.strip};
        if (chunk.strip + kChunkStrips < strips_) return {first, chunk.strip + kChunkStrips};
        return {chunk.panel + 1, 0};
    }

    int length(Chunk chunk) const {
        return chunk.panel < panels_ ? smaller<int64_t>(kChunkStrips, strips_ - chunk.strip) : 0;
    }

    // Unpacks one more strip of the next chunk, and fetches one of the chunk after it.
    INLINE void unpack_strip(Unpacked& to) {
        const char* fetch =
            product_.panels + later_.panel * panel_bytes_ + (later_.strip + done_) * strip_bytes_;
        for (int64_t at = 0; at < strip_bytes_; at += 64) prefetch(fetch + at);
        unpacker_.unpack(product_.panels + next_.panel * panel_bytes_, next_.strip + done_++, to);
    }

    template <bool kTall>
    INLINE void multiply(Chunk chunk, int square, int side) {
        const int strips = length(chunk), steps = Precision::steps(strips);
        const int next_strips = length(next_), all_steps = steps * squares_;
        const bool last = chunk.strip + strips == strips_;
        const int64_t row = product_.rows.begin + chunk.panel * kPanelRows;
        float* const* results = results_ + 2 * kLanes * square;
        const int tokens = smaller<int64_t>(2 * kLanes, tokens_ - 2 * kLanes * square);
        const char* batch = inputs_ + 2 * square * batch_bytes_;
        const char* fetch = batch + (last ? 0 : chunk.strip + strips) * kStripInputBytes +
                            chunk.panel % kPanels * kShareBytes;
        int step = 0, fetched = 0;
        auto between = [&]() __attribute__((always_inline)) {
            for (int at = 0; group_ > 1 && at < kStepBytes; at += 64) {
                prefetch(fetch + step * kStepBytes + at);
                prefetch(fetch + step * kStepBytes + at + batch_bytes_);
            }
            for (owed_ += next_strips; owed_ >= all_steps; owed_ -= all_steps) {
                unpack_strip(unpacked_[side ^ 1]);
            }
            // Each token's results lie far from the last's, where the CPU will not look.
            for (step++; last && fetched * steps < tokens * step; fetched++) {
                for (int at = 0; at < kPanelRows; at += 16) prefetch(results[fetched] + row + at);
            }
        };
        Tile* sums = sums_[chunk.panel % group_ * squares_ + square];
        precision_.template add<kTall>(batch + chunk.strip * kStripInputBytes, batch_bytes_,
                                       unpacked_[side], strips, sums, chunk.strip == 0, between);
        if (last) write_results(sums, results, tokens, row);
    }

    INLINE void write_results(const Tile* sums, float* const* results, int tokens, int64_t row) {
        const int64_t rows = product_.rows.end - row;
        for (int t = 0; t < tokens; t++) {
            const Tile* pair = sums + t / kLanes * 2;
            if (rows >= kPanelRows) {
                store(results[t] + row, pair[0][t % kLanes]);
                store(results[t] + row + kLanes, pair[1][t % kLanes]);
            } else {
                const Ints both[2] = {pair[0][t % kLanes], pair[1][t % kLanes]};
                std::memcpy(results[t] + row, both, rows * sizeof(float));
            }
        }
    }

    const Product& product_;
    const Unpacker& unpacker_;
    const int64_t strips_, strip_bytes_, panel_bytes_, panels_, squares_, group_, batch_bytes_;
    const char* const inputs_;
    int64_t tokens_;
    Chunk next_, later_;
    int done_, owed_;  // Strips of next_ that are unpacked, and the progress toward one more.
    float* results_[kBatches * kLanes];
    Precision precision_;
    Unpacked unpacked_[2];
    Tile sums_[kPanels * kBatches / 2][4];
};

template <class Panel>
struct OnTiles {
    static constexpr int kBlockStrips = Panel::Input::kValues / 32;
    static constexpr bool kFloats = std::is_same_v<typename Panel::Input, ActivationsFloat>;
    using Precision = std::conditional_t<(kBlockStrips > 1), InBytes, InBfloat>;
    using Matmul = TileMatmul<Precision>;
    // Measured. With fewer tokens, unpacking costs more than it saves over this panel's vectors.
    static constexpr int kMinTokens = kFloats ? 12 : kBlockStrips > 1 ? 20 : 40;

    static void unpack(const char* panel, int64_t index, typename Precision::Chunk& to) {
        const uint64_t strip = index;
        const Panel& block = reinterpret_cast<const Panel*>(panel)[strip / kBlockStrips];
        Precision::unpack(block, strip % kBlockStrips, to, strip % kChunkStrips);
    }

    static void run(const Product& product, char* workspace) {
        static constexpr typename Matmul::Unpacker kUnpacker{kBlockStrips, sizeof(Panel), unpack};
        (new (workspace) Matmul(product, kUnpacker))->run();
    }

    static constexpr Multiplier kValue{&kFormOf<typename Precision::Input, kLanes, true>,
                                       kMinTokens,
                                       Matmul::kPanels,
                                       Matmul::kBatches,
                                       sizeof(Matmul),
                                       run};
};

}  // namespace llamakv::ISA::TILES
