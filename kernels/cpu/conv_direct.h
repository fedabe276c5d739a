// Direct convolution, for every shape: im2col + GEMM without the im2col.
//
// In NHWC (channels last), one row of a window is size * channels consecutive floats of the padded input. The
// microkernel reads them where they lie, a window row at a time.
#pragma once
#include "conv_first_layer.h"
#include "conv_packing.h"
#include "epilogue.h"

// The input with its padding written out and each group's channels apart: [groups, N, height, width, channels].
struct Padded {
    const float* values;
    i64 height, width, channels, batch;
    int stride;

    Padded(const float* x, int batch, Window window, int groups, float* space) : Padded(batch, window, groups) {
        values = x;
        if (!floats_needed(batch, window, groups)) return;
        values = space;
        parallel_runs(groups * batch * height, [&](Items rows) {
            for (i64 row : rows) {
                float* out = space + row * width * channels;
                int y = row % height - window.padding;
                int image = row / height % batch;
                int group = row / height / batch;
                // From each end: the padding, or half of a line that is all padding.
                i64 zeros = window.inside(y, 0) ? window.padding * channels : divide_up(width * channels, 2);
                std::memset(out, 0, sizeof(float) * zeros);
                std::memset(out + width * channels - zeros, 0, sizeof(float) * zeros);
                if (!window.inside(y, 0)) continue;
                const float* in = x + window.input_index(image, y, 0) * window.channels + group * channels;
                if (groups == 1) {
                    std::memcpy(out + window.padding * channels, in, sizeof(float) * window.width * channels);
                } else {
                    for (i64 i = 0; i < window.width; ++i)
                        copy_floats(in + i * window.channels, channels, out + (window.padding + i) * channels);
                }
            }
        });
    }

    static i64 floats_needed(int batch, Window window, int groups) {
        Padded shape(batch, window, groups);
        return window.padding == 0 && groups == 1 ? 0 : groups * batch * shape.height * shape.width * shape.channels;
    }

    const float* window(int group, Pixel out) const {
        return values + (((group * batch + out.image) * height + out.y * stride) * width + out.x * stride) * channels;
    }

  private:
    Padded(int batch, Window window, int groups)
        : height(window.height + 2 * window.padding),
          width(window.width + 2 * window.padding),
          channels(window.channels / groups),
          batch(batch),
          stride(window.stride) {}
};

// sums [count, PANEL] = windows [count, size, row] * panel [size, row, PANEL]
template <int VECTORS>
void multiply_windows(const float* const* windows, int count, int size, int row, i64 row_stride, const float* panel,
                      float* sums) {
    // A slab of the panel stays in the first-level cache while all windows pass. Short rows share a slab.
    constexpr int SLAB = 4096 / PANEL;
    int rows_together = clamp(SLAB / row, 1, size);
    for (int ky = 0; ky < size; ky += rows_together)
        for (int k = 0; k < row; k += SLAB) {
            int k_count = minimum(SLAB, row - k);
            int last = minimum(ky + rows_together, size);
            const float* slab = panel + (i64(ky) * row + k) * PANEL;
            Lookahead ahead(slab + k_count * PANEL, row >= SLAB ? SLAB * PANEL : 0, divide_up(count, TILE_ROWS));
            for_tiles<VECTORS>(count, [&](int first, auto tile) INLINED {
                ahead.step();
                tile.aim([&](int r) INLINED { return windows[first + r]; });
                tile.start(sums + first * PANEL, PANEL, ky > 0 || k > 0);
                for (int y = ky; y < last; ++y)
                    tile.multiply_add(y * row_stride + k, 1, slab + (y - ky) * row * PANEL, PANEL, k_count);
                tile.store(sums + first * PANEL, PANEL);
            });
        }
}

// Some pixels times one panel, with the epilogue applied in the registers.
template <int VECTORS, class Access>
void multiply_pixels(const float* x, int count, int channels, const float* panel, int first_filter, int filters,
                     Access last, const Epilogue& epilogue, Residual residual, float* y) {
    const PanelEpilogue<VECTORS, Access> finish(epilogue, residual, first_filter, filters, last, y);
    for_tiles<VECTORS>(count, [&](int first, auto tile) INLINED {
        tile.aim([&](int r) INLINED { return x + i64(first + r) * channels; });
        finish.prefetch(first, tile.rows);
        tile.start(nullptr, 0, false);
        tile.multiply_add(0, 1, panel, PANEL, channels);
        UNROLL for (int r = 0; r < decltype(tile)::rows; ++r)
            UNROLL for (int v = 0; v < VECTORS; ++v) finish.store(finish.scaled(tile.sum[r][v], v), first + r, v);
    });
}

