// Convolution with 16-bit integer products (int16.h), for inference. Inputs, outputs and epilogues stay in float.
#pragma once
#include <numeric>

#include "conv_winograd.h"
#include "int16.h"

namespace int16 {

constexpr int PIXELS = 96;  // per task of the direct convolution
constexpr int TILES = 66;   // per task of Winograd

// weights [groups, filters, taps, channels] -> packed [groups, filters / PANEL, taps, a panel]
KERNEL void pack_filters_int16(const float* weights, int groups, int filters, int taps, int channels, float* packed) {
    Slabs slabs = {channels};
    i64 panels = divide_up(filters, PANEL);
    parallel_for(groups * panels * taps, [&](i64 task) {
        i64 group = task / taps / panels;
        int first = task / taps % panels * PANEL;
        const float* corner = weights + ((group * filters + first) * taps + task % taps) * channels;
        float* transposed = task_scratch.floats(slabs.width(0) * PANEL);
        if (filters - first < PANEL) std::memset(transposed, 0, sizeof(float) * slabs.width(0) * PANEL);
        for (int slab = 0; slab < slabs.count(); ++slab) {
            transpose_block(corner + slab * SLAB, i64(taps) * channels, minimum(PANEL, filters - first),
                            slabs.width(slab), transposed, PANEL);
            quantize_panel(transposed, slabs.width(slab), packed + task * slabs.panel_size() + slabs.slab_start(slab));
        }
    });
}

// Rows of the input as integers, a row for each group of each pixel. A last one of zeros is the padding.
struct QuantizedInput {
    Slabs slabs;
    i64 padding_row;
    float* steps;   // [rows, slabs]
    short* values;  // [rows, padded length]

    static i64 step_floats(i64 rows, Slabs slabs) { return divide_up((rows + 1) * slabs.count(), 16) * 16; }
    static i64 floats_needed(i64 rows, Slabs slabs) {
        return step_floats(rows, slabs) + (rows + 1) * slabs.padded_length() / 2;
    }

    QuantizedInput(i64 rows, Slabs slabs, float* space)
        : slabs(slabs),
          padding_row(rows),
          steps(space),
          values(reinterpret_cast<short*>(space + step_floats(rows, slabs))) {
        std::memset(step(padding_row, 0), 0, sizeof(float) * slabs.count());
        std::memset(row(padding_row, 0), 0, sizeof(short) * slabs.padded_length());
    }

    // Fills some blocks of LANES rows from x [rows, length].
    void fill(const float* x, Items blocks) const {
        i64 length = slabs.length;
        for (i64 block : blocks) {
            i64 first = block * LANES;
            for (int slab = 0; slab < slabs.count(); ++slab)
                quantize_rows(x + first * length + slab * SLAB, length, minimum<i64>(LANES, padding_row - first),
                              slabs.width(slab), row(first, slab), slabs.padded_length(), step(first, slab),
                              slabs.count(), /*ahead=*/maximum<i64>(LANES * length, 2048));
        }
    }

