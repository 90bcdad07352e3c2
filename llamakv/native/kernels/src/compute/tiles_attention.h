// Attention for many rows under one KV head, with both products on tiles and the softmax on
// vectors.
//
// As in attention_wide.h, rows lie along the lanes. A score's error grows with the keys' outliers,
// so keys and queries are each split into two bfloat16 parts, and three of the four products are
// added. Softmax weights and values are rounded to one bfloat16.
#pragma once

#include <new>

#include "attention_view.h"
#include "tiles.h"

namespace llamakv::ISA::TILES {

class TileAttention {
  public:
    static constexpr int kMinRows = 2 * kLanes;

    TileAttention(const AttentionView& view, const RowTile& tile)
        : view_(view),
          tile_(tile),
          piece_(view.job.pieces[tile.piece]),
          keys_(view.keys, tile.kv_head, piece_.stream),
          values_(view.values, tile.kv_head, piece_.stream),
          key_depth_(divide_up(view.key_size, kSide)),
          value_squares_(divide_up(view.value_size, kSide)) {}

    void run() {
        const TileScope scope;
        const int bands = divide_up(tile_.row_count, kSide);
        for (int b = 0; b < bands; b++) start(bands_[b], b);
        for (first_ = 0; first_ < piece_.cell_count; first_ += kBlockCells) {
            count_ = smaller(kBlockCells, piece_.cell_count - first_);
            runs_ = divide_up(count_, kSide);
            keys_.with_format([&](auto format, auto size) { fill_keys<decltype(format)>(size); });
            values_.with_format(
                [&](auto format, auto size) { fill_values<decltype(format)>(size); });
            fetched_ = first_ + count_;
            fetch_each_ = divide_up(kSide / 2, bands);
            for (int b = 0; b < bands; b++) attend(bands_[b]);
        }
        for (int b = 0; b < bands; b++) finish(bands_[b], b);
    }

  private:
    static constexpr int kSide = 2 * kLanes;  // Of a square of tiles, and the depth of a product.
    static constexpr int kRuns = 4, kBlockCells = kRuns * kSide;
    static constexpr int kMaxDepth = kMaxHeadSize / kSide;

    // A number as the sum of two bfloat16.
    struct Split {
        Tile coarse, fine;
    };

    // The state of two vectors of rows.
    struct Band {
        Split queries[kMaxDepth][2];
        Tile sums[kMaxDepth][4];  // Dimensions by rows.
        Floats top[2], total[2];
        // For masks: each row's token, as a bit counted from the vector's first token.
        Ints token_bits[2];
        int first_token[2];
    };

    // Dimension d pairs with d + kLanes, in keys and queries alike.
    template <class Format>
    static INLINE void split(const char* head, int d, int size, float factor, Ints& coarse,
                             Ints& fine) {
        const Floats low = Format::read(head, d) * factor;
        const Floats high = d + kLanes < size ? Format::read(head, d + kLanes) * factor : Floats{};
        auto rest = [](Floats x) { return x - Floats(Ints(x) & -0x10000); };
        coarse = high_halves(Ints(low), Ints(high));
        fine = to_bfloat_pairs(rest(low), rest(high));
    }

    int rows_from(int row) const { return smaller(kLanes, tile_.row_count - row); }

    void start(Band& band, int index) const {
        std::memset(band.sums, 0, value_squares_ * sizeof band.sums[0]);
        for (int v = 0; v < 2; v++) {
            const int first = index * kSide + v * kLanes, first_row = tile_.first_row + first;
            band.top[v] = splat(kNoScore);
            band.total[v] = Floats{};
            band.token_bits[v] = Ints{};
            band.first_token[v] = first_row / view_.group;
            for (int lane = 0; lane < kLanes; lane++) {
                // Spare lanes repeat the tile's first row, and are never read.
                const bool used = lane < rows_from(first);
                const int row = used ? first_row + lane : tile_.first_row;
                const auto* query =
                    reinterpret_cast<const char*>(view_.query(piece_, tile_.kv_head, row));
                for (int k = 0; k < key_depth_; k++) {
                    Split& to = band.queries[k][v];
                    split<F32Row>(query, k * kSide, view_.key_size, view_.scale, to.coarse[lane],
                                  to.fine[lane]);
                }
                if (used) band.token_bits[v][lane] = 1 << (row / view_.group - band.first_token[v]);
            }
            for (int k = 0; k < key_depth_; k++) {
                transpose(band.queries[k][v].coarse);
                transpose(band.queries[k][v].fine);
            }
        }
    }

    static INLINE Ints& sum_at(Band& band, int d, int v) {
        return band.sums[d / kSide][d / kLanes % 2 * 2 + v][d % kLanes];
    }

    void finish(Band& band, int index) {
        for (int v = 0; v < 2; v++) {
            const int first = index * kSide + v * kLanes;
            for (int d = 0; d < view_.value_size; d += kLanes) {
                transpose(reinterpret_cast<Tile&>(sum_at(band, d, v)));
            }
            for (int lane = 0; lane < rows_from(first); lane++) {
                const Partial partial = view_.partial(tile_, first + lane, this);
                for (int d = 0; d < partial.size; d += kLanes) {
                    store(partial.values + d, sum_at(band, d + lane, v));
                }
                partial.top() = band.top[v][lane];
                partial.total() = band.total[v][lane];
            }
        }
    }

    // A short block repeats its last cell, which `weigh` hides.
    INLINE int32_t cell(int c) const { return piece_.cells[first_ + smaller(c, count_ - 1)]; }

