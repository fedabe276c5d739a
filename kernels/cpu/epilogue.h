// The epilogue of the CPU's convolutions.
#pragma once
#include "../common/window.h"
#include "microkernel.h"

// The larger of the two, or a NaN if either is one.
INLINE Floats pooled(Floats best, Floats value) {
    Floats larger = best > value ? best : value;
    return best == best ? larger : best;
}

// What happens to a convolution's sums before they are stored: gain, shift, activation and 2 x 2 max-pooling.
struct Epilogue {
    const float *gain, *shift;
    Activator activator;
    bool pool;

    template <class Access> INLINE Floats forward(Floats z, int filter, Access vec) const {
        return activator.forward(scaled(z, gain, shift, filter, vec));
    }

    // Several pixels of the same filters, stored `stride` apart.
    template <int N, class Access>
    INLINE void store_pixels(const Floats (&z)[N], int filter, Access vec, float* y, i64 stride) const {
        Floats factor = gain ? vec.load(gain + filter) : splat(1);
        Floats term = shift ? vec.load(shift + filter) : Floats{};
        UNROLL for (int i = 0; i < N; ++i) {
            Floats value = z[i] * factor + term;
            vec.store(y + i * stride, is_leaky_relu(activator.kind) ? activator.leaky_relu(value) : value);
        }
        // The other kinds go apart, or the sums would be saved round a call that is rarely made.
        if (!is_leaky_relu(activator.kind))
            for (int i = 0; i < N; ++i) vec.store(y + i * stride, activator.forward(vec.load(y + i * stride)));
    }

    // For activations that never fall as their input rises, only the maximum needs it. A gain may be negative.
    template <class Access>
    INLINE Floats forward_pooled(Floats a, Floats b, Floats c, Floats d, int filter, Access vec) const {
        Floats best = scaled(a, gain, shift, filter, vec);
        Floats rest[] = {b, c, d};
        UNROLL for (Floats z : rest) best = pooled(best, scaled(z, gain, shift, filter, vec));
        return activator.forward(best);
    }

    // Some outputs of y [outputs, filters] from their sums [pixels, stride], for `width` filters from `first` on.
    // With pooling, four neighbouring rows of the sums make one output.
    INLINE void store_panel(const float* sums, int stride, Items outputs, int first, int width, int filters,
                            float* y) const {
        // Wide layers are not limited by memory, and their next outputs would crowd the cache.
        i64 ahead = filters <= 256 ? outputs.last - outputs.first : 0;
        for_vectors(width, [&](int c, auto vec) INLINED {
            const float* z = sums + c;
            auto at = [&](int pixel) INLINED { return whole.load(z + pixel * stride); };
            for (i64 out : outputs) {
                Floats value = pool ? forward_pooled(at(0), at(1), at(2), at(3), first + c, vec)
                                    : forward(at(0), first + c, vec);
                __builtin_prefetch(y + (out + ahead) * filters + first + c, 1, 2);  // for the next task
                vec.store(y + out * filters + first + c, value);
                z += (pool ? 4 : 1) * stride;
            }
        });
    }
};

// A [shortcut] after a convolution: y = activation(y + other). A task does that while its outputs are in its cache.
struct Residual {
    const float* other = nullptr;  // where there is no shortcut
    int activation = 0;            // a leaky ReLU

    Residual from(i64 offset) const { return {other ? other + offset : nullptr, activation}; }

    // For some pixels of y [pixels, filters], and the filters of some panels.
    void add(float* y, Items pixels, int filters, Items panels) const {
        if (!other) return;
        Activator activator(activation);
        auto add_run = [&](i64 start, int count) INLINED {
            for_vectors(count, [&](int c, auto vec) INLINED {
                __builtin_prefetch(other + start + c + 512, 0, 2);
                vec.store(y + start + c, activator.leaky_relu(vec.load(y + start + c) + vec.load(other + start + c)));
            });
        };
        int first = panels.first * PANEL;
        int width = minimum<int>(filters, panels.last * PANEL) - first;
        if (width == filters) add_run(pixels.first * filters, (pixels.last - pixels.first) * filters);
        else for (i64 pixel : pixels) add_run(pixel * filters + first, width);
    }
};

// The epilogue of one panel's filters with a leaky ReLU, for kernels that apply it in the registers. The arrays are
// copied, so that a loop need not ask whether there is a gain, nor read it again after each store.
template <int VECTORS, class Access> struct PanelEpilogue {
    Floats gain[VECTORS], shift[VECTORS];
    Activator activator, other_activator;
    Access last;  // to the last vector
    const float* other;
    float* y;
    i64 filters;

    // y and the residual are [pixels, filters].
    INLINE PanelEpilogue(const Epilogue& epilogue, Residual residual, int first_filter, int filters, Access last,
                         float* y)
        : activator(epilogue.activator),
          other_activator(residual.activation),
          last(last),
          other(residual.other ? residual.other + first_filter : nullptr),
          y(y + first_filter),
          filters(filters) {
        UNROLL for (int v = 0; v < VECTORS; ++v) {
            gain[v] = epilogue.gain ? load(epilogue.gain + first_filter, v) : splat(1);
            shift[v] = epilogue.shift ? load(epilogue.shift + first_filter, v) : Floats{};
        }
    }

    INLINE Floats load(const float* panel, int v) const {
        return v + 1 < VECTORS ? whole.load(panel + v * LANES) : last.load(panel + v * LANES);
    }

    // Before a tile's multiplications, which then hide the wait for its residual.
    INLINE void prefetch(i64 first_pixel, int count) const {
        if (!other) return;
        UNROLL for (int i = 0; i < count; ++i)
            UNROLL for (int c = 0; c < VECTORS * LANES; c += 16)
                __builtin_prefetch(other + (first_pixel + i) * filters + c);
    }

    INLINE Floats scaled(Floats z, int v) const { return fused_multiply_add(z, gain[v], shift[v]); }

    INLINE void store(Floats scaled_z, i64 pixel, int v) const {
        Floats value = activator.leaky_relu(scaled_z);
        if (other) value = other_activator.leaky_relu(value + load(other + pixel * filters, v));
        if (v + 1 < VECTORS) whole.store(y + pixel * filters + v * LANES, value);
        else last.store(y + pixel * filters + v * LANES, value);
    }
};
