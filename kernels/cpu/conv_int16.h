// Convolution with 16-bit integer products (int16.h), for inference. Inputs, outputs and epilogues stay in float.
#pragma once
#include <numeric>

#include "conv_winograd.h"
#include "int16.h"

namespace int16 {

constexpr int PIXELS = 96;  // multiplied together in the direct convolution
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

// One group's channels of a run of input pixels, as integers. A last row of zeros is the padding.
struct QuantizedInput {
    Slabs slabs;
    i64 first_pixel;
    i64 padding_row;
    float* steps;   // [rows, slabs]
    short* values;  // [rows, padded length]

    static i64 step_floats(i64 rows, Slabs slabs) { return divide_up((rows + 1) * slabs.count(), 16) * 16; }
    static i64 floats_needed(Items pixels, Slabs slabs) {
        i64 rows = pixels.last - pixels.first;
        return step_floats(rows, slabs) + (rows + 1) * slabs.padded_length() / 2;
    }

    // x starts at the group's first channel, and has `stride` floats a pixel.
    QuantizedInput(const float* x, i64 stride, Items pixels, Slabs slabs, float* space)
        : slabs(slabs),
          first_pixel(pixels.first),
          padding_row(pixels.last - pixels.first),
          steps(space),
          values(reinterpret_cast<short*>(space + step_floats(padding_row, slabs))) {
        for (i64 first = 0; first < padding_row; first += LANES)
            for (int slab = 0; slab < slabs.count(); ++slab)
                quantize_rows(x + (first_pixel + first) * stride + slab * SLAB, stride,
                              minimum<i64>(LANES, padding_row - first), slabs.width(slab), row(first, slab),
                              slabs.padded_length(), step(first, slab), slabs.count(),
                              /*ahead=*/maximum<i64>(LANES * stride, 2048));
        std::memset(step(padding_row, 0), 0, sizeof(float) * slabs.count());
        std::memset(row(padding_row, 0), 0, sizeof(short) * slabs.padded_length());
    }

    short* row(i64 index, int slab) const { return values + index * slabs.padded_length() + slab * SLAB; }
    float* step(i64 index, int slab) const { return steps + index * slabs.count() + slab; }
    SlabRows slab_of(const i64* indices, int slab) const {
        return {row(0, slab), slabs.padded_length(), step(0, slab), slabs.count(), indices};
    }
};

// The stored outputs of a convolution, each of which is side x side sums: 2 with pooling, and else 1.
struct Outputs {
    Window window, stored;
    int side;

    Outputs(Window window, bool pool) : window(window), stored(window), side(pool ? 2 : 1) {
        stored.out_height /= side;
        stored.out_width /= side;
    }

    bool pointwise() const { return window.size == 1 && window.stride == 1 && window.padding == 0 && side == 1; }

    // The input pixels that a run of them reads. Unless it is pointwise, those are whole lines.
    Items inputs_of(Items outputs) const {
        if (pointwise()) return outputs;
        Pixel first = stored.output_pixel(outputs.first);
        Pixel last = stored.output_pixel(outputs.last - 1);
        int top = first.y * side * window.stride - window.padding;
        int bottom = (last.y * side + side - 1) * window.stride - window.padding + window.size;
        return {window.input_index(first.image, clamp(top, 0, window.height), 0),
                window.input_index(last.image, clamp(bottom, 0, window.height), 0)};
    }

