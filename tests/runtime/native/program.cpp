// A program written for TensorRT, with another include and namespace. test_cpp.py gives it memory, and calls it.

#include <hotroute/infer.hpp>

#include <cstring>

namespace nvinfer1 = hotroute;

#define EXPECT(condition) \
    if (!(condition)) return __LINE__

struct Logger : nvinfer1::ILogger {
    void log(Severity, char const *message) noexcept override { last = message; }
    bool said(char const *text) const { return last.find(text) != std::string::npos; }
    std::string last;
};

// These give the line of the first expectation that fails, or 0.
extern "C" int infer(void const *plan, size_t bytes, void *x, void *y, void *z, cudaStream_t stream) {
    using nvinfer1::TensorIOMode;
    Logger logger;
    std::unique_ptr<nvinfer1::IRuntime> runtime(nvinfer1::createInferRuntime(logger));
    EXPECT(!runtime->deserializeCudaEngine(plan, bytes / 2) && logger.said("damaged"));
    std::unique_ptr<nvinfer1::ICudaEngine> engine(runtime->deserializeCudaEngine(plan, bytes));
    EXPECT(engine && engine->getNbIOTensors() == 3 && !std::strcmp(engine->getIOTensorName(1), "y"));
    EXPECT(engine->getTensorIOMode("x") == TensorIOMode::kINPUT && engine->getTensorIOMode("w") == TensorIOMode::kNONE);
    EXPECT(engine->getTensorDataType("y") == nvinfer1::DataType::kFLOAT && engine->getTensorShape("y").d[0] == -1);
    EXPECT(engine->getProfileShape("x", 0, nvinfer1::OptProfileSelector::kMAX).d[0] == 70);
    EXPECT(engine->getTensorShape("w").nbDims == -1 && logger.said("'w'"));

    std::unique_ptr<nvinfer1::IExecutionContext> context(engine->createExecutionContext());
    engine.reset();
    EXPECT(!context->allInputDimensionsSpecified() && context->getTensorShape("y").d[0] == -1);
    EXPECT(!context->setInputShape("x", nvinfer1::Dims2{71, 64}) && logger.said("No profile"));
    EXPECT(context->setInputShape("x", nvinfer1::Dims2{5, 64}) && context->getTensorShape("y").d[0] == 5);
    EXPECT(context->getTensorStrides("y").d[0] == 32 && context->getMaxOutputSize("z") == 280);
    EXPECT(context->setInputTensorAddress("x", x) && context->setTensorAddress("y", y));
    EXPECT(!context->enqueueV3(stream) && logger.said("'z' has no memory"));
    void *bindings[] = {x, y, z};
    EXPECT(context->executeV2(bindings) && context->getTensorAddress("z") == z);
    EXPECT(context->enqueueV3(stream) && context->check());
    return 0;
}

// `change` is called between parsing and building.
extern "C" int build_after(char const *model, void (*change)(), bool is_refused) {
    Logger logger;
    std::unique_ptr<nvinfer1::IBuilder> builder(nvinfer1::createInferBuilder(logger));
    std::unique_ptr<nvinfer1::INetworkDefinition> network(builder->createNetworkV2(0));
    std::unique_ptr<nvinfer1::IParser> parser(nvinfer1::createParser(*network, logger));
    std::unique_ptr<nvinfer1::IBuilderConfig> config(builder->createBuilderConfig());
    config->addArgument("--device=cpu");
    EXPECT(parser->parseFromFile(model, 0));
    change();
    std::unique_ptr<nvinfer1::IHostMemory> plan(builder->buildSerializedNetwork(*network, *config));
    EXPECT(!plan == is_refused && logger.said("changed since") == is_refused);
    return 0;
}

extern "C" int build(char const *model, char const *output) {
    Logger logger;
    std::unique_ptr<nvinfer1::IBuilder> builder(nvinfer1::createInferBuilder(logger));
    std::unique_ptr<nvinfer1::INetworkDefinition> network(builder->createNetworkV2(0));
    std::unique_ptr<nvinfer1::IParser> parser(nvinfer1::createParser(*network, logger));
    std::unique_ptr<nvinfer1::IBuilderConfig> config(builder->createBuilderConfig());
    EXPECT(!parser->parseFromFile("absent.onnx", 0) && logger.said("absent.onnx"));
    EXPECT(parser->parse("no model", 8) && !builder->buildSerializedNetwork(*network, *config) && logger.said("Error"));
    EXPECT(parser->parseFromFile(model, 0));
    nvinfer1::IOptimizationProfile *profile = builder->createOptimizationProfile();
    for (int bound = 0; bound < 3; bound++)
        profile->setDimensions("x", static_cast<nvinfer1::OptProfileSelector>(bound), nvinfer1::Dims2{1 + bound, 4});
    config->addOptimizationProfile(profile);
    config->setFlag(nvinfer1::BuilderFlag::kFP16);
    config->addArgument("--target=sm_90");
    std::unique_ptr<nvinfer1::IHostMemory> plan(builder->buildSerializedNetwork(*network, *config));
    EXPECT(plan && std::ofstream(output).write(static_cast<char const *>(plan->data()), plan->size()));
    return 0;
}
