// The kernels that both devices share. Here each KERNEL becomes a __global__ function (see portable.h).
#include "../common/detection.h"
#include "../common/images.h"
#include "../common/normalize.h"
#include "../common/simple.h"
