// Max-pooling, where a convolution has not done it already (finish.h).
//   x, dx          [N, H, W, C]
//   y, dy, winner  [N, OH, OW, C]  winner is the position in the window; inference passes none
#include "../common/values.h"
#include "../common/window.h"

// One thread per pack of the output.
extern "C" __global__ void maxpool(Items outputs, const real* x, Window w, real* y, int* winner) {
    for_packs(outputs, w.channels, [&](i64 out, int c, auto lanes) {
        auto best = lanes.all(LOWEST), best_tap = lanes.all(-1);
        w.for_cells(w.output_pixel(out), [&](i64 in, int tap) {
            auto value = lanes.load(x + in * w.channels + c);
            for (int i = 0; i < lanes.count; ++i)
                if (beats(value[i], best[i])) best[i] = value[i], best_tap[i] = tap;
        });
        lanes.store(y + out * w.channels + c, best);
        if (winner) lanes.store(winner + out * w.channels + c, best_tap);
    });
}

// One thread per pack of the input collects the gradients of the windows that it won.
extern "C" __global__ void maxpool_backward(Items inputs, const real* dy, const int* winner, Window w, real* dx) {
    for_packs(inputs, w.channels, [&](i64 in, int c, auto lanes) {
        auto sum = lanes.all(0);
        w.for_windows_over(w.input_pixel(in), [&](i64 out, int tap) {
            auto taps = lanes.load(winner + out * w.channels + c), g = lanes.load(dy + out * w.channels + c);
            for (int i = 0; i < lanes.count; ++i)
                if (taps[i] == tap) sum[i] += g[i];
        });
        lanes.store(dx + in * w.channels + c, sum);
    });
}
