// Darknet's activation functions and their derivatives (activations.h there).
#pragma once
#include "portable.h"

// In the order of Activation in darkpy/backends/structs.py. The rectifiers come first.
enum Activation { LINEAR, RELU, LEAKY, RELIE, RAMP, LOGISTIC, LOGGY, TANH, ELU, SELU, HARDTAN };

// A rectifier passes positive values and multiplies the others by a slope.
DEVICE bool is_rectifier(int kind) { return kind <= RELIE; }
DEVICE float rectifier_slope(int kind) { return kind == LINEAR ? 1 : kind == LEAKY ? .1f : kind == RELIE ? .01f : 0; }

// Multiplies `value` by the rectifier's slope at x: the function for value = x, its backward pass for a gradient.
template <class T> DEVICE T rectify(T x, T value, float slope) { return x > 0 ? value : slope * value; }

DEVICE float logistic(float x) { return 1 / (1 + expf(-x)); }

constexpr float SELU_GAIN = 1.0507f, SELU_DEPTH = 1.6732f;

DEVICE float activated(float x, int kind) {
    switch (kind) {
    case RAMP: return (x > 0 ? x : 0) + .1f * x;
    case LOGISTIC: return logistic(x);
    case LOGGY: return tanhf(x / 2);  // 2 * logistic(x) - 1, without the cancellation
    case TANH: return tanhf(x);
    case ELU: return x >= 0 ? x : expm1f(x);
    case SELU: return SELU_GAIN * (x >= 0 ? x : SELU_DEPTH * expm1f(x));
    case HARDTAN: return clamped(x, -1.f, 1.f);
    default: return rectify(x, x, rectifier_slope(kind));
    }
}

// The gradient at the activation's input x, given the gradient dy at its output.
DEVICE float before_activation(float x, float dy, int kind) {
    switch (kind) {
    case RAMP: return dy * (x > 0 ? 1.1f : .1f);
    case LOGISTIC: return dy * logistic(x) * logistic(-x);
    case LOGGY: return dy * (1 - squared(tanhf(x / 2))) / 2;
    case TANH: return dy * (1 - squared(tanhf(x)));
    case ELU: return dy * (x >= 0 ? 1 : expf(x));
    case SELU: return dy * SELU_GAIN * (x >= 0 ? 1 : SELU_DEPTH * expf(x));
    case HARDTAN: return x > -1 && x < 1 ? dy : 0;
    default: return rectify(x, dy, rectifier_slope(kind));
    }
}
