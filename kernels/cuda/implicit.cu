// Convolution as an implicit GEMM on tensor cores, in 16 bits or tf32: im2col happens on the way to shared memory.
// It needs Ampere or later, one group, channels in whole packs, and tensors of fewer than 2^31 values.
// A long sum can be cut into gridDim.y parts, which write float sums for a second kernel to add in order.
#include "finish.h"
#include "tensor_tile.h"

// The steps of this block's part.
struct Part {
    int first, steps;

    DEVICE explicit Part(int depth) {
        i64 all = divide_up(depth, STEP);
        first = all * blockIdx.y / gridDim.y;
        steps = all * (blockIdx.y + 1) / gridDim.y - first;
    }
};

// Where a weight is:  start + filter * filter_stride + tap * tap_stride + channel.  With other strides, the same
// kernel reads the filters turned round, and so computes the input's gradient.
struct Filters {
    int filters, start, filter_stride, tap_stride;
};

// y [pixels, filters] = windows [pixels, depth] * filters [filters, depth] transposed, finished.
// With `pool`, the pixels are taken square by square, so that the four of each are neighbouring rows of a tile.
template <int M, int N>
DEVICE void convolve(const real* x, int batch, Window w, const real* weights, Filters f, const float* gain,
                     const float* shift, int activation, int pool, real* y, float* part_sums) {
    using Tile = TensorTile<DepthLast<M>, DepthLast<N>>;
    int pixels = batch * w.out_height * w.out_width, depth = w.size * w.size * w.channels;
    int across = divide_up(f.filters, N), top = blockIdx.x / across * M, left = blockIdx.x % across * N;

    // A thread copies the same chunk of every 16th row. For each it keeps the corner of the window.
    int chunk = threadIdx.x % 8, row = threadIdx.x / 8;
    int starts[M / 16], ys[M / 16], xs[M / 16];
    UNROLLED for (int i = 0; i < M / 16; ++i) {
        unsigned pixel = top + row + 16 * i, square = pixel >> 2 * pool, corner = pool * (pixel % 4);
        unsigned height = w.out_height >> pool, width = w.out_width >> pool, line = square / width;
        ys[i] = ((line % height << pool) + corner / 2) * w.stride - w.margin;
        xs[i] = ((square % width << pool) + corner % 2) * w.stride - w.margin;
        starts[i] = w.input_index(line / height, ys[i], xs[i]) * w.channels;
        if (pixel >= unsigned(pixels)) ys[i] = w.height;  // never inside
    }

    Part part(depth);
    const float* sums = Tile::multiply(part.steps, [&](int step, Chunk* a, Chunk* b) {
        unsigned k = (part.first + step) * STEP + chunk * PACK, tap = k / w.channels, c = k % w.channels;
        int down = tap / w.size, right = tap % w.size, cell = (down * w.width + right) * w.channels + c;
        bool deep_enough = k < unsigned(depth);
        UNROLLED for (int i = 0; i < M / 16; ++i) {
            bool wanted = deep_enough && w.inside(ys[i] + down, xs[i] + right);
            start_copy(chunk_at<8>(a, row + 16 * i, chunk), x + (wanted ? starts[i] + cell : 0), wanted);
        }
        UNROLLED for (int j = 0; j < N / 16; ++j) {
            int filter = left + row + 16 * j;
            int at = f.start + filter * f.filter_stride + int(tap) * f.tap_stride + c;
            bool wanted = deep_enough && filter < f.filters;
            start_copy(chunk_at<8>(b, row + 16 * j, chunk), weights + (wanted ? at : 0), wanted);
        }
    });

    int rows = lesser(M, pixels - top), columns = f.filters - left, count = pool ? 4 : 1;
    if (part_sums) {
        float* out = part_sums + (i64(blockIdx.y) * pixels + top) * f.filters + left;
        return Tile::store(sums, rows, columns, f.filters, false, out);
    }
    Tile::for_result(rows / count, columns, f.filters, [&](int out, int column, auto lanes) {
        auto z = [&](int i) { return lanes.load(sums + (out * count + i) * Tile::RESULT_STRIDE + column); };
        lanes.store(y + i64(top / count + out) * f.filters + left + column,
                    Finish(lanes, gain, shift, activation, left + column).forward(count, z));
    });
}

