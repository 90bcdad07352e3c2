// Fetches what the hook will read for the next few nodes, if this graph is like the last one.
// A step's weights have pushed all of that out of the caches.
#pragma once

#include <array>
#include <memory>

#include "takeovers.h"

namespace llamakv {

class Foresight {
  public:
    void restart() { next_ = 0; }

    void on_node(const Tensor& node, const Task* task) {
        // These may have been freed, which does no harm to a prefetch.
        for (const void* address : reads_[(next_ + kAhead) % kKept]) {
            for (uintptr_t at = 0; address && at < kBytes; at += 64)
                __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(address) + at));
        }
        reads_[next_++ % kKept] = {&node, task, node.src[0], node.src[1]};
    }

  private:
    static constexpr size_t kKept = 1 << 13, kAhead = 8, kBytes = 320;

    const std::unique_ptr<std::array<const void*, 4>[]> reads_{
        new std::array<const void*, 4>[kKept] {}};
    size_t next_ = 0;
};

}  // namespace llamakv
