// Enough of CUDA for g++ to compile the real .cu files and run them on the host.
// Blocks run one after another. A block's threads are fibers, each running until its next barrier.
#include <math.h>
#include <ucontext.h>

#include <cstring>
#include <functional>
#include <tuple>
#include <vector>

#define __CUDACC__
#define __device__
#define __global__
#define __shared__ static

struct Dim {
    unsigned x, y, z;
};
struct alignas(16) float4 {
    float x, y, z, w;
};
static Dim threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum Status { FINE, WRONG_ARGUMENTS, DIVERGENT_BARRIER };

struct Fiber {
    ucontext_t context;
    bool done;
    char stack[32 << 10];
};
static Fiber fibers[1024], *running;
static ucontext_t scheduler;
static std::function<void()> body;
static Status status;

static void select_thread(unsigned i) { threadIdx = {i % blockDim.x, i / blockDim.x, 0}; }

static void start(unsigned i) {
    Fiber& fiber = fibers[i];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    fiber.done = false;
    makecontext(&fiber.context, [] { body(), running->done = true; }, 0);
}

// Runs a thread to its next barrier. True if it ended instead.
static bool resume(unsigned i) {
    select_thread(i);
    running = &fibers[i];
    swapcontext(&scheduler, &running->context);
    running = nullptr;
    return fibers[i].done;
}

static void run_block(bool descending) {
    unsigned count = blockDim.x * blockDim.y;
    auto nth = [&](unsigned i) { return descending ? count - 1 - i : i; };
    start(nth(0));
    if (resume(nth(0))) {  // it met no barrier, so the others must not either, and need no fibers
        for (unsigned i = 1; i < count; ++i) select_thread(nth(i)), body();
        return;
    }
    for (unsigned i = 1; i < count; ++i) start(nth(i));
    for (unsigned first = 1, ended = 0; !ended; first = 0) {
        for (unsigned i = first; i < count; ++i) ended += resume(nth(i));
        if (ended && ended < count) status = DIVERGENT_BARRIER;
    }
}

// Arguments come as cuLaunchKernel takes them, by address. Their sizes must be those of the parameters.
template <class... Parameters>
Status launch(void (*kernel)(Parameters...), const unsigned* shape, int descending, size_t count, char** addresses,
              const size_t* sizes) {
    if (std::vector<size_t>{sizeof(Parameters)...} != std::vector<size_t>(sizes, sizes + count)) return WRONG_ARGUMENTS;
    std::tuple<Parameters...> values;
    std::apply([&](auto&... value) { (std::memcpy(&value, *addresses++, sizeof value), ...); }, values);
    body = [&] { std::apply(kernel, values); };
    gridDim = {shape[0], shape[1], 1}, blockDim = {shape[2], shape[3], 1}, status = FINE;
    for (unsigned blocks = gridDim.x * gridDim.y, i = 0; i < blocks; ++i) {
        unsigned block = descending ? blocks - 1 - i : i;
        blockIdx = {block % gridDim.x, block / gridDim.x, 0};
        run_block(descending);
    }
    return status;
}

}  // namespace emulator

static inline void __syncthreads() {
    if (emulator::running) swapcontext(&emulator::running->context, &emulator::scheduler);
    else emulator::status = emulator::DIVERGENT_BARRIER;
}

#define EMULATE(kernel)                                                                                              \
    extern "C" int emulate_##kernel(const unsigned* shape, int descending, size_t count, char** addresses,           \
                                    const size_t* sizes) {                                                           \
        return emulator::launch(kernel, shape, descending, count, addresses, sizes);                                 \
    }
