// The CPU's GEMM, row-major:  C[m, n] (+)= A[m, k] * B[k, n],  `batch` times over.
#pragma once
#include "microkernel.h"
#include "transpose.h"

struct Gemm {
    int m, n, k, batch;
    int lda, ldb, ldc;                 // from one row to the next, as stored
    int stride_a, stride_b, stride_c;  // from one matrix of the batch to the next
    int transpose_a, transpose_b;      // stored as [k, m] and [n, k]; never both
    int accumulate;
};

// ROWS rows of A times 4 rows of a transposed B, as dot products.
template <int ROWS> INLINE void dot_rows(const float* a, i64 lda, const float* const* b, int k_count, float* sums) {
    Floats sum[ROWS][4] = {};
    for_vectors(k_count, [&](int k, auto vec) INLINED {
        Floats rows[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) rows[r] = vec.load(a + r * lda + k);
        UNROLL for (int j = 0; j < 4; ++j) {
            __builtin_prefetch(b[j] + k + 256);
            Floats column = vec.load(b[j] + k);
            UNROLL for (int r = 0; r < ROWS; ++r) sum[r][j] += rows[r] * column;
        }
    });
    UNROLL for (int r = 0; r < ROWS; ++r)
        UNROLL for (int j = 0; j < 4; ++j) sums[4 * r + j] = sum_of_lanes(sum[r][j]);
}

// The forward pass of [connected] and [local]. Their weights are far larger than any cache and meet only a few
// rows, so they are read once, where they lie, with no packing.
inline void gemm_by_dots(const float* a, const float* b, Gemm shape, float* c) {
    constexpr int K_BLOCK = 4096;
    constexpr int ROWS = 66;  // of A at a time, so that the many rows of im2col stay in cache while B passes
    i64 column_blocks = divide_up(shape.n, 4);
    i64 row_blocks = divide_up(shape.m, ROWS);
    parallel_runs(shape.batch * row_blocks * column_blocks, [&](Items items) {
        for (i64 item : items) {
            i64 matrix = item / column_blocks / row_blocks;
            i64 top = item / column_blocks % row_blocks * ROWS;
            i64 first = item % column_blocks * 4;
            for (int k = 0; k < shape.k; k += K_BLOCK) {
                const float* columns[4];
                for (int j = 0; j < 4; ++j)
                    columns[j] = b + matrix * shape.stride_b + minimum<i64>(first + j, shape.n - 1) * shape.ldb + k;
                for (i64 row = top; row < minimum<i64>(top + ROWS, shape.m); row += 3) {
                    float sums[12];
                    const float* rows = a + matrix * shape.stride_a + row * shape.lda + k;
                    int height = minimum<i64>(3, shape.m - row);
                    int k_count = minimum(K_BLOCK, shape.k - k);
                    if (height == 3) dot_rows<3>(rows, shape.lda, columns, k_count, sums);
                    else if (height == 2) dot_rows<2>(rows, shape.lda, columns, k_count, sums);
                    else dot_rows<1>(rows, shape.lda, columns, k_count, sums);
                    for (int r = 0; r < height; ++r)
                        for (int j = 0; j < minimum<i64>(4, shape.n - first); ++j) {
                            float& out = c[matrix * shape.stride_c + (row + r) * shape.ldc + first + j];
                            out = sums[4 * r + j] + (k > 0 || shape.accumulate ? out : 0);
                        }
                }
            }
        }
    });
}

// x [K, width] -> panels [width / PANEL, K, PANEL], padded with zeros.
inline void pack_panels(const float* x, i64 stride, int k_count, int width, float* panels) {
    if (width % PANEL) std::memset(panels + i64(width / PANEL) * k_count * PANEL, 0, sizeof(float) * k_count * PANEL);
    for (int k = 0; k < k_count; ++k)
        for_vectors(width, [&](int j, auto vec) INLINED {
            __builtin_prefetch(x + (k + 4) * stride + j);
            whole.store(panels + (i64(j / PANEL) * k_count + k) * PANEL + j % PANEL, vec.load(x + k * stride + j));
        });
}

// One task's block of C. B is packed a slab at a time, small enough to stay in the second-level cache.
inline void gemm_block(const float* a, const float* b, Gemm shape, float* c) {
    int slab = clamp(32768 / shape.n, 32, 256);
    int panels = divide_up(shape.n, PANEL);
    i64 a_panels = shape.transpose_a ? divide_up(shape.m, PANEL) : 0;
    float* packed_b = task_scratch.floats((panels + a_panels) * slab * PANEL);
    float* packed_a = packed_b + i64(panels) * slab * PANEL;
    for (i64 k = 0; k < shape.k; k += slab) {
        int k_count = minimum<i64>(slab, shape.k - k);
        bool resume = k > 0 || shape.accumulate;
        pack_panels(b + k * shape.ldb, shape.ldb, k_count, shape.n, packed_b);
        if (shape.transpose_a) pack_panels(a + k * shape.lda, shape.lda, k_count, shape.m, packed_a);
        for_tiles(shape.m, [&](int first, auto tile) INLINED {
            tile.aim([&](int r) INLINED {
                i64 row = first + r;
                return shape.transpose_a ? packed_a + row / PANEL * k_count * PANEL + row % PANEL
                                         : a + row * shape.lda + k;
            });
            for (int panel = 0; panel < panels; ++panel) {
                float* out = c + i64(first) * shape.ldc + panel * PANEL;
                float edge[TILE_ROWS * PANEL];
                int width = shape.n - panel * PANEL;
                bool ragged = width < PANEL;
                if (ragged && resume) pack_panels(out, shape.ldc, tile.rows, width, edge);
                tile.start(ragged ? edge : out, ragged ? PANEL : shape.ldc, resume);
                const float* b_panel = packed_b + i64(panel) * k_count * PANEL;
                tile.multiply_add(0, shape.transpose_a ? PANEL : 1, b_panel, PANEL, k_count);
                tile.store(ragged ? edge : out, ragged ? PANEL : shape.ldc);
                if (ragged)
                    for (i64 r = 0; r < tile.rows; ++r) copy_floats(edge + r * PANEL, width, out + r * shape.ldc);
            }
        });
    }
}

