// y = activation(z * gain + shift) over z [rows, width], with 2 x 2 max-pooling if asked, and its backward pass.
// The arguments are those of cuda/activation.cu.
#pragma once
#include "../common/window.h"
#include "long_rows.h"

// The corner of a square that pooling keeps, for one vector of channels: its argmax, and z before and after scaling.
struct Maximum {
    Floats z;
    Floats scaled_z;
    Ints argmax = {};

    template <class Access>
    INLINE Maximum(const float* zs, Square square, int width, const float* gain, const float* shift, int c,
                   Access vec) {
        z = vec.load(zs + square.first * width + c);
        scaled_z = scaled(z, gain, shift, c, vec);
        if (square.count() == 1) return;
        UNROLL for (int i = 1; i < 4; ++i) {
            Floats next = vec.load(zs + square.row(i) * width + c);
            Floats scaled_next = scaled(next, gain, shift, c, vec);
            Ints wins = beats(scaled_next, scaled_z);
            z = wins ? next : z;
            scaled_z = wins ? scaled_next : scaled_z;
            argmax = wins ? Ints{} + i : argmax;
        }
    }
};

KERNEL void activate(Items rows, const float* z, int width, const float* gain, const float* shift, int activation,
                     int pooled_width, i64 mini_batch_rows, float* y) {
    Activator activator(activation);
    for_long_rows(rows, width, pooled_width, mini_batch_rows, [=](const LongRows run, i64 own) INLINED {
        alignas(64) LongRows::Room room[2];
        const float* gains = run.repeat(gain + own, room[0]);
        const float* shifts = run.repeat(shift + own, room[1]);
        for (i64 row : run.all()) {
            Square square(row, pooled_width);
            for_vectors(run.length_of(row), [&](int c, auto vec) INLINED {
                Maximum best(z + run.origin, square, run.length, gains, shifts, c, vec);
                vec.store(y + run.origin + row * run.length + c, activator.forward(best.scaled_z));
            });
        }
    });
}

KERNEL void activate_backward(Items rows, const float* z, const float* dy, int width, const float* gain,
                              const float* shift, int activation, int pooled_width, i64 mini_batch_rows,
                              const float* mean, const float* variance_term, const float* mean_term, float* dz) {
    Activator activator(activation);
    for_long_rows(rows, width, pooled_width, mini_batch_rows, [=](const LongRows run, i64 own) INLINED {
        alignas(64) LongRows::Room room[5];
        const float* gains = run.repeat(gain + own, room[0]);
        const float* shifts = run.repeat(shift + own, room[1]);
        const float* means = run.repeat(mean + own, room[2]);
        const float* variance_terms = run.repeat(variance_term + own, room[3]);
        const float* mean_terms = run.repeat(mean_term + own, room[4]);
        for (i64 row : run.all()) {
            Square square(row, pooled_width);
            for_vectors(run.length_of(row), [&](int c, auto vec) INLINED {
                Maximum best(z + run.origin, square, run.length, gains, shifts, c, vec);
                Floats g = activator.backward(best.scaled_z, vec.load(dy + run.origin + row * run.length + c));
                for (int i = 0; i < square.count(); ++i) {
                    i64 at = run.origin + square.row(i) * run.length + c;
                    Floats gradient = best.argmax == i ? g : Floats{};
                    if (mean) {
                        gradient = batchnorm_input_gradient(gradient, vec.load(z + at), vec.load(gains + c),
                                                            vec.load(means + c), vec.load(variance_terms + c),
                                                            vec.load(mean_terms + c));
                    }
                    vec.store(dz + at, gradient);
                }
            });
        }
    });
}
