// Convolution in groups that are no wider than a vector, most often of one channel. Vectors run along the channels.
// The layouts are those of cuda/conv_depthwise.cu.
#pragma once
#include "../common/conv_depthwise.h"
#include "conv_packing.h"
#include "epilogue.h"
#include "pixels.h"

// In a group of GROUP channels and as many filters, sum k's lane i takes what channel i gives to filter i ^ k. So the
// inner loop multiplies the input as it lies, and lanes are exchanged only once, at the end.
// weights [channels, taps, GROUP] -> packed [channels / LANES, taps, GROUP, LANES]. An item is one output.
KERNEL void pack_narrow_groups(Items values, const float* weights, int taps, int group_width, int channels,
                               float* packed) {
    for (i64 i : values) {
        i64 c = i / LANES / group_width / taps * LANES + i % LANES;
        i64 k = i / LANES % group_width;
        i64 tap = i / LANES / group_width % taps;
        packed[i] = c >= channels ? 0 : weights[((c ^ k) * taps + tap) * group_width + c % group_width];
    }
}

template <int GROUP, int... I> INLINE Floats join_sums(Floats* sums, std::integer_sequence<int, I...> indices) {
    if constexpr (GROUP == 1) {
        return sums[0];
    } else {
        UNROLL for (int k = 0; k < GROUP / 2; ++k) sums[k] += Floats{sums[k + GROUP / 2][I ^ GROUP / 2]...};
        return join_sums<GROUP / 2>(sums, indices);
    }
}

// COUNT neighbouring outputs of one line, for one vector of channels. TAPS is 1 or, at stride 1, the
// window's size, and then they share their loads.
template <int GROUP, int COUNT, int TAPS, bool AT_EDGE, class Access>
INLINE void narrow_outputs(const float* image, const float* weights, const Window window, int top, int left, int c,
                           Access vec, const Epilogue epilogue, float* y) {
    int step = TAPS > 1 ? 1 : window.stride;
    int size = TAPS > 1 ? TAPS : window.size;
    i64 channels = window.channels;
    i64 weight_stride = GROUP > 1 ? LANES : channels;
    weights += GROUP > 1 ? c * size * size * GROUP : c;
    Floats sums[COUNT][GROUP] = {};
    for (int row = maximum(top, 0); row < minimum(top + size, window.height); ++row)
        for (int first = 0; first < size; first += TAPS) {
            const float* x = image + (i64(row) * window.width + left + first) * channels + c;
            const float* taps = weights + ((row - top) * size + first) * GROUP * weight_stride;
            UNROLL for (int j = 0; j < COUNT - 1 + TAPS; ++j) {
                if (AT_EDGE && unsigned(left + first + j * step) >= unsigned(window.width)) continue;
                Floats value = vec.load(x + j * step * channels);
                UNROLL for (int t = 0; t < TAPS; ++t)
                    if (j >= t && j - t < COUNT)
                        UNROLL for (int k = 0; k < GROUP; ++k)
                            sums[j - t][k] += value * vec.load(taps + (t * GROUP + k) * weight_stride);
            }
        }
    Floats z[COUNT];
    UNROLL for (int i = 0; i < COUNT; ++i) z[i] = join_sums<GROUP>(sums[i], std::make_integer_sequence<int, LANES>());
    epilogue.store_pixels(z, c, vec, y + c, channels);
}

