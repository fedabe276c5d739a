// [connected] and [local] for a few images:  y [batch, groups, filters] = x [batch, groups, depth] * weights.
// Each weight is used once for each image, so the time is that of reading them, and tensor cores would not help.
#include "../common/teams.h"
#include "finish.h"

constexpr int MOST_IMAGES = 4;  // as in darkpy/backends/cuda/algorithms.py

// A warp walks along one row of weights [groups * filters, depth], 512 bytes at a stride, and finishes its sums.
extern "C" __global__ void stream_weights(Items rows, const real* __restrict__ x, const real* __restrict__ weights,
                                          int batch, int groups, int filters, int depth, const float* gain,
                                          const float* shift, int activation, real* y) {
    for_teams(rows, [&](i64 row, Team team) {
        float sums[MOST_IMAGES] = {};
        with_lanes(depth, [&](auto lanes) {
            constexpr int STRIDE = Team::size * lanes.count, AHEAD = 4;  // loads in flight
            for (int start = team.rank * lanes.count; start < depth; start += AHEAD * STRIDE) {
                decltype(lanes.all(0)) w[AHEAD];
                UNROLLED for (int i = 0; i < AHEAD; ++i)
                    if (start + i * STRIDE < depth) w[i] = lanes.load(weights + row * depth + start + i * STRIDE);
                UNROLLED for (int n = 0; n < MOST_IMAGES; ++n)
                    UNROLLED for (int i = 0; i < AHEAD; ++i)
                        if (n < batch && start + i * STRIDE < depth) {
                            auto v = lanes.load(x + (n * groups + row / filters) * depth + start + i * STRIDE);
                            for (int lane = 0; lane < lanes.count; ++lane) sums[n] += v[lane] * w[i][lane];
                        }
            }
        });
        Finish finish(Lanes<1>(), gain, shift, activation, row);
        UNROLLED for (int n = 0; n < MOST_IMAGES; ++n) {
            if (n == batch) break;
            float sum = team.total(sums[n]);
            if (team.rank == 0) y[i64(n) * groups * filters + row] = finish.forward({sum})[0];
        }
    });
}
