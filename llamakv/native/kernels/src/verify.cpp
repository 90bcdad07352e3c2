// Compares ggml_layout.h with the loaded ggml, by having ggml build a tiny graph and reading it.
#include <cstring>
#include <initializer_list>

#include "ggml_layout.h"

namespace llamakv {
namespace {

struct Difference {
    const char* what;
};

void expect(bool same, const char* what) {
    if (!same) throw Difference{what};
}

class Verifier {
  public:
    explicit Verifier(Lookup lookup) : lookup_(lookup) {}

    void run() {
        check_numbers();
        struct Init {
            size_t size;
            void* memory;
            bool no_alloc;
        };
        // The context's header is ggml's to free, whichever check fails.
        struct Guard {
            void (*free)(void*);
            void*& context;
            ~Guard() {
                if (context) free(context);
            }
        } guard{find<void, void*>("ggml_free"), context_};
        context_ = call<void*>("ggml_init", Init{sizeof arena_, arena_, true});
        expect(context_, "ggml_init");
        check_tensor();
        check_buffer();
        check_matmul();
        check_attention();
        check_delta_net();
        check_scan();
        check_small_nodes();
        check_rope();
        check_activations();
        check_custom();
        expect(read_codebooks(lookup_), "its codebooks");
    }

  private:
    template <class Result, class... Arguments>
    auto find(const char* name) const -> Result (*)(Arguments...) {
        void* function = lookup_(name);
        expect(function, name);
        return reinterpret_cast<Result (*)(Arguments...)>(function);
    }

    template <class Result, class... Arguments>
    Result call(const char* name, Arguments... arguments) const {
        return find<Result, Arguments...>(name)(arguments...);
    }

    Tensor* tensor(Type type, int64_t n0, int64_t n1 = 1, int64_t n2 = 1, int64_t n3 = 1) {
        return call<Tensor*>("ggml_new_tensor_4d", context_, type, n0, n1, n2, n3);
    }

    void check_op(Op op, const char* name) {
        // ggml_op_name does not check its range, but GLU, our highest, has ops after it.
        expect(!std::strcmp(call<const char*>("ggml_op_name", op), name), "its op numbers");
    }

    void check_type(Type type, const char* name, int64_t values, size_t bytes) {
        expect(!std::strcmp(call<const char*>("ggml_type_name", type), name) &&
                   call<size_t>("ggml_type_size", type) * values ==
                       bytes * call<int64_t>("ggml_blck_size", type),
               "its tensor types");
    }

    void check_numbers() {
        constexpr size_t kObjectHeader = 32;
        expect(call<size_t>("ggml_tensor_overhead") == sizeof(Tensor) + kObjectHeader,
               "the size of a tensor");
#define X(op, number, name) check_op(Op::op, name);
        LLAMAKV_OPS(X)
#undef X
        check_type(Type::I32, "i32", 1, 4);
        check_type(Type::I64, "i64", 1, 8);
#define X(type, number, name, weights) check_type(Type::type, name, weights, sizeof(Block##type));
        LLAMAKV_WEIGHT_TYPES(X)
#undef X
    }

    void check_tensor() {
        Tensor* whole = tensor(Type::F16, 2, 3, 5, 7);
        const int64_t ne[] = {2, 3, 5, 7};
        const size_t nb[] = {2, 4, 12, 60};
        expect(whole->type == Type::F16 && whole->op == Op::None && !whole->extra &&
                   !std::memcmp(whole->ne, ne, sizeof ne) &&
                   !std::memcmp(whole->nb, nb, sizeof nb) &&
                   call<const char*>("ggml_get_name", whole) == whole->name,
               "a tensor's fields");
        Tensor* view = call<Tensor*>("ggml_view_1d", context_, whole, int64_t{2}, size_t{8});
        expect(view->view_src == whole && view->view_offs == 8, "a view's fields");
    }

    void check_buffer() {
        alignas(64) char memory[64];
        Tensor* placed = tensor(Type::F32, 4);
        void* buffer = call<void*>("ggml_backend_cpu_buffer_from_ptr", &memory[0], sizeof memory);
        call<int>("ggml_backend_tensor_alloc", buffer, placed, &memory[0]);
        const bool same =
            placed->buffer == buffer && placed->data == memory &&
            call<bool>("ggml_backend_buffer_is_host", buffer) &&
            call<int>("ggml_backend_buffer_get_usage", buffer) != kWeightsUsage &&
            !std::strcmp(call<const char*>("ggml_backend_buffer_name", buffer), "CPU_Mapped");
        call<void>("ggml_backend_buffer_free", buffer);
        expect(same, "its CPU buffers");
    }

