// Attention for a tile of many rows under one KV head. The rows lie along the lanes and the cache's
// numbers are broadcast, so the softmax never crosses lanes and multiply-adds set the pace.
#pragma once

#include "attention_cells.h"

namespace llamakv::ISA {

class WideAttention {
  public:
    WideAttention(const AttentionView& view, const RowTile& tile)
        : view_(view),
          tile_(tile),
          piece_(view.job.pieces[tile.piece]),
          keys_(view.keys, tile.kv_head, piece_.stream),
          values_(view.values, tile.kv_head, piece_.stream) {}

    void run() {
        const int vectors = (tile_.row_count + kLanes - 1) / kLanes;
        const int passes = (vectors + kPassVectors - 1) / kPassVectors;
        for (int v = 0; v < vectors; v++) start(v);
        for (first_ = 0; first_ < piece_.cell_count; first_ += kCellBlock) {
            count_ = smaller(kCellBlock, piece_.cell_count - first_);
            list_cells(piece_, first_, cells_);
            block_.fill(keys_, values_, cells_);
            prefetched_ = 0;
            for (int pass = 0; pass < passes; pass++) {
                const int begin = vectors * pass / passes, end = vectors * (pass + 1) / passes;
                with_count<kPassVectors>(end - begin,
                                         [&](auto count) { attend<count.value>(rows_ + begin); });
            }
        }
        for (int v = 0; v < vectors; v++) finish(v);
    }

  private:
    // A pass keeps kPassVectors times kStrip sums in registers. A strip is of cells or dimensions.
    static constexpr int kPassVectors = kRegisters == 32 ? 3 : 2;
    static constexpr int kStrip = kRegisters == 32 ? 8 : 4;

    // The state of one vector of rows.
    struct Rows {
        Ints queries[kMaxHeadSize / 2];
        Floats sums[kMaxHeadSize];
        Floats query_scale, top, total;
        // For masks: each row's token, as a bit counted from the vector's first token.
        Ints token_bits;
        int first_token;
    };

    bool masked() const { return first_ + count_ > piece_.open_cells; }

    int rows_in(int vector) const { return smaller(kLanes, tile_.row_count - vector * kLanes); }

    void start(int vector) {
        Rows& rows = rows_[vector];
        const int first_row = tile_.first_row + vector * kLanes, words = view_.key_size / 2;
        std::memset(rows.sums, 0, view_.value_size * sizeof(Floats));
        rows.total = Floats{};
        rows.top = splat(kNoScore);
        rows.token_bits = Ints{};
        rows.first_token = first_row / view_.group;
        // Spare lanes repeat the last row, and see no masked cell.
        const char* queries[kLanes];
        for (int lane = 0; lane < kLanes; lane++) {
            const int row = first_row + smaller(lane, rows_in(vector) - 1);
            queries[lane] = reinterpret_cast<const char*>(view_.query(piece_, tile_.kv_head, row));
            for (int at = 0; at < 4 * view_.key_size; at += 64) prefetch(queries[lane] + at);
            if (lane < rows_in(vector)) {
                rows.token_bits[lane] = 1 << (row / view_.group - rows.first_token);
            }
        }
        float sums[kLanes];
        auto of = [&](int lane) { return squares<F32Row>(queries[lane], view_.key_size); };
        for (int i = 0; i < kLanes; i += 4)
            store_sums(sums + i, of(i), of(i + 1), of(i + 2), of(i + 3));
        const Floats lengths = sqrt(load<Floats>(sums) + kTiny), factors = kLength / lengths;
        rows.query_scale = lengths * (view_.scale / kLength);
        int32_t pairs[kLanes][kMaxHeadSize / 2];
        for (int lane = 0; lane < kLanes; lane++) {
            store_words<F32Row>(pairs[lane], queries[lane], view_.key_size, factors[lane]);
        }
        for (int w = 0; w < words; w += kLanes) {
            Ints square[kLanes];
            UNROLL
            for (int i = 0; i < kLanes; i++) square[i] = load<Ints>(pairs[i] + w);
            transpose(square);
            UNROLL
            for (int i = 0; i < kLanes; i++) rows.queries[w + i] = square[i];
        }
    }

    void finish(int vector) {
        Rows& rows = rows_[vector];
        for (int d = 0; d < view_.value_size; d += kLanes) {
            Ints square[kLanes];
            UNROLL
            for (int i = 0; i < kLanes; i++) square[i] = Ints(rows.sums[d + i]);
            transpose(square);
            UNROLL
            for (int i = 0; i < kLanes; i++) rows.sums[d + i] = Floats(square[i]);
        }
        for (int lane = 0; lane < rows_in(vector); lane++) {
            const Partial partial = view_.partial(tile_, vector * kLanes + lane, this);
            for (int d = 0; d < partial.size; d += kLanes) {
                store(partial.values + d, rows.sums[d + lane]);
            }
            partial.top() = rows.top[lane];
            partial.total() = rows.total[lane];
        }
    }

    template <int kVectors>
    __attribute__((noinline)) void attend(Rows* rows) {
        if (!any_visible(rows, kVectors)) return;
        score<kVectors>(rows);
        for (int v = 0; v < kVectors; v++) weigh(rows[v], v);
        add_values<kVectors>(rows);
    }

