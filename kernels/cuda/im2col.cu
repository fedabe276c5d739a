// Convolution as a matrix product: im2col lays each window out as a row, and cuBLAS does the rest.
//   x        [N, H, W, groups, C / groups]
//   columns  [N, OH, OW, groups, size, size, C / groups]
// Channels are last in both, so neighbouring threads read and write neighbouring addresses.
#include "../common/values.h"
#include "../common/window.h"

// One thread per pack of `columns`.
extern "C" __global__ void im2col(Items values, const real* x, Window w, int groups, real* columns) {
    int taps = w.size * w.size, depth = w.channels / groups, length = taps * w.channels;
    auto gather = [&](i64 row, int at, auto lanes) {
        Pixel out = w.output_pixel(row);
        int c = at % depth, tap = at / depth % taps, group = at / depth / taps;
        int y = out.y * w.stride - w.margin + tap / w.size, column = out.x * w.stride - w.margin + tap % w.size;
        i64 source = (w.input_index(out.image, y, column) * groups + group) * depth + c;
        lanes.store(columns + row * length + at, w.inside(y, column) ? lanes.load(x + source) : lanes.all(0));
    };
    for_packs(values, length, gather, depth);
}

// The transpose of im2col. One thread per pack of the input adds up the copies that im2col made of it.
extern "C" __global__ void col2im(Items values, const real* columns, Window w, int groups, real* dx) {
    int taps = w.size * w.size, depth = w.channels / groups;
    auto gather = [&](i64 pixel, int c, auto lanes) {
        auto sum = lanes.all(0);
        w.for_windows_over(w.input_pixel(pixel), [&](i64 out, int tap) {
            sum = sum + lanes.load(columns + ((out * groups + c / depth) * taps + tap) * depth + c % depth);
        });
        lanes.store(dx + pixel * w.channels + c, sum);
    };
    for_packs(values, w.channels, gather, depth);
}
