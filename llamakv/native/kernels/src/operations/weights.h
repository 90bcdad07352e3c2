// A model's matrices in the packed layout: as a lasting copy, or a few panels at a time. An expert
// with no copy and few tokens is multiplied from the file's own rows instead.
#pragma once

#include <map>
#include <tuple>

#include "../jobs.h"
#include "../memory.h"
#include "../placement.h"

namespace llamakv {

// One tensor of weights: a matrix, or one for each expert or head.
class Weights {
  public:
    Weights(const Tensor& tensor, const MatmulKernels& kernels, bool experts);

    int64_t panels() const { return panels_; }
    Range rows_of(Range panels) const;
    bool has_copy() const { return copy_; }

    // The fewest tokens that are multiplied by packed panels, and not by the file's own rows.
    int64_t fewest_packed_tokens() const {
        return !copy_ && from_file_ ? from_file_->max_tokens + 1 : 1;
    }

    const Multiplier& multiplier(int64_t tokens) const;
    // Of two wide ones, never the widest. That suits an expert, which takes its tokens in parts.
    const Multiplier& multiplier_for_few(int64_t tokens) const;
    Inputs inputs(const Multiplier& multiplier, int64_t tokens, char* data = nullptr) const;
    // Writes one token's blocks, `stride` bytes apart.
    void convert(const InputForm& form, const float* row, char* to, size_t stride) const;
    // A product of fewer is not worth handing to a thread.
    int64_t least_panels(const Multiplier& multiplier, int64_t tokens) const;
    // Whether a product of so many tokens takes little longer than reading the copy.
    bool is_quick(int64_t tokens) const { return filled_ && tokens <= kQuickTokens; }
    // Where these panels of the first matrix are in the copy, if there is one.
    Bytes copied(Range panels) const;
    // What `multiply` needs for each thread.
    size_t workspace_bytes() const;

    // The first node that uses a copy fills it, on all its threads.
    void fill_copy(const Worker& worker);
    // Completes `product` with some panels of one matrix, and computes it.
    void multiply(const Multiplier& multiplier, Product product, int64_t matrix, Range panels,
                  char* workspace) const;
    // From the copy. A row that does not exist is zeros.
    void read_row(int64_t row, float* to) const;

  private:
    friend class WeightStore;

    static constexpr int64_t kQuickTokens = 16;

    void pack(int64_t matrix, int64_t panel, char* to) const;

    const Tensor& tensor_;
    const Packing& packing_;
    // The size of the block that zeros fill up, or 0. Only a row of floats can end inside one.
    const int64_t padded_block_;
    const int64_t columns_;  // With that padding.
    const Multiplier &narrow_, &widest_, &wide_;
    const Multiplier* const from_file_;  // Only for experts: llama.cpp is about as fast on others.
    const int64_t panels_;
    const size_t panel_bytes_;
    char* copy_ = nullptr;
    bool filled_ = false;
};

class WeightStore {
  public:
    // Experts have a budget of their own. Adapters have none, since the memory plan leaves them
    // out.
    enum class Role { kMatrix, kExperts, kAdapter };

    explicit WeightStore(const MatmulKernels& kernels) : kernels_(kernels) {}

    void allow_copies(size_t bytes, size_t expert_bytes, bool expanded);
    // For a product in which each matrix meets about this many tokens. Null if we should leave it.
    Weights* find(const Tensor& tensor, int64_t tokens, Role role);
    // Null unless a product has left a copy of it.
    const Weights* copy_of(const Tensor& tensor) const;
    size_t copied_bytes() const { return copied_; }
    // Whether the copies are so large that these threads' caches keep none from step to step.
    bool outgrow_caches(int threads) const { return copied_ > threads * kCachedBytesEach; }

  private:
    // Two threads' L3 cache of 32 MiB still speeds up a model of 110 MB, and not one of 145 MB.
    static constexpr size_t kCachedBytesEach = 64 << 20;

    const MatmulKernels& kernels_;
    // An adapter's tensor may be freed, and another made in its place.
    using Key = std::tuple<const Tensor*, const char*, Type, int64_t, int64_t, int64_t>;
    static Key key_of(const Tensor& tensor);

    std::map<Key, Weights> weights_;
    Arena arena_;
    size_t budget_ = 0, expert_budget_ = 0, copied_ = 0;
    bool expands_ = false;
};

// Calls function(token, first block, stride) for those of the tokens that are in `wanted`.
template <class Function>
void for_each_token(const Inputs& inputs, Range wanted, Function function) {
    const size_t block = inputs.form->block_bytes;
    for (int64_t index = 0; index < inputs.batches(); index++) {
        const Range batch = inputs.batch(index);
        char* start = inputs.data + batch.begin * inputs.token_bytes();
        for (int64_t token = batch.begin; token < batch.end && token < wanted.end; token++) {
            if (token < wanted.begin) continue;
            function(token, start + (token - batch.begin) * block, batch.size() * block);
        }
    }
}

// Whether a multiplication asks for nothing special, such as inputs that keep all their bits.
bool is_plain_product(const Tensor& node);

}  // namespace llamakv
