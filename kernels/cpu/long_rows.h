// A row of 4 or 24 channels leaves vectors part empty. So passes that work channel by channel take several rows of
// z [rows, width] as one long row, which is whole vectors, and repeat their per-channel arrays to its length.
#pragma once
#include <numeric>

#include "../common/activation.h"
#include "simd.h"

struct LongRows {
    static constexpr int MIN_LENGTH = 128;  // which also spreads the cost of starting a row
    static constexpr int MAX_LENGTH = 512;

    int width;       // of a plain row
    int length;      // of a long row
    i64 origin = 0;  // long row i starts at origin + i * length
    Items full;      // the long rows that have that length
    int tail = 0;    // the length of the one after them

    // Rows that are wide already, or that pooling gathers from several places, stay as they are.
    LongRows(Items rows, int width, bool pooled) : width(width), length(width), full(rows) {
        int together = LANES / std::gcd(width, LANES);
        while (together * i64(width) < MIN_LENGTH) together *= 2;
        if (pooled || together * i64(width) > MAX_LENGTH) return;
        i64 count = rows.last - rows.first;
        length = together * width;
        origin = rows.first * width;
        full = {0, count / together};
        tail = count % together * width;
    }

    Items all() const { return {full.first, full.last + (tail > 0)}; }
    int length_of(i64 row) const { return row < full.last ? length : tail; }

    using Room = float[MAX_LENGTH];

    // A per-channel array, which may be null, at the length of a long row.
    const float* repeat(const float* array, Room& room) const {
        if (!array || length == width) return array;
        for (int c = 0; c < length; c += width) copy_floats(array, width, room + c);
        return room;
    }

    // Adds per-channel sums of long rows to those of plain rows.
    void fold(const float* long_sums, float* sums) const {
        for (int c = 0; c < length; c += width)
            for (int i = 0; i < width; ++i) sums[i] += long_sums[c + i];
    }
};

// Calls body(long rows, start of their mini-batch's arrays) for each mini-batch that a run of rows meets.
template <class Body> INLINE void for_long_rows(Items rows, int width, bool pooled, i64 mini_batch_rows, Body body) {
    for (i64 first = rows.first, last; first < rows.last; first = last) {
        last = mini_batch_rows ? minimum(rows.last, (first / mini_batch_rows + 1) * mini_batch_rows) : rows.last;
        body(LongRows({first, last}, width, pooled), mini_batch_start(first, mini_batch_rows, width));
    }
}
