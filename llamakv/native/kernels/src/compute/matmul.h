// Multiplies packed weights by any number of tokens.
#pragma once

#include "../jobs.h"
#include "panel_k.h"
#include "panel_q8.h"

namespace llamakv::ISA {

template <class Panel>
class Matmul {
    using Input = typename Panel::Input;

  public:
    static size_t packed_bytes(const Tensor& weights) {
        return panels_in(weights) * blocks_in(weights) * sizeof(Panel);
    }

    static size_t activation_bytes(const Tensor& weights, int64_t tokens) {
        return tokens * blocks_in(weights) * sizeof(Input);
    }

    Matmul(const MatmulJob& job, const Worker& worker)
        : job_(job),
          worker_(worker),
          weights_(*job.node->src[0]),
          input_(*job.node->src[1]),
          packed_(reinterpret_cast<Panel*>(job.weights->data)),
          panels_(panels_in(weights_)),
          blocks_(blocks_in(weights_)),
          tokens_(input_.ne[1] * input_.ne[2] * input_.ne[3]),
          tiles_((tokens_ + Panel::kMaxTokens - 1) / Panel::kMaxTokens) {}

    void run() const {
        if (!job_.weights->filled) pack();
        if (tokens_ <= kPrivateTokens && tokens_ * blocks_ <= kPrivateBlocks) {
            // Quantizing so little costs less than waiting for another core to do it.
            Input inputs[kPrivateBlocks];
            quantize_inputs(inputs, {0, tokens_});
            return multiply_own_share(inputs);
        }
        Input* inputs = reinterpret_cast<Input*>(job_.activations);
        // Whether the last matmul went this way too depends only on the input, which is the same.
        if (!job_.activations_ready) quantize_inputs(inputs, worker_.share(tokens_));
        const bool by_ticket = tokens_ >= kTicketTokens;
        if (by_ticket || !job_.activations_ready) worker_.meet();
        by_ticket ? multiply_by_ticket(inputs) : multiply_own_share(inputs);
    }

  private:
    static constexpr int64_t kPrivateTokens = 2, kPrivateBlocks = 32768 / sizeof(Input);
    static constexpr int64_t kTicketTokens = 96, kTicketsEach = 12;
    static constexpr int64_t kStreamLead = 1536;  // Bytes by which a lone pass prefetches ahead.

    static int64_t panels_in(const Tensor& weights) {
        return (weights.ne[1] + kPanelRows - 1) / kPanelRows;
    }
    static int64_t blocks_in(const Tensor& weights) { return weights.ne[0] / Input::kValues; }

    // Tokens are multiplied a tile at a time, as many as fit the registers.
    Range tile_tokens(int64_t tile) const {
        return {tokens_ * tile / tiles_, tokens_ * (tile + 1) / tiles_};
    }

    template <class T>
    static T* token_row(const Tensor& tensor, int64_t token) {
        if (token < tensor.ne[1]) return tensor.at<T>(token);
        const int64_t matrix = token / tensor.ne[1];
        return tensor.at<T>(token % tensor.ne[1], matrix % tensor.ne[2], matrix / tensor.ne[2]);
    }

    void pack() const {
        const Range mine = worker_.share(panels_);
        for (int64_t row = mine.begin * kPanelRows;
             row < smaller(mine.end * kPanelRows, weights_.ne[1]); row++) {
            const auto* source = weights_.at<const typename Panel::Source>(row);
            Panel* panel = packed_ + row / kPanelRows * blocks_;
            for (int64_t b = 0; b < blocks_; b++) panel[b].set_row(row % kPanelRows, source[b]);
        }
        worker_.meet();
        if (worker_.index == 0) job_.weights->filled = true;
    }

    // Within a tile the tokens' blocks are interleaved, so that it is read as one stream.
    void quantize_inputs(Input* inputs, Range mine) const {
        for (int64_t tile = 0; tile < tiles_; tile++) {
            const Range tokens = tile_tokens(tile);
            for (int64_t token = tokens.begin; token < tokens.end; token++) {
                if (token < mine.begin || token >= mine.end) continue;
                const float* row = token_row<const float>(input_, token);
                Input* to = inputs + tokens.begin * blocks_ + (token - tokens.begin);
                for (int64_t b = 0; b < blocks_; b++) {
                    to[b * (tokens.end - tokens.begin)].fill(row + b * Input::kValues);
                }
            }
        }
    }

