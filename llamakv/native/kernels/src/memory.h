// Memory for scratch and packed weights. Running out throws std::bad_alloc, which the hook catches.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace llamakv {

constexpr size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

// Zeroed pages straight from the system, huge ones where it has them: streaming weights through
// small pages costs a TLB miss every 4 KiB.
class Pages {
  public:
    explicit Pages(size_t size);
    ~Pages();
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;

    char* data() const { return data_; }
    size_t size() const { return size_; }

  private:
    char* data_;
    size_t size_;
};

// Memory that one node at a time uses. Growing it loses its contents.
class Scratch {
  public:
    void reserve(size_t size);
    char* data() const { return pages_ ? pages_->data() : nullptr; }

  private:
    std::unique_ptr<Pages> pages_;
};

// Hands out memory back to back and frees it all at once. Weights are packed in the order of their
// use, so reading ahead past the end of one matrix fetches the start of the next.
class Arena {
  public:
    char* allocate(size_t size);

  private:
    std::vector<std::unique_ptr<Pages>> slabs_;
    size_t used_ = 0;  // Of the last slab.
};

}  // namespace llamakv