// dw [filters, depth] (+)= dy [pixels, filters] transposed * windows [pixels, depth]. Filters are in whole packs.
template <int M, int N>
DEVICE void weight_gradient(const real* x, const real* dy, int batch, Window w, int filters, int add, float* out) {
    using A = DepthFirst<M>;
    using B = DepthFirst<N>;
    int pixels = batch * w.out_height * w.out_width, depth = w.size * w.size * w.channels;
    int across = divide_up(depth, N), top = blockIdx.x / across * M, left = blockIdx.x % across * N;

    // A thread copies one chunk of filters, and one of the window, each for a run of pixels.
    constexpr int A_RUN = STEP * A::wide / THREADS, B_RUN = STEP * B::wide / THREADS;
    int a_chunk = threadIdx.x % A::wide, a_row = threadIdx.x / A::wide * A_RUN, filter = top + a_chunk * PACK;
    int b_chunk = threadIdx.x % B::wide, b_row = threadIdx.x / B::wide * B_RUN, k = left + b_chunk * PACK;
    int down = k / w.channels / w.size - w.margin, right = k / w.channels % w.size - w.margin, c = k % w.channels;

    Part part(pixels);
    const float* sums = TensorTile<A, B>::multiply(part.steps, [&](int step, Chunk* a, Chunk* b) {
        int first = (part.first + step) * STEP;
        UNROLLED for (int i = 0; i < A_RUN; ++i) {
            bool wanted = first + a_row + i < pixels && filter < filters;
            int at = (first + a_row + i) * filters + filter;
            start_copy(chunk_at<A::wide>(a, a_row + i, a_chunk), dy + (wanted ? at : 0), wanted);
        }
        unsigned pixel = first + b_row, line = pixel / w.out_width;
        Pixel p = {int(line / w.out_height), int(line % w.out_height), int(pixel % w.out_width)};
        UNROLLED for (int i = 0; i < B_RUN; ++i) {
            int y = p.y * w.stride + down, column = p.x * w.stride + right;
            int at = ((p.image * w.height + y) * w.width + column) * w.channels + c;
            bool wanted = p.image < batch && k < depth && w.inside(y, column);
            start_copy(chunk_at<B::wide>(b, b_row + i, b_chunk), x + (wanted ? at : 0), wanted);
            w.advance(p);
        }
    });
    out += (i64(blockIdx.y) * filters + top) * depth + left;
    TensorTile<A, B>::store(sums, filters - top, depth - left, depth, add, out);
}

// The tiles that are compiled: pixels x filters, and filters x depth for the gradient.
#define TILED extern "C" __global__ __launch_bounds__(THREADS, 2)

TILED void convolve_128x128(const real* x, int batch, Window w, const real* weights, Filters f, const float* gain,
                            const float* shift, int activation, int pool, real* y, float* part_sums) {
    convolve<128, 128>(x, batch, w, weights, f, gain, shift, activation, pool, y, part_sums);
}
TILED void convolve_128x64(const real* x, int batch, Window w, const real* weights, Filters f, const float* gain,
                           const float* shift, int activation, int pool, real* y, float* part_sums) {
    convolve<128, 64>(x, batch, w, weights, f, gain, shift, activation, pool, y, part_sums);
}
TILED void convolve_64x32(const real* x, int batch, Window w, const real* weights, Filters f, const float* gain,
                          const float* shift, int activation, int pool, real* y, float* part_sums) {
    convolve<64, 32>(x, batch, w, weights, f, gain, shift, activation, pool, y, part_sums);
}
TILED void weight_gradient_128x128(const real* x, const real* dy, int batch, Window w, int filters, int add,
                                   float* out) {
    weight_gradient<128, 128>(x, dy, batch, w, filters, add, out);
}
TILED void weight_gradient_64x128(const real* x, const real* dy, int batch, Window w, int filters, int add,
                                  float* out) {
    weight_gradient<64, 128>(x, dy, batch, w, filters, add, out);
}

// Adds the parts of a convolution, sums [parts, pixels, filters], and finishes them. One thread per pack of y.
extern "C" __global__ void finish_parts(Items values, const float* sums, int parts, int filters, const float* gain,
                                        const float* shift, int activation, int pool, real* y) {
    int count = pool ? 4 : 1;
    for_packs(values, filters, [&](i64 out, int c, auto lanes) {
        auto z = [&](int i) {
            auto sum = lanes.all(0);
            for (int part = 0; part < parts; ++part)
                sum = sum + lanes.load(sums + part * values.count * count + (out * count + i) * filters + c);
            return sum;
        };
        lanes.store(y + out * filters + c, Finish(lanes, gain, shift, activation, c).forward(count, z));
    });
}

// Three colours are no whole pack. So each stride x stride square of pixels, `w`, becomes one pixel of `channels`
// values, padded with zeros, and likewise the filters. A 7 x 7 convolution of stride 2 over 3 channels is then a
// 4 x 4 one of stride 1 over 16. One thread per pack of y [N, OH, OW, channels].
extern "C" __global__ void regroup(Items values, const real* x, Window w, int channels, real* y) {
    for_packs(values, channels, [&](i64 pixel, int first, auto lanes) {
        Pixel p = w.output_pixel(pixel);
        int cell = first / w.channels, c = first % w.channels, down = cell / w.size, right = cell % w.size;
        auto v = lanes.all(0);
        for (int i = 0; i < lanes.count; ++i) {
            int row = p.y * w.stride - w.margin + down, column = p.x * w.stride - w.margin + right;
            if (down < w.size && w.inside(row, column)) v[i] = x[w.input_index(p.image, row, column) * w.channels + c];
            if (++c == w.channels) c = 0, ++right;
            if (right == w.size) right = 0, ++down;
        }
        lanes.store(y + pixel * channels + first, v);
    });
}

// dw [filters, size, size, C] += the parts of its gradient. They are regrouped by `w` into `channels`, which for a
// window of one pixel leaves them as they are. One thread per pack of dw.
extern "C" __global__ void add_weight_parts(Items values, const float* sums, int parts, i64 part_size, Window w,
                                            int channels, float* dw) {
    for_packs(values, w.channels, [&](i64 tap, int c, auto lanes) {
        Pixel p = w.input_pixel(tap);
        i64 at = w.output_index(p.image, p.y / w.stride, p.x / w.stride) * channels +
                 (p.y % w.stride * w.size + p.x % w.stride) * w.channels + c;
        auto sum = lanes.all(0);
        for (int part = 0; part < parts; ++part) sum = sum + lanes.load(sums + part * part_size + at);
        lanes.store(dw + tap * w.channels + c, lanes.load(dw + tap * w.channels + c) + sum);
    });
}
