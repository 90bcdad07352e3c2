#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace llamakv {
namespace {

constexpr size_t kHugePage = 2 << 20, kSlab = 64 << 20;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

Pages::Pages(size_t size) : size_(round_up(size, kHugePage)) {
    void* data = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    madvise(data, size_, MADV_HUGEPAGE);
#endif
    data_ = static_cast<char*>(data);
}

Pages::~Pages() { munmap(data_, size_); }

void Scratch::reserve(size_t size) {
    // Pages cost nothing until touched, so leave room to grow.
    if (size > (pages_ ? pages_->size() : 0)) pages_ = std::make_unique<Pages>(2 * size);
}

char* Arena::allocate(size_t size) {
    size = whole_lines(size);
    if (slabs_.empty() || used_ + size > slabs_.back()->size()) {
        slabs_.push_back(std::make_unique<Pages>(std::max(size, kSlab)));
        used_ = 0;
    }
    used_ += size;
    return slabs_.back()->data() + used_ - size;
}

}  // namespace llamakv
