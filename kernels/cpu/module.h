// The Python face of the CPU kernels. Each is called as  kernel(threads, tape, *arguments)  and runs without the GIL.
// Types and layouts are checked here; sizes are the business of darkpy/ops, the only caller.
#pragma once
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <tuple>
#include <vector>

#include "../common/anchors.h"
#include "../common/avgpool.h"
#include "../common/cost.h"
#include "../common/crop.h"
#include "../common/detection.h"
#include "../common/dropout.h"
#include "../common/elementwise.h"
#include "../common/ema.h"
#include "../common/loss_scaling.h"
#include "../common/nms.h"
#include "../common/optimizer.h"
#include "../common/reorg.h"
#include "../common/reorg3d.h"
#include "../common/resize.h"
#include "../common/route.h"
#include "../common/sam.h"
#include "../common/scale_channels.h"
#include "../common/shortcut.h"
#include "../common/softmax.h"
#include "../common/upsample.h"
#include "activation.h"
#include "batchnorm.h"
#include "conv_bottleneck.h"
#include "conv_depthwise.h"
#include "conv_direct.h"
#include "conv_int16.h"
#include "conv_im2col.h"
#include "conv_winograd_gradient.h"
#include "maxpool.h"

namespace py = pybind11;

// A pointer comes from a contiguous array of its type or from None, a struct from its bytes, Items from a count.
template <class T> T unpack(py::handle given) {
    if constexpr (std::is_pointer_v<T>) {
        using Array = py::array_t<std::remove_const_t<std::remove_pointer_t<T>>, py::array::c_style>;
        if (given.is_none()) return nullptr;
        if (!Array::check_(given)) throw py::type_error("a kernel needs a contiguous array of its own type");
        auto array = py::reinterpret_borrow<Array>(given);
        if constexpr (std::is_const_v<std::remove_pointer_t<T>>) return array.data();
        else return array.mutable_data();
    } else if constexpr (std::is_same_v<T, Items>) {
        return {0, given.cast<i64>()};
    } else if constexpr (std::is_class_v<T>) {
        auto bytes = given.cast<std::string_view>();
        if (bytes.size() != sizeof(T)) throw py::type_error("a struct differs in size from its C++ twin");
        T value;
        std::memcpy(&value, bytes.data(), sizeof(T));
        return value;
    } else {
        return given.cast<T>();
    }
}

// A kernel that takes Items is dealt its runs here. The others share out their own work.
template <class... Rest> void invoke(void (*kernel)(Items, Rest...), Items all, Rest... rest) {
    parallel_runs(all.last, [&](Items run) { kernel(run, rest...); });
}
template <class... All> void invoke(void (*kernel)(All...), All... all) { kernel(all...); }

template <class... Parameters, size_t... I> auto unpack_all(const py::args& given, std::index_sequence<I...>) {
    if (given.size() != sizeof...(I)) throw py::type_error("wrong number of kernel arguments");
    return std::tuple<Parameters...>{unpack<Parameters>(given[I])...};
}

// Calls to be made again with no Python between them: no arguments to check, and no wait for the GIL.
struct Tape {
    std::vector<std::function<void()>> calls;
    py::list arguments;  // which keep the arrays alive

    void replay() const {
        py::gil_scoped_release unlocked;
        for (const auto& call : calls) call();
    }
};

template <class... Parameters> void define(py::module_& module, const char* name, void (*kernel)(Parameters...)) {
    module.def(name, [kernel](int threads, Tape* tape, py::args given) {
        auto call = [=, values = unpack_all<Parameters...>(given, std::index_sequence_for<Parameters...>())] {
            Pool::threads = threads;
            std::apply([&](auto... value) { ::invoke(kernel, value...); }, values);
        };
        if (tape) {
            tape->calls.push_back(call);
            tape->arguments.append(given);
        }
        py::gil_scoped_release unlocked;
        call();
    });
}

// The instruction sets that this processor and its system support, best first.
inline py::list instruction_sets() {
    py::list sets;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512bw"))
        sets.append("avx512");
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.append("avx2");
#endif
    sets.append("portable");
    return sets;
}

