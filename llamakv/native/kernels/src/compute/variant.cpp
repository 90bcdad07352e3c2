// The one file that is compiled once per instruction set.
#include "attention.h"
#include "matmul.h"

namespace llamakv::ISA {

extern const Variant variant;
const Variant variant{
    kLanes,
    NarrowAttention::kMaxRows,
    WideAttention::kMaxVectors* kLanes,
    sizeof(WideAttention),
    attend,
    packed_bytes,
    activation_bytes,
    multiply,
};

}  // namespace llamakv::ISA
