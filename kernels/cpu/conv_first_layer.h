// A network's first convolution, over a picture's three channels, and its weights' gradient.
//
// Its sums have so few terms that a padded copy of the whole input, or a pass over the sums for the epilogue, would
// cost as much as they do. So each task pads only the lines at hand, and the epilogue runs in the registers.
#pragma once
#include "conv_packing.h"
#include "epilogue.h"

namespace first_layer {

constexpr int CHANNELS = 3;
constexpr int SUMS = LANES == 16 ? 16 : 12;  // the vectors of sums in a tile

// Some lines of one image with their padding written out. The last tile of a line may read into more zeros.
struct PaddedLines {
    Window window;
    i64 stride;
    float* values;

    static i64 stride_for(Window window) {
        return (window.width + 2 * window.padding + SUMS * window.stride) * i64(window.channels);
    }

    PaddedLines(Window window, int count, float* space) : window(window), stride(stride_for(window)), values(space) {
        std::memset(values, 0, sizeof(float) * count * stride);
    }

    void fill(const float* x, int image, int top, int count) const {
        i64 length = i64(window.width) * window.channels;
        for (int r = 0; r < count; ++r) {
            float* out = values + r * stride + window.padding * window.channels;
            if (!window.inside(top + r, 0)) std::memset(out, 0, sizeof(float) * length);
            else copy_floats(x + window.input_index(image, top + r, 0) * window.channels, length, out);
        }
    }
};

// One line of y for one panel. With SIDE 2, that is two lines of the convolution, pooled.
template <int STRIDE, int SIDE, int VECTORS, class Access>
void convolve_line(const PaddedLines lines, const float* panel, int first_filter, int filters, Access last,
                   const Epilogue epilogue, float* y) {
    constexpr int OUTPUTS = SUMS / VECTORS / SIDE / SIDE;
    constexpr int STEP = STRIDE * CHANNELS;
    int size = lines.window.size;
    int width = lines.window.out_width / SIDE;
    const PanelEpilogue<VECTORS, Access> finish(epilogue, Residual(), first_filter, filters, last, y);

    for (int first = 0; first < width; first += OUTPUTS) {
        Floats sum[SIDE][OUTPUTS * SIDE][VECTORS] = {};
        const float* weights = panel;
        for (int ky = 0; ky < size; ++ky) {
            const float* in = lines.values + ky * lines.stride + first * SIDE * STEP;
            _Pragma("GCC unroll 1") for (int k = 0; k < size * CHANNELS; ++k, ++in, weights += PANEL) {
                in = opaque(in);  // or inputs would be kept for later taps
                UNROLL for (int r = 0; r < SIDE; ++r)
                    UNROLL for (int i = 0; i < OUTPUTS * SIDE; ++i)
                        UNROLL for (int v = 0; v < VECTORS; ++v)
                            sum[r][i][v] += in[r * STRIDE * lines.stride + i * STEP] * whole.load(weights + v * LANES);
            }
        }
        UNROLL for (int i = 0; i < OUTPUTS; ++i)
            UNROLL for (int v = 0; v < VECTORS; ++v) {
                Floats best = finish.scaled(sum[0][i * SIDE][v], v);
                UNROLL for (int corner = 1; corner < SIDE * SIDE; ++corner)
                    best = pooled(best, finish.scaled(sum[corner / SIDE][i * SIDE + corner % SIDE][v], v));
                if (first + i < width) finish.store(best, first + i, v);
            }
    }
}

inline bool applies(Window window, int groups, int activation) {
    bool usual_stride = window.stride == 1 || window.stride == 2;
    return window.channels == CHANNELS && groups == 1 && usual_stride && is_leaky_relu(activation);
}

template <int STRIDE, int SIDE>
void convolve_lines(const float* x, int batch, Window window, const float* packed, int filters, Epilogue epilogue,
                    float* y) {
    int height = window.out_height / SIDE;
    int lines_read = window.size + (SIDE - 1) * STRIDE;
    i64 panel_size = window.size * window.size * CHANNELS * PANEL;
    parallel_runs(i64(batch) * height, [&](Items run) {
        const PaddedLines lines(window, lines_read, task_scratch.floats(lines_read * PaddedLines::stride_for(window)));
        for (i64 line : run) {
            lines.fill(x, line / height, line % height * SIDE * STRIDE - window.padding, lines_read);
            float* out = y + line * (window.out_width / SIDE) * filters;
            for (int first = 0; first < filters; first += PANEL)
                with_panel_width(filters - first, [&](auto vectors, auto last) {
                    convolve_line<STRIDE, SIDE, decltype(vectors)::value>(lines, packed + first / PANEL * panel_size,
                                                                          first, filters, last, epilogue, out);
                });
        }
    });
}

inline void convolve(const float* x, int batch, Window window, const float* packed, int filters, Epilogue epilogue,
                     float* y) {
    auto plain = window.stride == 1 ? convolve_lines<1, 1> : convolve_lines<2, 1>;
    auto pooling = window.stride == 1 ? convolve_lines<1, 2> : convolve_lines<2, 2>;
    (epilogue.pool ? pooling : plain)(x, batch, window, packed, filters, epilogue, y);
}

}  // namespace first_layer

// For any few channels. A tile's rows are cells of the window, and its K runs along a line of the image.
KERNEL void conv_direct_weight_gradient(const float* x, const float* dy, int batch, Window window, int filters,
                                        float* dw) {
    using first_layer::PaddedLines;
    int row = window.size * window.channels;
    int cells = window.size * row;
    int parts = minimum(32, batch * window.out_height);
    int panels = divide_up(filters, PANEL);
    int padded = panels * PANEL;
    i64 size = i64(cells) * filters;
    i64 line_size = i64(window.out_width) * filters;
    float* sums = job_scratch.floats(parts * size);

    parallel_for(parts, [&](i64 part) {
        float* partial = task_scratch.floats(cells * padded + window.size * PaddedLines::stride_for(window));
        const PaddedLines input(window, window.size, partial + cells * padded);
        Items lines = run_of(i64(batch) * window.out_height, parts, part);
        for (i64 line : lines) {
            int top = line % window.out_height * window.stride - window.padding;
            input.fill(x, line / window.out_height, top, window.size);
            auto cell = [&](int i) INLINED { return input.values + i / row * input.stride + i % row; };
            const float* gradient = dy + line * line_size;
            Lookahead ahead(gradient + line_size, line_size, panels * divide_up(cells, TILE_ROWS));
            multiply_in_place(cell, window.stride * window.channels, gradient, filters, cells, filters,
                              window.out_width, /*resume=*/line > lines.first, partial, padded, ahead);
        }
        transpose_block(partial, padded, cells, filters, sums + part * size, cells);
    });
    add_parts(sums, parts, filters, cells, dw, cells, true);
}
