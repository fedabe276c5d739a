// Convolution with one filter for each channel. Vectors run along the channels.
// The layouts are those of cuda/depthwise.cu.
#pragma once
#include "filters.h"
#include "windows.h"

// Adds one window row to the sums of COUNT neighbouring outputs, which share each vector of weights.
template <int COUNT, class Access>
INLINE void depthwise_row(const float* x, const float* weights, int taps, Window w, Access lanes, Floats* sums) {
    for (int k = 0; k < taps; ++k, x += w.channels, weights += w.channels) {
        Floats weight = lanes.load(weights);
        UNROLL for (int i = 0; i < COUNT; ++i) sums[i] += weight * lanes.load(x + i * w.stride * w.channels);
    }
}

// An item is one row of the output.
inline void depthwise(Items lines, const float* x, const float* weights, Window w, const float* gain,
                      const float* shift, int activation, float* y) {
    const Finish finish{gain, shift, Activator(activation), false};
    for (i64 line : lines) {
        int image = line / w.out_height, top = line % w.out_height * w.stride - w.margin;
        auto outputs = [&](int column, auto count) INLINED {
            int left = column * w.stride - w.margin, skip = greater(0, -left);
            int taps = lesser(w.size, w.width - left) - skip;
            for_vectors(w.channels, [&](int c, auto lanes) INLINED {
                Floats sums[count()] = {};
                for (int row = greater(top, 0); row < lesser(top + w.size, w.height); ++row)
                    depthwise_row<count()>(x + w.input_index(image, row, left + skip) * w.channels + c,
                                           weights + ((row - top) * w.size + skip) * w.channels + c, taps, w, lanes,
                                           sums);
                for (int i = 0; i < count(); ++i)
                    lanes.store(y + (line * w.out_width + column + i) * w.channels + c, finish.one(sums[i], c, lanes));
            });
        };
        for (int column = 0; column < w.out_width;) {
            int left = column * w.stride - w.margin;
            bool four_fit = left >= 0 && left + 3 * w.stride + w.size <= w.width;
            if (four_fit) outputs(column, std::integral_constant<int, 4>());
            else outputs(column, std::integral_constant<int, 1>());
            column += four_fit ? 4 : 1;
        }
    }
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
