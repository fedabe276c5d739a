// Items that are too long for one GPU thread, such as a sum of a thousand terms. There a warp shares each.
#pragma once
#include "portable.h"

struct Team {
#ifdef __CUDACC__
    static constexpr int size = 32;
#else
    static constexpr int size = 1;
#endif
    int rank;

    // Gives every member the same join of all their values.
    template <class T, class Join> DEVICE T joined(T value, [[maybe_unused]] Join join) const {
#ifdef __CUDACC__
        for (int distance = 16; distance; distance /= 2) value = join(value, __shfl_xor_sync(~0u, value, distance));
#endif
        return value;
    }
    template <class T> DEVICE T total(T value) const {
        return joined(value, [](T a, T b) { return a + b; });
    }
    template <class T> DEVICE T highest(T value) const {
        return joined(value, [](T a, T b) { return greater(a, b); });
    }
};

// Calls visit(item, team). The kernel is launched as rows of 32 values.
template <class Visit> DEVICE void for_teams(Items items, Visit visit) {
    for (i64 i : items) visit(i / Team::size, Team{int(i % Team::size)});
}
