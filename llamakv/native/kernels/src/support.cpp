#include "support.h"

#include <cstring>

#include "jobs.h"

namespace llamakv {
namespace {

template <class Function>
void bind(Function& function, Lookup lookup, const char* name) {
    function = reinterpret_cast<Function>(lookup(name));
}

bool float_rows(const Tensor& tensor) {
    return tensor.type == Type::F32 && tensor.nb[0] == sizeof(float);
}

bool cache_rows(const Tensor& cache) {
    const bool contiguous = (cache.type == Type::F16 && cache.nb[0] == sizeof(Half)) ||
                            (cache.type == Type::Q8_0 && cache.nb[0] == sizeof(BlockQ8_0));
    return contiguous && cache.ne[0] % 16 == 0 && cache.ne[0] <= kMaxHeadSize;
}

bool empty(const Tensor& tensor) {
    return !tensor.ne[0] || !tensor.ne[1] || !tensor.ne[2] || !tensor.ne[3];
}

// Its data is final by the time that the hook is called.
bool is_input(const Tensor& tensor) { return tensor.op == Op::None && !tensor.view_src; }

}  // namespace

Support::Support(Lookup lookup) {
    bind(buffer_is_host_, lookup, "ggml_backend_buffer_is_host");
    bind(buffer_name_, lookup, "ggml_backend_buffer_name");
    bind(buffer_usage_, lookup, "ggml_backend_buffer_get_usage");
}

bool Support::on_host(const Tensor& node) const {
    auto host = [&](const Tensor& t) { return t.buffer && t.data && buffer_is_host_(t.buffer); };
    for (const Tensor* source : node.src) {
        if (source && !host(*source)) return false;
    }
    return host(node);
}

// A GPU may compute in its own pinned host memory, but never in these buffers: the scheduler would
// have replaced the source with a copy. Tensors that llama.cpp repacks are in other buffers too.
bool Support::cpu_only(const Tensor& tensor) const {
    const char* name = buffer_name_(tensor.buffer);
    return !std::strcmp(name, "CPU") || !std::strcmp(name, "CPU_Mapped");
}

bool Support::attention(const Tensor& node) const {
    const Tensor &q = *node.src[kQueries], &k = *node.src[kKeys], &v = *node.src[kValues];
    const Tensor *mask = node.src[kMask], *lists = node.src[kCellLists];
    AttentionParams params;
    std::memcpy(&params, node.op_params, sizeof params);
    const bool alibi = params.max_bias != 0;
    if (alibi || empty(node) || empty(k) || !mask || node.src[kCellLists + 1]) return false;
    return float_rows(node) && float_rows(q) && cache_rows(k) && cache_rows(v) &&
           k.ne[1] == v.ne[1] && k.ne[2] == v.ne[2] && k.ne[3] == v.ne[3] &&
           q.ne[2] % k.ne[2] == 0 && q.ne[3] % k.ne[3] == 0 &&  //
           is_input(*mask) && mask->type == Type::F16 && mask->ne[1] >= q.ne[1] &&
           mask->ne[2] == 1 && (lists ? is_input(*lists) : mask->ne[0] == k.ne[1]) &&  //
           on_host(node) && cpu_only(k);
}

bool Support::matmul(const Tensor& node) const {
    const Tensor &weights = *node.src[0], &input = *node.src[1];
    MulMatParams params;
    std::memcpy(&params, node.op_params, sizeof params);
    const bool our_type = weights.type == Type::Q8_0 || weights.type == Type::Q4_K ||
                          weights.type == Type::Q5_K || weights.type == Type::Q6_K;
    // We keep a packed copy, so the matrix must be one of the model's constants.
    return our_type && !params.hint && !params.input_precision && !empty(node) && !empty(input) &&
           weights.ne[2] == 1 && weights.ne[3] == 1 && is_input(weights) && !weights.extra &&
           float_rows(node) && float_rows(input) && on_host(node) && cpu_only(weights) &&
           buffer_usage_(weights.buffer) == kWeightsUsage;
}

}  // namespace llamakv
