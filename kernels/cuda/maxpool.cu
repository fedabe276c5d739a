// Max-pooling.
//   x, dx          [N, H, W, C]
//   y, dy, winner  [N, OH, OW, C]  winner is the position in the window; inference passes none
#include "../common/window.h"

// One thread per output value.
extern "C" __global__ void maxpool(Items outputs, const float* x, Window w, float* y, int* winner) {
    for (i64 i : outputs) {
        int c = i % w.channels, best_tap = -1;
        float best = LOWEST;
        w.for_cells(w.output_pixel(i / w.channels), [&](i64 in, int tap) {
            float value = x[in * w.channels + c];
            if (beats(value, best)) best = value, best_tap = tap;
        });
        y[i] = best;
        if (winner) winner[i] = best_tap;
    }
}

// One thread per input value collects the gradients of the windows that it won.
extern "C" __global__ void maxpool_backward(Items inputs, const float* dy, const int* winner, Window w, float* dx) {
    for (i64 i : inputs) {
        int c = i % w.channels;
        float sum = 0;
        w.for_windows_over(w.input_pixel(i / w.channels), [&](i64 out, int tap) {
            if (winner[out * w.channels + c] == tap) sum += dy[out * w.channels + c];
        });
        dx[i] = sum;
    }
}
