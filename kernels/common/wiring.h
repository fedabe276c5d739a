// Layers that move values about: [route], [shortcut], [upsample], [reorg] and [scale_channels].
// Images are [N, H, W, C].
#pragma once
#include "window.h"

// `count` channels of every pixel, from one tensor's offset to another's. Serves [route] both ways.
KERNEL void copy_channels(Items items, int count, const float* x, int x_width, int x_offset, int y_width,
                          int y_offset, float* y) {
    for_rows(items, count, [&](i64 row, int first, int last) {
        for (int c = first; c < last; ++c) y[row * y_width + y_offset + c] = x[row * x_width + x_offset + c];
    });
}

// The usual [shortcut], between equal shapes.
KERNEL void weighted_sum(Items values, const float* x, float alpha, const float* other, float beta, float* y) {
    for (i64 i : values) y[i] = (x ? alpha * x[i] : 0) + (other ? beta * other[i] : 0);
}

// One of the two tensors that a [shortcut] pairs up (shortcut_cpu). It takes part with every step-th pixel.
struct Side {
    int height, width, channels, step;

    // The other side's pixel that is paired with this one, or -1.
    DEVICE i64 partner(i64 pixel, Side other) const {
        int y = pixel / width % height, x = pixel % width;
        if (y % step || x % step || y / step >= lesser(height, other.height) || x / step >= lesser(width, other.width))
            return -1;
        return (pixel / width / height * other.height + y / step * other.step) * other.width + x / step * other.step;
    }
};

// y = alpha * x + beta * other where the two are paired, and x elsewhere. Either may be null, for zeros:
// without `other` this is x's gradient, and with the sides swapped and no x it is the other's.
KERNEL void shortcut(Items items, const float* x, Side own, float alpha, const float* other, Side theirs, float beta,
                     float* y) {
    for_rows(items, own.channels, [&](i64 row, int first, int last) {
        i64 partner = own.partner(row, theirs), at = row * own.channels;
        int paired = partner < 0 ? first : clamped(theirs.channels, first, last);
        for (int c = first; c < paired; ++c)
            y[at + c] = (x ? alpha * x[at + c] : 0) + (other ? beta * other[partner * theirs.channels + c] : 0);
        for (int c = paired; c < last; ++c) y[at + c] = x ? x[at + c] : 0;
    });
}

// Nearest neighbour. `w` is the pooling window that would undo it, so its input is our output.
KERNEL void upsample(Items items, const float* x, Window w, float scale, float* y) {
    for_rows(items, w.channels, [&](i64 row, int first, int last) {
        Pixel p = w.input_pixel(row);
        const float* source = x + w.output_index(p.image, p.y / w.stride, p.x / w.stride) * w.channels;
        for (int c = first; c < last; ++c) y[row * w.channels + c] = scale * source[c];
    });
}

KERNEL void upsample_backward(Items items, const float* dy, Window w, float scale, float* dx) {
    for_rows(items, w.channels, [&](i64 row, int first, int last) {
        float* sum = dx + row * w.channels;
        for (int c = first; c < last; ++c) sum[c] = 0;
        w.for_cells(w.output_pixel(row), [&](i64 pixel, int) {
            for (int c = first; c < last; ++c) sum[c] += scale * dy[pixel * w.channels + c];
        });
    });
}

// YOLOv2's reorg_cpu, which is not space-to-depth. In Darknet's order it views an image as [C/s/s, H, s, W, s],
// moves the two short axes to the front, and views the result as [C*s*s, H/s, W/s]. An item is one output value.
KERNEL void reorg(Items values, const float* from, int height, int width, int channels, int s, int backward,
                  float* to) {
    int pixels = height * width, size = pixels * channels, out_channels = channels * s * s;
    for (i64 i : values) {
        int at = i % size, out = at % out_channels * (pixels / s / s) + at / out_channels;
        int shift = out / (size / s / s), rest = out % (size / s / s);
        int in = ((rest / width * s + shift / s) * width + rest % width) * s + shift % s;
        i64 j = i - at + in % pixels * channels + in / pixels;
        if (backward) to[j] = from[i];
        else to[i] = from[j];
    }
}

// y = x * scales, with scales [N, channels] or, `per_pixel`, [N, pixels].
KERNEL void scale_channels(Items items, const float* x, const float* scales, int pixels, int channels, int per_pixel,
                           float* y) {
    for_rows(items, channels, [&](i64 row, int first, int last) {
        const float* scale = scales + (per_pixel ? row : row / pixels * channels);
        for (int c = first; c < last; ++c) y[row * channels + c] = x[row * channels + c] * scale[per_pixel ? 0 : c];
    });
}

// An item is one scale.
KERNEL void scale_channels_backward(Items scales, const float* x, const float* dy, int pixels, int channels,
                                    int per_pixel, float* dscales) {
    for (i64 i : scales) {
        i64 at = per_pixel ? i * channels : i / channels * pixels * channels + i % channels;
        float sum = 0;
        for (int left = per_pixel ? channels : pixels; left > 0; --left, at += per_pixel ? 1 : channels)
            sum += x[at] * dy[at];
        dscales[i] = sum;
    }
}
