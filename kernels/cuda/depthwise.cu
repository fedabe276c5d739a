// Convolution with one filter for each channel. It is limited by memory, and im2col would multiply the traffic.
//   x  [N, H, W, C]    weights  [size * size, C]    y  [N, OH, OW, C]
#include "../common/activations.h"
#include "../common/window.h"

// One thread per output value, which also applies gain, shift and activation (see normalize.cu).
extern "C" __global__ void depthwise(Items outputs, const float* x, const float* weights, Window w,
                                     const float* gain, const float* shift, int activation, float* y) {
    for (i64 i : outputs) {
        int c = i % w.channels;
        float sum = 0;
        w.for_cells(w.output_pixel(i / w.channels),
                    [&](i64 in, int tap) { sum += x[in * w.channels + c] * weights[tap * w.channels + c]; });
        y[i] = activated(scaled(sum, gain, shift, c), activation);
    }
}

// One thread per input value.
extern "C" __global__ void depthwise_input_gradient(Items inputs, const float* dy, const float* weights, Window w,
                                                    float* dx) {
    for (i64 i : inputs) {
        int c = i % w.channels;
        float sum = 0;
        w.for_windows_over(w.input_pixel(i / w.channels), [&](i64 out, int tap) {
            sum += dy[out * w.channels + c] * weights[tap * w.channels + c];
        });
        dx[i] = sum;
    }
}

// sums [parts, size * size, C]. One thread per value sums over its part of the `lines` output rows.
extern "C" __global__ void depthwise_weight_sums(Items values, const float* x, const float* dy, Window w, int lines,
                                                 int parts, float* sums) {
    for (i64 i : values) {
        int c = i % w.channels, tap = i / w.channels % (w.size * w.size);
        i64 part = i / w.channels / (w.size * w.size);
        float sum = 0;
        w.for_tap(tap, lines * part / parts, lines * (part + 1) / parts,
                  [&](i64 in, i64 out) { sum += x[in * w.channels + c] * dy[out * w.channels + c]; });
        sums[i] = sum;
    }
}
