// Attention for a few rows, as when one token is generated: the head's dimensions lie along the
// lanes. Memory sets the pace here, so a block of cells is taken through all its KV heads at once,
// which reads the cache in address order.
#pragma once

#include "attention_view.h"

namespace llamakv::ISA {

class NarrowAttention {
  public:
    static constexpr int kMaxRows = kLanes == 16 ? 8 : 4;

    NarrowAttention(const AttentionView& view, const Piece& piece) : view_(view), piece_(piece) {}

    void run() {
        const int rows = piece_.token_count * view_.group;
        for (int head = 0; head < view_.kv_heads; head++) {
            for (int row = 0; row < rows; row++) {
                const Partial partial = view_.partial(piece_, head, row);
                std::memset(partial.values, 0, partial.size * sizeof(float));
                partial.top() = kNoScore;
                partial.total() = 0;
            }
        }
        const int passes = (rows + kPassRows - 1) / kPassRows;
        for (first_ = 0; first_ < piece_.cell_count; first_ += kCellBlock) {
            count_ = smaller(kCellBlock, piece_.cell_count - first_);
            for (int head = 0; head < view_.kv_heads; head++) {
                locate(head);
                for (int pass = 0; pass < passes; pass++) {
                    const int begin = rows * pass / passes, end = rows * (pass + 1) / passes;
                    with_count<kPassRows>(end - begin,
                                          [&](auto count) { attend<count.value>(head, begin); });
                }
            }
        }
    }

  private:
    static constexpr int kPassRows = kRegisters == 32 ? 4 : 3;
    static constexpr int kValueVectors = kRegisters == 32 ? 4 : 3;

    struct Cells {
        const char* now[kCellBlock];
        const char* later[kCellBlock];  // To prefetch: this head's turn of the next block.
    };

    // A short last block repeats its last cell, which weigh() then hides.
    void locate(int head) {
        const int last = piece_.cell_count + piece_.cells_after - 1;
        int later_cell = first_ + kCellBlock + head * kCellBlock / view_.kv_heads;
        int later_head = head * kCellBlock % view_.kv_heads;
        for (int c = 0; c < kCellBlock; c++) {
            const int now = piece_.cells[first_ + smaller(c, count_ - 1)];
            const int later = piece_.cells[smaller(later_cell, last)];
            keys_.now[c] = view_.keys.at<char>(now, head, piece_.stream);
            values_.now[c] = view_.values.at<char>(now, head, piece_.stream);
            keys_.later[c] = view_.keys.at<char>(later, later_head, piece_.stream);
            values_.later[c] = view_.values.at<char>(later, later_head, piece_.stream);
            if (++later_head == view_.kv_heads) later_head = 0, later_cell++;
        }
    }

    template <int kRows>
    void attend(int head, int first_row) {
        const float* queries[kRows];
        float* sums[kRows];
        for (int r = 0; r < kRows; r++) queries[r] = view_.query(piece_, head, first_row + r);
        with_cache(view_.keys, [&](auto cache) { score<decltype(cache), kRows>(queries); });
        for (int r = 0; r < kRows; r++) {
            const Partial partial = view_.partial(piece_, head, first_row + r);
            weigh(r, (first_row + r) / view_.group, partial);
            sums[r] = partial.values;
        }
        with_cache(view_.values, [&](auto cache) {
            for (int d = 0; d < view_.value_size; d += kValueVectors * kLanes) {
                with_count<kValueVectors>((view_.value_size - d) / kLanes, [&](auto vectors) {
                    add_values<decltype(cache), kRows, vectors.value>(sums, d);
                });
            }
        });
    }

    template <class Cache, int kRows>
    void score(const float* const* queries) {
        const int size = view_.key_size, bytes = head_bytes(view_.keys);
        for (int c = 0; c < kCellBlock; c += 4) {
            Floats dots[kRows][4] = {};
            UNROLL
            for (int i = 0; i < 4; i++) prefetch_head(keys_.later[c + i], bytes);
            for (int d = 0; d < size; d += kLanes) {
                UNROLL
                for (int i = 0; i < 4; i++) {
                    const Floats key = Cache::read(keys_.now[c + i], d);
                    UNROLL
                    for (int r = 0; r < kRows; r++)
                        dots[r][i] += key * load<Floats>(queries[r] + d);
                }
            }
            UNROLL
            for (int r = 0; r < kRows; r++) {
                store_sums(weights_[r] + c, dots[r][0], dots[r][1], dots[r][2], dots[r][3]);
            }
        }
    }

    // Turns row r's dot products into softmax weights, and rescales its sums if the top has risen.
    INLINE void weigh(int r, int token, Partial partial) {
        float* weights = weights_[r];
        for (int c = 0; c < kCellBlock; c += kLanes) {
            const Floats scores = load<Floats>(weights + c) * view_.scale;
            store(weights + c, view_.capped ? view_.soft_cap(scores) : scores);
        }
        for (int c = count_; c < kCellBlock; c++) weights[c] = kHidden;
        for (int c = 0; piece_.viewers && c < count_; c++) {
            if (!(piece_.viewers[first_ + c] >> token & 1)) weights[c] = kHidden;
        }
        Floats tops = splat(partial.top()), total{};
        for (int c = 0; c < kCellBlock; c += kLanes) tops = max(tops, load<Floats>(weights + c));
        const float top = max_of(tops);
        if (top > partial.top()) {
            const Floats shrink = exp2(splat(partial.top() - top));
            for (int d = 0; d < partial.size; d += kLanes) {
                store(partial.values + d, load<Floats>(partial.values + d) * shrink);
            }
            partial.total() *= shrink[0];
            partial.top() = top;
        }
        for (int c = 0; c < kCellBlock; c += kLanes) {
            const Floats weight = exp2(load<Floats>(weights + c) - top);
            store(weights + c, weight);
            total += weight;
        }
        partial.total() += sum_of(total);
    }

    template <class Cache, int kRows, int kVectors>
    void add_values(float* const* to, int d) {
        const int bytes = d == 0 ? head_bytes(view_.values) : 0;
        Floats sums[kRows][kVectors];
        UNROLL
        for (int r = 0; r < kRows; r++) {
            UNROLL
            for (int v = 0; v < kVectors; v++) sums[r][v] = load<Floats>(to[r] + d + v * kLanes);
        }
        for (int c = 0; c < count_; c++) {
            prefetch_head(values_.later[c], bytes);
            UNROLL
            for (int v = 0; v < kVectors; v++) {
                const Floats value = Cache::read(values_.now[c], d + v * kLanes);
                UNROLL
                for (int r = 0; r < kRows; r++) sums[r][v] += value * weights_[r][c];
            }
        }
        UNROLL
        for (int r = 0; r < kRows; r++) {
            UNROLL
            for (int v = 0; v < kVectors; v++) store(to[r] + d + v * kLanes, sums[r][v]);
        }
    }

    const AttentionView& view_;
    const Piece& piece_;
    int first_, count_;  // The block of cells in hand.
    Cells keys_, values_;
    alignas(64) float weights_[kPassRows][kCellBlock];
};

}  // namespace llamakv::ISA
