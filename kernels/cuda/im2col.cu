// Convolution as a matrix product: im2col lays each window out as a row, and cuBLAS does the rest.
//   x        [N, H, W, groups, C / groups]
//   columns  [N, OH, OW, groups, size, size, C / groups]
// Channels are last in both, so neighbouring threads read and write neighbouring addresses.
#include "../common/window.h"

// One thread per element of `columns`; `depth` is a group's channels, counted in elements of type T.
template <class T> DEVICE void gather_windows(Items items, const T* x, Window w, int groups, int depth, T* columns) {
    int taps = w.size * w.size, row_length = groups * taps * depth;
    for (i64 i : items) {
        Pixel out = w.output_pixel(i / row_length);
        int at = i % row_length, c = at % depth, tap = at / depth % taps, group = at / depth / taps;
        int y = out.y * w.stride - w.margin + tap / w.size, column = out.x * w.stride - w.margin + tap % w.size;
        columns[i] = w.inside(y, column) ? x[(w.input_index(out.image, y, column) * groups + group) * depth + c] : T{};
    }
}

extern "C" __global__ void im2col(Items values, const float* x, Window w, int groups, float* columns) {
    gather_windows(values, x, w, groups, w.channels / groups, columns);
}

// 16 bytes a thread, for groups whose channels are a multiple of 4.
extern "C" __global__ void im2col_by_four(Items fours, const float* x, Window w, int groups, float* columns) {
    gather_windows(fours, reinterpret_cast<const float4*>(x), w, groups, w.channels / groups / 4,
                   reinterpret_cast<float4*>(columns));
}

// The transpose of im2col. One thread per input value adds up the copies that im2col made of it.
extern "C" __global__ void col2im(Items values, const float* columns, Window w, int groups, float* dx) {
    int taps = w.size * w.size, depth = w.channels / groups;
    for (i64 i : values) {
        int group = i % w.channels / depth, c = i % depth;
        float sum = 0;
        w.for_windows_over(w.input_pixel(i / w.channels), [&](i64 out, int tap) {
            sum += columns[((out * groups + group) * taps + tap) * depth + c];
        });
        dx[i] = sum;
    }
}
