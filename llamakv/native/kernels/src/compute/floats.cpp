// The kernels on rows of floats.
#include "convolution.h"
#include "delta_net.h"
#include "norm.h"

namespace llamakv::ISA {

extern const FloatKernels float_kernels;
const FloatKernels float_kernels{DeltaNet::run, join_columns, copy_columns, convolve, normalize};

}  // namespace llamakv::ISA
