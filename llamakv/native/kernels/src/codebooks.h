// The IQ1 to IQ3 types store a few weights at a time, as an index into a table of their sizes, with
// their signs or, in IQ1, a shift. The tables are llama.cpp's, so they are read from the library
// that is loaded.
#pragma once

#include <cstdint>

namespace llamakv {

// A size counts in a block's scale over kDivisor.
template <int kEntryCount, int kEntryWidth, int kDivisor, int... kSizeList>
struct Codebook {
    static constexpr int kEntries = kEntryCount, kWidth = kEntryWidth;
    static constexpr int kSizes[] = {kSizeList...};
    static constexpr float kUnit = 1.0f / kDivisor;

    static inline uint8_t entries[kEntries][kWidth];  // Places in kSizes.
};

// These are -1, 0 and 1, shifted up by an eighth. Shifted down, they are the others' negatives.
using OneBitCodebook = Codebook<2048, 8, 8, -7, 1, 9>;
template <int kEntries>
using TwoBitCodebook = Codebook<kEntries, 8, 8, 8, 25, 43>;

// Fills every codebook, from what ggml makes of a block for each entry. Only the first call does.
// False if ggml has a size that we do not expect.
bool read_codebooks(void* (*lookup)(const char* name));

}  // namespace llamakv