    void check_matmul() {
        Tensor *weights = tensor(Type::Q8_0, 32, 3), *input = tensor(Type::F32, 32, 2);
        Tensor* node = call<Tensor*>("ggml_mul_mat", context_, weights, input);
        constexpr int kPrecisionF32 = 10;
        call<bool>("ggml_prec_set_src", node, kPrecisionF32, 1);
        const auto params = params_of<MulMatParams>(node);
        expect(node->op == Op::MulMat && node->src[0] == weights && node->src[1] == input &&
                   node->ne[0] == 3 && params.hint == 0 && params.input_precision == kPrecisionF32,
               "its matrix multiplication");
        call<void>("ggml_mul_mat_set_hint", node, kHadamard);
        expect(params_of<MulMatParams>(node).hint == kHadamard, "its hints");
        const Tensor* sources[10] = {tensor(Type::F32, 4, 2, 3), tensor(Type::F32, 4, 5),
                                     tensor(Type::I32, 2, 3)};
        node = call<Tensor*>("ggml_add_id", context_, sources[0], sources[1], sources[2]);
        expect(node->op == Op::AddId && !std::memcmp(node->src, sources, sizeof sources),
               "its experts' biases");
    }

    void check_attention() {
        Tensor *q = tensor(Type::F32, 64, 3, 4), *k = tensor(Type::F16, 64, 8, 2),
               *v = tensor(Type::F16, 64, 8, 2), *mask = tensor(Type::F16, 5, 3),
               *sinks = tensor(Type::F32, 4), *lists = tensor(Type::I32, 5);
        Tensor* node = call<Tensor*>("ggml_flash_attn_ext_rows", context_, q, k, v, mask, lists,
                                     0.5f, 2.0f, 30.0f);
        call<void>("ggml_flash_attn_ext_add_sinks", node, sinks);
        const Tensor* sources[10] = {q, k, v, mask, sinks, lists};
        const auto params = params_of<AttentionParams>(node);
        expect(node->op == Op::FlashAttention && node->ne[1] == 4 && node->ne[2] == 3 &&
                   !std::memcmp(node->src, sources, sizeof sources) && params.scale == 0.5f &&
                   params.max_bias == 2.0f && params.soft_cap == 30.0f,
               "its flash attention");
    }

    void check_delta_net() {
        auto heads = [&](int64_t size) { return tensor(Type::F32, size, 2, 3); };
        const Tensor* sources[10] = {heads(4), heads(4), heads(4),
                                     heads(1), heads(1), tensor(Type::F32, 4, 4, 2)};
        Tensor* node = call<Tensor*>("ggml_gated_delta_net", context_, sources[0], sources[1],
                                     sources[2], sources[3], sources[4], sources[5], int64_t{1});
        expect(node->op == Op::DeltaNet && node->op_params[0] == 1 && node->ne[0] == 4 * 2 &&
                   node->ne[1] == 3 + 4 && !std::memcmp(node->src, sources, sizeof sources),
               "its gated delta net");
        void* graph = call<void*>("ggml_new_graph_custom", context_, size_t{8}, false);
        call<void>("ggml_build_forward_expand", graph, node);
        call<void>("ggml_set_output", node);
        expect(node->flags == (kCompute | kOutput), "a node's flags");
    }

    void check_scan() {
        const Tensor* sources[10] = {tensor(Type::F32, 4, 2, 3), tensor(Type::F32, 2, 3, 5),
                                     tensor(Type::F32, 3, 5),    tensor(Type::F32, 1, 3),
                                     tensor(Type::F32, 4, 1, 5), tensor(Type::F32, 4, 1, 5),
                                     tensor(Type::I32, 1)};
        Tensor* node = call<Tensor*>("ggml_ssm_scan", context_, sources[0], sources[1], sources[2],
                                     sources[3], sources[4], sources[5], sources[6], int64_t{1});
        expect(node->op == Op::Scan && node->op_params[0] == 1 && node->ne[0] == 2 * 3 * (5 + 4) &&
                   !std::memcmp(node->src, sources, sizeof sources),
               "its scan");
    }

