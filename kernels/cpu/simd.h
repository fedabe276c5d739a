// Vector code, written once with the compiler's vector types. Only the width follows the instruction set.
#pragma once
#include <cstring>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../common/activation.h"

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;  // SSE2 or NEON
#endif

#if __GNUC__ >= 11 && !defined(__clang__)
#define AVX_VNNI  // the compiler and its assembler know the 256-bit VNNI of processors without AVX-512
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for lambdas
#define UNROLL _Pragma("GCC unroll 16")

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int __attribute__((vector_size(4 * LANES)));

INLINE Floats splat(float x) { return x - Floats{}; }

// a * b + c, rounded once. The compiler usually makes that of the plain expression, but not in every copy of a
// template, and results must not depend on the size of the tile that a value falls in.
INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

// The same value, but the compiler can no longer tell. It then keeps nothing that it has derived from an earlier copy,
// which is a gain where that would not fit the registers.
template <class T> INLINE T opaque(T x) {
    asm volatile("" : "+r"(x));
    return x;
}

// Loads and stores of a whole vector, at any alignment.
struct Whole {
    template <class T> using Loose __attribute__((vector_size(4 * LANES), aligned(4))) = T;

    INLINE Floats load(const float* p) const { return *reinterpret_cast<const Loose<float>*>(p); }
    INLINE Ints load(const int* p) const { return *reinterpret_cast<const Loose<int>*>(p); }
    INLINE void store(float* p, Floats v) const { *reinterpret_cast<Loose<float>*>(p) = v; }
    INLINE void store(int* p, Ints v) const { *reinterpret_cast<Loose<int>*>(p) = v; }
};
constexpr Whole whole;

// The same for the first `count` lanes, at the ragged end of a row.
struct Partial {
    int count;

#if defined(__AVX512F__)
    INLINE Floats load(const float* p) const { return _mm512_maskz_loadu_ps((1 << count) - 1, p); }
    // A masked store pays for every cache line that the whole vector would touch.
    INLINE void store(float* p, Floats v) const {
        if (count == 8) std::memcpy(p, &v, 8 * sizeof(float));
        else _mm512_mask_storeu_ps(p, (1 << count) - 1, v);
    }
#elif defined(__AVX2__)
    INLINE Floats load(const float* p) const {
        return _mm256_maskload_ps(p, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count));
    }
    // AMD's masked stores are slow, so this goes by halves.
    INLINE void store(float* p, Floats v) const {
        __m128 rest = _mm256_castps256_ps128(v);
        if (count & 4) {
            _mm_storeu_ps(p, rest);
            rest = _mm256_extractf128_ps(v, 1);
            p += 4;
        }
        if (count & 2) {
            _mm_storeu_si64(p, __m128i(rest));
            rest = _mm_movehl_ps(rest, rest);
            p += 2;
        }
        if (count & 1) _mm_store_ss(p, rest);
    }
#endif

    template <class T> auto load(const T* p) const {
        decltype(whole.load(p)) v = {};
        for (int i = 0; i < count; ++i) v[i] = p[i];
        return v;
    }
    template <class T, class Vector> void store(T* p, Vector v) const {
        for (int i = 0; i < count; ++i) p[i] = v[i];
    }
};

// Calls body(offset, vec) along a row, where `vec` is a Whole or, last, a Partial.
template <class Body> INLINE void for_vectors(int width, Body body) {
    int c = 0;
    for (; c + LANES <= width; c += LANES) body(c, whole);
    if (c < width) body(c, Partial{width - c});
}

INLINE void copy_floats(const float* from, int count, float* to) {
    for_vectors(count, [&](int c, auto vec) INLINED { vec.store(to + c, vec.load(from + c)); });
}

INLINE float sum_of_lanes(Floats v) {
    float sum = 0;
    UNROLL for (int i = 0; i < LANES; ++i) sum += v[i];
    return sum;
}

// Transposes a square of vectors by log2(LANES) perfect shuffles.
template <int... I> INLINE void transpose_square(Floats (&v)[LANES], std::integer_sequence<int, I...>) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        Floats mixed[LANES];
        UNROLL for (int i = 0; i < LANES / 2; ++i) {
            Floats a = v[i];
            Floats b = v[i + LANES / 2];
            mixed[2 * i] = Floats{(I % 2 ? b : a)[I / 2]...};
            mixed[2 * i + 1] = Floats{(I % 2 ? b : a)[I / 2 + LANES / 2]...};
        }
        UNROLL for (int i = 0; i < LANES; ++i) v[i] = mixed[i];
    }
}

// e^x = 2^n * e^r, with n whole and |r| <= ln(2) / 2, where seven terms of the series reach float precision.
struct VectorExp {
    INLINE Floats operator()(Floats x) const {
        x = clamp(x, splat(-87), splat(88));
        Ints n = __builtin_convertvector(x * 1.44269504f + 127.5f, Ints) - 127;
        Floats whole_part = __builtin_convertvector(n, Floats);
        Floats r = x - whole_part * .693359375f + whole_part * 2.12194440e-4f;  // ln(2) in two parts
        Floats sum = splat(1);
        UNROLL for (int k = 7; k > 0; --k) sum = 1 + sum * (r * (1.f / k));
        return sum * reinterpret_cast<Floats>((n + 127) << 23);
    }
};

// An activation over vectors. The rarest kinds go lane by lane.
struct Activator {
    int kind;
    float slope;

    explicit Activator(int kind) : kind(kind), slope(leaky_relu_slope(kind)) {}

    // leaky_relu of common/activation.h in one instruction less: no slope is above 1, so the result is the larger of
    // x and slope * x. A NaN comes through.
    INLINE Floats leaky_relu(Floats x) const { return maximum(x * slope, x); }
    INLINE Floats forward(Floats x) const { return is_leaky_relu(kind) ? leaky_relu(x) : other_forward(x, kind); }
    INLINE Floats backward(Floats x, Floats dy) const {
        return is_leaky_relu(kind) ? leaky_relu_backward(x, dy, slope) : other_backward(x, dy, kind);
    }

    __attribute__((noinline, const)) static Floats other_forward(Floats x, int kind) {
        if (is_smooth(kind)) return smooth(x, kind, VectorExp());
        for (int i = 0; i < LANES; ++i) x[i] = activation_forward(x[i], kind);
        return x;
    }
    __attribute__((noinline, const)) static Floats other_backward(Floats x, Floats dy, int kind) {
        if (is_smooth(kind)) return dy * smooth_slope(x, kind, VectorExp());
        for (int i = 0; i < LANES; ++i) dy[i] = activation_backward(x[i], dy[i], kind);
        return dy;
    }
};

// z * gain + shift for the channels from c on. Either array may be null.
template <class Access> INLINE Floats scaled(Floats z, const float* gain, const float* shift, int c, Access vec) {
    return gain ? z * vec.load(gain + c) + vec.load(shift + c) : shift ? z + vec.load(shift + c) : z;
}
