// Attention for a few rows, as when one token is generated: the head's dimensions lie along the
// lanes. Memory sets the pace here, so a block of cells is taken through all its KV heads at once,
// which reads the cache in address order.
#pragma once

#include "attention_view.h"

namespace llamakv::ISA {

// Prefetches a block of cells one head at a time, in address order, which keeps the CPU's own
// prefetcher running ahead too. Only every `period`th call fetches one, so that memory is kept busy
// all through a block that is read that many times.
class Sweep {
  public:
    Sweep() = default;
    Sweep(const Tensor& cache, int stream, const int32_t* cells, int period)
        : first_head_(cache, 0, stream),
          cell_(cells),
          head_stride_(cache.nb[2]),
          row_bytes_(cache.ne[2] * cache.nb[2]),
          period_(period) {}

    template <class Format, class Size>
    INLINE void advance(Size size) {
        if (--wait_) return;
        wait_ = period_;
        if (next_ == end_) next_ = first_head_[*cell_++], end_ = next_ + row_bytes_;
        for (int at = 0; at < Format::bytes(size); at += 64) prefetch(next_ + at);
        next_ += head_stride_;
    }

  private:
    HeadOf first_head_;
    const int32_t* cell_;
    size_t head_stride_, row_bytes_;
    const char *next_ = nullptr, *end_ = nullptr;  // In the cell in hand.
    int period_, wait_ = 1;
};

class NarrowAttention {
  public:
    static constexpr int kMaxRows = 9;  // Measured: the wide kernel wins from about here.

    NarrowAttention(const AttentionView& view, const Piece& piece) : view_(view), piece_(piece) {}

    void run() {
        const int rows = piece_.token_count * view_.group;
        for (int row = 0; row < rows; row++) {
            rows_[row] = {view_.query(piece_, 0, row), view_.partial(piece_, 0, row).values,
                          row / view_.group};
        }
        for (int head = 0; head < view_.kv_heads; head++) {
            for (int row = 0; row < rows; row++) {
                const Partial partial = partial_of(head, row);
                std::memset(partial.values, 0, partial.size * sizeof(float));
                partial.top() = kNoScore;
                partial.total() = 0;
            }
        }
        const int passes = (rows + kPassRows - 1) / kPassRows;
        const int stretches = divide_up(view_.value_size, kValueVectors * kLanes);
        for (first_ = 0; first_ < piece_.cell_count; first_ += kCellBlock) {
            count_ = smaller(kCellBlock, piece_.cell_count - first_);
            list_cells(piece_, first_, cells_);
            next_keys_ = Sweep(view_.keys, piece_.stream, cells_ + kCellBlock, passes);
            next_values_ =
                Sweep(view_.values, piece_.stream, cells_ + kCellBlock, passes * stretches);
            for (int head = 0; head < view_.kv_heads; head++) {
                for (int pass = 0; pass < passes; pass++) {
                    const int begin = rows * pass / passes, end = rows * (pass + 1) / passes;
                    with_count<kPassRows>(end - begin,
                                          [&](auto count) { attend<count.value>(head, begin); });
                }
            }
        }
    }

  private:
    static constexpr int kPassRows = 4;
    static constexpr int kValueVectors = kRegisters == 32 ? 4 : 2;

    // As it is under the first KV head.
    struct Row {
        const float* query;
        float* partial;
        int token;
    };

    INLINE const float* query_of(int head, int row) const {
        return rows_[row].query + head * view_.group * (view_.queries.nb[2] / sizeof(float));
    }

    INLINE Partial partial_of(int head, int row) const {
        const int size = view_.value_size;
        return {rows_[row].partial + head * view_.group * partial_floats(size), size};
    }

    template <int kRows>
    void attend(int head, int first_row) {
        const float* queries[kRows];
        float* sums[kRows];
        for (int r = 0; r < kRows; r++) queries[r] = query_of(head, first_row + r);
        const HeadOf keys(view_.keys, head, piece_.stream),
            values(view_.values, head, piece_.stream);
        keys.with_format(
            [&](auto format, auto size) { score<decltype(format), kRows>(queries, keys, size); });
        weigh<kRows>(head, first_row);
        for (int r = 0; r < kRows; r++) sums[r] = partial_of(head, first_row + r).values;
        values.with_format([&](auto format, auto size) {
            for (int d = 0; d < size; d += kValueVectors * kLanes) {
                with_count<kValueVectors>((size - d) / kLanes, [&](auto vectors) {
                    add_values<decltype(format), kRows, vectors.value>(sums, values, d, size);
                });
            }
        });
    }

