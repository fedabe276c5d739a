// What all detectors share: box overlap, the list of candidates, and non-maximum suppression.
#pragma once
#include "portable.h"

struct Box {
    float x, y, w, h;  // centre and size
};

// The five sums of the YOLOv1 paper's equation 3, in its order. Later heads sort their losses the same way.
enum LossTerm { CENTRE, SIZE, OBJECT, NO_OBJECT, CLASS, LOSS_TERMS };

// Along one axis. Negative where there is a gap.
template <class T> DEVICE T overlap(T centre_a, T size_a, T centre_b, T size_b) {
    return lesser(centre_a + size_a / 2, centre_b + size_b / 2) - greater(centre_a - size_a / 2, centre_b - size_b / 2);
}

DEVICE float iou(Box a, Box b) {
    float w = overlap(a.x, a.w, b.x, b.w), h = overlap(a.y, a.h, b.y, b.h);
    return w > 0 && h > 0 ? w * h / (a.w * a.h + b.w * b.h - w * h) : 0;
}

DEVICE Box box_at(const float* p) { return {p[0], p[1], p[2], p[3]}; }

// The heads of a network decode into one list of `total` candidates for each image:
//   boxes   [N, total, 4]        centre and size in fractions of the input
//   scores  [N, classes, total]  confidence * class
DEVICE void put_candidate(Box box, float confidence, const float* class_scores, int classes, i64 image, int place,
                          int total, float* boxes, float* scores) {
    float* out = boxes + (image * total + place) * 4;
    out[0] = box.x, out[1] = box.y, out[2] = box.w, out[3] = box.h;
    for (int c = 0; c < classes; ++c) scores[(image * classes + c) * total + place] = confidence * class_scores[c];
}

// IoU. With a `power`, as in YOLOv4's NMS, less a penalty for centres that lie apart (box_diounms).
DEVICE float closeness(Box a, Box b, float power) {
    float shared = iou(a, b);
    if (power == 0 || shared == 0) return shared;
    float hull = squared(a.w + b.w - overlap(a.x, a.w, b.x, b.w)) + squared(a.h + b.h - overlap(a.y, a.h, b.y, b.h));
    return shared - powf((squared(a.x - b.x) + squared(a.y - b.y)) / hull, power);
}

// Greedy suppression within each class (do_nms_sort): all scores but the survivors' become 0. An item is one class
// of one image. Instead of sorting, each round keeps the best box still standing and drops those too close to it.
//   standing   like scores; scratch for the places of the undecided boxes
//   beaten_by  like scores, or null; where a box is suppressed, gets the place of the one that did it
KERNEL void suppress(Items lists, const float* boxes, int total, int classes, float threshold, float max_iou,
                     float power, float* scores, int* standing, int* beaten_by) {
    for (i64 list : lists) {
        const float* box = boxes + list / classes * total * 4;
        float* score = scores + list * total;
        int *places = standing + list * total, count = 0;
        for (int i = 0; i < total; ++i) {
            if (score[i] > threshold) places[count++] = i;
            else score[i] = 0;
        }
        while (count > 0) {
            int best = places[0], left = 0;
            for (int k = 1; k < count; ++k)
                if (score[places[k]] > score[best]) best = places[k];
            for (int k = 0; k < count; ++k) {
                int i = places[k];
                if (i == best) continue;
                if (closeness(box_at(box + 4 * best), box_at(box + 4 * i), power) > max_iou) {
                    score[i] = 0;
                    if (beaten_by) beaten_by[list * total + i] = best;
                } else {
                    places[left++] = i;
                }
            }
            count = left;
        }
    }
}
