// Resizing, augmentation and [crop]: all sample an image bilinearly and may shift its colours.
#pragma once
#include "random.h"

// The four pixels round a position and their weights. Positions outside the image repeat its edge.
struct Neighbours {
    i64 corner, right, down;
    float across, along;

    DEVICE Neighbours(float x, float y, int width, int height, int channels) {
        x = clamped(x, 0.f, float(width - 1));
        y = clamped(y, 0.f, float(height - 1));
        int left = int(x), top = int(y);
        corner = (i64(top) * width + left) * channels;
        right = left + 1 < width ? channels : 0;
        down = top + 1 < height ? i64(width) * channels : 0;
        across = x - left;
        along = y - top;
    }

    template <class T> DEVICE float blend(const T* channel) const {
        const T* p = channel + corner;
        float upper = p[0] + across * (p[right] - p[0]), lower = p[down] + across * (p[down + right] - p[down]);
        return upper + along * (lower - upper);
    }
};

// Adds to the hue (a full turn is 1) and multiplies saturation and value, in HSV (distort_image).
// Only the final RGB is clamped. A grey image has only its value.
DEVICE void shift_colour(float* rgb, int channels, float hue, float saturation, float exposure) {
    if (hue == 0 && saturation == 1 && exposure == 1) return;
    if (channels != 3) {
        for (int c = 0; c < channels; ++c) rgb[c] = lesser(rgb[c] * exposure, 1.f);
        return;
    }
    float r = rgb[0], g = rgb[1], b = rgb[2];
    float value = greater(r, greater(g, b)), chroma = value - lesser(r, lesser(g, b));
    float sector = (r == value ? g - b : g == value ? b - r + 2 * chroma : r - g + 4 * chroma) /
                   greater(chroma, 1e-20f);
    for (int c = 0; c < 3; ++c) {
        // A channel is at full value for a third of the colour wheel, at its lowest for a third, and ramps between.
        float turn = sector + 6 * hue + 5 - 2 * c;
        turn -= 6 * floorf(turn * (1.f / 6));
        float dip = clamped(lesser(turn, 4 - turn), 0.f, 1.f);
        rgb[c] = clamped(exposure * (value - saturation * chroma * dip), 0.f, 1.f);
    }
}

// Output pixel (x, y) shows the source at (left + x * xx + y * xy, top + x * yx + y * yy).
struct View {
    float left, xx, xy, top, yx, yy;
    float hue, saturation, exposure;
};

struct Patch {
    int left, top, width, height;
};

// pixels [height, width, channels], bytes -> one patch of out [out_height, out_width, channels], 0..1.
// An item is one pixel, and the view counts from the patch's corner.
KERNEL void sample_image(Items items, const unsigned char* pixels, int height, int width, int channels, View view,
                         Patch patch, int out_width, float* out) {
    for (i64 i : items) {
        int x = int(i) % patch.width, y = int(i) / patch.width;
        Neighbours near(view.left + x * view.xx + y * view.xy, view.top + x * view.yx + y * view.yy, width, height,
                        channels);
        float* pixel = out + (i64(patch.top + y) * out_width + patch.left + x) * channels;
        for (int c = 0; c < channels; ++c) pixel[c] = near.blend(pixels + c) * (1.f / 255);
        shift_colour(pixel, channels, view.hue, view.saturation, view.exposure);
    }
}

struct Cropping {
    int height, width, channels, out_height, out_width;
    int flip, noadjust;
    float angle, saturation, exposure, shift;
};

// [crop]: the centre or, given a clock, a random view of each image, as Darknet trains on a GPU. Then 2x - 1.
// An item is one output pixel.
KERNEL void crop(Items items, const float* x, Cropping crop, const i64* clock, int layer, float* y) {
    int spare_x = crop.width - crop.out_width, spare_y = crop.height - crop.out_height;
    for (i64 i : items) {
        i64 image = i / crop.out_width / crop.out_height;
        int column = i % crop.out_width, row = i / crop.out_width % crop.out_height;
        const float* source = x + image * crop.height * crop.width * crop.channels;
        float* out = y + i * crop.channels;
        if (clock) {
            Draws draws(clock, layer, image);
            if (crop.flip && draws.uniform(0) < .5f) column = crop.out_width - 1 - column;
            float cx = crop.width / 2.f, cy = crop.height / 2.f, turn = draws.within(1, crop.angle * .0174532925f);
            float u = column + int(draws.uniform(2) * (spare_x + 1)) - cx;
            float v = row + int(draws.uniform(3) * (spare_y + 1)) - cy;
            float sine = sinf(turn), cosine = cosf(turn);
            Neighbours near(cx + cosine * u - sine * v, cy + sine * u + cosine * v, crop.width, crop.height,
                            crop.channels);
            for (int c = 0; c < crop.channels; ++c) out[c] = near.blend(source + c);
            shift_colour(out, crop.channels, 0, draws.factor(4, crop.saturation), draws.factor(6, crop.exposure));
            for (int c = 0; c < crop.channels; ++c)
                out[c] = (crop.noadjust ? out[c] : 2 * out[c] - 1) + draws.within(8 + c, crop.shift / 2);
        } else {
            source += (i64(row + spare_y / 2) * crop.width + column + spare_x / 2) * crop.channels;
            for (int c = 0; c < crop.channels; ++c) out[c] = crop.noadjust ? source[c] : 2 * source[c] - 1;
        }
    }
}
