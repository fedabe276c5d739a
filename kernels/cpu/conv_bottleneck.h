// The inverted residual block of MobileNetV2 (Sandler et al., 2018) and Yolo-Fastest, as one kernel:
//
//   x -> expand (1 x 1) -> depthwise (3 x 3) -> project (1 x 1) -> y, and perhaps a [shortcut]
//
// The two tensors in the middle are several times as wide as x and y. Here they exist a line at a time, in cache.
// Each stage is the code that runs the layer alone, so the results are the same.
#pragma once
#include "conv_depthwise.h"
#include "conv_direct.h"

// `window` is the depthwise layer's. All activations are leaky ReLUs.
KERNEL void conv_bottleneck(const float* x, int batch, int channels, Window window, int filters,
                            const float* expand, const float* expand_gain, const float* expand_shift,
                            int expand_activation, const float* depthwise, const float* depthwise_gain,
                            const float* depthwise_shift, int depthwise_activation, const float* project,
                            const float* project_gain, const float* project_shift, int project_activation,
                            const float* other, int other_activation, float* y) {
    const Epilogue after_expand = {expand_gain, expand_shift, Activator(expand_activation), false};
    const Epilogue after_depthwise = {depthwise_gain, depthwise_shift, Activator(depthwise_activation), false};
    const Epilogue after_project = {project_gain, project_shift, Activator(project_activation), false};
    const Residual residual = {other, other_activation};
    int wide = window.channels;
    Items wide_panels = {0, divide_up(wide, PANEL)};
    Items panels = {0, divide_up(filters, PANEL)};
    i64 line_size = divide_up(i64(window.width) * wide, LANES) * LANES;

    // A task expands up to two lines that its neighbours expand too, so tasks are few.
    i64 lines = i64(batch) * window.out_height;
    i64 tasks = minimum<i64>(lines, Pool::threads * clamp<i64>(lines / Pool::threads / 40, 1, 8));
    parallel_for(tasks, [&](i64 task) {
        float* expanded = task_scratch.floats(4 * line_size);  // a ring of three lines
        float* filtered = expanded + 3 * line_size;
        i64 next = 0;  // the first of the batch's input lines that is still to be expanded
        for (i64 line : run_of(lines, tasks, task)) {
            i64 image_start = line / window.out_height * window.height;
            int top = line % window.out_height * window.stride - 1;
            auto line_at = [&](int row) INLINED { return expanded + unsigned(row) % 3 * line_size; };
            next = maximum(next, image_start + maximum(top, 0));
            for (; next < image_start + minimum(top + 3, window.height); ++next)
                multiply_panels(x + next * window.width * channels, window.width, channels, expand, wide_panels, wide,
                                after_expand, Residual(), line_at(next - image_start));

            if (window.stride == 1) slide_line<1>(line_at, top, depthwise, window, after_depthwise, filtered);
            else slide_line<2>(line_at, top, depthwise, window, after_depthwise, filtered);

            i64 start = line * window.out_width * filters;
            multiply_panels(filtered, window.out_width, wide, project, panels, filters, after_project,
                            residual.from(start), y + start);
        }
    });
}