    template <class Format, class Size>
    void fill_keys(Size size) {
        for (int c = 0; c < runs_ * kSide; c++) {
            const char* head = keys_[cell(c)];
            Split* to = key_tiles_ + c / kLanes * key_depth_;
            for (int d = 0; d < size; d += kSide, to++) {
                split<Format>(head, d, size, 1, to->coarse[c % kLanes], to->fine[c % kLanes]);
            }
        }
    }

    template <class Format, class Size>
    void fill_values(Size size) {
        for (int run = 0; run < runs_; run++) {
            const char* heads[kSide];
            for (int c = 0; c < kSide; c++) heads[c] = values_[cell(run * kSide + c)];
            for (int d = 0; d < size; d += kLanes) {
                Tile pairs;
                UNROLL
                for (int i = 0; i < kLanes; i++) {
                    pairs[i] = to_bfloat_pairs(Format::read(heads[2 * i], d),
                                               Format::read(heads[2 * i + 1], d));
                }
                transpose(pairs);
                UNROLL
                for (int i = 0; i < kLanes; i++) value_tiles_[d / kLanes][run][i] = pairs[i];
            }
        }
    }

    // Called between runs, so that the next block's cells are not asked for in one burst.
    INLINE void prefetch_some() {
        const int most = smaller(first_ + 2 * kBlockCells, piece_.cell_count);
        for (const int end = smaller(fetched_ + fetch_each_, most); fetched_ < end; fetched_++) {
            keys_.prefetch(piece_.cells[fetched_]);
            values_.prefetch(piece_.cells[fetched_]);
        }
    }

    void attend(Band& band) {
        for (int run = 0; run < runs_; run++) {
            const Split *first = key_tiles_ + 2 * run * key_depth_, *second = first + key_depth_;
            Square<>::zero();
            for (int k = 0; k < key_depth_; k++) {
                const Split* q = band.queries[k];
                Square<>::add(first[k].coarse, second[k].coarse, q[0].coarse, q[1].coarse);
                Square<>::add(first[k].coarse, second[k].coarse, q[0].fine, q[1].fine);
                Square<>::add(first[k].fine, second[k].fine, q[0].coarse, q[1].coarse);
            }
            prefetch_some();
            Square<>::store(scores_[run]);
        }
        for (int v = 0; v < 2; v++) weigh(band, v);
        for (int square = 0; square < value_squares_; square++) {
            Square<>::load(band.sums[square]);
            for (int run = 0; run < runs_; run++) {
                Square<>::add(value_tiles_[2 * square][run], value_tiles_[2 * square + 1][run],
                              weights_[run][0], weights_[run][1]);
            }
            Square<>::store(band.sums[square]);
        }
    }

    // The scores of kLanes cells, from cell c.
    INLINE Floats* scores_at(unsigned c, int v) {
        return reinterpret_cast<Floats*>(&scores_[c / kSide][c / kLanes % 2 * 2 + v][c % kLanes]);
    }

    void weigh(Band& band, int v) {
        const int cells = runs_ * kSide;
        for (int c = 0; view_.capped && c < count_; c++) {
            *scores_at(c, v) = view_.soft_cap(*scores_at(c, v));
        }
        for (int c = 0; first_ + count_ > piece_.open_cells && c < count_; c++) {
            const auto viewers =
                int32_t(piece_.viewers[first_ + c] >> smaller(band.first_token[v], 63));
            *scores_at(c, v) =
                (band.token_bits[v] & viewers) != 0 ? *scores_at(c, v) : splat(kHidden);
        }
        for (int c = count_; c < cells; c++) *scores_at(c, v) = splat(kHidden);
        Floats top = band.top[v];
        for (int c = 0; c < cells; c += 4) {
            const Floats* s = scores_at(c, v);
            top = max(top, max(max(s[0], s[1]), max(s[2], s[3])));
        }
        if (max_of(past_headroom(top - band.top[v])) > 0) raise_top(band, v, top);
        top = band.top[v];
        Floats total{};
        for (int c = 0; c < cells; c += kLanes) {
            if (c % kSide == 0 && v == 0) prefetch_some();
            const Floats* s = scores_at(c, v);
            Ints* to = &weights_[c / kSide][v][c % kSide / 2];
            UNROLL
            for (int i = 0; i < kLanes; i += 2) {
                // Cut, not rounded: the total is cut alike, so the bias cancels.
                const Ints even = Ints(exp2(s[i] - top)) & -0x10000;
                const Ints odd = Ints(exp2(s[i + 1] - top)) & -0x10000;
                total += Floats(even) + Floats(odd);
                to[i / 2] = high_halves(even, odd);
            }
        }
        band.total[v] += total;
    }

    void raise_top(Band& band, int v, Floats top) const {
        const Floats shrink = exp2(band.top[v] - top);
        for (int d = 0; first_ > 0 && d < view_.value_size; d++) {
            sum_at(band, d, v) = Ints(Floats(sum_at(band, d, v)) * shrink);
        }
        band.total[v] *= shrink;
        band.top[v] = top;
    }

    const AttentionView& view_;
    const RowTile& tile_;
    const Piece& piece_;
    const HeadOf keys_, values_;
    const int key_depth_, value_squares_;

    int first_, count_, runs_;  // The block of cells in hand, and its runs of kSide.
    int fetched_, fetch_each_;
    Tile scores_[kRuns][4], weights_[kRuns][2];
    Split key_tiles_[2 * kRuns * kMaxDepth];
    Tile value_tiles_[2 * kMaxDepth][kRuns];
    Band bands_[kTileVectors / 2];
};

inline bool attend_on_tiles(const AttentionJob& job, const RowTile& tile, char* workspace) {
    if (tile.row_count < TileAttention::kMinRows) return false;
    const AttentionView view{job};
    (new (workspace) TileAttention(view, tile))->run();
    return true;
}

}  // namespace llamakv::ISA::TILES
