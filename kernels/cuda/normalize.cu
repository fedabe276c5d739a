// Batch norm, bias, activation and 2 x 2 max-pooling over z [rows, width]; common/normalize.h has the formulas.
// Without batch norm, gain and mean are null. With pooling, the items are the pooled values (see Squares).
#include "../common/normalize.h"
#include "finish.h"

// One thread per pack of y, which may be z unless it is pooled.
extern "C" __global__ void activate(Items values, const real* z, int width, const float* gain, const float* shift,
                                    int activation, int pooled_width, real* y) {
    for_packs(values, width, [&](i64 row, int c, auto lanes) {
        Square square(row, pooled_width);
        auto corner = [&](int i) { return lanes.load(z + square.row(i) * width + c); };
        lanes.store(y + row * width + c, Finish(lanes, gain, shift, activation, c).forward(square.count(), corner));
    });
}

// One thread per pack of dy. dz may be z and, without pooling, dy. The winner of each square is found again from z.
extern "C" __global__ void activate_backward(Items values, const real* z, const real* dy, int width, const float* gain,
                                             const float* shift, int activation, int pooled_width, const float* mean,
                                             const float* tilt, const float* lift, real* dz) {
    for_packs(values, width, [&](i64 row, int c, auto lanes) {
        Finish finish(lanes, gain, shift, activation, c);
        Square square(row, pooled_width);
        decltype(lanes.all(0)) corners[4], place;
        auto best = finish.winner(
            square.count(), [&](int i) { return corners[i] = lanes.load(z + square.row(i) * width + c); }, place);
        auto g = finish.backward(best, lanes.load(dy + row * width + c));
        UNROLLED for (int i = 0; i < 4; ++i) {
            if (i == square.count()) break;
            auto own = each([&](float g, float place) { return place == i ? g : 0; }, g, place);
            if (mean)
                own = each([](auto... terms) { return before_batchnorm(terms...); }, own, corners[i], finish.gain,
                           lanes.load(mean + c), lanes.load(tilt + c), lanes.load(lift + c));
            lanes.store(dz + square.row(i) * width + c, own);
        }
    });
}

constexpr int THREADS = 256;

// Two sums for each channel of each part. Block (x, y) takes up to 32 packs of channels of part y. Its threads lie
// across those and then down the rows, and shared memory joins their totals in a fixed order.
// prepare(c, lanes) gives the function that adds one row's terms.
template <class Prepare> DEVICE void sum_part(i64 rows, int width, int parts, float* sums, Prepare prepare) {
    __shared__ float totals[2][THREADS * PACK];
    with_lanes(width, [&](auto lanes) {
        int across = lesser(32, width / lanes.count), down = THREADS / across, span = across * lanes.count;
        int left = blockIdx.x * span, c = left + threadIdx.x % across * lanes.count, part = blockIdx.y;
        i64 first = part_start(rows, parts, part), last = part_start(rows, parts, part + 1);
        auto a = lanes.all(0), b = a;
        if (c < width && int(threadIdx.x) < across * down) {
            auto add_terms = prepare(first, c, lanes);
            _Pragma("unroll 2") for (i64 row = first + threadIdx.x / across; row < last; row += down)
                add_terms(row, a, b);
        }
        for (int lane = 0; lane < lanes.count; ++lane) {
            totals[0][threadIdx.x * lanes.count + lane] = a[lane];
            totals[1][threadIdx.x * lanes.count + lane] = b[lane];
        }
        __syncthreads();
        for (int i = threadIdx.x; i < 2 * span; i += THREADS) {
            float sum = 0;
            for (int k = 0; k < down; ++k) sum += totals[i / span][k * span + i % span];
            if (left + i % span < width) sums[i64(2 * part + i / span) * width + left + i % span] = sum;
        }
    });
}

extern "C" __global__ void sum_moments(const real* z, i64 rows, int width, int parts, float* sums) {
    sum_part(rows, width, parts, sums, [&](i64 first, int c, auto lanes) {
        auto pivot = -1 * lanes.load(z + first * width + c);
        return [=](i64 row, auto& plain, auto& squares) {
            auto deviation = lanes.load(z + row * width + c) + pivot;
            plain = plain + deviation;
            squares = squares + deviation * deviation;
        };
    });
}

// `rows` are dy's. The losers of a square have no gradient, and add nothing.
extern "C" __global__ void sum_gradients(const real* z, const real* dy, const float* gain, const float* shift,
                                         int activation, int pooled_width, const float* mean, i64 rows, int width,
                                         int parts, float* sums) {
    sum_part(rows, width, parts, sums, [&](i64, int c, auto lanes) {
        Finish finish(lanes, gain, shift, activation, c);
        auto centre = -1 * lanes.load(mean, c, 0);
        return [=](i64 row, auto& plain, auto& weighted) {
            Square square(row, pooled_width);
            auto place = centre;
            auto best = finish.winner(
                square.count(), [&](int i) { return lanes.load(z + square.row(i) * width + c); }, place);
            auto g = finish.backward(best, lanes.load(dy + row * width + c));
            plain = plain + g;
            if (mean) weighted = weighted + g * (best + centre);
        };
    });
}
