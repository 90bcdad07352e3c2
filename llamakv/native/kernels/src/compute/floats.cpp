// The kernels on rows of floats.
#include "activation.h"
#include "convolution.h"
#include "convolution_fused.h"
#include "delta_net.h"
#include "hadamard.h"
#include "halves.h"
#include "norm.h"
#include "rope.h"
#include "router.h"
#include "row_scale.h"
#include "scan.h"
#include "sort.h"
#include "sum.h"

namespace llamakv::ISA {

extern const FloatKernels float_kernels;
const FloatKernels float_kernels{
    delta_net,        scan,           gather_columns,  join_columns,  copy_columns,
    convolve,         convolve_fused, normalize,       rope,          activate,
    activate_stretch, scale_rows,     shift_and_scale, score_experts, sort_rows,
    add_up,           halve,          store_rows,      rotate_rows};

}  // namespace llamakv::ISA