    // With few tokens memory sets the pace, and one unbroken stream is the easiest to prefetch.
    void multiply_own_share(const Input* inputs) const {
        const int64_t bytes = blocks_ * sizeof(Panel);
        const Range mine = worker_.share(panels_);
        for (int64_t panel = mine.begin; panel < mine.end; panel++) {
            for (int64_t tile = 0; tile < tiles_; tile++) {
                // Each tile's pass over this panel fetches its share of the next one.
                const int64_t lead = tiles_ == 1 ? kStreamLead : bytes + bytes * tile / tiles_;
                multiply(inputs, panel, tile, lead, (64 + tiles_ - 1) / tiles_);
            }
        }
    }

    // With many, arithmetic does, and the faster cores should take more of it.
    void multiply_by_ticket(const Input* inputs) const {
        const int64_t parts =
            smaller(tiles_, (kTicketsEach * worker_.count + panels_ - 1) / panels_);
        for (int64_t ticket; (ticket = worker_.ticket()) < panels_ * parts;) {
            const int64_t first = tiles_ * (ticket % parts) / parts;
            const int64_t end = tiles_ * (ticket % parts + 1) / parts;
            for (int64_t tile = first; tile < end; tile++) {
                // Only the first pass finds the panel outside the cache.
                multiply(inputs, ticket / parts, tile, kStreamLead, tile == first ? 64 : 0);
            }
        }
    }

    INLINE void multiply(const Input* inputs, int64_t panel, int64_t tile, int64_t lead,
                         int64_t step) const {
        const Lookahead ahead{reinterpret_cast<const char*>(packed_ + panel * blocks_) + lead,
                              step};
        const Range tokens = tile_tokens(tile);
        with_count<Panel::kMaxTokens>(tokens.end - tokens.begin, [&](auto count) {
            multiply_tile<count.value>(panel, inputs + tokens.begin * blocks_, tokens.begin, ahead);
        });
    }

    template <int kTokens>
    __attribute__((noinline)) void multiply_tile(int64_t panel, const Input* inputs,
                                                 int64_t first_token, Lookahead ahead) const {
        const Panel* block = packed_ + panel * blocks_;
        const int64_t first_row = panel * kPanelRows, rows = weights_.ne[1] - first_row;
        float* results[kTokens];
        for (int t = 0; t < kTokens; t++) {
            results[t] = token_row<float>(*job_.node, first_token + t) + first_row;
            // Each token's results lie far from the last's, where the CPU will not look by itself.
            for (int row = 0; row <= kPanelRows; row += 16)
                __builtin_prefetch(results[t] + smaller(row, kPanelRows - 1), 1);
        }
        Floats sums[kTokens][2] = {};
        for (const Panel* end = block + blocks_; block < end; block++, inputs += kTokens) {
            block->template multiply<kTokens>(inputs, sums, ahead);
        }
        UNROLL
        for (int t = 0; t < kTokens; t++) {
            if (rows >= kPanelRows) {
                store(results[t], sums[t][0]);
                store(results[t] + kLanes, sums[t][1]);
            } else {
                const Floats last[2] = {sums[t][0], sums[t][1]};
                std::memcpy(results[t], last, rows * sizeof(float));
            }
        }
    }

    const MatmulJob& job_;
    const Worker& worker_;
    const Tensor &weights_, &input_;
    Panel* const packed_;
    const int64_t panels_, blocks_, tokens_, tiles_;
};

template <class T>
struct Tag {
    using Type = T;
};

// Calls `function` with a tag that names the Matmul for these weights.
template <class Function>
auto with_matmul(const Tensor& weights, Function function) {
    switch (weights.type) {
        case Type::Q4_K:
            return function(Tag<Matmul<PanelK<BlockQ4_K, 4>>>{});
        case Type::Q5_K:
            return function(Tag<Matmul<PanelK<BlockQ5_K, 5>>>{});
        case Type::Q6_K:
            return function(Tag<Matmul<PanelK<BlockQ6_K, 6>>>{});
        default:
            return function(Tag<Matmul<PanelQ8>>{});
    }
}

inline size_t packed_bytes(const Tensor& weights) {
    return with_matmul(weights,
                       [&](auto tag) { return decltype(tag)::Type::packed_bytes(weights); });
}

inline size_t activation_bytes(const Tensor& weights, int64_t tokens) {
    return with_matmul(
        weights, [&](auto tag) { return decltype(tag)::Type::activation_bytes(weights, tokens); });
}

inline void multiply(const MatmulJob& job, const Worker& worker) {
    with_matmul(*job.node->src[0],
                [&](auto tag) { typename decltype(tag)::Type(job, worker).run(); });
}

}  // namespace llamakv::ISA
