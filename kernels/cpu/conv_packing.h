// What the direct and the Winograd convolution share: filters packed for the microkernel, and the cut into tasks.
#pragma once
#include "gemm.h"

// weights [groups, filters, K] -> packed [groups, filters / PANEL, K, PANEL], padded with zeros.
KERNEL void pack_filters(const float* weights, int groups, int filters, int k, float* packed) {
    i64 panels = divide_up(filters, PANEL);
    parallel_for(groups * panels, [&](i64 task) {
        int first = task % panels * PANEL;
        int count = minimum(PANEL, filters - first);
        float* panel = packed + task * k * PANEL;
        if (count < PANEL) std::memset(panel, 0, sizeof(float) * k * PANEL);
        for (int at = 0; at < k; at += 128)
            transpose_block(weights + (task / panels * filters + first) * k + at, k, count,
                            minimum(128, k - at), panel + i64(at) * PANEL, PANEL);
    });
}

// The filters of the convolution that gives the input's gradient: turned by 180 degrees, channels and filters swapped.
// weights [filters, taps, channels] -> packed [channels / PANEL, taps, filters, PANEL], padded with zeros.
KERNEL void pack_flipped_filters(const float* weights, int filters, int taps, int channels, float* packed) {
    constexpr int BLOCK = 16;
    i64 blocks = divide_up(filters, BLOCK);
    parallel_for(blocks * taps, [&](i64 task) {
        i64 tap = task % taps;
        i64 first = task / taps * BLOCK;
        for (i64 panel = 0; panel < divide_up(channels, PANEL); ++panel)
            for (i64 f = first; f < minimum<i64>(first + BLOCK, filters); ++f) {
                float* row = packed + ((panel * taps + taps - 1 - tap) * filters + f) * PANEL;
                int width = minimum<int>(PANEL, channels - panel * PANEL);
                if (width < PANEL) std::memset(row, 0, sizeof(float) * PANEL);
                copy_floats(weights + (f * taps + tap) * channels + panel * PANEL, width, row);
            }
    });
}

// A convolution as tasks, each a run of rows (pixels or tiles) times a run of filter panels. Each thread gets the
// same number. Tasks that share rows each prepare them, so the panels are shared out only where rows are too few.
struct TaskGrid {
    i64 rows, panels;
    i64 row_runs;
    i64 panel_runs = 1;

    TaskGrid(i64 rows, int most_rows, int panels) : rows(rows), panels(panels), row_runs(divide_up(rows, most_rows)) {
        if (row_runs > Pool::threads) row_runs = divide_up(row_runs, Pool::threads) * Pool::threads;
        while (tasks() % Pool::threads && tasks() < 8 * Pool::threads && panel_runs < panels) ++panel_runs;
    }
    i64 tasks() const { return row_runs * panel_runs; }
    Items rows_of(i64 task) const { return run_of(rows, row_runs, task / panel_runs); }
    Items panels_of(i64 task) const { return run_of(panels, panel_runs, task % panel_runs); }
};
