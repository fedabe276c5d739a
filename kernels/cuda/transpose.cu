// x [count, rows, columns] -> y [count, columns, rows]: between Darknet's order and channels last.
#include "../common/portable.h"

constexpr int TILE = 32;

// A block of 32 x 8 threads moves one 32 x 32 tile through shared memory, so that it reads rows of x and writes
// rows of y. The spare column puts a tile's column in 32 different banks.
extern "C" __global__ void transpose(const float* x, int rows, int columns, float* y) {
    __shared__ float tile[TILE][TILE + 1];
    unsigned across = divide_up(columns, TILE), down = divide_up(rows, TILE);
    i64 matrix = i64(blockIdx.x / across / down) * rows * columns;
    int top = blockIdx.x / across % down * TILE, left = blockIdx.x % across * TILE, lane = threadIdx.x;

    for (int r = threadIdx.y; r < TILE; r += blockDim.y)
        if (top + r < rows && left + lane < columns) tile[r][lane] = x[matrix + i64(top + r) * columns + left + lane];
    __syncthreads();
    for (int c = threadIdx.y; c < TILE; c += blockDim.y)
        if (left + c < columns && top + lane < rows) y[matrix + i64(left + c) * rows + top + lane] = tile[lane][c];
}
