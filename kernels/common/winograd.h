// Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016): 36 multiplications for a 4 x 4 tile of outputs, where the direct
// sum needs 144.
//
//   tile of y  = A' [ sum over channels of (G w G') .* (B' x B) ] A
//   dw         = G' [ sum over tiles of (A dy A') .* (B' x B) ] G
//
// For each of the 36 positions, the sum is a GEMM. These are the transforms, for a GPU's floats and the CPU's vectors.
#pragma once
#include "window.h"

#ifdef __CUDACC__
#define TRANSFORM_INLINE DEVICE
#define TRANSFORM_UNROLL UNROLLED
#else
#define TRANSFORM_INLINE inline __attribute__((always_inline))
#define TRANSFORM_UNROLL _Pragma("GCC unroll 16")
#endif

namespace winograd {

constexpr int POSITIONS = 36;

// The transforms evaluate polynomials at 0, P, -P, Q, -Q and infinity, and interpolate back. With these points the
// rounding error is smaller than with the usual 1 and 2.
constexpr float P = .625f;
constexpr float Q = 1.5f;
constexpr float PP = P * P;
constexpr float QQ = Q * Q;

// The constant factors of G, by point.
constexpr float AT_0 = 1 / (PP * QQ);
constexpr float AT_P = 1 / (2 * PP * (PP - QQ));
constexpr float AT_Q = 1 / (2 * QQ * (QQ - PP));

// B'
struct Input {
    static constexpr int in = 6;
    static constexpr int out = 6;

    template <class T> static TRANSFORM_INLINE void apply(const T* d, T* v) {
        T even_p = d[4] - QQ * d[2];
        T odd_p = d[3] - QQ * d[1];
        T even_q = d[4] - PP * d[2];
        T odd_q = d[3] - PP * d[1];
        v[0] = PP * QQ * d[0] - (PP + QQ) * d[2] + d[4];
        v[1] = even_p + P * odd_p;
        v[2] = even_p - P * odd_p;
        v[3] = even_q + Q * odd_q;
        v[4] = even_q - Q * odd_q;
        v[5] = PP * QQ * d[1] - (PP + QQ) * d[3] + d[5];
    }
};

// G, but for its constant factors. The output's transform applies them, which runs less often.
struct Filter {
    static constexpr int in = 3;
    static constexpr int out = 6;

    template <class T> static TRANSFORM_INLINE void apply(const T* g, T* u) {
        T even_p = g[0] + PP * g[2];
        T even_q = g[0] + QQ * g[2];
        u[0] = g[0];
        u[1] = even_p + P * g[1];
        u[2] = even_p - P * g[1];
        u[3] = even_q + Q * g[1];
        u[4] = even_q - Q * g[1];
        u[5] = g[2];
    }
};

// Interpolation to N coefficients: A' for 4, and G' for 3.
template <int N> struct Output {
    static constexpr int in = 6;
    static constexpr int out = N;

    template <class T> static TRANSFORM_INLINE void apply(const T* m, T* y) {
        T even_p = m[1] + m[2];
        T odd_p = m[1] - m[2];
        T even_q = m[3] + m[4];
        T odd_q = m[3] - m[4];
        y[0] = AT_0 * m[0] + AT_P * even_p + AT_Q * even_q;
        y[1] = AT_P * P * odd_p + AT_Q * Q * odd_q;
        y[2] = AT_P * PP * even_p + AT_Q * QQ * even_q;
        if constexpr (N == 4) y[3] = AT_P * PP * P * odd_p + AT_Q * QQ * Q * odd_q;
        y[N - 1] += m[5];
    }
};

// A, without the same factors.
struct Gradient {
    static constexpr int in = 4;
    static constexpr int out = 6;

    template <class T> static TRANSFORM_INLINE void apply(const T* y, T* m) {
        T even_p = y[0] + PP * y[2];
        T odd_p = y[1] + PP * y[3];
        T even_q = y[0] + QQ * y[2];
        T odd_q = y[1] + QQ * y[3];
        m[0] = y[0];
        m[1] = even_p + P * odd_p;
        m[2] = even_p - P * odd_p;
        m[3] = even_q + Q * odd_q;
        m[4] = even_q - Q * odd_q;
        m[5] = y[3];
    }
};

// Applies a transform down the columns and then along the rows of the square that read(y, x) gives.
// It reads column by column and writes row by row, each value once, so callers may walk pointers.
template <class Transform, class Read, class Write> TRANSFORM_INLINE void transform_2d(Read read, Write write) {
    using T = decltype(read(0, 0));
    T half[Transform::out][Transform::in];
    T from[Transform::in];
    T to[Transform::out];
    TRANSFORM_UNROLL for (int x = 0; x < Transform::in; ++x) {
        TRANSFORM_UNROLL for (int y = 0; y < Transform::in; ++y) from[y] = read(y, x);
        Transform::apply(from, to);
        TRANSFORM_UNROLL for (int y = 0; y < Transform::out; ++y) half[y][x] = to[y];
    }
    TRANSFORM_UNROLL for (int y = 0; y < Transform::out; ++y) {
        Transform::apply(half[y], to);
        TRANSFORM_UNROLL for (int x = 0; x < Transform::out; ++x) write(y, x, to[x]);
    }
}

// The 4 x 4 tiles of a batch's outputs, numbered row by row.
struct Tiling {
    int down, across;

    DEVICE explicit Tiling(Window window)
        : down(divide_up(window.out_height, 4)), across(divide_up(window.out_width, 4)) {}

    DEVICE Pixel corner(unsigned tile) const {
        return {int(tile / across / down), int(tile / across % down * 4), int(tile % across * 4)};
    }
};

}  // namespace winograd
