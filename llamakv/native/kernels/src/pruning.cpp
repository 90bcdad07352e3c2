#include "pruning.h"

#include <algorithm>
#include <functional>
#include <new>

#include "operations/operation.h"

namespace llamakv {
namespace {

// Whether each of the node's tokens depends only on the same token's rows of that source.
bool keeps_tokens_apart(const Tensor& node, int source) {
    switch (Takeovers::op_of(node)) {
        case Op::Add:
        case Op::Mul:
        case Op::Gate:
            return std::equal(node.ne + 1, node.ne + 4, node.src[source]->ne + 1);
        case Op::Contiguous:
        case Op::FlashAttention:
        case Op::LayerNorm:
        case Op::RmsNorm:
        case Op::Rope:
        case Op::Scale:
        case Op::Unary:
            return source == 0;
        case Op::MulMat:
            return source == 1;
        default:
            return false;
    }
}

// Whether, for each token, the node reads only that token's equal part of the source's owner.
bool reads_own_tokens(const Tensor& node, int index, int64_t tokens) {
    const Tensor &source = *node.src[index], &owner = owner_of(source);
    if (!keeps_tokens_apart(node, index) || !float_rows(source) || source.rows() % tokens)
        return false;
    // Attention has its queries by head, and then by token.
    const bool by_head = Takeovers::op_of(node) == Op::FlashAttention;
    if (by_head && source.ne[1] * source.ne[3] != tokens) return false;
    const int64_t size = elements(owner) / tokens, rows = source.rows() / tokens;
    for (int64_t token = 0; token < tokens; token++) {
        const float* own = owner.at<float>(0) + token * size;
        for (int64_t i = 0; i < rows; i++) {
            const float* row = by_head
                                   ? source.at<float>(token % source.ne[1], i, token / source.ne[1])
                                   : source.row<float>(token * rows + i);
            if (row < own || row + source.ne[0] > own + size) return false;
        }
    }
    return true;
}

}  // namespace

void Pruning::on_node(const Tensor& node) noexcept {
    if (reads_pruned(node)) undo();
    if (pruned_count_ || !picks_tokens(node)) return;
    try {
        prune_before(node);
    } catch (const std::bad_alloc&) {
        undo();
    }
}

int Pruning::pruned_tasks() const {
    return std::count_if(pruned_.begin(), pruned_.begin() + pruned_count_,
                         [](const Pruned& pruned) { return pruned.task && pruned.task->only; });
}

bool Pruning::is_pruned(const Tensor& node) const {
    return std::any_of(pruned_.begin(), pruned_.begin() + pruned_count_,
                       [&](const Pruned& pruned) { return pruned.node == &node; });
}

bool Pruning::reads_pruned(const Tensor& node) const {
    auto pruned = [&](const Tensor* source) { return source && is_pruned(owner_of(*source)); };
    return pruned_count_ && std::any_of(node.src, std::end(node.src), pruned);
}

// To the farthest that is within reach.
size_t Pruning::distance_to_sources(const Tensor& node) const {
    size_t farthest = 0;
    for (const Tensor* source : node.src) {
        if (!source || owner_of(*source).op == Op::None) continue;
        farthest = std::max(farthest, history_.distance_to(owner_of(*source), kReach).value_or(0));
    }
    return farthest;
}

bool Pruning::picks_tokens(const Tensor& node) const {
    // With another device, a node that reads more might come after these have been computed.
    if (node.op != Op::GetRows || !placement_.cpu_is_alone()) return false;
    const Tensor &rows = *node.src[0], &picks = *node.src[1];
    if (rows.op == Op::None || rows.view_src || rows.rows() != rows.ne[1] || !is_input(picks) ||
        picks.rows() != 1 || picks.ne[0] >= rows.ne[1]) {
        return false;
    }
    const int32_t *first = picks.at<int32_t>(0), *end = first + picks.ne[0];
    return first == end || (*first >= 0 && end[-1] < rows.ne[1] &&
                            std::adjacent_find(first, end, std::greater_equal<>()) == end);
}

void Pruning::prune_before(const Tensor& picking) {
    const int64_t tokens = picking.src[0]->ne[1];
    picked_ = {picking.src[1]->at<int32_t>(0), picking.src[1]->ne[0]};
    for (size_t distance = 1, last = distance_to_sources(picking); distance <= last; distance++) {
        const Tensor& node = *history_.behind(distance);
        if (node.view_src || node.flags & kOutput || !contiguous_floats(node) ||
            node.rows() % tokens || !is_read_only_where_picked(distance, tokens)) {
            continue;
        }
        last = std::max(last, distance_to_sources(node));
        Task* task = takeovers_.pending(node, Takeovers::op_of(node));
        pruned_[pruned_count_++] = {&node, task};
        if (task && task->operation && task->operation->prepare_for(*task, picked_, tokens))
            task->only = &picked_;
    }
}

bool Pruning::is_read_only_where_picked(size_t distance, int64_t tokens) const {
    const Tensor& node = *history_.behind(distance);
    bool read = history_.last()->src[0] == &node;
    for (size_t later = 1; later < distance; later++) {
        const Tensor& reader = *history_.behind(later);
        for (int i = 0; i < static_cast<int>(std::size(reader.src)); i++) {
            if (!reader.src[i] || &owner_of(*reader.src[i]) != &node) continue;
            if (!is_pruned(reader) || !reads_own_tokens(reader, i, tokens)) return false;
            read = true;
        }
    }
    return read;
}

void Pruning::undo() {
    while (pruned_count_) {
        if (Task* task = pruned_[--pruned_count_].task) task->only = nullptr;
    }
}

}  // namespace llamakv