    template <class Cache, int kRows, class Size>
    void score(const float* const* queries, HeadOf keys, Size size) {
        Sweep next = next_keys_;  // A local copy stays in registers.
        for (int c = 0; c < kCellBlock; c += 4) {
            Floats dots[kRows][4] = {};
            for (int i = 0; i < 4; i++) next.advance<Cache>(size);
            for_each_vector<Cache>(size, [&](int d, auto read) __attribute__((always_inline)) {
                UNROLL
                for (int i = 0; i < 4; i++) {
                    const Floats key = read(keys[cells_[c + i]]);
                    UNROLL
                    for (int r = 0; r < kRows; r++)
                        dots[r][i] += key * load<Floats>(queries[r] + d);
                }
            });
            UNROLL
            for (int r = 0; r < kRows; r++) {
                store_sums(weights_[r] + c, dots[r][0], dots[r][1], dots[r][2], dots[r][3]);
            }
        }
        next_keys_ = next;
    }

    // Turns the rows' dot products into softmax weights. Work across lanes is slow, so they share
    // it.
    template <int kRows>
    INLINE void weigh(int head, int first_row) {
        const bool plain =
            !view_.capped && first_ + kCellBlock <= smaller(piece_.open_cells, piece_.cell_count);
        for (int r = 0; !plain && r < kRows; r++)
            cap_and_mask(weights_[r], rows_[first_row + r].token);
        const float scale = plain ? view_.scale : 1;
        auto score = [&](int r, int c) { return load<Floats>(weights_[r] + c) * scale; };
        Floats tops[kRows], past{};
        UNROLL
        for (int r = 0; r < kRows; r++) {
            tops[r] = score(r, 0);
            UNROLL
            for (int c = kLanes; c < kCellBlock; c += kLanes) tops[r] = max(tops[r], score(r, c));
            past += past_headroom(tops[r] - partial_of(head, first_row + r).top());
        }
        if (max_of(past) > 0) {
            UNROLL
            for (int r = 0; r < kRows; r++)
                raise_top(partial_of(head, first_row + r), max_of(tops[r]));
        }
        Floats totals[kPassRows] = {};
        UNROLL
        for (int r = 0; r < kRows; r++) {
            const float top = partial_of(head, first_row + r).top();
            UNROLL
            for (int c = 0; c < kCellBlock; c += kLanes) {
                const Floats weight = exp2(score(r, c) - top);
                store(weights_[r] + c, weight);
                totals[r] += weight;
            }
        }
        float sums[kPassRows];
        store_sums(sums, totals[0], totals[1], totals[2], totals[3]);
        for (int r = 0; r < kRows; r++) partial_of(head, first_row + r).total() += sums[r];
    }

    // Leaves scores in place of dot products.
    void cap_and_mask(float* dots, int token) const {
        for (int c = 0; c < kCellBlock; c += kLanes) {
            const Floats scores = load<Floats>(dots + c) * view_.scale;
            store(dots + c, view_.capped ? view_.soft_cap(scores) : scores);
        }
        for (int c = count_; c < kCellBlock; c++) dots[c] = kHidden;
        for (int c = 0; first_ + count_ > piece_.open_cells && c < count_; c++) {
            if (!(piece_.viewers[first_ + c] >> token & 1)) dots[c] = kHidden;
        }
    }

    static void raise_top(Partial partial, float top) {
        if (top <= partial.top()) return;
        const Floats shrink = exp2(splat(partial.top() - top));
        for (int d = 0; d < partial.size; d += kLanes) {
            store(partial.values + d, load<Floats>(partial.values + d) * shrink);
        }
        partial.total() *= shrink[0];
        partial.top() = top;
    }

    template <class Cache, int kRows, int kVectors, class Size>
    void add_values(float* const* to, HeadOf values, int d, Size size) {
        Sweep next = next_values_;
        Floats sums[kRows][kVectors];
        UNROLL
        for (int r = 0; r < kRows; r++) {
            UNROLL
            for (int v = 0; v < kVectors; v++) sums[r][v] = load<Floats>(to[r] + d + v * kLanes);
        }
        // Where the stretch starts in its span. The last mask lets the compiler see if that is 0.
        const int within = d & (Cache::kSpan - 1) & -(kValueVectors * kLanes);
        const int at = Cache::bytes(d - within);
        for (int c = 0; c < count_; c++) {
            next.advance<Cache>(size);
            const char* span = values[cells_[c]] + at;
            UNROLL
            for (int v = 0; v < kVectors; v++) {
                const Floats value = Cache::read(span, within + v * kLanes);
                UNROLL
                for (int r = 0; r < kRows; r++) sums[r][v] += value * weights_[r][c];
            }
        }
        next_values_ = next;
        UNROLL
        for (int r = 0; r < kRows; r++) {
            UNROLL
            for (int v = 0; v < kVectors; v++) store(to[r] + d + v * kLanes, sums[r][v]);
        }
    }

    const AttentionView& view_;
    const Piece& piece_;
    int first_, count_;  // The block of cells in hand.
    int32_t cells_[2 * kCellBlock];
    Row rows_[kMaxRows];
    Sweep next_keys_, next_values_;
    alignas(64) float weights_[kPassRows][kCellBlock];
};

}  // namespace llamakv::ISA