// An item is one line of the output. Its last run of outputs moves back to fit.
template <int GROUP, int COUNT, int TAPS>
void narrow_lines(Items lines, const float* x, const float* weights, const Window window, const Epilogue epilogue,
                  float* y) {
    for (i64 line : lines) {
        const float* image = x + window.input_index(line / window.out_height, 0, 0) * window.channels;
        int top = line % window.out_height * window.stride - window.padding;
        auto run = [&](int next, int c, auto vec) INLINED {
            int column = minimum(next, window.out_width - COUNT);
            int left = column * window.stride - window.padding;
            float* out = y + (line * window.out_width + column) * window.channels;
            if (left >= 0 && left + (COUNT - 1) * window.stride + window.size <= window.width)
                narrow_outputs<GROUP, COUNT, TAPS, false>(image, weights, window, top, left, c, vec, epilogue, out);
            else narrow_outputs<GROUP, COUNT, TAPS, true>(image, weights, window, top, left, c, vec, epilogue, out);
        };
        for_vectors(window.channels, [&](int c, auto vec) INLINED {
            for (int next = 0; next < window.out_width; next += COUNT) run(next, c, vec);
        });
    }
}

// The usual depthwise layer: 3 x 3, padded by 1, with a leaky ReLU. The nine weights stay in registers, gain included,
// while each input column is read once and added to the sums of the outputs that it touches.
// This is one line of the output, whose window starts at input line `top`. line_at(y) is where input line y starts.
template <int STRIDE, class LineAt>
INLINE void slide_line(LineAt line_at, int top, const float* weights, const Window window, const Epilogue epilogue,
                       float* y) {
    i64 step = window.channels;
    i64 end = window.width * step;
    const float* lines[3];
    UNROLL for (int r = 0; r < 3; ++r) lines[r] = line_at(clamp(top + r, 0, window.height - 1));
    for_vectors(window.channels, [&](int c, auto vec) INLINED {
        Floats gain = epilogue.gain ? vec.load(epilogue.gain + c) : splat(1);
        Floats shift = epilogue.shift ? vec.load(epilogue.shift + c) : Floats{};
        Floats filter[3][3];
        UNROLL for (int r = 0; r < 3; ++r)  // a line outside the image gets weights of zero
            UNROLL for (int t = 0; t < 3; ++t) {
                const float* weight = weights + (3 * r + t) * step + c;
                filter[r][t] = window.inside(top + r, 0) ? gain * vec.load(weight) : Floats{};
            }
        auto add_column = [&](Floats sum, i64 at, int t) INLINED {
            UNROLL for (int r = 0; r < 3; ++r) sum += filter[r][t] * vec.load(lines[r] + c + at);
            return sum;
        };
        float* out = y + c;
        Floats now = add_column(shift, 0, 1);
        Floats next = STRIDE == 1 ? add_column(shift, 0, 0) : shift;
        for (i64 at = step; at < end; at += STRIDE * step, out += step) {
            Floats done = add_column(now, at, 2);
            if (STRIDE == 1) {
                now = add_column(next, at, 1);
                next = add_column(shift, at, 0);
            } else if (at + step < end) {
                now = add_column(add_column(shift, at, 0), at + step, 1);
            }
            vec.store(out, epilogue.activator.leaky_relu(done));
        }
        if (STRIDE == 1 || window.width % 2) vec.store(out, epilogue.activator.leaky_relu(now));
    });
}

template <int STRIDE>
void slide_3x3(Items lines, const float* x, const float* weights, const Window window, const Epilogue epilogue,
               float* y) {
    for (i64 line : lines) {
        int image = line / window.out_height;
        auto line_at = [&](int row) INLINED { return x + window.input_index(image, row, 0) * window.channels; };
        slide_line<STRIDE>(line_at, line % window.out_height * STRIDE - 1, weights, window, epilogue,
                           y + line * window.out_width * window.channels);
    }
}

template <int GROUP> auto narrow_kernel(Window window) {
    constexpr int COUNT = GROUP == 1 ? 5 : 12 / GROUP;  // as many as the registers hold
    if (window.out_width < COUNT) return narrow_lines<GROUP, 1, 1>;
    if (GROUP == 1 && window.size == 5 && window.stride == 1) return narrow_lines<1, 5, 5>;
    return narrow_lines<GROUP, COUNT, 1>;
}

