// The kernels that both devices share. Here each KERNEL becomes a __global__ function (see portable.h).
// Those of common/normalize.h are compiled with normalize.cu.
#include "../common/anchors.h"
#include "../common/detection.h"
#include "../common/images.h"
#include "../common/simple.h"
#include "../common/update.h"
#include "../common/wiring.h"
