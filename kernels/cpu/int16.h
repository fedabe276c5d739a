// Dot products in 16-bit integers, which run at twice the rate of floats.
//
// K is cut into slabs. Each slab of a row of A, and of a column of B, is scaled by the values at hand, so there is no
// calibration:  value = integer * step.  The scale limits its L2 norm, and by Cauchy-Schwarz no partial sum can then
// pass the product of the two limits, which is below 2^31. The slabs' sums are added in float.
#pragma once
#include "epilogue.h"

namespace int16 {

constexpr int SLAB = 256;
constexpr float INPUT_NORM = 32000;   // which also keeps each value in range
constexpr float WEIGHT_NORM = 65000;  // rounding adds at most sqrt(SLAB) / 2 to either

using Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias)) = short;
using Pair __attribute__((may_alias)) = int;  // two neighbours along K
using Pairs __attribute__((vector_size(4 * LANES), aligned(4), may_alias)) = int;

// How a length of K is cut. In memory each slab is padded with zeros to whole vectors.
struct Slabs {
    int length;

    int count() const { return divide_up(length, SLAB); }
    int width(int slab) const { return minimum(SLAB, length - slab * SLAB); }
    int pairs(int slab) const { return divide_up(width(slab), 2); }
    int padded_length() const { return divide_up(length, LANES) * LANES; }

    // A panel of B is, for each slab, PANEL steps and then [pairs, PANEL] pairs. These count in 4 bytes.
    i64 slab_start(int slab) const { return i64(slab) * (1 + SLAB / 2) * PANEL; }
    i64 panel_size() const { return (count() + divide_up(length, 2)) * PANEL; }
};

