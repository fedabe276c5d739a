// im2col, col2im and max-pooling. An item is one pixel, and vectors run along its channels.
// The layouts are those of cuda/im2col.cu and cuda/maxpool.cu.
#pragma once
#include "../common/window.h"
#include "vectors.h"

// Calls visit(index, pixel) over a run of the pixels of [N, height, width], dividing only once.
template <class Visit> INLINE void for_pixels(Items pixels, int height, int width, Visit visit) {
    Pixel p = {int(pixels.first / width / height), int(pixels.first / width % height), int(pixels.first % width)};
    for (i64 i : pixels) {
        visit(i, p);
        if (++p.x == width) p.x = 0, ++p.y;
        if (p.y == height) p.y = 0, ++p.image;
    }
}

inline void im2col(Items outputs, const float* x, Window w, int groups, float* columns) {
    int taps = w.size * w.size, depth = w.channels / groups;
    for_pixels(outputs, w.out_height, w.out_width, [&](i64 i, Pixel p) INLINED {
        float* row = columns + i * taps * w.channels;
        std::memset(row, 0, sizeof(float) * taps * w.channels);
        w.for_cells(p, [&](i64 in, int tap) INLINED {
            for (int g = 0; g < groups; ++g)
                copy_floats(x + in * w.channels + g * depth, depth, row + (g * taps + tap) * depth);
        });
    });
}

inline void col2im(Items inputs, const float* columns, Window w, int groups, float* dx) {
    int taps = w.size * w.size, depth = w.channels / groups;
    for_pixels(inputs, w.height, w.width, [&](i64 i, Pixel p) INLINED {
        std::memset(dx + i * w.channels, 0, sizeof(float) * w.channels);
        w.for_windows_over(p, [&](i64 out, int tap) INLINED {
            for (int g = 0; g < groups; ++g)
                for_vectors(depth, [&](int c, auto lanes) INLINED {
                    float* sum = dx + i * w.channels + g * depth + c;
                    const float* copy = columns + ((out * groups + g) * taps + tap) * depth + c;
                    lanes.store(sum, lanes.load(sum) + lanes.load(copy));
                });
        });
    });
}

inline void maxpool(Items outputs, const float* x, Window w, float* y, int* winner) {
    for_pixels(outputs, w.out_height, w.out_width, [&](i64 i, Pixel p) INLINED {
        for_vectors(w.channels, [&](int c, auto lanes) INLINED {
            Floats best = splat(LOWEST);
            Ints best_tap = Ints{} - 1;
            w.for_cells(p, [&](i64 in, int tap) INLINED {
                Floats value = lanes.load(x + in * w.channels + c);
                Ints wins = beats(value, best);
                best = wins ? value : best;
                best_tap = wins ? Ints{} + tap : best_tap;
            });
            lanes.store(y + i * w.channels + c, best);
            if (winner) lanes.store(winner + i * w.channels + c, best_tap);
        });
    });
}

inline void maxpool_backward(Items inputs, const float* dy, const int* winner, Window w, float* dx) {
    for_pixels(inputs, w.height, w.width, [&](i64 i, Pixel p) INLINED {
        float* sum = dx + i * w.channels;
        bool first = true;
        w.for_windows_over(p, [&](i64 out, int tap) INLINED {
            for_vectors(w.channels, [&](int c, auto lanes) INLINED {
                i64 at = out * w.channels + c;
                Floats won = lanes.load(winner + at) == tap ? lanes.load(dy + at) : Floats{};
                lanes.store(sum + c, first ? won : won + lanes.load(sum + c));
            });
            first = false;
        });
        if (first) std::memset(sum, 0, sizeof(float) * w.channels);
    });
}