    // rows [taps, count] gets the row of the input that each tap of each sum falls on.
    void find_rows(Items outputs, int count, const QuantizedInput& input, i64* rows) const {
        if (pointwise()) return std::iota(rows, rows + count, outputs.first - input.first_pixel);
        Pixel p = stored.output_pixel(outputs.first);
        for (int i = 0; i < count; stored.advance(p))
            for (int corner = 0; corner < side * side; ++corner, ++i) {
                int top = (p.y * side + corner / 2) * window.stride - window.padding;
                int left = (p.x * side + corner % 2) * window.stride - window.padding;
                i64* row = rows + i;
                for (int y = top; y < top + window.size; ++y)
                    for (int x = left; x < left + window.size; ++x, row += count)
                        *row = window.inside(y, x) ? window.input_index(p.image, y, x) - input.first_pixel
                                                   : input.padding_row;
            }
    }
};

// Each tap of the window is a GEMM over the channels, of whichever pixels it falls on. A task scales the input that it
// needs, so that the integers stay in its cache. It takes several lines, since it shares their edges with others.
template <bool VNNI>
void convolve_direct(const float* x, int batch, Window window, const float* packed, int filters, int groups,
                     const Epilogue epilogue, Residual residual, float* y) {
    const Slabs slabs = {window.channels / groups};
    const Outputs all(window, epilogue.pool);
    int taps = window.size * window.size;
    int group_filters = filters / groups;
    int panels = divide_up(group_filters, PANEL);
    int block = PIXELS / (all.side * all.side);
    int band = all.pointwise() ? block : maximum(block, 4 * all.stored.out_width);
    TaskGrid grid(all.stored.output_index(batch, 0, 0), band, panels);

    parallel_for(grid.tasks() * groups, [&](i64 task) {
        int group = task % groups;
        Items own = grid.rows_of(task / groups);
        Items inputs = all.inputs_of(own);
        i64 table_floats = 2 * taps * PIXELS;
        float* space = task_scratch.floats(table_floats + QuantizedInput::floats_needed(inputs, slabs));
        i64* rows = reinterpret_cast<i64*>(space);
        const QuantizedInput input(x + group * slabs.length, window.channels, inputs, slabs, space + table_floats);

        i64 blocks = divide_up(own.last - own.first, block);
        for (i64 number = 0; number < blocks; ++number) {
            Items run = run_of(own.last - own.first, blocks, number);
            Items outputs = {own.first + run.first, own.first + run.last};
            int count = (run.last - run.first) * all.side * all.side;
            all.find_rows(outputs, count, input, rows);

            for (i64 panel : grid.panels_of(task / groups)) {
                alignas(64) float sums[PIXELS * PANEL];
                int first_filter = group * group_filters + panel * PANEL;
                int width = minimum<int>(PANEL, group_filters - panel * PANEL);
                bool in_registers = width == PANEL && !epilogue.pool && is_leaky_relu(epilogue.activator.kind);
                for (int tap = 0; tap < taps; ++tap)
                    for (int slab = 0; slab < slabs.count(); ++slab) {
                        SlabRows a = input.slab_of(rows + tap * count, slab);
                        const float* b = packed + ((group * panels + panel) * taps + tap) * slabs.panel_size() +
                                         slabs.slab_start(slab);
                        bool resume = tap > 0 || slab > 0;
                        if (in_registers && tap == taps - 1 && slab == slabs.count() - 1) {
                            i64 start = outputs.first * filters;
                            PanelEpilogue<2, Whole> finish(epilogue, residual.from(start), first_filter, filters, whole,
                                                           y + start);
                            multiply_rows_and_finish<VNNI>(a, count, b, slabs.pairs(slab), resume, sums, finish);
                        } else {
                            multiply_rows<VNNI>(a, count, b, slabs.pairs(slab), resume, sums);
                        }
                    }
                if (in_registers) continue;
                epilogue.store_panel(sums, PANEL, outputs, first_filter, width, filters, y);
                residual.add(y, outputs, filters, {panel, panel + 1});
            }
        }
    });
}

// As conv_direct.
KERNEL void conv_direct_int16(const float* x, int batch, Window window, const float* packed, int filters, int groups,
                              const float* gain, const float* shift, int activation, int pool, const float* other,
                              int other_activation, int vnni, float* y) {
    auto convolve = vnni ? convolve_direct<true> : convolve_direct<false>;
    Epilogue epilogue = {gain, shift, Activator(activation), bool(pool)};
    convolve(x, batch, window, packed, filters, groups, epilogue, {other, other_activation}, y);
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
                                     filters, panel * PANEL, epilogue, residual, y);
        }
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
