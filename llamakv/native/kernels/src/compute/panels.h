// Which panel holds each type of weights.
#pragma once

#include "panel_32.h"
#include "panel_k.h"
#include "panel_shorts.h"

namespace llamakv::ISA {

template <class Block>
using PanelOfFloats = std::conditional_t<kShortsPay && !std::is_same_v<Block, BlockF32>,
                                         PanelShorts<Block>, PanelFloat<Block>>;

template <class Block, int kWeights>
using PanelOf =
    std::conditional_t<sizeof(Block) >= 2 * kWeights, PanelOfFloats<Block>,
                       std::conditional_t<kWeights == 32, Panel32<Block>, PanelK<Block>>>;

// For the types that a table leaves out.
struct Absent {};

template <class Entry>
constexpr auto address_of_value() {
    if constexpr (std::is_same_v<Entry, Absent>) {
        return nullptr;
    } else {
        return &Entry::kValue;
    }
}

// The address of For<Panel>::kValue for this type's panel, or null.
template <template <class> class For, class Value = Multiplier>
const Value* for_type(Type type) {
    switch (type) {
#define X(type, number, name, weights) \
    case Type::type:                   \
        return address_of_value<For<PanelOf<Block##type, weights>>>();
        LLAMAKV_WEIGHT_TYPES(X)
#undef X
        default:
            return nullptr;
    }
}

}  // namespace llamakv::ISA
