// Random numbers as a function of a counter, so that they are the same on every device and in any order.
#pragma once
#include "portable.h"

// SplitMix64's output function (Steele, Lea and Flood, 2014).
DEVICE u64 scrambled(u64 x) {
    x += 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

// The numbers that one layer draws for one image.
struct Draws {
    u64 key;

    // clock = {the run's seed, the number of images trained on before this pass}
    DEVICE Draws(const i64* clock, int layer, i64 image)
        : key(scrambled(scrambled(scrambled(clock[0]) + layer) + clock[1] + image)) {}

    DEVICE float uniform(i64 i) const { return int(scrambled(key + i) >> 40) * (1.f / (1 << 24)); }  // in [0, 1)
    DEVICE float within(i64 i, float limit) const { return (2 * uniform(i) - 1) * limit; }

    // Between 1 and limit, or the reciprocal of that (rand_scale). Uses draws i and i + 1.
    DEVICE float factor(i64 i, float limit) const {
        float value = 1 + uniform(i) * (limit - 1);
        return uniform(i + 1) < .5f ? value : 1 / value;
    }
};
