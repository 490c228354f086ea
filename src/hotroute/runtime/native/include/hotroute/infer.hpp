// libhotroute under the names of TensorRT 10's C++ API, so that a program which deserializes an engine and calls
// enqueueV3 changes only its include and its namespace. Objects are freed with `delete`, in any order. A failure
// gives false, null or a Dims of rank -1, and its reason goes to the logger. It needs C++14.

#ifndef HOTROUTE_INFER_HPP
#define HOTROUTE_INFER_HPP

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "runtime.h"

typedef struct CUstream_st *cudaStream_t;

namespace hotroute {

using AsciiChar = char;

class ILogger {
  public:
    enum class Severity : int32_t { kINTERNAL_ERROR = 0, kERROR = 1, kWARNING = 2, kINFO = 3, kVERBOSE = 4 };
    virtual void log(Severity severity, AsciiChar const *message) noexcept = 0;
    virtual ~ILogger() = default;
};

enum class DataType : int32_t { kFLOAT = 0, kHALF, kINT8, kINT32, kBOOL, kUINT8, kFP8, kBF16, kINT64, kINT4 };
enum class TensorIOMode : int32_t { kNONE = 0, kINPUT = 1, kOUTPUT = 2 };
enum class TensorLocation : int32_t { kDEVICE = 0, kHOST = 1 };
enum class TensorFormat : int32_t { kLINEAR = 0 };
enum class OptProfileSelector : int32_t { kMIN = 0, kOPT = 1, kMAX = 2 };

struct Dims64 {
    static constexpr int32_t MAX_DIMS = HOTROUTE_MAX_RANK;
    int32_t nbDims;
    int64_t d[MAX_DIMS];
};
using Dims = Dims64;

struct Dims2 : Dims {
    Dims2(int64_t a = 0, int64_t b = 0) : Dims{2, {a, b}} {}
};
struct Dims3 : Dims {
    Dims3(int64_t a = 0, int64_t b = 0, int64_t c = 0) : Dims{3, {a, b, c}} {}
};
struct Dims4 : Dims {
    Dims4(int64_t a = 0, int64_t b = 0, int64_t c = 0, int64_t e = 0) : Dims{4, {a, b, c, e}} {}
};

namespace detail {

inline Dims dims(bool known, hotroute_shape const &shape) {
    Dims result{known ? shape.rank : -1, {}};
    if (known) std::copy_n(shape.sizes, shape.rank, result.d);
    return result;
}

inline bool succeeded(ILogger &logger, hotroute_status status) {
    if (status) logger.log(ILogger::Severity::kERROR, hotroute_error_message());
    return !status;
}

inline bool refuse(ILogger &logger, char const *message) {
    return logger.log(ILogger::Severity::kERROR, message), false;
}

// False for a type that TensorRT has no name for.
inline bool convert(hotroute_type type, DataType &out) {
    static hotroute_type const types[] = {HOTROUTE_FLOAT32,     HOTROUTE_FLOAT16,  HOTROUTE_INT8,
                                          HOTROUTE_INT32,       HOTROUTE_BOOL,     HOTROUTE_UINT8,
                                          HOTROUTE_FLOAT8_E4M3, HOTROUTE_BFLOAT16, HOTROUTE_INT64};
    auto found = std::find(std::begin(types), std::end(types), type);
    out = static_cast<DataType>(found - types);
    return found != std::end(types);
}

} // namespace detail

class IExecutionContext;

// Its inputs and outputs leave out state, which each context keeps.
class ICudaEngine {
  public:
    int32_t getNbIOTensors() const noexcept { return count_; }
    char const *getIOTensorName(int32_t index) const noexcept {
        return index >= 0 && index < count_ ? describe(index).name : nullptr;
    }
    TensorIOMode getTensorIOMode(char const *name) const noexcept {
        int number;
        if (hotroute_find_tensor(handle(), name, &number) || number >= count_) return TensorIOMode::kNONE;
        return describe(number).role == HOTROUTE_INPUT ? TensorIOMode::kINPUT : TensorIOMode::kOUTPUT;
    }
    Dims getTensorShape(char const *name) const noexcept {
        hotroute_tensor tensor = describe(find(name));
        return detail::dims(tensor.name, tensor.shape);
    }
    DataType getTensorDataType(char const *name) const noexcept {
        DataType type;
        return detail::convert(describe(find(name)).type, type) ? type : DataType::kFLOAT;
    }
    bool isShapeInferenceIO(char const *name) const noexcept { return describe(find(name)).decides_shapes; }
    TensorLocation getTensorLocation(char const *name) const noexcept {
        return isShapeInferenceIO(name) ? TensorLocation::kHOST : TensorLocation::kDEVICE;
    }
    TensorFormat getTensorFormat(char const *, int32_t = 0) const noexcept { return TensorFormat::kLINEAR; }
    int32_t getTensorVectorizedDim(char const *, int32_t = 0) const noexcept { return -1; }
    int32_t getNbOptimizationProfiles() const noexcept { return hotroute_profile_count(handle()); }
    Dims getProfileShape(char const *name, int32_t profile, OptProfileSelector select) const noexcept {
        hotroute_shape shape{};
        int number = find(name);
        auto bound = static_cast<hotroute_bound>(select);
        return detail::dims(number >= 0 && ok(hotroute_profile_shape(handle(), profile, number, bound, &shape)), shape);
    }
    int64_t getDeviceMemorySizeV2() const noexcept { return static_cast<int64_t>(hotroute_arena_bytes(handle())); }
    size_t getDeviceMemorySize() const noexcept { return hotroute_arena_bytes(handle()); }
    inline IExecutionContext *createExecutionContext() noexcept;

