// What the hook asks of the code in compute/, which is compiled once per instruction set.
//
// Only plain data crosses this line. The linker keeps one copy of each inline function, so a
// standard container used on both sides could bring AVX-512 code to a CPU without it.
#pragma once

#include "ggml_layout.h"
#include "team.h"

namespace llamakv {

constexpr int kMaxHeadSize = 576;  // The keys of multi-head latent attention.
constexpr int kCellBlock = 32;     // Attention takes this many cells between softmax updates.

// Some tokens attending to some cells. A token's result is the merge of its pieces' results.
struct Piece {
    const int32_t* tokens;  // Numbered across the batch's slices.
    const int32_t* cells;
    const uint64_t* viewers;  // Per cell, bit i is set if tokens[i] sees it. Null if all do.
    int token_count, cell_count;
    int open_cells;   // Every token sees at least so many of the first cells.
    int cells_after;  // How far `cells` runs on into later pieces, for prefetching.
    int stream;       // Which KV cache, when it is not unified.
    int first_slot;   // tokens[i]'s result goes to slot first_slot + i, unless this is kNoSlot.
};

// For a wide piece whose tokens have no other. Their results are finished while they are cached.
constexpr int kNoSlot = -1;

// Rows of a piece under one KV head. A row is one query head of one token.
struct RowTile {
    int piece, kv_head, first_row, row_count;
};

struct AttentionJob {
    const Tensor* node;
    AttentionParams params;
    const Piece* pieces;
    const int32_t* narrow;  // Pieces of few rows, each computed for all KV heads in one sweep.
    const RowTile* wide;    // The other pieces, cut into tiles.
    int narrow_count, wide_count;
    const int32_t* slots;       // Each token's slots, back to back,
    const int32_t* slots_from;  // from slots_from[token] to slots_from[token + 1].
    float* partials;            // partial_floats() for each slot and query head.
    char* workspaces;           // For wide tiles, one for each of the first most_workers() threads.
    size_t workspace_bytes;     // Each starts with kTilePartialBytes for a tile without slots.
};

// A partial result: the weighted sum of values, then the top score and the sum of weights, padded
// to a cache line.
constexpr int64_t partial_floats(int64_t value_size) { return value_size + 16; }
constexpr int kMaxTileRows = 256;
constexpr size_t kTilePartialBytes = kMaxTileRows * partial_floats(kMaxHeadSize) * sizeof(float);

// Computes a tile's partial results, or returns false to leave it to the vectors.
using AttendTile = bool (*)(const AttentionJob&, const RowTile&, char* workspace);

struct AttentionKernels {
    int lanes;
    int max_narrow_rows, max_tile_rows;
    size_t workspace_bytes;
    void (*attend)(const AttentionJob&, const Worker&, AttendTile first_choice);
    AttendTile on_tiles;  // Null without AMX.
};

// How a multiplier wants its inputs. Tokens are multiplied a batch at a time, as many as fit the
// registers. Within a batch their blocks are interleaved, so that it is read as one stream.
struct InputForm {
    int block_values, block_bytes;
    int batch_tokens;
    int lone_tokens;  // So many make one batch, if there are no more.
    bool padded;  // Whether a batch always has room for batch_tokens. If not, they are evened out.
    // Each writes one token's blocks, `stride` bytes apart.
    void (*convert)(const float* row, int64_t blocks, char* to, size_t stride);
    void (*copy)(const char* from, int64_t blocks, char* to, size_t stride);

    INLINE int64_t batches(int64_t tokens) const {
        return tokens && tokens <= lone_tokens ? 1 : divide_up(tokens, batch_tokens);
    }
};

// Some tokens' inputs, in one form.
struct Inputs {
    const InputForm* form;
    char* data;
    int64_t tokens, blocks;

    INLINE int64_t batches() const { return form->batches(tokens); }
    INLINE size_t token_bytes() const { return blocks * form->block_bytes; }
    INLINE size_t bytes() const { return room() * token_bytes(); }
    INLINE int64_t room() const { return form->padded ? batches() * form->batch_tokens : tokens; }
    INLINE Range batch(int64_t index) const { return Range{0, room()}.part(index, batches()); }
};

// Some rows of a matrix, times some batches of tokens.
struct Product {
    const char* panels;  // From the first of `rows`. They are packed, except for `from_file`.
    Range rows;
    Inputs inputs;
    Range batches;
    const Tensor* results;
    const int32_t* result_rows;  // Each token's row of `results`. Null if they are in order.
    bool uncached;               // The next step will not find these weights in any cache.
    int64_t columns = 0, row_stride = 0;  // Only for `from_file`.

