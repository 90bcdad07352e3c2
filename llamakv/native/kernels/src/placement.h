// Which nodes the CPU computes. The hook also sees those of GPUs and accelerators.
#pragma once

#include <algorithm>
#include <vector>

#include "ggml_layout.h"

namespace llamakv {

class Placement {
  public:
    explicit Placement(Lookup lookup);

    void ignore_accelerators() { accelerators_.clear(); }

    // Whether the CPU has no other device beside it. A graph is then computed in one part.
    bool cpu_is_alone() const { return accelerators_.empty() && !has_gpu_; }
    // Whether the node and its sources are in the CPU's memory, and no accelerator would take it.
    bool on_cpu(const Tensor& node) const;
    // Whether it is in a buffer in which no GPU computes, and in the layout of its type.
    bool cpu_only(const Tensor& tensor) const;
    // Whether it is one of the model's constants.
    bool is_weight(const Tensor& tensor) const;
    // Likewise for a LoRA adapter's, whose buffer llama.cpp does not mark as weights.
    bool is_adapter(const Tensor& tensor) const;

  private:
    bool (*buffer_is_host_)(void*);
    const char* (*buffer_name_)(void*);
    int (*buffer_usage_)(void*);
    bool (*device_supports_)(void*, const Tensor*);
    std::vector<void*> accelerators_;
    bool has_gpu_ = false;
};

inline bool float_rows(const Tensor& tensor) {
    return tensor.type == Type::F32 && tensor.nb[0] == sizeof(float);
}

inline bool contiguous_floats(const Tensor& tensor) {
    size_t stride = sizeof(float);
    for (int axis = 0; axis < 4; stride *= tensor.ne[axis++]) {
        if (tensor.ne[axis] > 1 && tensor.nb[axis] != stride) return false;
    }
    return tensor.type == Type::F32;
}

inline int64_t elements(const Tensor& tensor) { return tensor.ne[0] * tensor.rows(); }

struct Bytes {
    const char *begin, *end;
};

// From its first number to its last. For a quantized type it may reach further.
inline Bytes extent(const Tensor& tensor) {
    const char* end = tensor.data + std::min(tensor.nb[0], tensor.nb[1]);
    for (int axis = 0; axis < 4; axis++) end += (tensor.ne[axis] - 1) * tensor.nb[axis];
    return {tensor.data, elements(tensor) ? end : tensor.data};
}

inline bool overlap(const Tensor& a, const Tensor& b) {
    const Bytes first = extent(a), second = extent(b);
    return std::max(first.begin, second.begin) < std::min(first.end, second.end);
}

// The tensor under a view, or the tensor itself.
inline const Tensor& owner_of(const Tensor& tensor) {
    return tensor.view_src ? *tensor.view_src : tensor;
}

// Its data is final by the time that the hook is called.
inline bool is_input(const Tensor& tensor) { return tensor.op == Op::None && !tensor.view_src; }

}  // namespace llamakv