    // For the functions of runtime.h.
    hotroute_engine *handle() const noexcept { return engine_.get(); }

  private:
    friend class IRuntime;
    friend class IExecutionContext;

    ICudaEngine(hotroute_engine *engine, ILogger &logger) : engine_(engine, hotroute_engine_destroy), logger_(&logger) {
        while (count_ < hotroute_tensor_count(engine) && describe(count_).role != HOTROUTE_STATE) count_++;
    }
    ICudaEngine(ICudaEngine const &) = default;

    bool ok(hotroute_status status) const { return detail::succeeded(*logger_, status); }
    int find(char const *name) const {
        int number;
        return ok(hotroute_find_tensor(handle(), name, &number)) ? number : -1;
    }
    hotroute_tensor describe(int number) const {
        hotroute_tensor tensor{};
        if (number >= 0) hotroute_describe_tensor(handle(), number, &tensor);
        return tensor;
    }

    std::shared_ptr<hotroute_engine> engine_;
    ILogger *logger_;
    int32_t count_ = 0;
};

class IExecutionContext {
  public:
    IExecutionContext(IExecutionContext const &) = delete;
    ~IExecutionContext() {
        if (context_) check();
        hotroute_context_destroy(context_);
    }

    ICudaEngine const &getEngine() const noexcept { return engine_; }

    // Whether the shapes agree with each other is checked when they are used.
    bool setInputShape(char const *name, Dims const &dims) noexcept {
        hotroute_shape shape{dims.nbDims, {}};
        std::copy_n(dims.d, std::max(0, std::min(dims.nbDims, HOTROUTE_MAX_RANK)), shape.sizes);
        int number = engine_.find(name);
        return number >= 0 && in_a_profile(number, shape) && engine_.ok(hotroute_set_shape(context_, number, &shape));
    }

    // An axis is -1 until the inputs' shapes decide it.
    Dims getTensorShape(char const *name) const noexcept {
        int number = engine_.find(name);
        hotroute_shape shape = engine_.describe(number).shape;
        if (number >= 0 && allInputDimensionsSpecified() && !engine_.ok(hotroute_get_shape(context_, number, &shape)))
            number = -1;
        else if (number >= 0 && engine_.describe(number).role != HOTROUTE_OUTPUT)
            hotroute_get_shape(context_, number, &shape);
        return detail::dims(number >= 0, shape);
    }
    Dims getTensorStrides(char const *name) const noexcept {
        Dims strides = getTensorShape(name);
        int64_t stride = 1;
        for (int axis = strides.nbDims - 1; axis >= 0; axis--) {
            if (strides.d[axis] < 0) return Dims{-1, {}};
            std::swap(strides.d[axis], stride);
            stride *= strides.d[axis];
        }
        return strides;
    }
    bool allInputDimensionsSpecified() const noexcept {
        for (int number = 0; number < engine_.count_ && engine_.describe(number).role == HOTROUTE_INPUT; number++) {
            hotroute_shape shape{};
            hotroute_get_shape(context_, number, &shape);
            if (std::count(shape.sizes, shape.sizes + shape.rank, -1)) return false;
        }
        return true;
    }
    int64_t getMaxOutputSize(char const *name) const noexcept {
        hotroute_tensor tensor = engine_.describe(engine_.find(name));
        return tensor.role == HOTROUTE_OUTPUT ? static_cast<int64_t>(tensor.max_bytes) : -1;
    }

    bool setTensorAddress(char const *name, void *data) noexcept { return bind(engine_.find(name), data); }
    bool setInputTensorAddress(char const *name, void const *data) noexcept {
        return has_mode(name, TensorIOMode::kINPUT) && setTensorAddress(name, const_cast<void *>(data));
    }
    bool setOutputTensorAddress(char const *name, void *data) noexcept {
        return has_mode(name, TensorIOMode::kOUTPUT) && setTensorAddress(name, data);
    }
    void const *getTensorAddress(char const *name) const noexcept { return getOutputTensorAddress(name); }
    void *getOutputTensorAddress(char const *name) const noexcept {
        int number = engine_.find(name);
        return number >= 0 && number < engine_.count_ ? addresses_[number] : nullptr;
    }

