// Packs weights into panels, and multiplies those on vectors.
#include <utility>

#include "panels.h"

namespace llamakv::ISA {
namespace {

template <class Panel>
struct Packer {
    static void pack(const char* first_row, size_t stride, int rows, int64_t blocks, char* to) {
        Panel* panel = reinterpret_cast<Panel*>(to);
        if (rows < kPanelRows) std::memset(to, 0, blocks * sizeof(Panel));
        for (int64_t b = 0; b < blocks; b++) {
            for (int row = 0; row < rows; row++) {
                const char* source = first_row + row * stride + b * sizeof(typename Panel::Source);
                // The CPU does not follow so many streams. This fetches the next panel, in order.
                const size_t ahead = (b * rows + row) * sizeof(typename Panel::Source);
                for (size_t at = 0; at < sizeof(typename Panel::Source); at += 64) {
                    prefetch(first_row + rows * stride + ahead + at);
                }
                panel[b].set_row(row, *reinterpret_cast<const typename Panel::Source*>(source));
            }
        }
    }

    static constexpr Packing kValue{kPanelRows, Panel::Input::kValues, sizeof(Panel), pack};
};

// Multiplies one panel by one batch, and writes a panel's height of results for each token.
using Pass = void (*)(const char* panel, const char* inputs, int64_t blocks, float* const* results,
                      Lookahead ahead);

template <class Panel, int kTokens>
void pass(const char* panel, const char* inputs, int64_t blocks, float* const* results,
          Lookahead ahead) {
    const auto* block = reinterpret_cast<const Panel*>(panel);
    const auto* input = reinterpret_cast<const typename Panel::Input*>(inputs);
    Floats sums[kTokens][2] = {};
    for (const Panel* end = block + blocks; block < end; block++, input += kTokens) {
        block->template multiply<kTokens>(input, sums, ahead);
    }
    UNROLL
    for (int t = 0; t < kTokens; t++) {
        store(results[t], sums[t][0]);
        store(results[t] + kLanes, sums[t][1]);
    }
}

constexpr int64_t kStreamLead = 1536;  // Bytes by which a lone pass prefetches ahead.

// Whichever pass first meets a cache line of weights should find it fetched.
Lookahead lookahead(const char* panel, int64_t bytes, bool last, int64_t batch, int64_t batches) {
    if (batches == 1) return {panel + kStreamLead, 64};
    if (last) return {panel + kStreamLead, batch == 0 ? 64 : 0};
    // Each batch's pass over this panel fetches its share of the next one.
    return {panel + bytes + bytes * batch / batches, divide_up(64, batches)};
}

void multiply(const Product& product, size_t block_bytes, const Pass* passes) {
    const Inputs& inputs = product.inputs;
    const int64_t bytes = inputs.blocks * block_bytes;
    const char* panel = product.panels;
    for (int64_t row = product.rows.begin; row < product.rows.end; row += kPanelRows) {
        const int64_t rows = smaller<int64_t>(kPanelRows, product.rows.end - row);
        for (int64_t b = 0; b < product.batches.size(); b++) {
            const Range tokens = inputs.batch(product.batches.begin + b);
            float short_panel[kBatchTokens][kPanelRows], *results[kBatchTokens];
            for (int t = 0; t < tokens.size(); t++) {
                results[t] =
                    rows < kPanelRows ? short_panel[t] : product.result(tokens.begin + t) + row;
                // Each token's results lie far from the last's, where the CPU will not look.
                for (int at = 0; at <= kPanelRows; at += 16) {
                    __builtin_prefetch(results[t] + smaller(at, kPanelRows - 1), 1);
                }
            }
            const bool alone = product.rows.size() <= kPanelRows;
            passes[tokens.size() - 1](panel, inputs.data + tokens.begin * inputs.token_bytes(),
                                      inputs.blocks, results,
                                      lookahead(panel, bytes, alone, b, product.batches.size()));
            for (int t = 0; rows < kPanelRows && t < tokens.size(); t++) {
                std::memcpy(product.result(tokens.begin + t) + row, results[t], 4 * rows);
            }
        }
        panel += bytes;
    }
}

template <class Panel>
struct OnVectors {
    template <int... kIndices>
    static void with_passes(const Product& product, std::integer_sequence<int, kIndices...>) {
        static constexpr Pass kPasses[] = {pass<Panel, kIndices + 1>...};
        multiply(product, sizeof(Panel), kPasses);
    }

    static void run(const Product& product, char*) {
        with_passes(product, std::make_integer_sequence<int, kBatchTokens>{});
    }

    static constexpr Multiplier kValue{
        &kFormOf<typename Panel::Input, kBatchTokens, false>, 1, 1, INT32_MAX, 0, run};
};

}  // namespace

extern const MatmulKernels matmul_kernels;
const MatmulKernels matmul_kernels{for_type<Packer>, for_type<OnVectors>, nullptr};

}  // namespace llamakv::ISA
