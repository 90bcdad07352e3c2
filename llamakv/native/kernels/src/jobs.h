// What the hook asks of the code in compute/, which is compiled once per instruction set.
//
// Only plain data crosses this line. The linker keeps one copy of each inline function, so a
// standard container used on both sides could bring AVX-512 code to a CPU without it.
#pragma once

#include "ggml_layout.h"
#include "team.h"

namespace llamakv {

constexpr int kMaxHeadSize = 256;
constexpr int kCellBlock = 32;  // Attention takes this many cells between softmax updates.

// Some tokens attending to some cells. A token's result is the merge of its pieces' results.
struct Piece {
    const int32_t* tokens;  // Numbered across the batch's slices.
    const int32_t* cells;
    const uint64_t* viewers;  // Per cell, bit i is set if tokens[i] sees it. Null if all do.
    int token_count, cell_count;
    int cells_after;  // How far `cells` runs on into later pieces, for prefetching.
    int stream;       // Which KV cache, when it is not unified.
    int first_slot;   // tokens[i]'s result goes to slot first_slot + i.
};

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
    char* workspaces;  // For wide tiles, one for each of the first workspace_count threads.
    int workspace_count;
};

// A partial result: the weighted sum of values, then the top score and the sum of weights, padded
// to a cache line.
constexpr int64_t partial_floats(int64_t value_size) { return value_size + 16; }

struct PackedWeights {
    char* data;
    bool filled;  // The first node that uses them fills them, on all its threads.
};

struct MatmulJob {
    const Tensor* node;
    PackedWeights* weights;
    char* activations;
    bool activations_ready;  // The last matmul left the same input there, quantized the same way.
};

// The kernels for one instruction set.
struct Variant {
    int lanes;
    int max_narrow_rows, max_tile_rows;
    size_t workspace_bytes;
    void (*attend)(const AttentionJob&, const Worker&);
    size_t (*packed_bytes)(const Tensor& weights);
    size_t (*activation_bytes)(const Tensor& weights, int64_t tokens);
    void (*multiply)(const MatmulJob&, const Worker&);
};

// Null unless it is built in and this CPU can run it.
const Variant* find_variant(const char* isa);

}  // namespace llamakv
