// Max-pooling, with the layouts of cuda/maxpool.cu. An item is one pixel, and vectors run along its channels.
#pragma once
#include "pixels.h"

// N vectors of one output's channels, from those that x, y and argmax start at. Each comparison waits for the one
// before it, so several vectors go side by side.
template <int N, bool ARGMAX, class Access>
INLINE void pool_vectors(const float* x, const Window& window, Pixel p, Access vec, float* y, int* argmax) {
    Floats best[N];
    Ints best_tap[N];
    UNROLL for (int v = 0; v < N; ++v) {
        best[v] = splat(LOWEST);
        best_tap[v] = Ints{} - 1;
    }
    window.for_cells(p, [&](i64 in, int tap) INLINED {
        UNROLL for (int v = 0; v < N; ++v) {
            Floats value = vec.load(x + in * window.channels + v * LANES);
            Ints wins = beats(value, best[v]);
            best[v] = wins ? value : best[v];
            if (ARGMAX) best_tap[v] = wins ? Ints{} + tap : best_tap[v];
        }
    });
    UNROLL for (int v = 0; v < N; ++v) {
        vec.store(y + v * LANES, best[v]);
        if (ARGMAX) vec.store(argmax + v * LANES, best_tap[v]);
    }
}

template <bool ARGMAX> void pool_pixels(Items outputs, const float* x, const Window window, float* y, int* argmax) {
    constexpr int TOGETHER = 4;
    int most = window.channels / (TOGETHER * LANES) * (TOGETHER * LANES);
    for_pixels(outputs, window.out_height, window.out_width, [&](i64 i, Pixel p) INLINED {
        float* out = y + i * window.channels;
        auto taps = [&](int c) INLINED { return ARGMAX ? argmax + i * window.channels + c : nullptr; };
        for (int c = 0; c < most; c += TOGETHER * LANES)
            pool_vectors<TOGETHER, ARGMAX>(x + c, window, p, whole, out + c, taps(c));
        for_vectors(window.channels - most, [&](int c, auto vec) INLINED {
            pool_vectors<1, ARGMAX>(x + most + c, window, p, vec, out + most + c, taps(most + c));
        });
    });
}

KERNEL void maxpool(Items outputs, const float* x, Window window, float* y, int* argmax) {
    (argmax ? pool_pixels<true> : pool_pixels<false>)(outputs, x, window, y, argmax);
}

KERNEL void maxpool_backward(Items inputs, const float* dy, const int* argmax, Window window, float* dx) {
    for_pixels(inputs, window.height, window.width, [&](i64 i, Pixel p) INLINED {
        float* sum = dx + i * window.channels;
        bool first = true;
        window.for_windows_over(p, [&](i64 out, int tap) INLINED {
            for_vectors(window.channels, [&](int c, auto vec) INLINED {
                i64 at = out * window.channels + c;
                Floats gradient = vec.load(argmax + at) == tap ? vec.load(dy + at) : Floats{};
                vec.store(sum + c, first ? gradient : gradient + vec.load(sum + c));
            });
            first = false;
        });
        if (first) std::memset(sum, 0, sizeof(float) * window.channels);
    });
}
