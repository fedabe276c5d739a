// Convolution in groups that are no wider than a vector, most often of one channel. Vectors run along the channels.
// The layouts are those of cuda/depthwise.cu.
#pragma once
#include "filters.h"
#include "windows.h"

// In a group of DEPTH channels and as many filters, sum k's lane i takes what channel i gives to filter i ^ k. So the
// inner loop multiplies the input as it lies, and lanes are exchanged only once, at the end.
// weights [channels, taps, DEPTH] -> packed [channels / LANES, taps, DEPTH, LANES]. An item is one output.
inline void pack_narrow_groups(Items values, const float* weights, int taps, int depth, int channels, float* packed) {
    for (i64 i : values) {
        i64 c = i / LANES / depth / taps * LANES + i % LANES, k = i / LANES % depth, tap = i / LANES / depth % taps;
        packed[i] = c >= channels ? 0 : weights[((c ^ k) * taps + tap) * depth + c % depth];
    }
}

template <int DEPTH, int... I> INLINE Floats join_sums(Floats* sums, std::integer_sequence<int, I...> lanes) {
    if constexpr (DEPTH == 1) return sums[0];
    else {
        UNROLL for (int k = 0; k < DEPTH / 2; ++k) sums[k] += Floats{sums[k + DEPTH / 2][I ^ DEPTH / 2]...};
        return join_sums<DEPTH / 2>(sums, lanes);
    }
}

// COUNT neighbouring outputs of one line, for one vector of channels. TAPS is 1 or, at stride 1, the
// window's size, and then they share their loads.
template <int DEPTH, int COUNT, int TAPS, bool AT_EDGE, class Access>
INLINE void narrow_outputs(const float* image, const float* weights, const Window w, int top, int left, int c,
                           Access lanes, const Finish finish, float* y) {
    int step = TAPS > 1 ? 1 : w.stride, size = TAPS > 1 ? TAPS : w.size;
    i64 channels = w.channels, apart = DEPTH > 1 ? LANES : channels;
    weights += DEPTH > 1 ? c * size * size * DEPTH : c;
    Floats sums[COUNT][DEPTH] = {}, z[COUNT];
    for (int row = greater(top, 0); row < lesser(top + size, w.height); ++row)
        for (int first = 0; first < size; first += TAPS) {
            const float* x = image + (i64(row) * w.width + left + first) * channels + c;
            const float* taps = weights + ((row - top) * size + first) * DEPTH * apart;
            UNROLL for (int j = 0; j < COUNT - 1 + TAPS; ++j) {
                if (AT_EDGE && unsigned(left + first + j * step) >= unsigned(w.width)) continue;
                Floats value = lanes.load(x + j * step * channels);
                UNROLL for (int t = 0; t < TAPS; ++t)
                    if (j >= t && j - t < COUNT)
                        UNROLL for (int k = 0; k < DEPTH; ++k)
                            sums[j - t][k] += value * lanes.load(taps + (t * DEPTH + k) * apart);
            }
        }
    UNROLL for (int i = 0; i < COUNT; ++i) z[i] = join_sums<DEPTH>(sums[i], std::make_integer_sequence<int, LANES>());
    finish.several(z, c, lanes, y + c, channels);
}

// An item is one line of the output. Its last run of outputs moves back to fit.
template <int DEPTH, int COUNT, int TAPS>
void narrow_lines(Items lines, const float* x, const float* weights, const Window w, const Finish finish, float* y) {
    for (i64 line : lines) {
        const float* image = x + w.input_index(line / w.out_height, 0, 0) * w.channels;
        int top = line % w.out_height * w.stride - w.margin;
        auto run = [&](int next, int c, auto lanes) INLINED {
            int column = lesser(next, w.out_width - COUNT), left = column * w.stride - w.margin;
            float* out = y + (line * w.out_width + column) * w.channels;
            if (left >= 0 && left + (COUNT - 1) * w.stride + w.size <= w.width)
                narrow_outputs<DEPTH, COUNT, TAPS, false>(image, weights, w, top, left, c, lanes, finish, out);
            else narrow_outputs<DEPTH, COUNT, TAPS, true>(image, weights, w, top, left, c, lanes, finish, out);
        };
        for_vectors(w.channels, [&](int c, auto lanes) INLINED {
            for (int next = 0; next < w.out_width; next += COUNT) run(next, c, lanes);
        });
    }
}