    short* row(i64 index, int slab) const { return values + index * slabs.padded_length() + slab * SLAB; }
    float* step(i64 index, int slab) const { return steps + index * slabs.count() + slab; }
    SlabRows slab_of(const i64* indices, int slab) const {
        return {row(0, slab), slabs.padded_length(), step(0, slab), slabs.count(), indices};
    }
};

// Each tap of the window is a GEMM over the channels, of whichever pixels it falls on.
template <bool VNNI>
void convolve_direct(const float* x, int batch, Window window, const float* packed, int filters, int groups,
                     const Epilogue epilogue, Residual residual, float* y) {
    const Slabs slabs = {window.channels / groups};
    i64 input_rows = window.input_index(batch, 0, 0) * groups;
    const QuantizedInput input(input_rows, slabs, job_scratch.floats(QuantizedInput::floats_needed(input_rows, slabs)));
    parallel_runs(divide_up(input_rows, LANES), [&](Items blocks) { input.fill(x, blocks); });
    int taps = window.size * window.size;
    int side = epilogue.pool ? 2 : 1;
    int group_filters = filters / groups;
    int panels = divide_up(group_filters, PANEL);
    Window stored = window;
    stored.out_height /= side;
    stored.out_width /= side;
    TaskGrid grid(stored.output_index(batch, 0, 0), PIXELS / (side * side), panels);

    parallel_for(grid.tasks() * groups, [&](i64 task) {
        int group = task % groups;
        Items outputs = grid.rows_of(task / groups);
        int count = (outputs.last - outputs.first) * side * side;
        i64* rows = reinterpret_cast<i64*>(task_scratch.floats(2 * taps * count));  // of the input, [taps, count]
        Pixel p = stored.output_pixel(outputs.first);
        for (int i = 0; i < count; stored.advance(p)) {
            for (int corner = 0; corner < side * side; ++corner, ++i) {
                for (int tap = 0; tap < taps; ++tap) {
                    int row = (p.y * side + corner / 2) * window.stride - window.padding + tap / window.size;
                    int column = (p.x * side + corner % 2) * window.stride - window.padding + tap % window.size;
                    i64 inside = window.input_index(p.image, row, column) * groups + group;
                    rows[tap * count + i] = window.inside(row, column) ? inside : input.padding_row;
                }
            }
        }

        for (i64 panel : grid.panels_of(task / groups)) {
            alignas(64) float sums[PIXELS * PANEL];
            for (int tap = 0; tap < taps; ++tap) {
                const float* weights = packed + ((group * panels + panel) * taps + tap) * slabs.panel_size();
                for (int slab = 0; slab < slabs.count(); ++slab)
                    multiply_rows<VNNI>(input.slab_of(rows + tap * count, slab), count,
                                        weights + slabs.slab_start(slab), slabs.pairs(slab), tap > 0 || slab > 0, sums);
            }
            int width = minimum<int>(PANEL, group_filters - panel * PANEL);
            epilogue.store_panel(sums, PANEL, outputs, group * group_filters + panel * PANEL, width, filters, y);
        }
        residual.add(y, outputs, filters, grid.panels_of(task / groups));
    });
}

// 1 x 1 over many pixels. No two tasks share a pixel, so each scales its own, and the integers stay in cache.
template <bool VNNI>
void convolve_pointwise(const float* x, i64 pixels, int channels, const float* packed, int filters,
                        const Epilogue epilogue, Residual residual, float* y) {
    const Slabs slabs = {channels};
    TaskGrid grid(pixels, PIXELS, divide_up(filters, PANEL));
    i64 in_order[PIXELS];
    std::iota(in_order, in_order + PIXELS, 0);

    parallel_for(grid.tasks(), [&](i64 task) {
        Items outputs = grid.rows_of(task);
        int count = outputs.last - outputs.first;
        const QuantizedInput input(count, slabs, task_scratch.floats(QuantizedInput::floats_needed(count, slabs)));
        input.fill(x + outputs.first * channels, {0, divide_up(count, LANES)});
        for (i64 panel : grid.panels_of(task)) {
            alignas(64) float sums[PIXELS * PANEL];
            const float* weights = packed + panel * slabs.panel_size();
            int width = minimum<int>(PANEL, filters - panel * PANEL);
            bool in_registers = width == PANEL && is_leaky_relu(epilogue.activator.kind);
            int last = slabs.count() - 1;
            for (int slab = 0; slab < (in_registers ? last : last + 1); ++slab)
                multiply_rows<VNNI>(input.slab_of(in_order, slab), count, weights + slabs.slab_start(slab),
                                    slabs.pairs(slab), slab > 0, sums);
            if (in_registers) {
                i64 start = outputs.first * filters;
                PanelEpilogue<2, Whole> finish(epilogue, residual.from(start), panel * PANEL, filters, whole,
                                               y + start);
                multiply_rows_and_finish<VNNI>(input.slab_of(in_order, last), count, weights + slabs.slab_start(last),
                                               slabs.pairs(last), last > 0, sums, finish);
            } else {
                epilogue.store_panel(sums, PANEL, outputs, panel * PANEL, width, filters, y);
                residual.add(y, outputs, filters, {panel, panel + 1});
            }
        }
    });
}

// As conv_direct.
KERNEL void conv_direct_int16(const float* x, int batch, Window window, const float* packed, int filters, int groups,
                              const float* gain, const float* shift, int activation, int pool, const float* other,
                              int other_activation, int vnni, float* y) {
    Epilogue epilogue = {gain, shift, Activator(activation), bool(pool)};
    Residual residual = {other, other_activation};
    i64 pixels = window.input_index(batch, 0, 0);
    bool pointwise = window.size == 1 && window.stride == 1 && window.padding == 0 && groups == 1;
    if (pointwise && !pool && pixels > 2 * PIXELS) {
        auto convolve = vnni ? convolve_pointwise<true> : convolve_pointwise<false>;
        convolve(x, pixels, window.channels, packed, filters, epilogue, residual, y);
    } else {
        auto convolve = vnni ? convolve_direct<true> : convolve_direct<false>;
        convolve(x, batch, window, packed, filters, groups, epilogue, residual, y);
    }
}

// Winograd (common/winograd.h). The transforms are in float, and only the 36 GEMMs in integers. Unlike the float
// version it keeps its transformed filters, since scaling them for every pass would cost more than reading them.

using winograd::POSITIONS;

// weights [filters, 9, channels] -> packed [filters / PANEL, 36, a panel]; the filters fill whole panels.
KERNEL void pack_winograd_filters_int16(const float* weights, int filters, int channels, float* packed) {
    Slabs slabs = {channels};
    constexpr i64 STRIDE = winograd::spaced(SLAB * PANEL);
    parallel_for(i64(filters / PANEL) * slabs.count(), [&](i64 task) {
        i64 panel = task / slabs.count();
        int slab = task % slabs.count();
        int width = slabs.width(slab);
        float* taps = task_scratch.floats((9 + POSITIONS) * STRIDE);
        float* transformed = taps + 9 * STRIDE;
        for (int tap = 0; tap < 9; ++tap)
            transpose_block(weights + (panel * PANEL * 9 + tap) * channels + slab * SLAB, 9 * channels, PANEL, width,
                            taps + tap * STRIDE, PANEL);
        winograd::transform_filters(taps, STRIDE, width, transformed, STRIDE);
        for (int position = 0; position < POSITIONS; ++position)
            quantize_panel(transformed + position * STRIDE, width,
                           packed + (panel * POSITIONS + position) * slabs.panel_size() + slabs.slab_start(slab));
    });
}

template <bool VNNI>
void convolve_winograd(const float* x, int batch, Window window, const float* packed, int filters,
                       const Epilogue epilogue, Residual residual, float* y) {
    winograd::Tiling tiling(window);
    const Slabs slabs = {window.channels};
    TaskGrid grid(i64(batch) * tiling.down * tiling.across, TILES, filters / PANEL);
    i64 in_order[TILES];
    std::iota(in_order, in_order + TILES, 0);
    int widest = slabs.width(0);

    parallel_for(grid.tasks(), [&](i64 task) {
        Items tiles = grid.rows_of(task);
        int count = tiles.last - tiles.first;
        i64 float_stride = winograd::spaced(widest);
        i64 sum_stride = winograd::spaced(count * PANEL);
        i64 step_stride = slabs.count() * count;
        i64 value_stride = 2 * winograd::spaced(step_stride * widest / 2);
        float* floats = task_scratch.floats(POSITIONS * (float_stride + sum_stride + value_stride / 2 + step_stride));
        float* sums = floats + POSITIONS * float_stride;                           // [36, tiles, PANEL]
        short* values = reinterpret_cast<short*>(sums + POSITIONS * sum_stride);   // [36, slabs, tiles, widest]
        float* steps = sums + POSITIONS * (sum_stride + value_stride / 2);         // [36, slabs, tiles]

        for (int tile = 0; tile < count; ++tile) {
            Pixel corner = tiling.corner(tiles.first + tile);
            for (int slab = 0; slab < slabs.count(); ++slab) {
                int width = slabs.width(slab);
                i64 place = slab * count + tile;
                winograd::transform_input(x + slab * SLAB, window, corner, width, floats, float_stride, width, 0);
                quantize_rows(floats, float_stride, POSITIONS, width, values + place * widest, value_stride,
                              steps + place, step_stride);
            }
        }
        for (i64 panel : grid.panels_of(task)) {
            for (int position = 0; position < POSITIONS; ++position) {
                const float* weights = packed + (panel * POSITIONS + position) * slabs.panel_size();
                for (int slab = 0; slab < slabs.count(); ++slab) {
                    SlabRows rows = {values + position * value_stride + slab * count * widest, widest,
                                     steps + position * step_stride + slab * count, 1, in_order};
                    multiply_rows<VNNI>(rows, count, weights + slabs.slab_start(slab), slabs.pairs(slab), slab > 0,
                                        sums + position * sum_stride);
                }
            }
            for (int tile = 0; tile < count; ++tile)
                winograd::store_tile(sums + tile * PANEL, sum_stride, tiling.corner(tiles.first + tile), window,
                                     filters, panel * PANEL, epilogue, y);
        }
        winograd::add_residual(residual, tiles, window, filters, grid.panels_of(task), y);
    });
}

// As conv_direct_int16, for 3 x 3 at stride 1. The channels are whole vectors.
KERNEL void conv_winograd_int16(const float* x, int batch, Window window, const float* packed, int filters,
                                const float* gain, const float* shift, int activation, int pool, const float* other,
                                int other_activation, int vnni, float* y) {
    auto convolve = vnni ? convolve_winograd<true> : convolve_winograd<false>;
    Epilogue epilogue = {gain, shift, Activator(activation), bool(pool)};
    convolve(x, batch, window, packed, filters, epilogue, {other, other_activation}, y);
}

}  // namespace int16
