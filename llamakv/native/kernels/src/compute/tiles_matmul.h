// Multiplies packed weights on tiles, in bfloat16.
//
// A panel's weights are unpacked a chunk of columns at a time, into the L1 cache, and all the
// tokens run through that chunk. The next chunk is unpacked meanwhile, so that vectors and tiles
// work at once. Sums stay in the tiles for a whole chunk, and one kernel serves every type of
// weights.
#pragma once

#include <new>

#include "panels.h"
#include "tiles.h"

namespace llamakv::ISA::TILES {

struct ActivationsBfloat {
    static constexpr int kValues = 2 * kLanes;  // A row of a tile.
    Ints pairs;

    INLINE void fill(const float* from) {
        typedef uint16_t Words __attribute__((vector_size(2 * kLanes)));
        for (int half = 0; half < 2; half++) {
            const Ints wide = rounded(load<Floats>(from + half * kLanes)) >> 16;
            store(reinterpret_cast<Words*>(&pairs) + half, __builtin_convertvector(wide, Words));
        }
    }
};

// 32 columns of a panel, as bfloat16.
struct UnpackedStrip {
    static constexpr int kDepth = 16 / kLanes;
    Tile tiles[kDepth][2];
};

struct Unpacker {
    int64_t strip_bytes;  // Rounded down: a block's scales lie together.
    int64_t block_bytes;
    void (*unpack)(const char* panel, int64_t strip, UnpackedStrip& to);
};

class TileMatmul {
  public:
    static constexpr int kPanels = 16, kBatches = 16;

    TileMatmul(const Product& product, const Unpacker& unpacker, int64_t block_strips)
        : product_(product),
          unpacker_(unpacker),
          strips_(product.inputs.blocks / UnpackedStrip::kDepth),
          panel_bytes_(strips_ / block_strips * unpacker.block_bytes),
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
        Chunk chunk{0, 0}, next = after(chunk), later = after(next);
        for (int s = 0; s < length(chunk); s++) unpack(chunk, s, next, unpacked_[0]);
        for (int side = 0; chunk.panel < panels_; side ^= 1) {
            fetch_inputs_after(chunk);
            const Work work{chunk, next, later, unpacked_[side], unpacked_[side ^ 1]};
            for (int square = 0; square < squares_; square++) {
                2 * square + 1 < product_.batches.size() ? multiply<true>(work, square)
                                                         : multiply<false>(work, square);
            }
            for (int s = length(chunk); s < length(next); s++) unpack(next, s, later, work.spare);
            chunk = next, next = later, later = after(later);
        }
    }

  private:
    static constexpr int kChunkStrips = 16;

    struct Chunk {
        int64_t panel, strip;
    };

    struct Work {
        Chunk chunk, next, later;
        const UnpackedStrip* weights;
        UnpackedStrip* spare;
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

    INLINE void unpack(Chunk chunk, int s, Chunk ahead, UnpackedStrip* to) const {
        const char* fetch = product_.panels + ahead.panel * panel_bytes_ +
                            (ahead.strip + s) * unpacker_.strip_bytes;
        for (int64_t at = 0; at < unpacker_.strip_bytes; at += 64) prefetch(fetch + at);
        unpacker_.unpack(product_.panels + chunk.panel * panel_bytes_, chunk.strip + s, to[s]);
    }

    // Each panel of a group fetches its share of the inputs' next chunk.
    void fetch_inputs_after(Chunk chunk) {
        const int64_t strip = chunk.strip + kChunkStrips < strips_ ? chunk.strip + kChunkStrips : 0;
        input_lead_ =
            (strip - chunk.strip) * kStripInputBytes + chunk.panel % kPanels * kShareBytes;
    }

    template <bool kTall>
    INLINE void multiply(const Work& work, int square) {
        const int strips = length(work.chunk), next_strips = length(work.next);
        const bool last = work.chunk.strip + strips == strips_;
        const int64_t row = product_.rows.begin + work.chunk.panel * kPanelRows;
        const int64_t first_token = 2 * kLanes * square;
        const int tokens = smaller<int64_t>(2 * kLanes, tokens_ - first_token);
        const char* inputs =
            inputs_ + 2 * square * batch_bytes_ + work.chunk.strip * kStripInputBytes;
        Tile* sums = sums_[work.chunk.panel % group_ * squares_ + square];
        work.chunk.strip ? Square<kTall>::load(sums) : Square<kTall>::zero();
        for (int s = 0, due = square, fetched = 0; s < strips; s++) {
            for (const auto& weights : work.weights[s].tiles) {
                Square<kTall>::template add<true>(inputs, inputs + batch_bytes_, weights[0],
                                                  weights[1]);
                for (int at = 0; group_ > 1 && at < kShareBytes; at += 64) {
                    prefetch(inputs + input_lead_ + at);
                    prefetch(inputs + input_lead_ + at + batch_bytes_);
                }
                inputs += sizeof(Tile);
            }
            if (s == due && s < next_strips) {
                unpack(work.next, s, work.later, work.spare);
                due += squares_;
            }
            // Each token's results lie far from the last's, where the CPU will not look.
            for (; last && fetched * strips < tokens * (s + 1); fetched++) {
                const float* to = results_[first_token + fetched] + row;
                for (int at = 0; at < kPanelRows; at += 16) prefetch(to + at);
            }
        }
        Square<kTall>::store(sums);
        if (last) write_results(sums, results_ + first_token, tokens, row);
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

    static constexpr int64_t kStripInputBytes = UnpackedStrip::kDepth * sizeof(Tile);
    static constexpr int64_t kShareBytes = sizeof(Tile) / kPanels;

    const Product& product_;
    const Unpacker& unpacker_;
    const int64_t strips_, panel_bytes_, panels_, squares_, group_, batch_bytes_;
    const char* const inputs_;
    int64_t tokens_, input_lead_;
    float* results_[kBatches * kLanes];
    UnpackedStrip unpacked_[2][kChunkStrips];
    Tile sums_[kPanels * kBatches / 2][4];
};

template <class Panel>
struct OnTiles {
    static constexpr int kBlockStrips = Panel::Input::kValues / 32;
    // Measured. With fewer tokens, unpacking costs more than it saves over this panel's vectors.
    static constexpr int kMinTokens = std::is_same_v<typename Panel::Input, ActivationsFloat> ? 12
                                      : kBlockStrips > 1                                      ? 25
                                                                                              : 40;

    static void unpack(const char* panel, int64_t strip, UnpackedStrip& to) {
        const Panel& block = reinterpret_cast<const Panel*>(panel)[uint64_t(strip) / kBlockStrips];
        for (int half = 0; half < 2; half++) {
            block.weights(uint64_t(strip) % kBlockStrips, half, [&](int pair, Floats a, Floats b) {
                to.tiles[pair / kLanes][half][pair % kLanes] = to_bfloat_pairs(a, b);
            });
        }
    }

    static void run(const Product& product, char* workspace) {
        static constexpr Unpacker kUnpacker{sizeof(Panel) / kBlockStrips, sizeof(Panel), unpack};
        (new (workspace) TileMatmul(product, kUnpacker, kBlockStrips))->run();
    }

    static constexpr Multiplier kValue{&kFormOf<ActivationsBfloat, kLanes, true>,
                                       kMinTokens,
                                       TileMatmul::kPanels,
                                       TileMatmul::kBatches,
                                       sizeof(TileMatmul),
                                       run};
};

}  // namespace llamakv::ISA::TILES