// The usual depthwise layer: 3 x 3, padded by 1, with a rectifier. The nine weights stay in registers, gain included,
// while each input column is read once and added to the sums of the outputs that it touches.
template <int STRIDE>
void slide_3x3(Items lines, const float* x, const float* weights, const Window w, const Finish finish, float* y) {
    i64 step = w.channels, end = w.width * step;
    for (i64 line : lines) {
        int image = line / w.out_height, top = line % w.out_height * STRIDE - 1;
        for_vectors(w.channels, [&](int c, auto lanes) INLINED {
            Floats gain = finish.gain ? lanes.load(finish.gain + c) : splat(1), k[3][3];
            Floats shift = finish.shift ? lanes.load(finish.shift + c) : Floats{};
            const float* rows[3];
            UNROLL for (int r = 0; r < 3; ++r) {  // a row outside the image gets weights of zero
                rows[r] = x + w.input_index(image, clamped(top + r, 0, w.height - 1), 0) * step + c;
                UNROLL for (int t = 0; t < 3; ++t)
                    k[r][t] = w.inside(top + r, 0) ? gain * lanes.load(weights + (3 * r + t) * step + c) : Floats{};
            }
            auto added = [&](Floats sum, i64 at, int t) INLINED {
                UNROLL for (int r = 0; r < 3; ++r) sum += k[r][t] * lanes.load(rows[r] + at);
                return sum;
            };
            float* out = y + line * w.out_width * step + c;
            Floats now = added(shift, 0, 1), next = STRIDE == 1 ? added(shift, 0, 0) : shift;
            for (i64 at = step; at < end; at += STRIDE * step, out += step) {
                Floats done = added(now, at, 2);
                if (STRIDE == 1) now = added(next, at, 1), next = added(shift, at, 0);
                else if (at + step < end) now = added(added(shift, at, 0), at + step, 1);
                lanes.store(out, finish.activator.rectified(done));
            }
            if (STRIDE == 1 || w.width % 2) lanes.store(out, finish.activator.rectified(now));
        });
    }
}

template <int DEPTH> auto narrow_kernel(Window w) {
    constexpr int COUNT = DEPTH == 1 ? 5 : 12 / DEPTH;  // as many as the registers hold
    if (w.out_width < COUNT) return narrow_lines<DEPTH, 1, 1>;
    if (DEPTH == 1 && w.size == 5 && w.stride == 1) return narrow_lines<1, 5, 5>;
    return narrow_lines<DEPTH, COUNT, 1>;
}

inline void depthwise(Items lines, const float* x, const float* weights, Window w, const float* gain,
                      const float* shift, int activation, float* y) {
    bool usual = w.size == 3 && w.margin == 1 && w.stride <= 2 && is_rectifier(activation);
    auto kernel = !usual ? narrow_kernel<1>(w) : w.stride == 1 ? slide_3x3<1> : slide_3x3<2>;
    kernel(lines, x, weights, w, {gain, shift, Activator(activation), false}, y);
}

// `depth` is 4 or, where a vector has that many lanes, 8.
inline void convolve_narrow_groups(Items lines, const float* x, const float* packed, Window w, int depth,
                                   const float* gain, const float* shift, int activation, float* y) {
    auto kernel = depth == 4 ? narrow_kernel<4>(w) : narrow_kernel<(LANES < 8 ? 4 : 8)>(w);
    kernel(lines, x, packed, w, {gain, shift, Activator(activation), false}, y);
}

inline void depthwise_input_gradient(Items inputs, const float* dy, const float* weights, Window w, float* dx) {
    for_pixels(inputs, w.height, w.width, [&](i64 i, Pixel p) INLINED {
        float* sum = dx + i * w.channels;
        std::memset(sum, 0, sizeof(float) * w.channels);
        w.for_windows_over(p, [&](i64 out, int tap) INLINED {
            for_vectors(w.channels, [&](int c, auto lanes) INLINED {
                Floats term = lanes.load(dy + out * w.channels + c) * lanes.load(weights + tap * w.channels + c);
                lanes.store(sum + c, lanes.load(sum + c) + term);
            });
        });
    });
}

// An item is one tap of one part. It goes a line at a time, which stays in cache while the channels pass.
inline void depthwise_weight_sums(Items items, const float* x, const float* dy, Window w, int lines, int parts,
                                  float* sums) {
    for (i64 item : items) {
        float* total = sums + item * w.channels;
        std::memset(total, 0, sizeof(float) * w.channels);
        for (i64 line : run_of(lines, parts, item / (w.size * w.size)))
            for_vectors(w.channels, [&](int c, auto lanes) INLINED {
                Floats sum = {};
                w.for_tap(item % (w.size * w.size), line, line + 1, [&](i64 in, i64 out) INLINED {
                    sum += lanes.load(x + in * w.channels + c) * lanes.load(dy + out * w.channels + c);
                });
                lanes.store(total + c, lanes.load(total + c) + sum);
            });
    }
}
