#include "codebooks.h"

#include <algorithm>
#include <iterator>

#include "ggml_layout.h"

namespace llamakv {
namespace {

// With all else zero, a block's first weights are its first entry. `top_byte` is where it has the
// bits of that entry's index that are past the first eight.
template <class Block>
bool read_codebook(void* function, int top_byte) {
    using Book = typename Block::Book;
    constexpr int kAtOnce = 16;
    constexpr Half kOne = 0x3c00;
    const auto dequantize = reinterpret_cast<void (*)(const void*, void*, int64_t)>(function);
    const auto sizes = std::begin(Book::kSizes), end = std::end(Book::kSizes);
    for (int first = 0; dequantize && first < Book::kEntries; first += kAtOnce) {
        Block blocks[kAtOnce] = {};
        for (int i = 0; i < kAtOnce; i++) {
            blocks[i].scale = kOne;
            auto* bytes = reinterpret_cast<uint8_t*>(blocks + i);
            bytes[sizeof(Half)] = (first + i) & 255;
            bytes[top_byte] = (first + i) >> 8;
        }
        float weights[kAtOnce][256];
        dequantize(blocks, weights, kAtOnce * 256);
        for (int i = 0; i < kAtOnce; i++) {
            for (int j = 0; j < Book::kWidth; j++) {
                const auto size = std::find(sizes, end, weights[i][j] / Book::kUnit);
                if (size == end) return false;
                Book::entries[first + i][j] = size - sizes;
            }
        }
    }
    return dequantize;
}

}  // namespace

bool read_codebooks(Lookup lookup) {
    static const bool read =
        read_codebook<BlockIQ1_S>(lookup("dequantize_row_iq1_s"), offsetof(BlockIQ1_S, high)) &&
        read_codebook<BlockIQ2_XXS>(lookup("dequantize_row_iq2_xxs"), 3) &&
        read_codebook<BlockIQ2_XS>(lookup("dequantize_row_iq2_xs"), 3) &&
        read_codebook<BlockIQ2_S>(lookup("dequantize_row_iq2_s"), offsetof(BlockIQ2_S, high)) &&
        read_codebook<BlockIQ3_XXS>(lookup("dequantize_row_iq3_xxs"), 3) &&
        read_codebook<BlockIQ3_S>(lookup("dequantize_row_iq3_s"), offsetof(BlockIQ3_S, high));
    return read;
}

}  // namespace llamakv
