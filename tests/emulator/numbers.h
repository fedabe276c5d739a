// The short formats, by their bits.
#include <math.h>
#include <string.h>

template <class To, class From> static inline To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

static inline unsigned short to_fp16(float x) { return same_bits<unsigned short>(_Float16(x)); }
static inline float from_fp16(unsigned short bits) { return same_bits<_Float16>(bits); }

static inline unsigned short to_bf16(float x) {
    unsigned bits = same_bits<unsigned>(x);
    return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
static inline float from_bf16(unsigned short bits) { return same_bits<float>(unsigned(bits) << 16); }

// To nearest, with ties away from zero.
static inline float to_tf32(float x) {
    return x != x ? x : same_bits<float>((same_bits<unsigned>(x) + 0x1000) & ~0x1FFFu);
}
