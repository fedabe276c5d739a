// Convolution with one filter for each channel. It is limited by memory, and im2col would multiply the traffic.
//   x  [N, H, W, C]    weights  [size * size, C], so few that they stay in float    y  [N, OH, OW, C]
#include "finish.h"

// One thread per pack of the output, which also applies gain, shift and activation.
extern "C" __global__ void depthwise(Items outputs, const real* x, const float* weights, Window w, const float* gain,
                                     const float* shift, int activation, real* y) {
    for_packs(outputs, w.channels, [&](i64 out, int c, auto lanes) {
        auto sum = lanes.all(0);
        w.for_cells(w.output_pixel(out), [&](i64 in, int tap) {
            sum = sum + lanes.load(x + in * w.channels + c) * lanes.load(weights + tap * w.channels + c);
        });
        lanes.store(y + out * w.channels + c, Finish(lanes, gain, shift, activation, c).forward(sum));
    });
}

// One thread per pack of the input.
extern "C" __global__ void depthwise_input_gradient(Items inputs, const real* dy, const float* weights, Window w,
                                                    real* dx) {
    for_packs(inputs, w.channels, [&](i64 in, int c, auto lanes) {
        auto sum = lanes.all(0);
        w.for_windows_over(w.input_pixel(in), [&](i64 out, int tap) {
            sum = sum + lanes.load(dy + out * w.channels + c) * lanes.load(weights + tap * w.channels + c);
        });
        lanes.store(dx + in * w.channels + c, sum);
    });
}

// sums [parts, size * size, C]. One thread per pack sums over its part of the `lines` output rows.
extern "C" __global__ void depthwise_weight_sums(Items values, const real* x, const real* dy, Window w, int lines,
                                                 int parts, float* sums) {
    for_packs(values, w.channels, [&](i64 row, int c, auto lanes) {
        i64 part = row / (w.size * w.size);
        auto sum = lanes.all(0);
        w.for_tap(row % (w.size * w.size), lines * part / parts, lines * (part + 1) / parts, [&](i64 in, i64 out) {
            sum = sum + lanes.load(x + in * w.channels + c) * lanes.load(dy + out * w.channels + c);
        });
        lanes.store(sums + row * w.channels + c, sum);
    });
}
