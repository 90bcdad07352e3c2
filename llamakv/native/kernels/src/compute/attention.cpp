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

inline void attend_wide(const AttentionView& view, const Worker& worker, AttendTile first_choice) {
    const AttentionJob& job = view.job;
    // It is too large for some systems' thread stacks.
    char* workspace = job.workspaces + worker.index * job.workspace_bytes;
    for (int i; (i = worker.ticket()) < job.wide_count;) {
        if (!first_choice || !first_choice(job, job.wide[i], workspace)) {
            (new (workspace) WideAttention(view, job.wide[i]))->run();
        }
    }
}

// Joins partial results by log-sum-exp. A sink is one more score, with no value.
inline void merge(const AttentionView& view, int token, int head) {
    const AttentionJob& job = view.job;
    const int32_t *begin = job.slots + job.slots_from[token],
                  *end = job.slots + job.slots_from[token + 1];
    const Tensor* sinks = job.node->src[kSinks];
    const float sink = sinks ? sinks->at<float>(0)[head] * kLog2E : kHidden;
    float top = sink > kNoScore ? sink : kNoScore;
    for (const int32_t* slot = begin; slot < end; slot++) {
        const float other = view.partial(*slot, head).top();
        top = other > top ? other : top;
    }
    const int vectors = view.value_size / kLanes;
    Floats sums[kMaxHeadSize / kLanes];
    float total = exp2(splat(sink - top))[0];
    for (const int32_t* slot = begin; slot < end; slot++) {
        const Partial partial = view.partial(*slot, head);
        const Floats weight = exp2(splat(partial.top() - top));
        total += partial.total() * weight[0];
        for (int v = 0; v < vectors; v++) {
            sums[v] = (slot == begin ? Floats{} : sums[v]) +
                      load<Floats>(partial.values + v * kLanes) * weight;
        }
    }
    float* to = job.node->at<float>(head, token % view.slice_tokens, token / view.slice_tokens);
    // A token that sees no cell gets zeros, as it does from llama.cpp.
    const bool blind = begin == end || total == 0;
    for (int v = 0; v < vectors; v++)
        store(to + v * kLanes, blind ? Floats{} : sums[v] * (1 / total));
}

inline void attend(const AttentionJob& job, const Worker& worker, AttendTile first_choice) {
    const AttentionView view{job};
    if (job.wide_count) worker.meet();  // To start the tickets.
    attend_narrow(view, worker);
    if (job.wide_count) attend_wide(view, worker, first_choice);
    worker.meet();
    const Range rows = worker.share(view.queries.ne[1] * view.queries.ne[3] * view.heads);
    for (int64_t row = rows.begin; row < rows.end; row++) {
        merge(view, static_cast<int>(row / view.heads), static_cast<int>(row % view.heads));
    }
}

extern const AttentionKernels attention_kernels;
const AttentionKernels attention_kernels{kLanes,
                                         NarrowAttention::kMaxRows,
                                         WideAttention::kMaxVectors * kLanes,
                                         sizeof(WideAttention),
                                         attend,
                                         nullptr};

}  // namespace llamakv::ISA