    bool any_visible(const Rows* rows, int vectors) const {
        if (!masked()) return true;
        uint64_t viewers = 0;
        for (int c = 0; c < count_; c++) viewers |= piece_.viewers[first_ + c];
        Floats seen{};
        for (int v = 0; v < vectors; v++) seen = sees(rows[v], viewers) ? splat(1.0f) : seen;
        return max_of(seen) > 0;
    }

    static INLINE Ints sees(const Rows& rows, uint64_t viewers) {
        return (rows.token_bits & static_cast<int32_t>(viewers >> rows.first_token)) != 0;
    }

    // Called between strips, so that the next block's cells are asked for all through a pass.
    INLINE void prefetch_some() {
        for (const int end = smaller(prefetched_ + prefetch_each_, kCellBlock); prefetched_ < end;
             prefetched_++) {
            keys_.prefetch(cells_[kCellBlock + prefetched_]);
            values_.prefetch(cells_[kCellBlock + prefetched_]);
        }
    }

    template <int kVectors>
    INLINE void score(const Rows* rows) {
        const int words = view_.key_size / 2;
        for (int c = 0; c < count_; c += kStrip) {
            prefetch_some();
            Ints dots[kStrip][kVectors] = {};
            for (int w = 0; w < words; w++) {
                UNROLL
                for (int i = 0; i < kStrip; i++) {
                    const Ints key = splat(block_.keys[c + i][w]);
                    UNROLL
                    for (int v = 0; v < kVectors; v++)
                        dots[i][v] = dot_pairs(dots[i][v], rows[v].queries[w], key);
                }
            }
            UNROLL
            for (int i = 0; i < kStrip; i++) {
                UNROLL
                for (int v = 0; v < kVectors; v++) {
                    scores_[v][c + i] =
                        to_floats(dots[i][v]) * (rows[v].query_scale * block_.key_scales[c + i]);
                }
            }
        }
    }

    // Turns scores into integer weights. They are relative to the block's own top score, so that a
    // block far below the row's top keeps its precision.
    INLINE void weigh(Rows& rows, int v) {
        Floats* scores = scores_[v];
        for (int c = 0; view_.capped && c < count_; c++) scores[c] = view_.soft_cap(scores[c]);
        for (int c = 0; masked() && c < count_; c++) {
            scores[c] = sees(rows, piece_.viewers[first_ + c]) ? scores[c] : splat(kHidden);
        }
        for (int c = count_; c < kCellBlock; c++) scores[c] = splat(kHidden);
        Floats top = splat(kNoScore);
        for (int c = 0; c < kCellBlock; c += 4) {
            top = max(top, max(max(scores[c], scores[c + 1]), max(scores[c + 2], scores[c + 3])));
        }
        Ints total{};
        for (int c = 0; c < kCellBlock; c += 2) {
            const Ints weights = round_to_pairs(exp2(scores[c] - top, kLargest),
                                                exp2(scores[c + 1] - top, kLargest));
            total = dot_pairs(total, weights, splat(0x00010001));
            weights_[v][c / 2] = weights;
        }
        if (max_of(past_headroom(top - rows.top)) > 0) raise_top(rows, max(top, rows.top));
        const Floats gain = exp2(top - rows.top, 1 / kLargest);
        rows.total += to_floats(total) * gain;
        gains_[v] = gain * block_.value_scale;
    }

    void raise_top(Rows& rows, Floats top) const {
        const Floats shrink = exp2(rows.top - top);
        for (int d = 0; d < view_.value_size; d++) rows.sums[d] *= shrink;
        rows.total *= shrink;
        rows.top = top;
    }

    template <int kVectors>
    INLINE void add_values(Rows* rows) {
        const int words = (count_ + 1) / 2, size = view_.value_size;
        for (int d = 0; d < size; d += kStrip) {
            prefetch_some();
            Ints dots[kStrip][kVectors] = {};
            for (int w = 0; w < words; w++) {
                UNROLL
                for (int i = 0; i < kStrip; i++) {
                    const Ints value = splat(block_.values[w][d + i]);
                    UNROLL
                    for (int v = 0; v < kVectors; v++)
                        dots[i][v] = dot_pairs(dots[i][v], weights_[v][w], value);
                }
            }
            UNROLL
            for (int v = 0; v < kVectors; v++) {
                const Floats gain = gains_[v];
                UNROLL
                for (int i = 0; i < kStrip; i++)
                    rows[v].sums[d + i] += to_floats(dots[i][v]) * gain;
            }
        }
    }

    const AttentionView& view_;
    const RowTile& tile_;
    const Piece& piece_;
    const HeadOf keys_, values_;
    const int prefetch_each_ = divide_up(kCellBlock * kStrip, kCellBlock + view_.value_size);

    int first_, count_, prefetched_;  // The block of cells in hand.
    int32_t cells_[2 * kCellBlock];
    CellBlock block_;
    Floats scores_[kPassVectors][kCellBlock], gains_[kPassVectors];
    Ints weights_[kPassVectors][kCellBlock / 2];
    Rows rows_[kTileVectors];
};

}  // namespace llamakv::ISA
