#include "placement.h"

#include <cstring>

namespace llamakv {
namespace {

constexpr int kCpu = 0, kAccelerator = 3;  // GGML_BACKEND_DEVICE_TYPE_CPU and _ACCEL

template <class Function>
void bind(Function& function, Lookup lookup, const char* name) {
    function = reinterpret_cast<Function>(lookup(name));
}

}  // namespace

Placement::Placement(Lookup lookup) {
    bind(buffer_is_host_, lookup, "ggml_backend_buffer_is_host");
    bind(buffer_name_, lookup, "ggml_backend_buffer_name");
    bind(buffer_usage_, lookup, "ggml_backend_buffer_get_usage");
    bind(device_supports_, lookup, "ggml_backend_dev_supports_op");
    size_t (*count)();
    void* (*device)(size_t);
    int (*type)(void*);
    bind(count, lookup, "ggml_backend_dev_count");
    bind(device, lookup, "ggml_backend_dev_get");
    bind(type, lookup, "ggml_backend_dev_type");
    for (size_t i = 0; i < count(); i++) {
        const int own = type(device(i));
        if (own == kAccelerator) accelerators_.push_back(device(i));
        has_gpu_ |= own != kAccelerator && own != kCpu;
    }
}

bool Placement::on_cpu(const Tensor& node) const {
    auto host = [&](const Tensor& t) { return t.buffer && t.data && buffer_is_host_(t.buffer); };
    for (const Tensor* source : node.src) {
        if (source && !host(*source)) return false;
    }
    // BLAS and its like compute in the CPU's buffers, and abort on an op that they do not know. But
    // the scheduler gives them only nodes that they support.
    for (void* accelerator : accelerators_) {
        if (device_supports_(accelerator, &node)) return false;
    }
    return host(node);
}

// A GPU may compute in its own pinned host memory, but never in these buffers: the scheduler would
// have replaced the source with a copy. Tensors that llama.cpp repacks are in other buffers too.
bool Placement::cpu_only(const Tensor& tensor) const {
    const char* name = buffer_name_(tensor.buffer);
    return !std::strcmp(name, "CPU") || !std::strcmp(name, "CPU_Mapped");
}

bool Placement::is_weight(const Tensor& tensor) const {
    return is_input(tensor) && !tensor.extra && cpu_only(tensor) &&
           buffer_usage_(tensor.buffer) == kWeightsUsage;
}

bool Placement::is_adapter(const Tensor& tensor) const {
    return std::strstr(tensor.name, ".lora_") && is_input(tensor) && !tensor.extra &&
           cpu_only(tensor);
}

}  // namespace llamakv
