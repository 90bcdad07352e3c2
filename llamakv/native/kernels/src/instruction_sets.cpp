#include "instruction_sets.h"

#include <algorithm>
#include <string_view>

#include "cpu.h"

// The tables that compute/ defines, once for each instruction set that it is compiled for.
#define DECLARE(isa)                                 \
    namespace isa {                                  \
    extern const MatmulKernels matmul_kernels;       \
    extern const AttentionKernels attention_kernels; \
    extern const FloatKernels float_kernels;         \
    extern const TileKernels tile_kernels;           \
    }
#define FROM(isa, table) \
    { #isa, isa::table }

namespace llamakv {

DECLARE(amx)
DECLARE(avx512)
DECLARE(avx512bw)
DECLARE(avxvnni)
DECLARE(avx2)
DECLARE(neon)

InstructionSet InstructionSet::with_tiles(const char* name, const TileKernels& tiles) const {
    InstructionSet set = *this;
    set.works = tiles.work;
    set.matmul.isa = set.attention.isa = name;
    set.matmul.kernels.wide = tiles.multiplier;
    AttentionKernels& wide = set.attention.kernels;
    wide.on_tiles = tiles.attend;
    wide.workspace_bytes = std::max(wide.workspace_bytes, tiles.attention_workspace_bytes);
    return set;
}

std::optional<InstructionSet> find_instruction_set(const char* wanted) {
    const std::string_view name = wanted;
#if defined(LLAMAKV_HAS_amx)
    if (name == "amx" && cpu::has_avx512() && cpu::enable_amx()) {
        return find_instruction_set("avx512")->with_tiles("amx", amx::tile_kernels);
    }
#endif
#if defined(LLAMAKV_HAS_avx512)
    if (name == "avx512" && cpu::has_avx512()) {
        return {{FROM(avx512, matmul_kernels), FROM(avx512, attention_kernels),
                 FROM(avx512bw, float_kernels)}};
    }
#endif
#if defined(LLAMAKV_HAS_avx512bw)
    if (name == "avx512bw" && cpu::has_avx512bw()) {
        return {{FROM(avx512bw, matmul_kernels), FROM(avx512bw, attention_kernels),
                 FROM(avx512bw, float_kernels)}};
    }
#endif
#if defined(LLAMAKV_HAS_avxvnni)
    if (name == "avxvnni" && cpu::has_avx_vnni()) {
        return {{FROM(avxvnni, matmul_kernels), FROM(avxvnni, attention_kernels),
                 FROM(avx2, float_kernels)}};
    }
#endif
#if defined(LLAMAKV_HAS_avx2)
    if (name == "avx2" && cpu::has_avx2()) {
        return {
            {FROM(avx2, matmul_kernels), FROM(avx2, attention_kernels), FROM(avx2, float_kernels)}};
    }
#endif
#if defined(LLAMAKV_HAS_neon)
    if (name == "neon" && cpu::has_dot_product()) {
        return {
            {FROM(neon, matmul_kernels), FROM(neon, attention_kernels), FROM(neon, float_kernels)}};
    }
#endif
    return std::nullopt;
}

}  // namespace llamakv
