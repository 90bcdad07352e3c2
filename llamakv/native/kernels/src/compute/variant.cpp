// The one file that is compiled once per instruction set.
#include "attention.h"
#include "matmul.h"

namespace llamakv::ISA {

extern const Variant variant;
const Variant variant{
    kLanes,
    NarrowAttention::kMaxRows,
    kMaxTileVectors* kLanes,
    attend,
    packed_bytes,
    activation_bytes,
    multiply,
};

}  // namespace llamakv::ISA
