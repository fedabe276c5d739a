// Transposition: between Darknet's NCHW and NHWC (channels last), and for packing.
#pragma once
#include "simd.h"
#include "threads.h"

// y[c * y_stride + r] = x[r * x_stride + c]
inline void transpose_block(const float* x, i64 x_stride, int rows, int columns, float* y, i64 y_stride) {
    if (rows == 3 && y_stride == 3) {  // colour planes, for which the compiler finds the shuffles
        for (i64 c = 0; c < columns; ++c)
            UNROLL for (int r = 0; r < 3; ++r) y[3 * c + r] = x[r * x_stride + c];
        return;
    }
    int r = 0;
    for (; r + LANES <= rows; r += LANES) {
        int c = 0;
        for (; c + LANES <= columns; c += LANES) {
            Floats square[LANES];
            UNROLL for (int i = 0; i < LANES; ++i) square[i] = whole.load(x + (r + i) * x_stride + c);
            transpose_square(square, std::make_integer_sequence<int, LANES>());
            UNROLL for (int i = 0; i < LANES; ++i) whole.store(y + (c + i) * y_stride + r, square[i]);
        }
        for (; c < columns; ++c)
            UNROLL for (int i = r; i < r + LANES; ++i) y[c * y_stride + i] = x[i * x_stride + c];
    }
    for (r = rows / LANES * LANES; r < rows; ++r)
        for (int c = 0; c < columns; ++c) y[c * y_stride + r] = x[r * x_stride + c];
}

// x [count, rows, columns] -> y [count, columns, rows]
KERNEL void transpose(const float* x, i64 count, int rows, int columns, float* y) {
    constexpr int BLOCK = 256;
    i64 down = divide_up(rows, BLOCK);
    i64 across = divide_up(columns, BLOCK);
    parallel_runs(count * down * across, [&](Items blocks) {
        for (i64 block : blocks) {
            i64 matrix = block / across / down * rows * columns;
            i64 top = block / across % down * BLOCK;
            i64 left = block % across * BLOCK;
            transpose_block(x + matrix + top * columns + left, columns, minimum<i64>(BLOCK, rows - top),
                            minimum<i64>(BLOCK, columns - left), y + matrix + left * rows + top, rows);
        }
    });
}
