#include "weights.h"

#include <algorithm>
#include <cstring>
#include <string_view>

namespace llamakv {
namespace {

constexpr int64_t kPanelsAtOnce = 4;
constexpr int64_t kLeastBytes = 64 << 10;  // Passing over them takes a few microseconds.

// Such a matrix is not rounded to bytes. Its inputs have the largest outliers, and its errors go
// straight into the logits: GPT-2's perplexity would rise by 7%.
bool gives_logits(const Tensor& tensor) {
    const std::string_view name = tensor.name;
    return name == "output.weight" || name == "token_embd.weight";
}

const Multiplier& widest_multiplier(const Tensor& tensor, int64_t columns,
                                    const MatmulKernels& kernels) {
    // Whoever keeps a matrix in F32, as llama.cpp does a router, wants it exact.
    if (tensor.type == Type::F32) return *kernels.narrow(tensor.type);
    const Multiplier& wide = *kernels.wide(tensor.type);
    const int block = wide.form->block_values;
    if (columns % block == 0 && !(block == 256 && gives_logits(tensor))) return wide;
    return wide.otherwise ? *wide.otherwise : *kernels.narrow(tensor.type);
}

}  // namespace

Weights::Weights(const Tensor& tensor, const MatmulKernels& kernels, bool experts)
    : tensor_(tensor),
      packing_(*kernels.packing(tensor.type)),
      padded_block_(tensor.ne[0] % packing_.block_values ? packing_.block_values : 0),
      columns_(padded_block_ ? divide_up(tensor.ne[0], padded_block_) * padded_block_
                             : tensor.ne[0]),
      narrow_(*kernels.narrow(tensor.type)),
      widest_(widest_multiplier(tensor, columns_, kernels)),
      wide_(widest_.otherwise ? *widest_.otherwise : widest_),
      from_file_(experts ? kernels.from_file(tensor.type) : nullptr),
      panels_(divide_up(tensor.ne[1], packing_.panel_rows)),
      panel_bytes_(columns_ / packing_.block_values * packing_.block_bytes) {}

const Multiplier& Weights::multiplier(int64_t tokens) const {
    return tokens >= widest_.min_tokens ? widest_ : multiplier_for_few(tokens);
}

const Multiplier& Weights::multiplier_for_few(int64_t tokens) const {
    if (tokens < fewest_packed_tokens() && from_file_) return *from_file_;
    return tokens >= wide_.min_tokens ? wide_ : narrow_;
}

Inputs Weights::inputs(const Multiplier& multiplier, int64_t tokens, char* data) const {
    return {multiplier.form, data, tokens, divide_up(columns_, multiplier.form->block_values)};
}

void Weights::convert(const InputForm& form, const float* row, char* to, size_t stride) const {
    const int64_t whole = tensor_.ne[0] / form.block_values;
    form.convert(row, whole, to, stride);
    const int64_t padded = divide_up(columns_, form.block_values) - whole;
    if (!padded) return;
    float rest[kMaxInputBlock] = {};
    std::copy(row + whole * form.block_values, row + tensor_.ne[0], rest);
    form.convert(rest, padded, to + whole * stride, stride);
}

int64_t Weights::least_panels(const Multiplier& multiplier, int64_t tokens) const {
    const int64_t each = panel_bytes_ * multiplier.form->batches(tokens);
    return std::max<int64_t>(2 * multiplier.task_panels, divide_up(kLeastBytes, each));
}

Bytes Weights::copied(Range panels) const {
    if (!copy_) return {};
    return {copy_ + panels.begin * panel_bytes_, copy_ + panels.end * panel_bytes_};
}

size_t Weights::workspace_bytes() const {
    const size_t most = std::max({multiplier(1).workspace_bytes, narrow_.workspace_bytes,
                                  wide_.workspace_bytes, widest_.workspace_bytes});
    return whole_lines(most) + whole_lines(copy_ ? 0 : kPanelsAtOnce * panel_bytes_);
}

Range Weights::rows_of(Range panels) const {
    return {panels.begin * packing_.panel_rows,
            std::min(panels.end * packing_.panel_rows, tensor_.ne[1])};
}

void Weights::pack(int64_t matrix, int64_t panel, char* to) const {
    const Range rows = rows_of({panel, panel + 1});
    const int count = static_cast<int>(rows.size());
    const int64_t whole = columns_ - padded_block_, blocks = whole / packing_.block_values;
    packing_.pack(tensor_.at<char>(rows.begin, matrix), tensor_.nb[1], count, blocks, to);
    if (!padded_block_) return;
    alignas(float) char rest[kMaxPanelRows][kMaxFloatBlock * sizeof(Half)] = {};
    static_assert(sizeof rest[0] >= sizeof(BlockF32));
    for (int i = 0; i < count; i++) {
        const char* row = tensor_.at<char>(rows.begin + i, matrix);
        std::copy(row + whole * tensor_.nb[0], row + tensor_.ne[0] * tensor_.nb[0], rest[i]);
    }
    packing_.pack(rest[0], sizeof rest[0], count, 1, to + blocks * packing_.block_bytes);
}

void Weights::fill_copy(const Worker& worker) {
    if (!copy_ || filled_) return;
    const Range mine = worker.share(tensor_.ne[2] * panels_);
    for (int64_t i = mine.begin; i < mine.end; i++) {
        pack(i / panels_, i % panels_, copy_ + i * panel_bytes_);
    }
    worker.meet();
    if (worker.index == 0) filled_ = true;
}

void Weights::multiply(const Multiplier& multiplier, Product product, int64_t matrix, Range panels,
                       char* workspace) const {
    if (!panels.size()) return;
    if (copy_ || &multiplier == from_file_) {
        product.rows = rows_of(panels);
        product.panels = copy_ ? copy_ + (matrix * panels_ + panels.begin) * panel_bytes_
                               : tensor_.at<char>(product.rows.begin, matrix);
        product.columns = columns_, product.row_stride = tensor_.nb[1];
        return multiplier.multiply(product, workspace);
    }
    product.uncached = false;  // Its panels have just been written.
    char* packed = workspace + whole_lines(multiplier.workspace_bytes);
    for (int64_t first = panels.begin; first < panels.end; first += kPanelsAtOnce) {
        const Range some{first, std::min(first + kPanelsAtOnce, panels.end)};
        for (int64_t i = 0; i < some.size(); i++)
            pack(matrix, first + i, packed + i * panel_bytes_);
        product.panels = packed;
        product.rows = rows_of(some);
        multiplier.multiply(product, workspace);
    }
}

void Weights::read_row(int64_t row, float* to) const {
    if (row < 0 || row >= tensor_.ne[1]) return void(std::fill_n(to, tensor_.ne[0], 0.0f));
    const char* panel = copy_ + row / packing_.panel_rows * panel_bytes_;
    const int64_t whole = columns_ - padded_block_, blocks = whole / packing_.block_values;
    packing_.read_row(panel, row % packing_.panel_rows, blocks, to);
    if (!padded_block_) return;
    float rest[kMaxFloatBlock];
    packing_.read_row(panel + blocks * packing_.block_bytes, row % packing_.panel_rows, 1, rest);
    std::copy_n(rest, tensor_.ne[0] - whole, to + whole);
}

WeightStore::Key WeightStore::key_of(const Tensor& tensor) {
    return {&tensor, tensor.data, tensor.type, tensor.ne[0], tensor.ne[1], tensor.ne[2]};
}

const Weights* WeightStore::copy_of(const Tensor& tensor) const {
    const auto found = weights_.find(key_of(tensor));
    return found != weights_.end() && found->second.filled_ ? &found->second : nullptr;
}

void WeightStore::allow_copies(size_t bytes, size_t expert_bytes, bool expanded) {
    budget_ = bytes;
    expert_budget_ = expert_bytes;
    expands_ = expanded;
}

Weights* WeightStore::find(const Tensor& tensor, int64_t tokens, Role role) {
    const Packing* packing = kernels_.packing(tensor.type);
    if (!packing || tensor.ne[3] != 1) return nullptr;
    const bool experts = role == Role::kExperts;
    Weights& weights =
        weights_.try_emplace(key_of(tensor), tensor, kernels_, experts).first->second;
    const size_t bytes = tensor.ne[2] * weights.panels_ * weights.panel_bytes_;
    size_t& budget = experts ? expert_budget_ : budget_;
    const bool allowed =
        role != Role::kAdapter && is_copied(tensor.type) && (expands_ || !packing->expands);
    if (!weights.copy_ && bytes <= budget && allowed) {
        weights.copy_ = arena_.allocate(bytes);
        budget -= bytes;
        copied_ += bytes;
    }
    const bool pays = tokens >= packing->min_tokens && tensor.ne[1] >= packing->min_rows;
    return weights.copy_ || weights.from_file_ || pays ? &weights : nullptr;
}

bool is_plain_product(const Tensor& node) {
    const auto params = params_of<MulMatParams>(&node);
    return !params.hint && !params.input_precision && float_rows(node) &&
           float_rows(*node.src[1]) && elements(*node.src[1]);
}

}  // namespace llamakv
