// Batch norm, bias and activation over z [rows, width]; common/normalize.h has the formulas.
// Without batch norm, gain and mean are null.
#pragma once
#include "../common/normalize.h"
#include "threads.h"
#include "vectors.h"

inline void activate(Items rows, const float* z, int width, const float* gain, const float* shift, int activation,
                     float* y) {
    Activator activator(activation);
    for (i64 row : rows)
        for_vectors(width, [&](int c, auto lanes) INLINED {
            i64 i = row * width + c;
            lanes.store(y + i, activator.forward(scaled(lanes.load(z + i), gain, shift, c, lanes)));
        });
}

// Turns dy into dz, in place.
inline void activate_backward(Items rows, const float* z, int width, const float* gain, const float* shift,
                              int activation, const float* mean, const float* tilt, const float* lift, float* dy) {
    Activator activator(activation);
    for (i64 row : rows)
        for_vectors(width, [&](int c, auto lanes) INLINED {
            i64 i = row * width + c;
            Floats value = lanes.load(z + i);
            Floats g = activator.backward(scaled(value, gain, shift, c, lanes), lanes.load(dy + i));
            if (mean)
                g = before_batchnorm(g, value, lanes.load(gain + c), lanes.load(mean + c), lanes.load(tilt + c),
                                     lanes.load(lift + c));
            lanes.store(dy + i, g);
        });
}

// Two sums for each channel of each part. They stay in registers for 8 rows at a time.
template <class Terms> void sum_parts(i64 rows, int width, int parts, float* sums, Terms terms) {
    parallel_runs(parts, [&](Items run) {
        Terms own = terms;  // a copy that no store can alias
        for (i64 part : run) {
            i64 first = part_start(rows, parts, part), last = part_start(rows, parts, part + 1);
            float *plain = sums + 2 * part * width, *other = plain + width;
            std::memset(plain, 0, sizeof(float) * 2 * width);
            for (i64 start = first; start < last; start += 8)
                for_vectors(width, [&](int c, auto lanes) INLINED {
                    Floats a = {}, b = {};
                    for (i64 row = start; row < lesser(start + 8, last); ++row) own(first, row, c, lanes, a, b);
                    lanes.store(plain + c, lanes.load(plain + c) + a);
                    lanes.store(other + c, lanes.load(other + c) + b);
                });
        }
    });
}

inline void sum_moments(const float* z, i64 rows, int width, int parts, float* sums) {
    sum_parts(rows, width, parts, sums, [=](i64 first, i64 row, int c, auto lanes, auto& plain, auto& squares) INLINED {
        __builtin_prefetch(z + (row + 16) * width + c);
        Floats deviation = lanes.load(z + row * width + c) - lanes.load(z + first * width + c);
        plain += deviation;
        squares += squared(deviation);
    });
}

inline void sum_gradients(const float* z, const float* dy, const float* gain, const float* shift, int activation,
                          const float* mean, i64 rows, int width, int parts, float* sums) {
    Activator activator(activation);
    sum_parts(rows, width, parts, sums, [=](i64, i64 row, int c, auto lanes, Floats& plain, Floats& weighted) INLINED {
        i64 i = row * width + c;
        __builtin_prefetch(z + i + 16 * width);
        __builtin_prefetch(dy + i + 16 * width);
        Floats value = lanes.load(z + i);
        Floats g = activator.backward(scaled(value, gain, shift, c, lanes), lanes.load(dy + i));
        plain += g;
        if (mean) weighted += g * (value - lanes.load(mean + c));
    });
}
