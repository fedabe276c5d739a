// The first stage of batch norm's sums over z [rows, width]. The arguments are those of cuda/batchnorm.cu, and
// common/batchnorm.h has the second stage and the formulas.
#pragma once
#include "../common/batchnorm.h"
#include "activation.h"
#include "threads.h"

// One part's two sums for each channel, into sums [2, width]. They stay in registers for 8 rows at a time.
template <class Terms> INLINE void sum_part(const LongRows run, int pooled_width, float* sums, Terms add_terms) {
    float* totals0 = task_scratch.floats(2 * run.length);
    float* totals1 = totals0 + run.length;
    std::memset(totals0, 0, sizeof(float) * 2 * run.length);
    for (i64 start = run.full.first, end; start < run.all().last; start = end) {
        end = start < run.full.last ? minimum(start + 8, run.full.last) : start + 1;
        if (pooled_width) end = minimum(end, (start / pooled_width + 1) * pooled_width);  // within one line
        Square corner(start, pooled_width);
        for_vectors(run.length_of(start), [&](int c, auto vec) INLINED {
            Floats sum0 = {};
            Floats sum1 = {};
            Square square = corner;
            for (i64 row = start; row < end; ++row, square.first += pooled_width ? 2 : 1)
                add_terms(row, square, c, vec, sum0, sum1);
            vec.store(totals0 + c, vec.load(totals0 + c) + sum0);
            vec.store(totals1 + c, vec.load(totals1 + c) + sum1);
        });
    }
    std::memset(sums, 0, sizeof(float) * 2 * run.width);
    run.fold(totals0, sums);
    run.fold(totals1, sums + run.width);
}

KERNEL void batchnorm_partial_sums(const float* z, i64 rows, int width, int parts, float* sums) {
    parallel_runs(parts, [=](Items own_parts) {
        for (i64 part : own_parts) {
            Items part_rows = {part_start(rows, parts, part), part_start(rows, parts, part + 1)};
            const LongRows run(part_rows, width, /*pooled=*/false);
            alignas(64) LongRows::Room room;
            const float* pivots = run.repeat(z + part_rows.first * width, room);
            auto terms = [=](i64 row, Square, int c, auto vec, Floats& total, Floats& squares) INLINED {
                const float* value = z + run.origin + row * run.length + c;
                __builtin_prefetch(value + 16 * run.length);
                Floats deviation = vec.load(value) - vec.load(pivots + c);
                total += deviation;
                squares += squared(deviation);
            };
            sum_part(run, /*pooled_width=*/0, sums + 2 * part * width, terms);
        }
    });
}

KERNEL void batchnorm_backward_partial_sums(const float* z, const float* dy, const float* gain, const float* shift,
                                            int activation, int pooled_width, i64 mini_batch_rows, const float* mean,
                                            i64 rows, int width, int parts, float* sums) {
    Activator activator(activation);
    parallel_runs(parts, [=](Items own_parts) {
        for (i64 part : own_parts) {
            Items part_rows = {part_start(rows, parts, part), part_start(rows, parts, part + 1)};
            const LongRows run(part_rows, width, pooled_width);
            i64 own = mini_batch_start(part_rows.first, mini_batch_rows, width);
            alignas(64) LongRows::Room room[3];
            const float* gains = run.repeat(gain + own, room[0]);
            const float* shifts = run.repeat(shift + own, room[1]);
            const float* means = run.repeat(mean + own, room[2]);
            auto terms = [=](i64 row, Square square, int c, auto vec, Floats& sum_g, Floats& sum_gz) INLINED {
                const float* gradient = dy + run.origin + row * run.length + c;
                __builtin_prefetch(gradient + 16 * run.length);
                for (int i = 0; i < square.count(); ++i)
                    __builtin_prefetch(z + run.origin + (square.row(i) + 16) * run.length + c);
                Maximum best(z + run.origin, square, run.length, gains, shifts, c, vec);
                Floats g = activator.backward(best.scaled_z, vec.load(gradient));
                sum_g += g;
                if (mean) sum_gz += g * (best.z - vec.load(means + c));
            };
            sum_part(run, pooled_width, sums + 2 * part * width, terms);
        }
    });
}
