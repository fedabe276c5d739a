// Matrix products, row-major:  C[m, n] (+)= A[m, k] * B[k, n],  `products` times over.
#pragma once
#include "tile.h"
#include "transpose.h"

struct Gemm {
    int m, n, k, products;
    int a_transposed, b_transposed;  // stored as [k, m] and [n, k]; never both
    int a_stride, b_stride, c_stride;  // from row to row
    int a_next, b_next, c_next;        // from product to product
    int accumulate;
};

// ROWS rows of A times 4 rows of a transposed B, as dot products.
template <int ROWS> INLINE void dot_rows(const float* a, i64 a_stride, const float* const* b, int depth, float* sums) {
    Floats sum[ROWS][4] = {};
    for_vectors(depth, [&](int k, auto lanes) INLINED {
        Floats rows[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) rows[r] = lanes.load(a + r * a_stride + k);
        UNROLL for (int j = 0; j < 4; ++j) {
            __builtin_prefetch(b[j] + k + 256);
            Floats column = lanes.load(b[j] + k);
            UNROLL for (int r = 0; r < ROWS; ++r) sum[r][j] += rows[r] * column;
        }
    });
    UNROLL for (int r = 0; r < ROWS; ++r)
        UNROLL for (int j = 0; j < 4; ++j) sums[4 * r + j] = sum_of_lanes(sum[r][j]);
}

// The forward pass of [connected] and [local]. Their weights are far larger than any cache and meet only a few
// rows, so they are read once, where they lie, with no packing.
inline void gemm_by_dots(const float* a, const float* b, Gemm g, float* c) {
    constexpr int DEPTH = 4096;
    i64 fours = divide_up(g.n, 4);
    parallel_runs(g.products * fours, [&](Items items) {
        for (i64 item : items) {
            i64 product = item / fours, first = item % fours * 4;
            for (int k = 0; k < g.k; k += DEPTH) {
                const float* columns[4];
                for (int j = 0; j < 4; ++j)
                    columns[j] = b + product * g.b_next + lesser<i64>(first + j, g.n - 1) * g.b_stride + k;
                for (i64 row = 0; row < g.m; row += 3) {
                    float sums[12];
                    const float* rows = a + product * g.a_next + row * g.a_stride + k;
                    int height = lesser<i64>(3, g.m - row), depth = lesser(DEPTH, g.k - k);
                    if (height == 3) dot_rows<3>(rows, g.a_stride, columns, depth, sums);
                    else if (height == 2) dot_rows<2>(rows, g.a_stride, columns, depth, sums);
                    else dot_rows<1>(rows, g.a_stride, columns, depth, sums);
                    for (int r = 0; r < height; ++r)
                        for (int j = 0; j < lesser<i64>(4, g.n - first); ++j) {
                            float& out = c[product * g.c_next + (row + r) * g.c_stride + first + j];
                            out = sums[4 * r + j] + (k > 0 || g.accumulate ? out : 0);
                        }
                }
            }
        }
    });
}

// x [depth, width] -> panels [width / PANEL, depth, PANEL], padded with zeros.
inline void pack_panels(const float* x, i64 stride, int depth, int width, float* panels) {
    if (width % PANEL) std::memset(panels + i64(width / PANEL) * depth * PANEL, 0, sizeof(float) * depth * PANEL);
    for (int k = 0; k < depth; ++k)
        for_vectors(width, [&](int j, auto lanes) INLINED {
            __builtin_prefetch(x + (k + 4) * stride + j);
            whole.store(panels + (i64(j / PANEL) * depth + k) * PANEL + j % PANEL, lanes.load(x + k * stride + j));
        });
}

