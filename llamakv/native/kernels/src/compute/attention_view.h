// What both attention kernels need: where a row's query and result are, and how to read the cache.
//
// Scores are kept in units of log 2, so that the softmax needs only exp2.
#pragma once

#include "../jobs.h"
#include "../simd/vector.h"

namespace llamakv::ISA {

constexpr float kHidden = -__builtin_inff();
constexpr float kNoScore = -1e30f;  // The top score before any cell. Finite, so that it subtracts.
// Floats have range to spare, so the sums are rescaled only when a score leads by this much.
constexpr float kHeadroom = 24;

// The most vectors of rows in a tile. Each tile converts the cells anew, so a large one saves work.
constexpr int kTileVectors = 16;
static_assert(kTileVectors * kLanes <= kMaxTileRows);

// One in the lanes that lead by more. A NaN does not: in a maximum, it could hide another row's
// lead.
INLINE Floats past_headroom(Floats leads) { return leads > kHeadroom ? splat(1.0f) : Floats{}; }

// Each reads kLanes values of one head of one cell, from dimension `d`. A span of dimensions shares
// its scale, which is converted once if `head` is moved on to the span and `d` is a constant.
struct F16Cache {
    static constexpr int kSpan = kLanes;
    static constexpr int bytes(int size) { return size * sizeof(Half); }

    static INLINE Floats read(const char* head, int d) {
        return load_halves(reinterpret_cast<const Half*>(head) + d);
    }
};

struct Q8Cache {
    static constexpr int kSpan = 32;
    static constexpr int bytes(unsigned size) { return size / 32 * sizeof(BlockQ8_0); }

    static INLINE Floats read(const char* head, unsigned d) {
        const BlockQ8_0& block = reinterpret_cast<const BlockQ8_0*>(head)[d / 32];
        return to_floats(load_bytes(block.values + d % 32)) * splat_half(block.scale);
    }
};

struct Q4Cache {
    static constexpr int kSpan = 32;
    static constexpr int bytes(unsigned size) { return size / 32 * sizeof(BlockQ4_0); }

    static INLINE Floats read(const char* head, unsigned d) {
        const BlockQ4_0& block = reinterpret_cast<const BlockQ4_0*>(head)[d / 32];
        const Ints both = load_bytes(reinterpret_cast<const int8_t*>(block.low) + d % 16);
        return scale_nibbles(both >> (d & 16) / 4, splat_half(block.scale));
    }
};

struct F32Row {
    static constexpr int kSpan = kLanes;
    static constexpr int bytes(int size) { return size * sizeof(float); }

    static INLINE Floats read(const char* head, int d) { return load<Floats>(head + 4 * d); }
};

// Calls function(d, read) for each vector of a head, where read(head) gives that vector.
template <class Format, class Size, class Function>
INLINE void for_each_vector(Size size, Function function) {
    constexpr int kSpan = Format::kSpan;
    for (int span = 0, at = 0; span < size; span += kSpan, at += Format::bytes(kSpan)) {
        UNROLL
        for (int d = 0; d < kSpan; d += kLanes) {
            function(span + d, [=](const char* head) __attribute__((always_inline)) {
                return Format::read(head + at, d);
            });
        }
    }
}

// One KV head of the keys or the values, indexed by cell.
class HeadOf {
  public:
    HeadOf() = default;
    HeadOf(const Tensor& cache, int kv_head, int stream)
        : start_(cache.at<char>(0, kv_head, stream)),
          stride_(cache.nb[1]),
          size_(static_cast<int>(cache.ne[0])),
          type_(cache.type),
          bytes_(cache.nb[0] * (type_ == Type::F16 ? size_ : size_ / 32)) {}

    INLINE const char* operator[](int32_t cell) const { return start_ + cell * stride_; }

    INLINE void prefetch(int32_t cell) const {
        for (size_t offset = 0; offset < bytes_; offset += 64)
            ISA::prefetch((*this)[cell] + offset);
        // A head that is not whole lines may end in one more.
        if (bytes_ % 64) ISA::prefetch((*this)[cell] + bytes_ - 1);
    }

    // Calls function(format, size). The commonest size is a constant, so that its loops unroll.
    template <class Function>
    INLINE void with_format(Function function) const {
        auto with_size = [&](auto format) __attribute__((always_inline)) {
            size_ == 64 ? function(format, Count<64>{}) : function(format, size_);
        };
        if (type_ == Type::Q8_0) return with_size(Q8Cache{});
        if (type_ == Type::Q4_0) return with_size(Q4Cache{});
        with_size(F16Cache{});
    }

  private:
    const char* start_;
    size_t stride_;
    int size_;
    Type type_;
    size_t bytes_;
};

// Lists the block of a piece's cells from `first`, then the next block for prefetching. A short
// block repeats its last cell, which the kernels hide.
inline void list_cells(const Piece& piece, int first, int32_t (&cells)[2 * kCellBlock]) {
    // Only a segment's last piece can end in a short block, so this never takes another's cells.
    const int count = smaller(2 * kCellBlock, piece.cell_count + piece.cells_after - first);
    for (int c = 0; c < count; c++) cells[c] = piece.cells[first + c];
    for (int c = count; c < 2 * kCellBlock; c++) cells[c] = cells[count - 1];
}

struct Partial {
    float* values;
    int size;

    float& top() const { return values[size]; }
    float& total() const { return values[size + 1]; }
};

struct AttentionView {
    const AttentionJob& job;
    const Tensor &queries = *job.node->src[kQueries], &keys = *job.node->src[kKeys],
                 &values = *job.node->src[kValues];
    const int key_size = static_cast<int>(keys.ne[0]), value_size = static_cast<int>(values.ne[0]);
    const int heads = static_cast<int>(queries.ne[2]), kv_heads = static_cast<int>(keys.ne[2]);
    const int group = heads / kv_heads;
    const int slice_tokens = static_cast<int>(queries.ne[1]);
    const bool capped = job.params.soft_cap != 0;
    // What a query's dot product with a key is multiplied by.
    const float scale = capped ? job.params.scale / job.params.soft_cap : job.params.scale * kLog2E;

    const float* query(const Piece& piece, int kv_head, int row) const {
        const int token = piece.tokens[row / group];
        return queries.at<float>(token % slice_tokens, kv_head * group + row % group,
                                 token / slice_tokens);
    }

    Partial partial(int64_t slot, int head) const {
        return {job.partials + (slot * heads + head) * partial_floats(value_size), value_size};
    }

    Partial partial(const Piece& piece, int kv_head, int row) const {
        return partial(piece.first_slot + row / group, kv_head * group + row % group);
    }

    // Of the tile's row `index`. Those without a slot lie just before their kernel's workspace.
    Partial partial(const RowTile& tile, int index, void* workspace) const {
        const Piece& piece = job.pieces[tile.piece];
        if (piece.first_slot != kNoSlot)
            return partial(piece, tile.kv_head, tile.first_row + index);
        auto* own = reinterpret_cast<float*>(static_cast<char*>(workspace) - kTilePartialBytes);
        return {own + index * partial_floats(value_size), value_size};
    }

    INLINE Floats soft_cap(Floats scores) const {
        return tanh(scores) * (job.params.soft_cap * kLog2E);
    }
};

}  // namespace llamakv::ISA