// sum += a.low * b.low + a.high * b.high in each lane. VNNI does it in one instruction, with the same result.
template <bool VNNI> INLINE Ints dot_add(Ints sum, Ints a, Ints b) {
#if defined(__AVX512F__)
    if constexpr (VNNI) {
        asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#elif defined(__AVX2__) && defined(AVX_VNNI)
    if constexpr (VNNI) {
        asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
        return sum;
    }
#endif
#ifdef __AVX2__
    Ints products;  // one statement, or the compiler would start all the products first and run out of registers
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#elif defined(__SSE2__)
    return sum + __builtin_ia32_pmaddwd128(__v8hi(a), __v8hi(b));
#else
    using Unsigned __attribute__((vector_size(4 * LANES))) = unsigned;
    auto low = [](Ints x) { return Ints(Unsigned(x) << 16) >> 16; };
    return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that in the float's low bits.
INLINE Ints rounded_bits(Floats x) { return reinterpret_cast<Ints>(x + 12582912.f); }

// Lane i gets the sum of v[i]'s lanes. Each round adds neighbouring lanes, and packs two vectors into one.
template <int... I> INLINE Floats sum_each(Floats (&v)[LANES], std::integer_sequence<int, I...>) {
    UNROLL for (int count = LANES / 2; count > 0; count /= 2) {
        UNROLL for (int i = 0; i < count; ++i) {
            Floats a = v[2 * i];
            Floats b = v[2 * i + 1];
            Floats even = {(2 * I < LANES ? a : b)[2 * I % LANES]...};
            Floats odd = {(2 * I < LANES ? a : b)[2 * I % LANES + 1]...};
            v[i] = even + odd;
        }
    }
    return v[0];
}

// The step of a row whose squares a float cannot hold. A NaN or an infinity gives NaN, which reaches the output.
__attribute__((noinline)) inline float extreme_step(const float* row, int width) {
    double squares = 0;
    for (int k = 0; k < width; ++k) squares += double(row[k]) * row[k];
    return squares - squares == 0 ? maximum(sqrt(squares) / INPUT_NORM, 1e-37) : NAN;
}

// One slab of `rows` rows of A. Row r comes from x + r * x_stride, and goes to out + r * out_stride.
// Its step goes to steps[r * step_stride]. What lies `ahead` floats further on is prefetched.
inline void quantize_rows(const float* x, i64 x_stride, int rows, int width, short* out, i64 out_stride, float* steps,
                          i64 step_stride, i64 ahead = 0) {
    for (int first = 0; first < rows; first += LANES, x += LANES * x_stride) {
        int count = minimum(LANES, rows - first);
        Floats squares[LANES] = {};
        for_vectors(width, [&](int k, auto vec) INLINED {
            UNROLL for (int r = 0; r < LANES; ++r)
                if (r < count) squares[r] += squared(vec.load(x + r * x_stride + k));
        });
        Floats norms = sum_each(squares, std::make_integer_sequence<int, LANES>());
        Floats step;
        UNROLL for (int r = 0; r < LANES; ++r) step[r] = sqrtf(norms[r]) * (1 / INPUT_NORM);
        Ints usual = (norms > 1e-28f) & (norms < 1e37f);
        for (int r = 0; r < count; ++r)
            if (!usual[r]) step[r] = extreme_step(x + r * x_stride, width);
        Floats scale = 1 / step;

        for (int r = 0; r < count; ++r) {
            steps[(first + r) * step_stride] = step[r];
            short* to = out + (first + r) * out_stride;
            for_vectors(width, [&](int k, auto vec) INLINED {
                __builtin_prefetch(x + r * x_stride + k + ahead, 0, 2);
                Ints integers = rounded_bits(vec.load(x + r * x_stride + k) * scale[r]);
                *reinterpret_cast<Shorts*>(to + k) = __builtin_convertvector(integers, Shorts);
            });
        }
    }
}

// One slab of a panel of B, from floats [width, PANEL].
inline void quantize_panel(const float* b, int width, float* out) {
    for (int lane = 0; lane < PANEL; lane += LANES) {
        auto at = [&](int k) INLINED { return k < width ? whole.load(b + k * PANEL + lane) : Floats{}; };
        Floats peak = splat(1e-30f);
        for (int k = 0; k < width; ++k) peak = maximum(peak, maximum(at(k), -at(k)));
        Floats inverse_peak = 1 / peak;
        Floats squares = {};  // relative to the peak, so that they neither overflow nor vanish
        for (int k = 0; k < width; ++k) squares += squared(at(k) * inverse_peak);
        Floats peak_integer;
        for (int i = 0; i < LANES; ++i) peak_integer[i] = minimum(WEIGHT_NORM / sqrtf(squares[i]), 32767.f);

        whole.store(out + lane, peak / peak_integer);
        Floats scale = inverse_peak * peak_integer;
        for (int k = 0; k < width; k += 2) {
            Ints low = rounded_bits(at(k) * scale) & 0xFFFF;
            Ints high = rounded_bits(at(k + 1) * scale) & 0xFFFF;
            using Unsigned __attribute__((vector_size(4 * LANES))) = unsigned;
            *reinterpret_cast<Pairs*>(out + (1 + k / 2) * PANEL + lane) = low | Ints(Unsigned(high) << 16);
        }
    }
}

// One slab of some rows of A. Row r is the indices[r]-th of those in memory.
struct SlabRows {
    const short* values;
    i64 value_stride;
    const float* steps;
    i64 step_stride;
    const i64* indices;
};

// The microkernel: one slab of A's rows, from `first` on, * that slab of a panel. To `resume`, it adds sums
// [rows, PANEL]. Each vector v of the result goes to store(result, row, v).
template <int ROWS, bool VNNI, class Store>
INLINE void multiply_slab(const SlabRows& rows, int first, const float* slab, int pairs, bool resume, const float* sums,
                          Trickle& ahead, Store store) {
    const i64* index = rows.indices + first;
    const Pair* a[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r)
        a[r] = reinterpret_cast<const Pair*>(rows.values + index[r] * rows.value_stride);
    const Pairs* b = reinterpret_cast<const Pairs*>(slab + PANEL);
    Ints sum[ROWS][2] = {};
    _Pragma("GCC unroll 4") for (int k = 0; k < pairs; ++k, b += 2) {
        ahead.step();
        Ints left = b[0];
        Ints right = b[1];
        UNROLL for (int r = 0; r < ROWS; ++r) {
            Ints pair = a[r][k] + Ints{};
            sum[r][0] = dot_add<VNNI>(sum[r][0], pair, left);
            sum[r][1] = dot_add<VNNI>(sum[r][1], pair, right);
        }
    }
    UNROLL for (int r = 0; r < ROWS; ++r) {
        float step = rows.steps[index[r] * rows.step_stride];
        UNROLL for (int v = 0; v < 2; ++v) {
            Floats scaled_by_b = __builtin_convertvector(sum[r][v], Floats) * whole.load(slab + v * LANES);
            Floats before = resume ? whole.load(sums + (first + r) * PANEL + v * LANES) : Floats{};
            store(fused_multiply_add(scaled_by_b, splat(step), before), first + r, v);
        }
    }
}

// What follows a slab is the next one. One tile alone is bound by memory, and leaves that to the processor.
INLINE Trickle next_slab(const float* slab, int pairs, int rows) {
    if (rows <= TILE_ROWS) return Trickle(slab, /*floats=*/0, /*steps=*/1);
    return Trickle(slab + (1 + pairs) * PANEL, /*floats=*/PANEL, /*steps=*/divide_up(rows, TILE_ROWS));
}

// The same for any number of rows, into the sums.
template <bool VNNI>
void multiply_rows(const SlabRows rows, int count, const float* slab, int pairs, bool resume, float* sums) {
    Trickle ahead = next_slab(slab, pairs, count);
    auto store = [&](Floats z, int row, int v) INLINED { whole.store(sums + row * PANEL + v * LANES, z); };
    for_tiles(count, [&](int first, auto tile) INLINED {
        multiply_slab<decltype(tile)::rows, VNNI>(rows, first, slab, pairs, resume, sums, ahead, store);
    });
}

// The same for a last slab, through the epilogue. Its stores then drain while the next tile multiplies.
template <bool VNNI>
void multiply_rows_and_finish(const SlabRows rows, int count, const float* slab, int pairs, bool resume,
                              const float* sums, const PanelEpilogue<2, Whole> finish) {
    Trickle ahead = next_slab(slab, pairs, count);
    auto store = [&](Floats z, int row, int v) INLINED { finish.store(finish.scaled(z, v), row, v); };
    for_tiles(count, [&](int first, auto tile) INLINED {
        finish.prefetch(first + TILE_ROWS, tile.rows);
        multiply_slab<decltype(tile)::rows, VNNI>(rows, first, slab, pairs, resume, sums, ahead, store);
    });
}

}  // namespace int16
