#include "hook.h"

#include <algorithm>
#include <iterator>
#include <new>

namespace llamakv {
namespace {

// To add an operation, write its class in operations/ and its kernel in compute/, and list it here.
const struct {
    Op op;
    const char* name;  // For stats().kernels. The parts of one kernel share a name.
    const Make& make;
} kOperations[] = {
    {Op::FlashAttention, "attention", make_attention},
    {Op::MulMat, "router", make_router},
    {Op::MulMat, "matmul", make_matmul},
    {Op::MulMat, "matmul", make_experts},  // For a matrix by head.
    {Op::MulMat, "hadamard", make_hadamard},
    {Op::GetRows, "matmul", make_lookup},
    {Op::MulMatId, "experts", make_experts},
    {Op::AddId, "experts", make_expert_biases},
    {Op::Mul, "experts", make_expert_factors},
    {Op::DeltaNet, "delta_net", make_delta_net},
    {Op::Copy, "delta_net", make_delta_net_copy},
    {Op::Scan, "scan", make_scan},
    {Op::Copy, "scan", make_scan_copy},
    {Op::Concat, "convolution", make_column_join},
    {Op::Copy, "convolution", make_column_copy},
    {Op::Convolution, "convolution", make_convolution},
    {Op::Unary, "convolution", make_convolution_silu},
    {Op::RmsNorm, "norm", make_norm},
    {Op::LayerNorm, "norm", make_norm},
    {Op::Mul, "norm", make_norm_weights},
    {Op::Add, "norm", make_norm_bias},
    {Op::Scale, "norm", make_norm_scale},
    {Op::Rope, "rope", make_rope},
    {Op::Add, "sum", make_sum},
    {Op::Mul, "row_scale", make_row_scale},
    {Op::Unary, "activation", make_activation},
    {Op::Gate, "activation", make_activation},
    {Op::Mul, "activation", make_activation},
    {Op::SetRows, "copy", make_cache_rows},
    {Op::Pad, "copy", make_padding},
    {Op::Copy, "copy", make_halving},
    {Op::ArgSort, "sort", make_sort},
};

static_assert(std::size(kOperations) <= 32, "Each row has a bit of `running_`.");

}  // namespace

Hook::Hook(const InstructionSet& set, Lookup lookup) : shared_{set, Placement(lookup)} {
    for (const auto& [op, name, make] : kOperations) {
        std::unique_ptr<Operation> operation = make(shared_);
        std::string label = std::string(name) + ':' + operation->isa();
        rows_.push_back({op, std::move(operation), std::move(label)});
    }
}

void Hook::on_node(Tensor& node) noexcept {
    if (shared_.takeovers.computed_since()) {
        for (const Row& row : rows_) row.operation->forget();
        pruning_.forget();
        foresight_.restart();
        shared_.history.clear();
    }
    foresight_.on_node(node, Takeovers::task_of(node));
    // Only its own node, or a view of it, writes a tensor that is still to be read.
    if (&node == shared_.unchanged || node.view_src == shared_.unchanged)
        shared_.unchanged = nullptr;
    shared_.takeovers.give_back(node);
    shared_.takeovers.count_reads(node);
    if (!(node.flags & kCompute) || moves_no_data(node.op)) return;
    offer(node);
    shared_.history.add(node);
    pruning_.on_node(node);
}

void Hook::offer(Tensor& node) noexcept {
    auto matches = [&](const Row& row) { return row.op == node.op; };
    size_t i = std::find_if(rows_.begin(), rows_.end(), matches) - rows_.begin();
    if (i == rows_.size() || !elements(node) || !shared_.placement.on_cpu(node)) return;
    for (; i < rows_.size(); i++) {
        try {
            if (!matches(rows_[i]) || !rows_[i].operation->take(node)) continue;
            if (!(running_.load(std::memory_order_relaxed) >> i & 1)) running_ |= 1u << i;
        } catch (const std::bad_alloc&) {
            // The node is untouched, so llama.cpp computes it.
        }
        return;
    }
}

const char* Hook::running(size_t row) const {
    if (row >= rows_.size()) return nullptr;
    return running_.load(std::memory_order_relaxed) >> row & 1 ? rows_[row].label.c_str() : "";
}

}  // namespace llamakv
