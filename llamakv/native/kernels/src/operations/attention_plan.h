// Turns an attention mask into pieces of work, once for all the layers that share the mask.
//
// Cells that the same tokens see are grouped, wherever they lie in the cache. So a prefix that
// forks share is read once, unrelated sequences in one batch never meet, and only the few cells
// along a causal or sliding-window edge need a mask at all.
#pragma once

#include <array>
#include <vector>

#include "../jobs.h"

namespace llamakv {

class AttentionPlan {
  public:
    // With `only`, the other tokens see no cell.
    AttentionPlan(const Tensor& node, const AttentionKernels& kernels,
                  const Tokens* only = nullptr);

    // False if the mask does more than hide cells.
    bool usable() const { return usable_; }
    // Whether `node` has the mask and head counts that this plan was made for.
    bool fits(const Tensor& node) const;
    size_t scratch_bytes(const Tensor& node) const;
    AttentionJob job(const Tensor& node, AttentionParams params, char* scratch) const;

    const Tensor* const first_node;
    const Tensor* const mask;  // May be null.

  private:
    // Cells with the tokens that see them. `viewers` is empty when all of them see every cell.
    struct Segment {
        std::vector<int32_t> tokens, cells;
        std::vector<uint64_t> viewers;
        int stream;
        int open_cells;  // So many of the first are seen by all.
    };

    // The outer axes of the queries and the keys.
    using Shape = std::array<int64_t, 6>;
    static Shape shape_of(const Tensor& node);

    bool add_masked(const Tensor& node, const Tokens& tokens, int stream);
    void add_unmasked(const Tokens& tokens, int stream, int cells);
    bool read_mask(const Tensor& node, const Tokens& tokens, std::vector<uint64_t>& viewers,
                   std::vector<int32_t>& seen) const;
    void add_segments(const Tokens& tokens, int stream, const std::vector<uint64_t>& viewers,
                      const std::vector<int32_t>& seen);
    void cut_into_pieces(const AttentionKernels& kernels);
    void give_slots(int64_t tokens);

    const Tensor* const cell_lists_;
    const Shape shape_;
    const int heads_, kv_heads_;
    const size_t workspace_bytes_;
    bool usable_ = false;
    int slot_count_ = 0;
    std::vector<Segment> segments_;
    std::vector<Piece> pieces_;
    std::vector<int32_t> narrow_, slots_, slots_from_;
    std::vector<RowTile> wide_;
};

}  // namespace llamakv
