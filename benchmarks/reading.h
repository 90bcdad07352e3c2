// A loop that only reads memory.
#pragma once

#include "simd/vector.h"

namespace llamakv::ISA {

// Makes the compiler compute a vector, and forget what it knows about it.
INLINE void opaque(Ints& x) {
#if defined(__x86_64__)
    asm volatile("" : "+v"(x));
#else
    asm volatile("" : "+w"(x));
#endif
}

// Reads `streams` stretches of `length` bytes side by side, and prefetches `lead` bytes ahead.
template <Fetch kFetch>
void read_streams(const char* start, size_t length, int streams, int lead) {
    for (size_t at = 0; at < length; at += 64) {
        for (int stream = 0; stream < streams; stream++) {
            prefetch<kFetch>(start + stream * length + at + lead);
            for (size_t part = 0; part < 64; part += sizeof(Ints)) {
                Ints read = load<Ints>(start + stream * length + at + part);
                opaque(read);
            }
        }
    }
}

// CPUs differ in which of these reads fastest.
constexpr void (*kWaysToRead[])(const char*, size_t, int, int) = {
    read_streams<Fetch::kIntoL2>, read_streams<Fetch::kIntoL1>, read_streams<Fetch::kNonTemporal>,
    read_streams<Fetch::kStaggered>, read_streams<Fetch::kStaggeredByEight>};

}  // namespace llamakv::ISA
