// Runs an attention plan: every piece leaves partial results, which are then merged per token.
#include <new>

#include "attention_narrow.h"
#include "attention_wide.h"

namespace llamakv::ISA {

// Each thread takes an unbroken run of pieces, so that prefetching carries from one to the next.
inline void attend_narrow(const AttentionView& view, const Worker& worker) {
    const AttentionJob& job = view.job;
    int64_t cells = 0, passed = 0;
    for (int i = 0; i < job.narrow_count; i++) cells += job.pieces[job.narrow[i]].cell_count;
    const Range mine = worker.share(cells);
    for (int i = 0; i < job.narrow_count; i++) {
        const Piece& piece = job.pieces[job.narrow[i]];
        const int64_t middle = passed + piece.cell_count / 2;
        if (mine.begin <= middle && middle < mine.end) NarrowAttention(view, piece).run();
        passed += piece.cell_count;
    }
}

// Joins `count` partial results by log-sum-exp. A sink is one more score, with no value.
template <class Partials>
INLINE void merge(const AttentionView& view, int token, int head, int count, Partials partials) {
    const Tensor* sinks = view.job.node->src[kSinks];
    const float sink = sinks ? sinks->at<float>(0)[head] * kLog2E : kHidden;
    float top = sink > kNoScore ? sink : kNoScore;
    for (int i = 0; i < count; i++) top = partials(i).top() > top ? partials(i).top() : top;
    const int vectors = view.value_size / kLanes;
    Floats sums[kMaxHeadSize / kLanes];
    float total = exp2(splat(sink - top))[0];
    for (int i = 0; i < count; i++) {
        const Partial partial = partials(i);
        const Floats weight = exp2(splat(partial.top() - top));
        total += partial.total() * weight[0];
        for (int v = 0; v < vectors; v++) {
            sums[v] = (i ? sums[v] : Floats{}) + load<Floats>(partial.values + v * kLanes) * weight;
        }
    }
    float* to =
        view.job.node->at<float>(head, token % view.slice_tokens, token / view.slice_tokens);
    // A token that sees no cell gets zeros, as it does from llama.cpp.
    const bool blind = count == 0 || total == 0;
    for (int v = 0; v < vectors; v++)
        store(to + v * kLanes, blind ? Floats{} : sums[v] * (1 / total));
}

// Whole vectors of its rows, so that their results are as they would be in the whole tile.
inline RowTile part_of(const RowTile& tile, int index, int parts) {
    const Range vectors = Range{0, divide_up(tile.row_count, kLanes)}.part(index, parts);
    const int begin = static_cast<int>(vectors.begin) * kLanes;
    const int end = smaller(static_cast<int>(vectors.end) * kLanes, tile.row_count);
    return {tile.piece, tile.kv_head, tile.first_row + begin, end - begin};
}

inline void attend_wide(const AttentionView& view, const Worker& worker, AttendTile first_choice) {
    const AttentionJob& job = view.job;
    // It is too large for some systems' thread stacks.
    char* workspace = job.workspaces + worker.index * job.workspace_bytes + kTilePartialBytes;
    // A last round that would leave threads idle is shared out, but not where that could take a
    // tile away from its first choice.
    const int last = job.wide_count % worker.count, whole = job.wide_count - last;
    const int parts = last && !first_choice ? worker.count / last : 1;
    for (int i; (i = worker.ticket() - whole) < last * parts;) {
        const RowTile tile =
            i < 0 ? job.wide[whole + i] : part_of(job.wide[whole + i / parts], i % parts, parts);
        if (!tile.row_count) continue;
        if (!first_choice || !first_choice(job, tile, workspace)) {
            (new (workspace) WideAttention(view, tile))->run();
        }
        const Piece& piece = job.pieces[tile.piece];
        for (int r = 0; piece.first_slot == kNoSlot && r < tile.row_count; r++) {
            const Partial only = view.partial(tile, r, workspace);
            const int row = tile.first_row + r, head = tile.kv_head * view.group + row % view.group;
            merge(view, piece.tokens[row / view.group], head, 1, [&](int) { return only; });
        }
    }
}

inline void attend(const AttentionJob& job, const Worker& worker, AttendTile first_choice) {
    const AttentionView view{job};
    if (job.wide_count) worker.meet();  // To start the tickets.
    attend_narrow(view, worker);
    if (job.wide_count) attend_wide(view, worker, first_choice);
    worker.meet();
    const Range rows = worker.share(view.queries.ne[1] * view.queries.ne[3] * view.heads);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        const int token = static_cast<int>(row / view.heads),
                  head = static_cast<int>(row % view.heads);
        const int32_t* slots = job.slots + job.slots_from[token];
        const int count = job.slots_from[token + 1] - job.slots_from[token];
        if (count && slots[0] == kNoSlot) continue;
        merge(view, token, head, count, [&](int i) { return view.partial(slots[i], head); });
    }
}

extern const AttentionKernels attention_kernels;
const AttentionKernels attention_kernels{
    kLanes, NarrowAttention::kMaxRows, kTileVectors * kLanes, sizeof(WideAttention), attend,
    nullptr};

}  // namespace llamakv::ISA
