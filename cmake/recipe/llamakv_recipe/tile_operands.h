// GCC 12's AMX intrinsics hide what they read from the optimizer: _tile_loadconfig declares 8 of
// its 64 bytes, and _tile_loadd none. The stores that fill llama.cpp's tile configuration are then
// dropped, and its first tile instruction raises SIGILL. These wrappers keep all earlier stores.
#pragma once

#if defined(__AMX_TILE__)
#include <immintrin.h>

#define LLAMAKV_PUBLISH(address) __asm__ volatile("" ::"r"(address) : "memory")

#define _tile_loadconfig(config) \
    do {                         \
        LLAMAKV_PUBLISH(config); \
        _tile_loadconfig(config); \
    } while (0)

#undef _tile_loadd
#define _tile_loadd(tile, base, stride)           \
    do {                                          \
        LLAMAKV_PUBLISH(base);                    \
        _tile_loadd_internal(tile, base, stride); \
    } while (0)
#endif
