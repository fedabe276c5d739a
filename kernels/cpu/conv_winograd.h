// Winograd convolution, 3 x 3 at stride 1. common/winograd.h has the method and the transforms.
//
// Transformed filters are four times the size of plain ones, and deep layers are limited by reading them. So they
// are never stored: each task transforms a slab at a time, in cache. Channels are whole vectors, and filters
// whole panels.
#pragma once
#include <array>

#include "../common/winograd.h"
#include "conv_packing.h"
#include "epilogue.h"

namespace winograd {

// The distance between two positions' matrices. The spare line keeps the 36 out of each other's cache sets.
constexpr i64 spaced(i64 floats) { return (divide_up(floats, 16) | 1) * 16; }

// Transforms the square at (top, left) of one image, with zeros outside it. Its first `count` channels go to `out`:
// channel c of a position is at  position * position_stride + c / block * block_stride + c % block.
template <class Transform>
void transform_square(const float* image, int height, int width, int channels, int count, int top, int left,
                      float* out, i64 position_stride, int block, i64 block_stride) {
    constexpr int side = Transform::in;
    i64 row_stride = i64(width) * channels;
    i64 corner = top * row_stride + i64(left) * channels;
    auto transform = [&](auto inside) INLINED {
        for (int first = 0; first < count; first += block, out += block_stride)
            for (int c = 0; c < minimum(block, count - first); c += LANES) {
                // Walking pointers, since a table of the 72 offsets would lie on the stack.
                const float* column = image + corner + first + c - channels;
                const float* from;
                float* to = out + c;
                auto read = [&](int y, int x) INLINED {
                    if (y == 0) column = opaque(column + channels);
                    from = y == 0 ? column : opaque(from + row_stride);
                    if (x >= side - 4) __builtin_prefetch(from + 8 * i64(channels), 0, 2);  // two tiles ahead
                    return inside(y, x) ? whole.load(from) : Floats{};
                };
                auto write = [&](int, int, Floats v) INLINED {
                    whole.store(to, v);
                    to = opaque(to + position_stride);
                };
                transform_2d<Transform>(read, write);
            }
    };
    if (top >= 0 && left >= 0 && top + side <= height && left + side <= width)
        transform([](int, int) INLINED { return true; });
    else
        transform([&](int y, int x) INLINED {
            return unsigned(top + y) < unsigned(height) && unsigned(left + x) < unsigned(width);
        });
}

constexpr int SLAB = 1024 / PANEL;  // channels whose filters are transformed together
constexpr i64 SLAB_STRIDE = spaced(SLAB * PANEL);

// One slab of a panel [9, channels, PANEL] -> u [36, depth, PANEL]
inline void transform_filters(const float* slab, i64 tap_stride, int depth, float* u, i64 position_stride) {
    for (int i = 0; i < depth * PANEL; i += LANES)
        transform_2d<Filter>(
            [&](int y, int x) INLINED { return whole.load(slab + (3 * y + x) * tap_stride + i); },
            [&](int y, int x, Floats v) INLINED { whole.store(u + (6 * y + x) * position_stride + i, v); });
}

// A small image has so few tiles that storing the transformed filters would take longer than using them. Where there
// are 32 registers, they hold the sums of one row of positions for all tiles, and each filter is transformed
// on its way to them.
constexpr int FEW_TILES = 4;
constexpr bool HAS_32_REGISTERS = LANES == 16;
constexpr i64 FEW_V_STRIDE = spaced(FEW_TILES * SLAB);
constexpr i64 FEW_M_STRIDE = spaced(FEW_TILES * PANEL);

// m [36, tiles, PANEL] (+)= v [36, tiles, SLAB] * the transform of a slab, for one row and one vector of filters.
template <int ROW>
void multiply_row(const float* v, const float* slab, i64 tap_stride, bool resume, float* m, const float* ahead) {
    v += 6 * ROW * FEW_V_STRIDE;
    m += 6 * ROW * FEW_M_STRIDE;
    Floats sum[6][FEW_TILES];
    UNROLL for (int x = 0; x < 6; ++x)
        UNROLL for (int t = 0; t < FEW_TILES; ++t)
            sum[x][t] = resume ? whole.load(m + x * FEW_M_STRIDE + t * PANEL) : Floats{};
    _Pragma("GCC unroll 1") for (int k = 0; k < SLAB; ++k, ++v, slab += PANEL, ahead += PANEL) {
        UNROLL for (int i = 0; i < PANEL; i += 16) __builtin_prefetch(ahead + i, 0, 2);
        transform_2d<Filter>([&](int y, int x) INLINED { return whole.load(slab + (3 * y + x) * tap_stride); },
                             [&](int y, int x, Floats u) INLINED {
                                 if (y != ROW) return;
                                 UNROLL for (int t = 0; t < FEW_TILES; ++t)
                                     sum[x][t] += v[x * FEW_V_STRIDE + t * SLAB] * u;
                             });
    }
    UNROLL for (int x = 0; x < 6; ++x)
        UNROLL for (int t = 0; t < FEW_TILES; ++t) whole.store(m + x * FEW_M_STRIDE + t * PANEL, sum[x][t]);
}

// The same for a whole slab of a panel. The first nine of its twelve rounds each prefetch one tap of the `next` slab.
inline void multiply_few_tiles(const float* v, const float* slab, const float* next, i64 tap_stride, bool resume,
                               float* m) {
    constexpr std::array rows = {multiply_row<0>, multiply_row<1>, multiply_row<2>,
                                 multiply_row<3>, multiply_row<4>, multiply_row<5>};
    for (int round = 0; round < 12; ++round) {
        int lane = round / 6 * LANES;
        rows[round % 6](v, slab + lane, tap_stride, resume, m + lane, next + minimum(round, 8) * tap_stride);
    }
}

// The 6 x 6 inputs of the tile at `corner`, for the first `count` channels from x on.
inline void transform_input(const float* x, Window window, Pixel corner, int count, float* out, i64 position_stride,
                            int block, i64 block_stride) {
    const float* image = x + window.input_index(corner.image, 0, 0) * window.channels;
    transform_square<Input>(image, window.height, window.width, window.channels, count,
                            corner.y - window.padding, corner.x - window.padding, out, position_stride, block,
                            block_stride);
}

// Turns one tile's sums for one panel into pixels, and stores those that lie in the image.
inline void store_tile(const float* sums, i64 position_stride, Pixel corner, Window window, int filters, int first,
                       const Epilogue epilogue, const Residual residual, float* y) {
    int side = epilogue.pool ? 2 : 1;
    int height = window.out_height / side;
    int width = window.out_width / side;
    int rows = height - corner.y / side;
    int columns = width - corner.x / side;
    float* out = y + ((i64(corner.image) * height + corner.y / side) * width + corner.x / side) * filters;
    const Activator other_activator(residual.activation);
    bool usual = rows >= 4 / side && columns >= 4 / side && is_leaky_relu(epilogue.activator.kind);
    for (int filter = first; filter < first + PANEL; filter += LANES, sums += LANES) {
        Floats gain = epilogue.gain ? whole.load(epilogue.gain + filter) : splat(1);
        Floats shift = epilogue.shift ? whole.load(epilogue.shift + filter) : Floats{};
        Floats z[4][4];
        const float* column = sums - position_stride;
        const float* from;
        auto read = [&](int i, int) INLINED {
            if (i == 0) column = opaque(column + position_stride);
            from = i == 0 ? column : opaque(from + 6 * position_stride);
            return whole.load(from);
        };
        transform_2d<Output<4>>(read, [&](int i, int j, Floats v) INLINED { z[i][j] = v * gain + shift; });
        auto square = [&](int i, int j) INLINED {
            return pooled(pooled(z[2 * i][2 * j], z[2 * i][2 * j + 1]),
                          pooled(z[2 * i + 1][2 * j], z[2 * i + 1][2 * j + 1]));
        };
        auto store = [&](int i, int j, Floats value) INLINED {
            float* pixel = out + filter + i * opaque(i64(width) * filters) + j * opaque(i64(filters));
            __builtin_prefetch(pixel + 8 / side * filters, 1, 2);  // two tiles ahead
            if (residual.other) {
                const float* other = residual.other + (pixel - y);
                __builtin_prefetch(other + 8 * filters, 0, 2);
                value = other_activator.leaky_relu(value + whole.load(other));
            }
            whole.store(pixel, value);
        };
        if (usual && epilogue.pool) {
            UNROLL for (int i = 0; i < 4; ++i) store(i / 2, i % 2, epilogue.activator.leaky_relu(square(i / 2, i % 2)));
        } else if (usual) {
            UNROLL for (int i = 0; i < 16; ++i) store(i / 4, i % 4, epilogue.activator.leaky_relu(z[i / 4][i % 4]));
        } else {
            Floats values[4][4];  // in memory, which the sums above then need not be
            UNROLL for (int i = 0; i < 16; ++i) values[i / 4][i % 4] = z[i / 4][i % 4];
            if (epilogue.pool) UNROLL for (int i = 0; i < 4; ++i) values[i / 2][i % 2] = square(i / 2, i % 2);
            for (int i = 0; i < minimum(4 / side, rows); ++i)
                for (int j = 0; j < minimum(4 / side, columns); ++j)
                    store(i, j, epilogue.activator.forward(values[i][j]));
        }
    }
}

// As conv_direct, for 3 x 3 at stride 1.
KERNEL void conv_winograd(const float* x, int batch, Window window, const float* packed, int filters, const float* gain,
                          const float* shift, int activation, int pool, const float* other, int other_activation,
                          float* y) {
    Tiling tiling(window);
    TaskGrid grid(i64(batch) * tiling.down * tiling.across, 66, filters / PANEL);
    int slab = minimum(SLAB, window.channels);
    int slabs = divide_up(window.channels, slab);
    i64 tap_stride = i64(window.channels) * PANEL;

    parallel_for(grid.tasks(), [&](i64 task) {
        Items tiles = grid.rows_of(task);
        int count = tiles.last - tiles.first;
        i64 v_stride = spaced(count * slab);
        i64 m_stride = spaced(count * PANEL);
        float* u = task_scratch.floats(POSITIONS * (SLAB_STRIDE + m_stride + slabs * v_stride));
        float* m = u + POSITIONS * SLAB_STRIDE;  // [36, tiles, PANEL]
        float* v = m + POSITIONS * m_stride;     // [slabs, 36, tiles, slab]

        for (int t = 0; t < count; ++t) {
            Pixel p = tiling.corner(tiles.first + t);
            transform_input(x, window, p, window.channels, v + t * slab, v_stride, slab, POSITIONS * v_stride);
        }
        for (i64 panel : grid.panels_of(task)) {
            for (int s = 0; s < slabs; ++s) {
                int depth = minimum(slab, window.channels - s * slab);
                const float* weights = packed + panel * 9 * tap_stride + s * slab * PANEL;
                const float* next = s + 1 < slabs ? weights + slab * PANEL : packed + (panel + 1) * 9 * tap_stride;
                if (HAS_32_REGISTERS && count == FEW_TILES && depth == SLAB) {
                    multiply_few_tiles(v + s * POSITIONS * v_stride, weights, next, tap_stride, s > 0, m);
                    continue;
                }
                transform_filters(weights, tap_stride, depth, u, SLAB_STRIDE);
                for (int position = 0; position < POSITIONS; ++position) {
                    const float* rows = v + (s * POSITIONS + position) * v_stride;
                    float* sums = m + position * m_stride;
                    // Each of the 36 rounds fetches a quarter of one of the next slab's 9 taps.
                    Lookahead ahead(next + position / 4 * tap_stride + position % 4 * slab * PANEL / 4,
                                    slab * PANEL / 4, divide_up(count, TILE_ROWS));
                    for_tiles(count, [&](int first, auto tile) INLINED {
                        ahead.step();
                        tile.aim([&](int r) INLINED { return rows + (first + r) * slab; });
                        tile.start(sums + first * PANEL, PANEL, s > 0);
                        tile.multiply_add(0, 1, u + position * SLAB_STRIDE, PANEL, depth);
                        tile.store(sums + first * PANEL, PANEL);
                    });
                }
            }
            for (int t = 0; t < count; ++t)
                store_tile(m + t * PANEL, m_stride, tiling.corner(tiles.first + t), window, filters, panel * PANEL,
                           {gain, shift, Activator(activation), bool(pool)}, {other, other_activation}, y);
        }
    });
}

}  // namespace winograd
