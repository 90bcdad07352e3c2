// Attention for a tile of many rows under one KV head. The rows lie along the lanes and the cache's
// numbers are broadcast, so the softmax never crosses lanes and multiply-adds set the pace.
#pragma once

#include "attention_view.h"

namespace llamakv::ISA {

constexpr int kMaxTileVectors = 3;

template <int kVectors>
class WideAttention {
  public:
    WideAttention(const AttentionView& view, const RowTile& tile)
        : view_(view), tile_(tile), piece_(view.job.pieces[tile.piece]) {}

    void run() {
        start();
        for (first_ = 0; first_ < piece_.cell_count; first_ += kCellBlock) {
            count_ = smaller(kCellBlock, piece_.cell_count - first_);
            if (!any_visible()) continue;
            score();
            weigh();
            add_values();
        }
        finish();
    }

  private:
    // Cells or dimensions at a time. With kVectors, it sets how many sums are in registers.
    static constexpr int kStrip = kRegisters == 32 || kVectors == 1 ? 8 : 4;
    using Rows = Floats[kVectors];
    // The padding keeps the cells of a block from falling into the same few cache sets.
    using Widened = float[kMaxHeadSize + 16];

    static float& lane(Rows& rows, int row) { return reinterpret_cast<float*>(rows)[row]; }

    void start() {
        std::memset(queries_, 0, view_.key_size * sizeof(Rows));
        std::memset(sums_, 0, view_.value_size * sizeof(Rows));
        for (int row = 0; row < tile_.row_count; row++) {
            const float* query = view_.query(piece_, tile_.kv_head, tile_.first_row + row);
            for (int d = 0; d < view_.key_size; d++)
                lane(queries_[d], row) = query[d] * view_.scale;
        }
        for (int v = 0; v < kVectors; v++) {
            top_[v] = splat(kNoScore);
            total_[v] = Floats{};
            first_token_[v] = (tile_.first_row + v * kLanes) / view_.group;
            token_bits_[v] = Ints{};
        }
        for (int row = 0; piece_.viewers && row < tile_.row_count; row++) {
            const int token = (tile_.first_row + row) / view_.group, v = row / kLanes;
            token_bits_[v][row % kLanes] = 1 << (token - first_token_[v]);
            tile_tokens_ |= uint64_t{1} << token;
        }
    }

    bool any_visible() const {
        if (!piece_.viewers) return true;
        uint64_t viewers = 0;
        for (int c = 0; c < count_; c++) viewers |= piece_.viewers[first_ + c];
        return viewers & tile_tokens_;
    }

    // Widens a strip of the block's cells to floats, and prefetches those of the next block.
    // Past the piece's end it repeats the last cell.
    INLINE void widen(const Tensor& cache, int begin, Widened* to) {
        const int size = static_cast<int>(cache.ne[0]), bytes = head_bytes(cache);
        const char* head = cache.at<char>(0, tile_.kv_head, piece_.stream);
        const size_t stride = cache.nb[1];
        const int32_t* cells = piece_.cells + first_;
        const int last = piece_.cell_count - 1 - first_;
        with_cache(cache, [&](auto format) {
            for (int c = begin; c < begin + kStrip; c++) {
                prefetch_head(head + cells[smaller(c + kCellBlock, last)] * stride, bytes);
                const char* from = head + cells[smaller(c, last)] * stride;
                for (int d = 0; d < size; d += kLanes)
                    store(&to[c - begin][d], format.read(from, d));
            }
        });
    }

    void score() {
        const int size = view_.key_size;
        for (int c = 0; c < count_; c += kStrip) {
            widen(view_.keys, c, keys_);
            Rows dots[kStrip] = {};
            for (int d = 0; d < size; d++) {
                UNROLL
                for (int i = 0; i < kStrip; i++) {
                    UNROLL
                    for (int v = 0; v < kVectors; v++) dots[i][v] += queries_[d][v] * keys_[i][d];
                }
            }
            UNROLL
            for (int i = 0; i < kStrip; i++) {
                UNROLL
                for (int v = 0; v < kVectors; v++) weights_[c + i][v] = dots[i][v];
            }
            // Spread over the strips, so that its prefetches do not come in one burst.
            widen(view_.values, c, values_ + c);
        }
    }

    // Turns scores into softmax weights, and notes how far the sums so far must shrink.
    void weigh() {
        const int count = count_;
        for (int c = 0; view_.capped && c < count; c++) {
            for (int v = 0; v < kVectors; v++) weights_[c][v] = view_.soft_cap(weights_[c][v]);
        }
        for (int c = 0; piece_.viewers && c < count; c++) {
            for (int v = 0; v < kVectors; v++) {
                const auto viewers =
                    static_cast<int32_t>(piece_.viewers[first_ + c] >> first_token_[v]);
                weights_[c][v] = (token_bits_[v] & viewers) != 0 ? weights_[c][v] : splat(kHidden);
            }
        }
        Rows top, total = {};
        UNROLL
        for (int v = 0; v < kVectors; v++) top[v] = top_[v];
        for (int c = 0; c < count; c++) {
            UNROLL
            for (int v = 0; v < kVectors; v++) top[v] = max(top[v], weights_[c][v]);
        }
        for (int c = 0; c < count; c++) {
            UNROLL
            for (int v = 0; v < kVectors; v++)
                total[v] += weights_[c][v] = exp2(weights_[c][v] - top[v]);
        }
        UNROLL
        for (int v = 0; v < kVectors; v++) {
            shrink_[v] = exp2(top_[v] - top[v]);
            total_[v] = total_[v] * shrink_[v] + total[v];
            top_[v] = top[v];
        }
    }

    void add_values() {
        const int count = count_, size = view_.value_size;
        for (int d = 0; d < size; d += kStrip) {
            Rows sums[kStrip];
            UNROLL
            for (int i = 0; i < kStrip; i++) {
                UNROLL
                for (int v = 0; v < kVectors; v++) sums[i][v] = sums_[d + i][v] * shrink_[v];
            }
            for (int c = 0; c < count; c++) {
                UNROLL
                for (int i = 0; i < kStrip; i++) {
                    UNROLL
                    for (int v = 0; v < kVectors; v++)
                        sums[i][v] += weights_[c][v] * values_[c][d + i];
                }
            }
            UNROLL
            for (int i = 0; i < kStrip; i++) {
                UNROLL
                for (int v = 0; v < kVectors; v++) sums_[d + i][v] = sums[i][v];
            }
        }
    }

    void finish() {
        for (int row = 0; row < tile_.row_count; row++) {
            const Partial partial = view_.partial(piece_, tile_.kv_head, tile_.first_row + row);
            for (int d = 0; d < partial.size; d++) partial.values[d] = lane(sums_[d], row);
            partial.top() = lane(top_, row);
            partial.total() = lane(total_, row);
        }
    }

    const AttentionView& view_;
    const RowTile& tile_;
    const Piece& piece_;
    int first_, count_;  // The block of cells in hand.

    // For masks: each row's token, as a bit counted from the first token of the row's vector.
    Ints token_bits_[kVectors];
    int first_token_[kVectors];
    uint64_t tile_tokens_ = 0;

    Rows top_, total_, shrink_, weights_[kCellBlock];
    Rows queries_[kMaxHeadSize], sums_[kMaxHeadSize];
    alignas(64) Widened keys_[kStrip];
    alignas(64) Widened values_[kCellBlock];
};

}  // namespace llamakv::ISA