KERNEL void conv_depthwise(Items lines, const float* x, const float* weights, Window window, const float* gain,
                           const float* shift, int activation, float* y) {
    bool usual = window.size == 3 && window.padding == 1 && window.stride <= 2 && is_leaky_relu(activation);
    auto kernel = !usual ? narrow_kernel<1>(window) : window.stride == 1 ? slide_3x3<1> : slide_3x3<2>;
    kernel(lines, x, weights, window, {gain, shift, Activator(activation), false}, y);
}

// `group_width` is 4 or, where a vector has that many lanes, 8.
KERNEL void conv_narrow_groups(Items lines, const float* x, const float* packed, Window window, int group_width,
                               const float* gain, const float* shift, int activation, float* y) {
    auto kernel = group_width == 4 ? narrow_kernel<4>(window) : narrow_kernel<(LANES < 8 ? 4 : 8)>(window);
    kernel(lines, x, packed, window, {gain, shift, Activator(activation), false}, y);
}

KERNEL void conv_depthwise_input_gradient(Items inputs, const float* dy, const float* weights, Window window,
                                          float* dx) {
    for_pixels(inputs, window.height, window.width, [&](i64 i, Pixel p) INLINED {
        for_vectors(window.channels, [&](int c, auto vec) INLINED {
            Floats sum = {};
            window.for_windows_over(p, [&](i64 out, int tap) INLINED {
                sum += vec.load(dy + out * window.channels + c) * vec.load(weights + tap * window.channels + c);
            });
            vec.store(dx + i * window.channels + c, sum);
        });
    });
}

// Adds one line's share to sums [taps, channels], for a block of ROWS x COLUMNS taps whose sums stay in registers.
template <int ROWS, int COLUMNS>
void sum_taps(const float* x, const float* dy, const Window window, i64 line, int first_row, int first_column,
              float* sums) {
    i64 channels = window.channels;
    int top = line % window.out_height * window.stride - window.padding + first_row;
    const float* rows[ROWS];  // one outside the image is read all the same, and its sums are dropped
    UNROLL for (int r = 0; r < ROWS; ++r)
        rows[r] = x + window.input_index(line / window.out_height, clamp(top + r, 0, window.height - 1), 0) * channels;
    const float* gradients = dy + line * window.out_width * channels;

    for_vectors(channels, [&](int c, auto vec) INLINED {
        Floats sum[ROWS][COLUMNS] = {};
        for (int column = 0; column < window.out_width; ++column) {
            int left = column * window.stride - window.padding + first_column;
            Floats gradient = vec.load(gradients + column * channels + c);
            UNROLL for (int t = 0; t < COLUMNS; ++t)
                if (unsigned(left + t) < unsigned(window.width))
                    UNROLL for (int r = 0; r < ROWS; ++r)
                        sum[r][t] += gradient * vec.load(rows[r] + (left + t) * channels + c);
        }
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int t = 0; t < COLUMNS; ++t) {
                float* total = sums + ((first_row + r) * window.size + first_column + t) * channels + c;
                if (window.inside(top + r, 0)) vec.store(total, vec.load(total) + sum[r][t]);
            }
    });
}

// A task is one part. It goes a line at a time, which stays in cache while the channels and taps pass.
KERNEL void conv_depthwise_weight_partial_sums(const float* x, const float* dy, Window window, int lines, int parts,
                                               float* sums) {
    i64 part_size = i64(window.size) * window.size * window.channels;
    parallel_for(parts, [&](i64 part) {
        float* total = sums + part * part_size;
        std::memset(total, 0, sizeof(float) * part_size);
        for (i64 line : run_of(lines, parts, part)) {
            if (window.size == 3) {
                sum_taps<3, 3>(x, dy, window, line, 0, 0, total);
            } else if (window.size == 5) {
                for (int row = 0; row < 5; ++row) sum_taps<1, 5>(x, dy, window, line, row, 0, total);
            } else {
                for (int tap = 0; tap < window.size * window.size; ++tap)
                    sum_taps<1, 1>(x, dy, window, line, tap / window.size, tap % window.size, total);
            }
        }
    });
}
