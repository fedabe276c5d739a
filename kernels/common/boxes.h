// Box overlap and non-maximum suppression.
#pragma once
#include "portable.h"

struct Box {
    float x, y, w, h;  // centre and size
};

DEVICE float overlap(float centre_a, float size_a, float centre_b, float size_b) {
    return lesser(centre_a + size_a / 2, centre_b + size_b / 2) - greater(centre_a - size_a / 2, centre_b - size_b / 2);
}

DEVICE float iou(Box a, Box b) {
    float w = overlap(a.x, a.w, b.x, b.w), h = overlap(a.y, a.h, b.y, b.h);
    return w > 0 && h > 0 ? w * h / (a.w * a.h + b.w * b.h - w * h) : 0;
}

DEVICE Box box_at(const float* p) { return {p[0], p[1], p[2], p[3]}; }

// Greedy suppression within each class (do_nms_sort). An item is one class of one image.
//   boxes   [N, count, 4]
//   scores  [N, classes, count]  all but the survivors become 0
// Instead of sorting, each round takes the best box still standing and marks it by negating its score.
KERNEL void suppress(Items lists, const float* boxes, int count, int classes, float threshold, float max_iou,
                     float* scores) {
    for (i64 list : lists) {
        const float* box = boxes + list / classes * count * 4;
        float* score = scores + list * count;
        for (int i = 0; i < count; ++i)
            if (!(score[i] > threshold)) score[i] = 0;
        while (true) {
            int best = 0;
            for (int i = 1; i < count; ++i)
                if (score[i] > score[best]) best = i;
            if (!(score[best] > 0)) break;
            score[best] = -score[best];
            for (int i = 0; i < count; ++i)
                if (score[i] > 0 && iou(box_at(box + 4 * best), box_at(box + 4 * i)) > max_iou) score[i] = 0;
        }
        for (int i = 0; i < count; ++i) score[i] = fabsf(score[i]);
    }
}
