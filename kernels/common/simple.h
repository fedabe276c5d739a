// Small layers whose loops suit both devices, and the update rule.
#pragma once
#include "random.h"

KERNEL void copy_values(Items values, const float* x, float* y) {
    for (i64 i : values) y[i] = x[i];
}

KERNEL void add_values(Items values, const float* x, float* y) {
    for (i64 i : values) y[i] += x[i];
}

// Depthwise weights [channels, taps] -> [taps, channels], turned by 180 degrees. An item is one output.
KERNEL void turn_depthwise(Items values, const float* weights, int taps, int channels, float* turned) {
    for (i64 i : values) turned[i] = weights[i % channels * taps + taps - 1 - i / channels];
}

// dw [channels, taps] += sums [parts, taps, channels], in order. An item is one value of a part.
KERNEL void finish_depthwise_sums(Items values, const float* sums, int parts, int taps, int channels, float* dw) {
    for (i64 i : values) {
        float total = 0;
        for (i64 part = 0; part < parts; ++part) total += sums[part * taps * channels + i];
        dw[i % channels * taps + i / channels] += total;
    }
}

KERNEL void fill_values(Items values, float value, float* y) {
    for (i64 i : values) y[i] = value;
}

KERNEL void clip_values(Items values, float limit, float* y) {
    for (i64 i : values) y[i] = clamped(y[i], -limit, limit);
}

// Serves both passes: the mask is drawn again instead of stored. x and y are [N, lines, width].
KERNEL void dropout(Items items, const float* x, int lines, int width, float probability, const i64* clock, int layer,
                    float* y) {
    for_rows(items, width, [&](i64 row, int first, int last) {
        Draws draws(clock, layer, row / lines);
        i64 start = row % lines * width, at = row * width;
        for (int i = first; i < last; ++i)  // a product, as a branch on a random number cannot be predicted
            y[at + i] = x[at + i] / (1 - probability) * int(draws.uniform(start + i) >= probability);
    });
}

// x [N, pixels, channels] -> y [N, channels]. An item is one output.
KERNEL void avgpool(Items outputs, const float* x, int pixels, int channels, float* y) {
    for (i64 i : outputs) {
        const float* first = x + i / channels * pixels * channels + i % channels;
        float sum = 0;
        for (i64 p = 0; p < pixels; ++p) sum += first[p * channels];
        y[i] = sum / pixels;
    }
}

KERNEL void avgpool_backward(Items inputs, const float* dy, int pixels, int channels, float* dx) {
    for (i64 i : inputs) dx[i] = dy[i / channels / pixels * channels + i % channels] / pixels;
}

// Darknet's SGD. Backward passes add their gradients to `velocity`, and what is left there after an update is
// the momentum, so one buffer serves as both. Gradients are sums over `batch` images, not means.
// The rate is read from device memory because it changes with every step.
KERNEL void sgd_update(Items values, const float* rate, float rate_scale, float momentum, float decay, int batch,
                       float* weights, float* velocity) {
    float step = *rate * rate_scale / batch;
    for (i64 i : values) {
        float v = velocity[i] + decay * batch * weights[i];
        weights[i] -= step * v;
        velocity[i] = momentum * v;
    }
}

// Darknet's Adam (adam_update_gpu). It clears the gradient for the next step.
//   step  {rate, 1 - beta1^t, 1 - beta2^t}, in device memory
KERNEL void adam_update(Items values, const float* step, float rate_scale, float beta1, float beta2, float epsilon,
                        float decay, int batch, float* weights, float* gradient, float* mean, float* square) {
    float rate = step[0] * rate_scale / step[1], warmed = step[2];
    for (i64 i : values) {
        float g = gradient[i] + decay * batch * weights[i];
        mean[i] = beta1 * mean[i] + (1 - beta1) * g;
        square[i] = beta2 * square[i] + (1 - beta2) * g * g;
        weights[i] -= rate * mean[i] / (sqrtf(square[i] / warmed) + epsilon);
        gradient[i] = 0;
    }
}
