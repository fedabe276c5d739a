// The microkernel, which is the innermost loop of every GEMM: a tile of the result held in registers.
#pragma once
#include "simd.h"

// 6 rows of 2 vectors are 12 sums. With 2 vectors of B and a broadcast of A they fit AVX2's 16 registers.
constexpr int TILE_ROWS = 6;
constexpr int PANEL = 2 * LANES;  // columns of B that are packed together

template <int ROWS, int VECTORS> struct Tile {
    static constexpr int rows = ROWS;
    static constexpr int vectors = VECTORS;
    const float* a[ROWS];  // where each row of A starts
    Floats sum[ROWS][VECTORS];

    // Starts from the values at c, or from zero.
    INLINE void start(const float* c, i64 stride, bool resume) {
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int v = 0; v < VECTORS; ++v)
                sum[r][v] = resume ? whole.load(c + r * stride + v * LANES) : Floats{};
    }

    // sum[r] += a[r][at + k * a_step] * b[k * b_step ...] for each k below k_count. `last` loads B's last vector.
    template <class Access = Whole>
    INLINE void multiply_add(i64 at, i64 a_step, const float* b, i64 b_step, int k_count, Access last = {}) {
        _Pragma("GCC unroll 4") for (int k = 0; k < k_count; ++k, at += a_step, b += b_step) {
            Floats row[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; ++v)
                row[v] = v + 1 < VECTORS ? whole.load(b + v * LANES) : last.load(b + v * LANES);
            UNROLL for (int r = 0; r < ROWS; ++r) {
                Floats value = splat(a[r][at]);
                UNROLL for (int v = 0; v < VECTORS; ++v) sum[r][v] += value * row[v];
            }
        }
    }

    INLINE void store(float* c, i64 stride) const {
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int v = 0; v < VECTORS; ++v) whole.store(c + r * stride + v * LANES, sum[r][v]);
    }

    // Points the tile at its rows of A: row(r) is where row r starts.
    template <class Row> INLINE void aim(Row row) {
        UNROLL for (int r = 0; r < ROWS; ++r) a[r] = row(r);
    }
};

// Calls body(first row, tile) over `rows` rows. The tiles are of nearly equal height, since one or two rows left
// over would not hide the latency of the multiply-add. One vector's width serves a panel that is half empty.
template <int VECTORS = 2, class Body> INLINE void for_tiles(int rows, Body body) {
    int first = 0;
    if constexpr (VECTORS == 1)  // six sums would leave the multiply-add waiting for its own results
        for (; rows - first >= 2 * TILE_ROWS; first += 2 * TILE_ROWS) body(first, Tile<2 * TILE_ROWS, 1>{});
    for (int tiles_left = divide_up(rows - first, TILE_ROWS); tiles_left > 0; --tiles_left) {
        int height = TILE_ROWS;
        while ((height - 1) * tiles_left >= rows - first) --height;
        switch (height) {
        case 6: body(first, Tile<6, VECTORS>{}); break;
        case 5: body(first, Tile<5, VECTORS>{}); break;
        case 4: body(first, Tile<4, VECTORS>{}); break;
        case 3: body(first, Tile<3, VECTORS>{}); break;
        case 2: body(first, Tile<2, VECTORS>{}); break;
        default: body(first, Tile<1, VECTORS>{});
        }
        first += height;
    }
}

// Calls body(vectors, last) for `width` columns, at most a panel: how many vectors they take, as a type, and the access
// to the last of those.
template <class Body> INLINE void with_panel_width(int width, Body body) {
    using One = std::integral_constant<int, 1>;
    using Two = std::integral_constant<int, 2>;
    if (width >= PANEL) body(Two(), whole);
    else if (width > LANES) body(Two(), Partial{width - LANES});
    else if (width == LANES) body(One(), whole);
    else body(One(), Partial{width});
}

// Prefetches the memory that the next block will read, a few lines at a time, while this block computes.
struct Lookahead {
    const float* next;
    int lines;

    Lookahead(const float* start, i64 floats, i64 steps) : next(start), lines(divide_up(floats, 16 * steps)) {}

    INLINE void step() {
        for (int i = 0; i < lines; ++i, next += 16) __builtin_prefetch(next, 0, 2);
    }
};

// The same for the innermost loop, a line a step at most. Where few rows meet many weights, a burst of prefetches
// would stall until memory had answered, and reading would not overlap with multiplying.
struct Trickle {
    const char* next;
    int bytes;

    Trickle(const float* start, int floats, int steps)
        : next(reinterpret_cast<const char*>(start)), bytes(divide_up(sizeof(float) * floats, steps)) {}

    INLINE void step() {
        __builtin_prefetch(next, 0, 2);
        next += bytes;
    }
};