// x [pixels, channels] -> y [pixels, filters], for the filters of some panels.
inline void multiply_panels(const float* x, int pixels, int channels, const float* packed, Items panels, int filters,
                            const Epilogue& epilogue, Residual residual, float* y) {
    for (i64 panel : panels)
        with_panel_width(filters - panel * PANEL, [&](auto vectors, auto last) {
            multiply_pixels<decltype(vectors)::value>(x, pixels, channels, packed + panel * channels * PANEL,
                                                      panel * PANEL, filters, last, epilogue, residual, y);
        });
}

// A 1 x 1 convolution over few channels, with a leaky ReLU. There the bookkeeping of the general form would cost more
// than the multiplications.
inline void convolve_shallow(const float* x, i64 pixels, int channels, const float* packed, int filters,
                             Epilogue epilogue, Residual residual, float* y) {
    TaskGrid grid(pixels, clamp(6144 / maximum(channels, filters) / 6 * 6, 48, 384), divide_up(filters, PANEL));
    parallel_for(grid.tasks(), [&](i64 task) {
        Items rows = grid.rows_of(task);
        multiply_panels(x + rows.first * channels, rows.last - rows.first, channels, packed, grid.panels_of(task),
                        filters, epilogue, residual.from(rows.first * filters), y + rows.first * filters);
    });
}

// x [N, H, W, C] -> y [N, OH, OW, filters], or half that height and width with `pool`.
// With `other`, y is that of a [shortcut] after it, and there are neither groups nor pooling.
KERNEL void conv_direct(const float* x, int batch, Window window, const float* packed, int filters, int groups,
                        const float* gain, const float* shift, int activation, int pool, const float* other,
                        int other_activation, float* y) {
    const Epilogue epilogue = {gain, shift, Activator(activation), bool(pool)};
    const Residual residual = {other, other_activation};
    bool pointwise = window.size == 1 && window.stride == 1 && window.padding == 0 && groups == 1;
    if (pointwise && window.channels <= 256 && !pool && is_leaky_relu(activation))
        return convolve_shallow(x, window.input_index(batch, 0, 0), window.channels, packed, filters, epilogue,
                                residual, y);
    if (first_layer::applies(window, groups, activation) && !other)
        return first_layer::convolve(x, batch, window, packed, filters, epilogue, y);
    constexpr int PIXELS = 96;
    Padded input(x, batch, window, groups, job_scratch.floats(Padded::floats_needed(batch, window, groups)));
    int side = pool ? 2 : 1;
    int per_output = side * side;
    int group_filters = filters / groups;
    int panels = divide_up(group_filters, PANEL);
    int row = window.size * input.channels;
    Window stored = window;
    stored.out_height /= side;
    stored.out_width /= side;
    TaskGrid grid(stored.output_index(batch, 0, 0), PIXELS / per_output, panels);

    parallel_for(grid.tasks() * groups, [&, epilogue](i64 task) {
        int group = task % groups;
        int count = 0;
        Items outputs = grid.rows_of(task / groups);
        const float* windows[PIXELS];
        Pixel p = stored.output_pixel(outputs.first);
        for (i64 left = outputs.last - outputs.first; left > 0; --left) {
            for (int i = 0; i < per_output; ++i)
                windows[count++] = input.window(group, {p.image, p.y * side + i / 2, p.x * side + i % 2});
            stored.advance(p);
        }
        for (i64 panel : grid.panels_of(task / groups)) {
            alignas(64) float sums[PIXELS * PANEL];
            auto multiply = group_filters - panel * PANEL > LANES ? multiply_windows<2> : multiply_windows<1>;
            multiply(windows, count, window.size, row, input.width * input.channels,
                     packed + (group * panels + panel) * window.size * row * PANEL, sums);
            int width = minimum<int>(PANEL, group_filters - panel * PANEL);
            epilogue.store_panel(sums, PANEL, outputs, group * group_filters + panel * PANEL, width, filters, y);
        }
        residual.add(y, outputs, filters, grid.panels_of(task / groups));
    });
}