    // A run uses the first profile that takes its inputs, whichever is set here.
    bool setOptimizationProfileAsync(int32_t profile, cudaStream_t) noexcept {
        if (profile >= 0 && profile < engine_.getNbOptimizationProfiles()) return profile_ = profile, true;
        return detail::refuse(*engine_.logger_, "The engine has no such profile");
    }
    int32_t getOptimizationProfile() const noexcept { return profile_; }

    // It enqueues nothing if it finds that an earlier run has met a fault.
    bool enqueueV3(cudaStream_t stream) noexcept {
        return engine_.ok(hotroute_check(context_, 0)) && engine_.ok(hotroute_enqueue(context_, stream));
    }
    bool executeV2(void *const *bindings) noexcept {
        if (!bindings && engine_.count_) return detail::refuse(*engine_.logger_, "The bindings are null");
        for (int number = 0; number < engine_.count_; number++)
            if (!bind(number, bindings[number])) return false;
        return enqueueV3(nullptr) && check();
    }

    // Not in TensorRT. Waits for the runs, and gives false if one met a bad index or a value too large for its type.
    bool check() noexcept { return engine_.ok(hotroute_check(context_, 1)); }
    bool resetState() noexcept { return engine_.ok(hotroute_reset_state(context_)); }
    hotroute_context *handle() const noexcept { return context_; }

  private:
    friend class ICudaEngine;

    explicit IExecutionContext(ICudaEngine const &engine) : engine_(engine), addresses_(engine.count_) {}

    bool bind(int number, void *data) {
        if (number < 0 || !engine_.ok(hotroute_bind(context_, number, data, HOTROUTE_UNKNOWN_SIZE))) return false;
        return addresses_[number] = data, true;
    }
    bool has_mode(char const *name, TensorIOMode mode) const {
        return engine_.getTensorIOMode(name) == mode ||
               detail::refuse(*engine_.logger_,
                              mode == TensorIOMode::kINPUT ? "There is no such input" : "There is no such output");
    }
    bool in_a_profile(int number, hotroute_shape const &shape) const {
        for (int profile = 0; profile < engine_.getNbOptimizationProfiles(); profile++) {
            hotroute_shape low{}, high{};
            if (!engine_.ok(hotroute_profile_shape(engine_.handle(), profile, number, HOTROUTE_MIN, &low)))
                return false;
            hotroute_profile_shape(engine_.handle(), profile, number, HOTROUTE_MAX, &high);
            bool fits = shape.rank == low.rank;
            for (int axis = 0; axis < low.rank; axis++)
                fits = fits && low.sizes[axis] <= shape.sizes[axis] && shape.sizes[axis] <= high.sizes[axis];
            if (fits) return true;
        }
        std::string name = engine_.describe(number).name;
        return detail::refuse(*engine_.logger_,
                              ("No profile of this engine takes that shape for '" + name + "'").c_str());
    }

    ICudaEngine const engine_;
    std::vector<void *> addresses_;
    hotroute_context *context_ = nullptr;
    int32_t profile_ = 0;
};

inline IExecutionContext *ICudaEngine::createExecutionContext() noexcept {
    std::unique_ptr<IExecutionContext> made(new IExecutionContext(*this));
    return ok(hotroute_context_create(handle(), &made->context_)) ? made.release() : nullptr;
}

// The logger must outlive it, its engines and their contexts.
class IRuntime {
  public:
    explicit IRuntime(ILogger &logger) noexcept : logger_(logger) {}

    ILogger *getLogger() const noexcept { return &logger_; }

    // On the thread's current device.
    ICudaEngine *deserializeCudaEngine(void const *blob, std::size_t size) noexcept {
        hotroute_engine *loaded;
        if (!detail::succeeded(logger_, hotroute_load_memory(blob, size, HOTROUTE_CURRENT_DEVICE, &loaded)))
            return nullptr;
        std::unique_ptr<ICudaEngine> engine(new ICudaEngine(loaded, logger_));
        for (int number = 0; number < engine->count_; number++) {
            DataType type;
            if (detail::convert(engine->describe(number).type, type)) continue;
            std::string name = engine->describe(number).name;
            detail::refuse(logger_, ("DataType has no name for the type of '" + name + "'; use runtime.h").c_str());
            return nullptr;
        }
        return engine.release();
    }

  private:
    ILogger &logger_;
};

inline IRuntime *createInferRuntime(ILogger &logger) noexcept { return new (std::nothrow) IRuntime(logger); }

} // namespace hotroute

#include "builder.hpp"

#endif
