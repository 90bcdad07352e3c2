// The nodes that compute anything, in the order in which the hook has been shown them.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "ggml_layout.h"

namespace llamakv {

class History {
  public:
    void add(Tensor& node) { nodes_[seen_++ % kKept] = &node; }
    // They have been computed.
    void clear() { seen_ = 0; }
    // The last node is at 0. An abandoned graph may have left some that are freed by now, so go
    // back only as far as a node that is known to be in this one.
    Tensor* behind(size_t distance) const { return nodes_[(seen_ - 1 - distance) % kKept]; }
    // Null if there is none.
    Tensor* last() const { return seen_ ? behind(0) : nullptr; }

    // Nothing if the node is not among the last `reach`.
    std::optional<size_t> distance_to(const Tensor& node, size_t reach = kKept) const {
        for (size_t distance = 0; distance < std::min(seen_, reach); distance++) {
            if (behind(distance) == &node) return distance;
        }
        return std::nullopt;
    }

  private:
    static constexpr size_t kKept = 1 << 15;

    const std::unique_ptr<Tensor*[]> nodes_{new Tensor*[kKept]};
    size_t seen_ = 0;
};

}  // namespace llamakv
