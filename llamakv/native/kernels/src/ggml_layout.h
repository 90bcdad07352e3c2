// The part of ggml's memory layout that we rely on. Its headers are not there when we build, so
// this is a mirror, and verify.cpp compares it with the loaded library.
#pragma once

#include <cstddef>
#include <cstdint>

namespace llamakv {

enum class Type : int32_t { F32 = 0, F16 = 1, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14, I32 = 26 };
enum class Op : int32_t { None = 0, MulMat = 28, FlashAttention = 71, Custom = 93 };

constexpr int kWeightsUsage = 1;  // GGML_BACKEND_BUFFER_USAGE_WEIGHTS

struct Tensor {
    Type type;
    void* buffer;
    int64_t ne[4];  // Elements along each axis, innermost first.
    size_t nb[4];   // Strides in bytes.
    Op op;
    int32_t op_params[16];
    int32_t flags;
    Tensor* src[10];
    Tensor* view_src;
    size_t view_offs;
    char* data;
    char name[64];
    void* extra;  // Set when llama.cpp has repacked the tensor.
    char padding[8];

    template <class T>
    T* at(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        return reinterpret_cast<T*>(data + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]);
    }
};

// The start of an Op::Custom node's op_params. ggml calls `function` once on each of its threads.
struct CustomParams {
    void (*function)(Tensor* node, int thread, int threads, void* user);
    int n_tasks;
    void* user;
};
constexpr int kAllThreads = -1;  // GGML_N_TASKS_MAX

// An Op::FlashAttention node's op_params and sources.
struct AttentionParams {
    float scale, max_bias, soft_cap;
};
enum AttentionSource { kQueries, kKeys, kValues, kMask, kSinks, kCellLists };

// An Op::MulMat node's op_params.
struct MulMatParams {
    int32_t sum_precision, hint, weight_precision, input_precision;
};

// Blocks of quantized values as GGUF files hold them. compute/ decodes them.
using Half = uint16_t;

struct BlockQ8_0 {
    Half scale;
    int8_t values[32];
};
struct BlockQ4_K {
    Half scale, min_scale;
    uint8_t groups[12], low[128];
};
struct BlockQ5_K {
    Half scale, min_scale;
    uint8_t groups[12], high[32], low[128];
};
struct BlockQ6_K {
    uint8_t low[128], high[64];
    int8_t groups[16];
    Half scale;
};

// Finds a function of the loaded ggml by name, or returns null.
using Lookup = void* (*)(const char* name);

// Returns null if the loaded ggml agrees with this file, and otherwise what differs.
const char* verify_layout(Lookup lookup);

}  // namespace llamakv
