// Batch norm, bias and activation over z [rows, width]; common/normalize.h has the formulas.
// Without batch norm, gain and mean are null. Without a bias, shift is too.
#include "../common/activations.h"
#include "../common/normalize.h"

// One thread per value. y may be z.
extern "C" __global__ void activate(Items values, const float* z, int width, const float* gain, const float* shift,
                                    int activation, float* y) {
    for (i64 i : values) y[i] = activated(scaled(z[i], gain, shift, i % width), activation);
}

// Turns dy into dz, in place. One thread per value.
extern "C" __global__ void activate_backward(Items values, const float* z, int width, const float* gain,
                                             const float* shift, int activation, const float* mean,
                                             const float* tilt, const float* lift, float* dy) {
    for (i64 i : values) {
        int c = i % width;
        float g = before_activation(scaled(z[i], gain, shift, c), dy[i], activation);
        dy[i] = mean ? before_batchnorm(g, z[i], gain[c], mean[c], tilt[c], lift[c]) : g;
    }
}

constexpr int LANES = 32, WARPS = 8;

// Two sums for each channel of each part. Block (x, y) takes 32 channels of part y. A warp reads 32 neighbouring
// channels of one row, the 8 warps take the rows in turn, and shared memory joins their totals in a fixed order.
template <class Terms> DEVICE void sum_part(i64 rows, int width, int parts, float* sums, Terms terms) {
    __shared__ float totals[2][WARPS][LANES];
    int lane = threadIdx.x, warp = threadIdx.y, c = blockIdx.x * LANES + lane, part = blockIdx.y;
    i64 first = part_start(rows, parts, part), last = part_start(rows, parts, part + 1);
    float a = 0, b = 0;
    if (c < width)
        for (i64 row = first + warp; row < last; row += WARPS) terms(first, row, c, a, b);
    totals[0][warp][lane] = a;
    totals[1][warp][lane] = b;
    __syncthreads();
    if (warp < 2 && c < width) {
        float sum = 0;
        for (int i = 0; i < WARPS; ++i) sum += totals[warp][i][lane];
        sums[i64(2 * part + warp) * width + c] = sum;
    }
}

extern "C" __global__ void sum_moments(const float* z, i64 rows, int width, int parts, float* sums) {
    sum_part(rows, width, parts, sums, [&](i64 first, i64 row, int c, float& plain, float& squares) {
        float deviation = z[row * width + c] - z[first * width + c];
        plain += deviation;
        squares += squared(deviation);
    });
}

extern "C" __global__ void sum_gradients(const float* z, const float* dy, const float* gain, const float* shift,
                                         int activation, const float* mean, i64 rows, int width, int parts,
                                         float* sums) {
    sum_part(rows, width, parts, sums, [&](i64, i64 row, int c, float& plain, float& weighted) {
        i64 i = row * width + c;
        float g = before_activation(scaled(z[i], gain, shift, c), dy[i], activation);
        plain += g;
        if (mean) weighted += g * (z[i] - mean[c]);
    });
}