// sums [m, stride] (+)= A' B for one run of K, with no packing. Row i of A' starts at row(i), and moves by a_step.
template <class Row>
INLINE void multiply_in_place(Row row, i64 a_step, const float* b, i64 ldb, int m, int n, int k_count, bool resume,
                              float* sums, i64 stride, Lookahead& ahead) {
    for (int left = 0; left < n; left += PANEL)
        with_panel_width(n - left, [&](auto vectors, auto last) INLINED {
            for_tiles<decltype(vectors)::value>(m, [&](int first, auto tile) INLINED {
                ahead.step();
                tile.aim([&](int r) INLINED { return row(first + r); });
                tile.start(sums + first * stride + left, stride, resume);
                tile.multiply_add(0, a_step, b + left, ldb, k_count, last);
                tile.store(sums + first * stride + left, stride);
            });
        });
}

// The weight gradient of a layer with few channels or filters. Packing would cost more than multiplying.
inline void thin_gemm_block(const float* a, const float* b, Gemm shape, float* c) {
    int slab = clamp(4096 / (shape.lda + shape.ldb), 32, 128);
    int padded = divide_up(shape.n, PANEL) * PANEL;
    float* sums = task_scratch.floats(shape.m * padded);
    for (i64 k = 0; k < shape.k; k += slab) {
        const float* columns = a + k * shape.lda;
        bool a_is_wider = shape.lda > shape.ldb;
        Lookahead ahead(a_is_wider ? columns + slab * shape.lda : b + (k + slab) * shape.ldb,
                        slab * maximum(shape.lda, shape.ldb), padded / PANEL * divide_up(shape.m, 2 * TILE_ROWS));
        multiply_in_place([&](int i) INLINED { return columns + i; }, shape.lda, b + k * shape.ldb, shape.ldb, shape.m,
                          shape.n, minimum<i64>(slab, shape.k - k), /*resume=*/k > 0, sums, padded, ahead);
    }
    for (i64 i = 0; i < shape.m; ++i)
        for (int j = 0; j < shape.n; ++j) {
            float& out = c[i * shape.ldc + j];
            out = sums[i * padded + j] + (shape.accumulate ? out : 0);
        }
}

// The reduction of split-K: adds `parts` dense [rows, width] matrices, in order, to c.
inline void add_parts(const float* sums, int parts, i64 rows, int width, float* c, i64 stride, bool accumulate) {
    parallel_runs(rows, [&](Items run) {
        for (i64 row : run)
            for_vectors(width, [&](int j, auto vec) INLINED {
                Floats total = accumulate ? vec.load(c + row * stride + j) : Floats{};
                for (int part = 0; part < parts; ++part) total += vec.load(sums + (part * rows + row) * width + j);
                vec.store(c + row * stride + j, total);
            });
    });
}

KERNEL void gemm(const float* a, const float* b, Gemm shape, float* c) {
    if (shape.transpose_b) return gemm_by_dots(a, b, shape, c);

    // With few rows or a small K, memory is the limit, and long runs along a row suit it best.
    int block_rows = 192;
    int block_width = minimum(shape.m, shape.k) <= 32 ? 1024 : 256;
    i64 down = divide_up(shape.m, block_rows);
    i64 across = divide_up(shape.n, block_width);
    // A weight gradient can be one small block summed over a million pixels. Then K is split over tasks (split-K).
    int splits = shape.batch > 1 ? 1 : clamp<i64>(shape.k / 512, 1, divide_up(16, down * across));
    float* sums = splits > 1 ? job_scratch.floats(i64(splits) * shape.m * shape.n) : nullptr;

    bool thin = shape.transpose_a && minimum(shape.m, shape.n) <= 64 && maximum(shape.lda, shape.ldb) < 256;
    auto multiply = thin ? thin_gemm_block : gemm_block;

    parallel_for(shape.batch * splits * down * across, [&](i64 task) {
        i64 matrix = task / across / down / splits;
        i64 split = task / across / down % splits;
        i64 left = task % across * block_width;
        Items rows = run_of(shape.m, down, task / across % down);
        Items k_run = run_of(shape.k, splits, split);
        Gemm block = shape;
        block.m = rows.last - rows.first;
        block.n = minimum<i64>(block_width, shape.n - left);
        block.k = k_run.last - k_run.first;
        if (sums) {
            block.ldc = shape.n;
            block.accumulate = 0;
        }
        i64 a_at = shape.transpose_a ? k_run.first * shape.lda + rows.first : rows.first * shape.lda + k_run.first;
        float* out = sums ? sums + split * shape.m * shape.n : c + matrix * shape.stride_c;
        i64 b_at = k_run.first * shape.ldb + left;
        multiply(a + matrix * shape.stride_a + a_at, b + matrix * shape.stride_b + b_at, block,
                 out + rows.first * block.ldc + left);
    });
    if (sums) add_parts(sums, splits, shape.m, shape.n, c, shape.ldc, shape.accumulate);
}