// Whether this module's vectors have VNNI on this processor.
inline bool has_vnni() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__) && defined(AVX_VNNI)
    return __builtin_cpu_supports("avxvnni");
#else
    return false;
#endif
}

inline void define_module(py::module_& module) {
    module.attr("PANEL") = PANEL;
    module.attr("INT16_SLAB") = int16::SLAB;
    py::class_<Tape>(module, "Tape", py::module_local()).def(py::init()).def("replay", &Tape::replay);
    module.def("instruction_sets", instruction_sets);
    module.def("has_vnni", has_vnni);
    using namespace int16;
    using winograd::conv_winograd;
    using winograd::conv_winograd_weight_gradient;
#define DEFINE(kernel) define(module, #kernel, kernel)
    // activation.h
    DEFINE(activate);
    DEFINE(activate_backward);
    // anchors.h
    DEFINE(anchored_forward);
    DEFINE(anchored_loss);
    DEFINE(anchored_decode);
    // avgpool.h
    DEFINE(avgpool);
    DEFINE(avgpool_backward);
    // batchnorm.h
    DEFINE(batchnorm_partial_sums);
    DEFINE(batchnorm_statistics);
    DEFINE(batchnorm_update_rolling);
    DEFINE(batchnorm_fold);
    DEFINE(batchnorm_backward_partial_sums);
    DEFINE(batchnorm_backward_reduce);
    // conv_bottleneck.h
    DEFINE(conv_bottleneck);
    // conv_depthwise.h
    DEFINE(conv_depthwise);
    DEFINE(conv_depthwise_flip_weights);
    DEFINE(conv_depthwise_input_gradient);
    DEFINE(conv_depthwise_weight_partial_sums);
    DEFINE(conv_depthwise_weight_reduce);
    // conv_direct.h
    DEFINE(pack_filters);
    DEFINE(conv_direct);
    DEFINE(pack_narrow_groups);
    DEFINE(conv_narrow_groups);
    // conv_first_layer.h
    DEFINE(conv_direct_weight_gradient);
    // conv_im2col.h
    DEFINE(im2col);
    DEFINE(col2im);
    // conv_int16.h
    DEFINE(pack_filters_int16);
    DEFINE(conv_direct_int16);
    DEFINE(pack_winograd_filters_int16);
    DEFINE(conv_winograd_int16);
    // conv_winograd.h
    DEFINE(pack_flipped_filters);
    DEFINE(conv_winograd);
    DEFINE(conv_winograd_weight_gradient);
    // cost.h
    DEFINE(squared_error);
    // crop.h
    DEFINE(crop);
    // detection.h
    DEFINE(detection_softmax);
    DEFINE(detection_loss);
    DEFINE(detection_decode);
    // dropout.h
    DEFINE(dropout);
    // elementwise.h
    DEFINE(copy_values);
    DEFINE(add_values);
    DEFINE(fill_values);
    DEFINE(clip_values);
    DEFINE(scale_values);
    // gemm.h
    DEFINE(gemm);
    // loss_scaling.h
    DEFINE(find_overflow);
    DEFINE(unscale);
    DEFINE(adjust_scale);
    // maxpool.h
    DEFINE(maxpool);
    DEFINE(maxpool_backward);
    // nms.h
    DEFINE(nms);
    DEFINE(gather_detections);
    // optimizer.h
    DEFINE(sgd_update);
    DEFINE(adam_update);
    // ema.h
    DEFINE(ema_update);
    // reorg.h
    DEFINE(reorg);
    // reorg3d.h
    DEFINE(reorg3d);
    // resize.h
    DEFINE(sample_images);
    // route.h
    DEFINE(copy_channels);
    // sam.h
    DEFINE(sam);
    // scale_channels.h
    DEFINE(scale_channels);
    DEFINE(scale_channels_backward);
    // shortcut.h
    DEFINE(shortcut);
    DEFINE(weighted_sum);
    // softmax.h
    DEFINE(softmax);
    DEFINE(cross_entropy);
    // transpose.h
    DEFINE(transpose);
    // upsample.h
    DEFINE(upsample);
    DEFINE(upsample_backward);
#undef DEFINE
}
