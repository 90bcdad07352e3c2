// The cosines and sines of a step's positions, for the RoPE nodes that have the same settings.
#pragma once

#include <vector>

#include "../jobs.h"

namespace llamakv {

class RopeTable {
  public:
    // Makes it the table of this node, and leaves it unfilled. It may throw bad_alloc.
    void reset(const Tensor& node);
    bool suits(const Tensor& node) const;
    RopeJob job(const Tensor& node) const;
    // The first node that runs fills it, on all its threads.
    void fill(const Worker& worker);

  private:
    struct Pair {
        double frequency;  // Radians for each position.
        int axis;          // Which of a token's positions, where it has several.
    };

    // Kept by value, since an abandoned graph's tensors may be freed.
    struct Settings {
        RopeParams params;
        const int32_t* positions;
        const float* divisors;
        int64_t tokens;
    };

    struct alignas(64) Line {
        float floats[16];
    };

    static Settings settings_of(const Tensor& node);

    Settings settings_{};
    std::vector<Pair> pairs_;
    std::vector<Line> lines_;
    float magnitude_ = 1;
    bool filled_ = false;
};

}  // namespace llamakv