    void check_small_nodes() {
        Tensor* input = tensor(Type::F32, 4);
        const auto scale =
            params_of<ScaleParams>(call<Tensor*>("ggml_scale_bias", context_, input, 2.0f, 3.0f));
        expect(params_of<float>(call<Tensor*>("ggml_rms_norm", context_, input, 0.5f)) == 0.5f &&
                   params_of<float>(call<Tensor*>("ggml_norm", context_, input, 0.5f)) == 0.5f &&
                   scale.scale == 2 && scale.bias == 3,
               "its norms");
        const auto pad = params_of<PadParams>(
            call<Tensor*>("ggml_pad_ext_circular", context_, input, 0, 0, 0, 0, 1, 2, 0, 0));
        const Tensor* cast = call<Tensor*>("ggml_cast", context_, input, Type::F16);
        expect(pad.sides[2].before == 1 && pad.sides[2].after == 2 && pad.circular &&
                   cast->op == Op::Copy && cast->src[1] == cast,
               "its copies");
        Tensor *cache = tensor(Type::F16, 4, 2), *places = tensor(Type::I64, 1);
        const Tensor* store = call<Tensor*>("ggml_set_rows", context_, cache, input, places);
        expect(store->view_src == cache && store->src[0] == input && store->src[1] == places,
               "its stores to a cache");
        // Picking the largest few is a view of a descending sort.
        const Tensor* sort = call<Tensor*>("ggml_argsort_top_k", context_, input, 2)->view_src;
        expect(sort && sort->op == Op::ArgSort && sort->type == Type::I32 &&
                   sort->op_params[0] == kDescending,
               "its sort");
    }

    void check_rope() {
        const RopeParams given{0, 32, kRopeInterleaved, 1, 5, 6, 7, 8, 9, 10, 11, {1, 2, 3, 4}, 12};
        const Tensor* sources[10] = {tensor(Type::F32, 64), tensor(Type::I32, 4),
                                     tensor(Type::F32, 16)};
        Tensor* node = call<Tensor*>("ggml_rope_multi", context_, sources[0], sources[1],
                                     sources[2], given.size, given.sections, given.mode,
                                     given.trained_context, given.base, given.scale, given.yarn,
                                     given.magnitude, given.fast_turns, given.slow_turns);
        call<Tensor*>("ggml_rope_set_offset", node, given.first);
        call<Tensor*>("ggml_rope_set_truncate", node, false);
        expect(node->op == Op::Rope && !std::memcmp(node->op_params, &given, sizeof given) &&
                   !std::memcmp(node->src, sources, sizeof sources),
               "its RoPE");
    }

    void check_activations() {
        Tensor* input = tensor(Type::F32, 4);
        auto of = [&](const char* name, auto... more) {
            return params_of<ActivationParams>(call<Tensor*>(name, context_, input, more...));
        };
        const ActivationParams halves = of("ggml_geglu_swapped"),
                               clamped = of("ggml_swiglu_oai", input, 2.0f, 3.0f);
        expect(of("ggml_silu").function == kSilu && of("ggml_tanh").function == kTanh &&
                   of("ggml_sigmoid").function == kSigmoid && of("ggml_gelu").function == kGelu &&
                   of("ggml_gelu_quick").function == kGeluQuick &&
                   of("ggml_softplus").function == kSoftplus &&
                   of("ggml_gelu_erf").function == kGeluErf && halves.function == kGeglu &&
                   of("ggml_swiglu").function == kSwiglu && halves.swapped &&
                   clamped.function == kSwigluOai && !clamped.swapped && clamped.alpha == 2 &&
                   clamped.limit == 3,
               "its activations");
    }

    void check_custom() {
        const CustomParams given{[](Tensor*, int, int, void*) {}, kAllThreads, this};
        const int64_t one = 1;
        Tensor* node = call<Tensor*>("ggml_custom_4d", context_, Type::F32, one, one, one, one,
                                     static_cast<Tensor**>(nullptr), 0, given.function,
                                     given.n_tasks, given.user);
        const auto kept = params_of<CustomParams>(node);
        expect(node->op == Op::Custom && kept.function == given.function &&
                   kept.n_tasks == given.n_tasks && kept.user == given.user,
               "its custom ops");
    }

    Lookup lookup_;
    void* context_ = nullptr;
    alignas(64) char arena_[96 * 512];
};

}  // namespace

const char* verify_layout(Lookup lookup) {
    try {
        Verifier(lookup).run();
        return nullptr;
    } catch (const Difference& difference) {
        return difference.what;
    }
}

}  // namespace llamakv