// One task's block of C. B is packed a slab at a time, small enough to stay in the second-level cache.
inline void gemm_block(const float* a, const float* b, Gemm g, float* c) {
    int slab = clamped(32768 / g.n, 32, 256), panels = divide_up(g.n, PANEL);
    float* packed_b = task_scratch.floats(i64(panels + (g.a_transposed ? divide_up(g.m, PANEL) : 0)) * slab * PANEL);
    float* packed_a = packed_b + i64(panels) * slab * PANEL;
    for (i64 k = 0; k < g.k; k += slab) {
        int depth = lesser<i64>(slab, g.k - k);
        bool resume = k > 0 || g.accumulate;
        pack_panels(b + k * g.b_stride, g.b_stride, depth, g.n, packed_b);
        if (g.a_transposed) pack_panels(a + k * g.a_stride, g.a_stride, depth, g.m, packed_a);
        for_tiles(g.m, [&](int first, auto tile) INLINED {
            tile.aim([&](int r) INLINED {
                i64 row = first + r;
                return g.a_transposed ? packed_a + row / PANEL * depth * PANEL + row % PANEL : a + row * g.a_stride + k;
            });
            for (int panel = 0; panel < panels; ++panel) {
                float *out = c + i64(first) * g.c_stride + panel * PANEL, edge[TILE_ROWS * PANEL];
                int width = g.n - panel * PANEL;
                bool ragged = width < PANEL;
                if (ragged && resume) pack_panels(out, g.c_stride, tile.rows, width, edge);
                tile.start(ragged ? edge : out, ragged ? PANEL : g.c_stride, resume);
                tile.multiply_add(0, g.a_transposed ? PANEL : 1, packed_b + i64(panel) * depth * PANEL, PANEL, depth);
                tile.store(ragged ? edge : out, ragged ? PANEL : g.c_stride);
                if (ragged)
                    for (i64 r = 0; r < tile.rows; ++r) copy_floats(edge + r * PANEL, width, out + r * g.c_stride);
            }
        });
    }
}

// Adds `parts` dense [rows, width] matrices, in order, to c.
inline void add_parts(const float* sums, int parts, i64 rows, int width, float* c, i64 stride, bool accumulate) {
    parallel_runs(rows, [&](Items run) {
        for (i64 row : run)
            for_vectors(width, [&](int j, auto lanes) INLINED {
                Floats total = accumulate ? lanes.load(c + row * stride + j) : Floats{};
                for (int part = 0; part < parts; ++part) total += lanes.load(sums + (part * rows + row) * width + j);
                lanes.store(c + row * stride + j, total);
            });
    });
}

inline void gemm(const float* a, const float* b, Gemm g, float* c) {
    if (g.b_transposed) return gemm_by_dots(a, b, g, c);

    // With few rows or little depth, memory is the limit, and long runs along a row suit it best.
    int block_rows = 192, block_width = lesser(g.m, g.k) <= 32 ? 1024 : 256;
    i64 down = divide_up(g.m, block_rows), across = divide_up(g.n, block_width);
    // A weight gradient can be one small block summed over a million pixels. Then the sum is shared out.
    int parts = g.products > 1 ? 1 : clamped<i64>(g.k / 512, 1, divide_up(16, down * across));
    float* sums = parts > 1 ? job_scratch.floats(i64(parts) * g.m * g.n) : nullptr;

    parallel_for(g.products * parts * down * across, [&](i64 task) {
        i64 product = task / across / down / parts, part = task / across / down % parts;
        i64 left = task % across * block_width;
        Items rows = run_of(g.m, down, task / across % down), depth = run_of(g.k, parts, part);
        Gemm block = g;
        block.m = rows.last - rows.first, block.n = lesser<i64>(block_width, g.n - left);
        block.k = depth.last - depth.first;
        if (sums) block.c_stride = g.n, block.accumulate = 0;
        i64 a_at = g.a_transposed ? depth.first * g.a_stride + rows.first : rows.first * g.a_stride + depth.first;
        float* out = sums ? sums + part * g.m * g.n : c + product * g.c_next;
        gemm_block(a + product * g.a_next + a_at, b + product * g.b_next + depth.first * g.b_stride + left, block,
                   out + rows.first * block.c_stride + left);
    });
    if (sums) add_parts(sums, parts, g.m, g.n, c, g.c_stride, g.accumulate);
}
