// The part of ggml's memory layout that we rely on. Its headers are not there when we build, so
// this is a mirror, and verify.cpp compares it with the loaded library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "weight_types.h"

#define INLINE inline __attribute__((always_inline))

namespace llamakv {

// The operations that we take over or look for: our name, ggml's number and ggml's name.
#define LLAMAKV_OPS(X)                      \
    X(None, 0, "NONE")                      \
    X(Add, 2, "ADD")                        \
    X(AddId, 3, "ADD_ID")                   \
    X(Mul, 6, "MUL")                        \
    X(Concat, 21, "CONCAT")                 \
    X(LayerNorm, 23, "NORM")                \
    X(RmsNorm, 24, "RMS_NORM")              \
    X(MulMat, 28, "MUL_MAT")                \
    X(MulMatId, 29, "MUL_MAT_ID")           \
    X(Scale, 31, "SCALE")                   \
    X(Copy, 33, "CPY")                      \
    X(Contiguous, 34, "CONT")               \
    X(Reshape, 35, "RESHAPE")               \
    X(View, 36, "VIEW")                     \
    X(Permute, 37, "PERMUTE")               \
    X(Transpose, 38, "TRANSPOSE")           \
    X(GetRows, 39, "GET_ROWS")              \
    X(SetRows, 41, "SET_ROWS")              \
    X(Rope, 45, "ROPE")                     \
    X(Pad, 61, "PAD")                       \
    X(ArgSort, 66, "ARGSORT")               \
    X(FlashAttention, 71, "FLASH_ATTN_EXT") \
    X(Convolution, 73, "SSM_CONV")          \
    X(Scan, 74, "SSM_SCAN")                 \
    X(DeltaNet, 83, "GATED_DELTA_NET")      \
    X(Unary, 89, "UNARY")                   \
    X(Custom, 93, "CUSTOM")                 \
    X(Gate, 98, "GLU")

enum class Op : int32_t {
#define X(op, number, name) op = number,
    LLAMAKV_OPS(X)
#undef X
};

constexpr bool moves_no_data(Op op) {
    return op == Op::None || (op >= Op::Reshape && op <= Op::Transpose);
}

constexpr int32_t kOutput = 2;    // GGML_TENSOR_FLAG_OUTPUT: it is read after the graph.
constexpr int32_t kCompute = 16;  // GGML_TENSOR_FLAG_COMPUTE: ggml skips a node without it.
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
    INLINE T* at(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        return reinterpret_cast<T*>(data + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]);
    }

    // Rows are counted across the three outer axes.
    INLINE int64_t rows() const { return ne[1] * ne[2] * ne[3]; }

    template <class T>
    INLINE T* row(int64_t i) const {
        if (i < ne[1]) return at<T>(i);
        const int64_t matrix = i / ne[1];
        if (matrix < ne[2]) return at<T>(i % ne[1], matrix);
        return at<T>(i % ne[1], matrix % ne[2], matrix / ne[2]);
    }
};

template <class Params>
INLINE Params params_of(const Tensor* node) {
    Params params;
    std::memcpy(&params, node->op_params, sizeof params);
    return params;
}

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

// An Op::MulMat or Op::MulMatId node's op_params.
struct MulMatParams {
    int32_t sum_precision, hint, weight_precision, input_precision;
};
constexpr int32_t kHadamard = 1;  // GGML_HINT_SRC0_IS_HADAMARD

// An Op::Scale node's op_params. A norm's are its epsilon.
struct ScaleParams {
    float scale, bias;
};

// An Op::Rope node's op_params and sources. It turns `size` numbers of each head, from `first`.
struct RopeParams {
    int32_t unused, size, mode, unrounded, trained_context;
    float base, scale, yarn, magnitude, fast_turns, slow_turns;
    int32_t sections[4], first;
};
enum RopeSource { kRopePositions = 1, kRopeDivisors };
// GGML_ROPE_TYPE_NORMAL, NEOX, MROPE and IMROPE. All but the first pair one half with the other.
constexpr int32_t kRopeNeighbours = 0, kRopeHalves = 2, kRopeSections = 8, kRopeInterleaved = 40;

// An Op::Pad node's op_params.
struct PadParams {
    struct {
        int32_t before, after;
    } sides[4];
    int32_t circular;
};

// An Op::Gate node's op_params. An Op::Unary's are only its function.
struct ActivationParams {
    int32_t function, swapped;
    float alpha, limit;
};
// Those of Op::Unary, and then of Op::Gate.
constexpr int32_t kTanh = 4, kSigmoid = 7, kGelu = 8, kGeluQuick = 9, kSilu = 10;
constexpr int32_t kSoftplus = 15, kGeluErf = 16;
constexpr int32_t kGeglu = 1, kSwiglu = 2, kSwigluOai = 3;

constexpr int32_t kDescending = 1;  // GGML_SORT_ORDER_DESC

// An Op::DeltaNet node's sources. Its first parameter is how many states it keeps.
enum DeltaSource { kDeltaQueries, kDeltaKeys, kDeltaValues, kLogDecays, kRates, kStates };

// Likewise for an Op::Scan. Mamba calls them h, x, dt, A, B and C.
enum ScanSource {
    kScanStates,
    kScanInputs,
    kScanSteps,
    kScanRates,
    kScanKeys,
    kScanQueries,
    kScanIds
};

// Finds a function of the loaded ggml by name, or returns null.
using Lookup = void* (*)(const char* name);

// Returns null if the loaded ggml agrees with this file, and otherwise what differs.
const char* verify_layout(Lookup lookup);

}  // namespace llamakv