    INLINE float* result(int64_t token) const {
        return results->row<float>(result_rows ? result_rows[token] : token);
    }
};

struct Multiplier {
    const InputForm* form;
    int min_tokens;                 // With fewer, another multiplier is faster.
    int task_panels, task_batches;  // The panels that it takes at once, and the most batches.
    size_t workspace_bytes;
    void (*multiply)(const Product&, char* workspace);
    // All the panels meet this much of the inputs before any meets the next, so that it stays
    // cached.
    int64_t cached_bytes = 2 << 20;
    const Multiplier* otherwise = nullptr;  // A wide one for fewer tokens, and for any matrix.
    int max_tokens = INT32_MAX;             // With more, another multiplier is faster.
};

// A row of floats may have any length. Zeros then fill it up to a block of at most this size.
constexpr int kMaxFloatBlock = 64;
constexpr int kMaxInputBlock = 256;
constexpr int kMaxPanelRows = 32;

// How one type of weights is packed. A panel is a few rows, and is stored block after block.
struct Packing {
    int panel_rows, block_values;
    size_t block_bytes;
    bool expands;  // Whether a copy is much larger than the weights.
    // For packing anew in every step. With fewer of either, llama.cpp is faster.
    int min_tokens, min_rows;
    void (*pack)(const char* first_row, size_t row_stride, int rows, int64_t blocks, char* panel);
    void (*read_row)(const char* panel, int row, int64_t blocks, float* to);
};

// Each returns null for a type that it does not know. `narrow` and `wide` read the same packing.
struct MatmulKernels {
    const Packing* (*packing)(Type);
    const Multiplier* (*narrow)(Type);
    const Multiplier* (*wide)(Type);       // It may round the weights, or be the same as `narrow`.
    const Multiplier* (*from_file)(Type);  // For an expert with no copy and few tokens.
};

// What tiles add to the kernels on vectors.
struct TileKernels {
    bool (*work)();  // Whether this machine's tiles give a known product.
    const Multiplier* (*multiplier)(Type);
    AttendTile attend;
    size_t attention_workspace_bytes;
};

constexpr int kMaxStateSize = 256;  // The most rows in a recurrent head's state.

// Where a sequence's state is read and written. The two may be the same.
struct StateMove {
    const float* from;
    float* to;
};

struct RecurrenceJob {
    const Tensor* node;
    const StateMove* states;  // For each sequence. If null, they go from its source to the node.
};

struct ConvolutionJob {
    const Tensor* node;
    bool silu;
    float* cache;  // Where the fused kernel saves the last columns.
};

struct NormJob {
    const Tensor* node;
    bool centered;  // Whether each row's mean is taken off first, as in a layer norm.
    float epsilon, scale;
    const float *weights, *bias;  // Either may be null.
};

// The table has each token's cosines, and then its sines. Neighbours that are paired each have
// their own, and the first one's sine is negated.
struct RopeJob {
    const Tensor* node;
    const float* table;
    int first, size;  // The numbers of a head that are turned.
    bool neighbours;  // If not, a number in the first half is paired with one in the second.

    INLINE int64_t token_floats() const { return neighbours ? 2 * size : size; }
};

constexpr int kMaxTerms = 16;

// A chain of additions, each of which overwrites the one before, its first source.
struct SumJob {
    const Tensor* last;
    int terms;
};

enum class Activation {
    kProduct,
    kSilu,
    kSoftplus,
    kTanh,
    kSigmoid,
    kGelu,
    kQuickGelu,
    kExactGelu,
    kGatedGelu,
    kSwiglu,
    kClampedSwiglu
};

struct ActivationJob {
    const Tensor* node;
    const Tensor* factors;  // What a gate multiplies.
    Activation function;
    float alpha, limit;
    int64_t input_at, factors_at;  // The columns at which they start.
    bool one_row;                  // Whether short rows that follow each other are taken as one.
};

constexpr int kMaxSorted = 512;  // The sort's time grows with the square of a row's length.
constexpr int kRouterRows = 4;   // So many experts are scored at once.

// Kernels on rows of floats.
struct FloatKernels {
    void (*delta_net)(const RecurrenceJob&, const Worker&);
    void (*scan)(const RecurrenceJob&, const Worker&);
    void (*gather_columns)(const Tensor& node, int64_t kept, const Worker&);
    void (*join_columns)(const Tensor& node, const Worker&);
    void (*copy_columns)(const Tensor& node, const Worker&);
    void (*convolve)(const ConvolutionJob&, const Worker&);
    void (*convolve_fused)(const ConvolutionJob&, const Worker&);
    void (*normalize)(const NormJob&, const Worker&);
    void (*rope)(const RopeJob&, const Worker&);
    void (*activate)(const ActivationJob&, const Worker&);
    void (*activate_stretch)(const ActivationJob&, int64_t row, Range columns, float* to_row);
    void (*scale_rows)(const Tensor& node, const Worker&);
    // In place, (row + bias) * factor. The bias may be null.
    void (*shift_and_scale)(float* row, const float* bias, float factor, Range columns);
    void (*score_experts)(const Tensor& node, Range rows, Range tokens);
    void (*sort_rows)(const Tensor& node, const Worker&);
    void (*add_up)(const SumJob&, const Worker&);
    void (*halve)(const Tensor& node, const Worker&);
    void (*store_rows)(const Tensor& node, const Worker&);
    void (*rotate_rows)(const Tensor& node, const Worker&);
};

}  // namespace llamakv
