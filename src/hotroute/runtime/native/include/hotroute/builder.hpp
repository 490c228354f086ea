// TensorRT's classes for building an engine from an ONNX model. They run `hotroute build`, which must be on the PATH,
// so building needs Python although running does not. Include infer.hpp, and not this file.

#ifndef HOTROUTE_BUILDER_HPP
#define HOTROUTE_BUILDER_HPP

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <list>
#include <map>
#include <sstream>

namespace hotroute {

enum class BuilderFlag : int32_t { kFP16, kBF16, kREFIT };
enum class NetworkDefinitionCreationFlag : int32_t { kEXPLICIT_BATCH = 0 };

namespace detail {

inline std::string read_file(std::string const &path) {
    std::ostringstream content;
    content << std::ifstream(path, std::ios::binary).rdbuf();
    return content.str();
}

// It differs once a model's bytes have changed, or a file of its external weights has been written or replaced.
inline std::string stamp(std::string const &path) {
    std::string const bytes = read_file(path), folder = path.substr(0, path.rfind('/') + 1);
    std::string const key = "\x0a\x08location\x12"; // In protobuf, before the length of a file's name, and the name.
    std::ostringstream text;
    text << std::hash<std::string>()(bytes);
    for (size_t at = 0; (at = bytes.find(key, at)) != bytes.npos && (at += key.size()) + 2 <= bytes.size();) {
        size_t length = static_cast<unsigned char>(bytes[at++]);
        if (length > 127) length = length - 128 + 128 * static_cast<unsigned char>(bytes[at++]);
        struct stat file;
        if (stat((folder + bytes.substr(at, length)).c_str(), &file)) continue;
        text << ' ' << file.st_ino << ' ' << file.st_size << ' ' << file.st_mtim.tv_sec << '.' << file.st_mtim.tv_nsec;
    }
    return text.str();
}

// A folder of its own for the files of one build.
struct Scratch {
    Scratch() {
        char const *parent = std::getenv("TMPDIR");
        folder = std::string(parent && *parent ? parent : "/tmp") + "/hotroute-XXXXXX";
        exists = mkdtemp(&folder[0]);
    }
    ~Scratch() {
        if (!exists) return;
        for (char const *name : {"/model.onnx", "/model.plan", "/log"}) unlink((folder + name).c_str());
        rmdir(folder.c_str());
    }
    std::string folder;
    bool exists;
};

// With no shell. False if it could not be started.
inline bool run(std::vector<std::string> words, std::string const &log) {
    std::vector<char *> arguments;
    for (auto &word : words) arguments.push_back(&word[0]);
    arguments.push_back(nullptr);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
    pid_t child;
    bool started = !posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    while (started && waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
    return started;
}

} // namespace detail

class IHostMemory {
  public:
    explicit IHostMemory(std::string bytes) : bytes_(std::move(bytes)) {}
    void *data() const noexcept { return const_cast<char *>(bytes_.data()); }
    std::size_t size() const noexcept { return bytes_.size(); }

  private:
    std::string bytes_;
};

// It stands for the model that a parser was given, and has no layers.
class INetworkDefinition {
    friend class IParser;
    friend class IBuilder;
    bool has_changed() const { return !path_.empty() && detail::stamp(path_) != stamp_; }
    std::string path_, stamp_, bytes_;
};

// The model is read when it is built, so that is when its errors are logged. Its files must not change until then.
class IParser {
  public:
    IParser(INetworkDefinition &network, ILogger &logger) noexcept : network_(network), logger_(logger) {}

    bool parseFromFile(char const *path, int = 0) noexcept {
        std::unique_ptr<char, void (*)(void *)> whole(path ? realpath(path, nullptr) : nullptr, std::free);
        if (!whole) return detail::refuse(logger_, ("Cannot find the model " + std::string(path ? path : "")).c_str());
        network_.path_ = whole.get(), network_.stamp_ = detail::stamp(whole.get()), network_.bytes_.clear();
        return true;
    }
    bool parse(void const *model, size_t size) noexcept {
        if (!model || !size) return detail::refuse(logger_, "The model is empty");
        network_.path_.clear(), network_.bytes_.assign(static_cast<char const *>(model), size);
        return true;
    }

  private:
    INetworkDefinition &network_;
    ILogger &logger_;
};

// The builder that made it owns it.
class IOptimizationProfile {
  public:
    bool setDimensions(char const *input, OptProfileSelector select, Dims const &dims) noexcept {
        if (!input || static_cast<unsigned>(select) > 2 || dims.nbDims < 1 || dims.nbDims > Dims::MAX_DIMS)
            return false;
        std::string &text = shapes_[input][static_cast<size_t>(select)] = "";
        for (int axis = 0; axis < dims.nbDims; axis++) text += (axis ? "x" : "") + std::to_string(dims.d[axis]);
        return true;
    }

  private:
    friend class IBuilder;
    std::map<std::string, std::array<std::string, 3>> shapes_;
};

class IBuilderConfig {
  public:
    void setFlag(BuilderFlag flag) noexcept { flags_ |= 1u << static_cast<int>(flag); }
    void clearFlag(BuilderFlag flag) noexcept { flags_ &= ~(1u << static_cast<int>(flag)); }
    bool getFlag(BuilderFlag flag) const noexcept { return flags_ >> static_cast<int>(flag) & 1; }

    // It takes one profile, and gives -1 for any more.
    int32_t addOptimizationProfile(IOptimizationProfile const *profile) noexcept {
        profiles_.push_back(profile);
        return profile && profiles_.size() == 1 ? 0 : -1;
    }

    // Not in TensorRT. Any other word for `hotroute build`, such as "--no-source".
    void addArgument(std::string word) { arguments_.push_back(std::move(word)); }

  private:
    friend class IBuilder;
    uint32_t flags_ = 0;
    std::vector<IOptimizationProfile const *> profiles_;
    std::vector<std::string> arguments_;
};

class IBuilder {
  public:
    explicit IBuilder(ILogger &logger) noexcept : logger_(logger) {}

    INetworkDefinition *createNetworkV2(uint32_t) noexcept { return new (std::nothrow) INetworkDefinition; }
    IBuilderConfig *createBuilderConfig() noexcept { return new (std::nothrow) IBuilderConfig; }
    IOptimizationProfile *createOptimizationProfile() noexcept { return &*profiles_.emplace(profiles_.end()); }

    // It is strict, since the native runtime cannot run a node on the CPU.
    IHostMemory *buildSerializedNetwork(INetworkDefinition &network, IBuilderConfig &config) noexcept {
        detail::Scratch scratch;
        std::string model = network.path_, plan = scratch.folder + "/model.plan", log = scratch.folder + "/log";
        if (model.empty() && network.bytes_.empty()) return refuse("The network has no model; parse one first");
        std::string const changed = model + " or its weights changed since it was parsed; parse it again";
        if (network.has_changed()) return refuse(changed.c_str());
        if (!scratch.exists) return refuse("Cannot make a temporary folder");
        if (model.empty() && !(std::ofstream(model = scratch.folder + "/model.onnx") << network.bytes_ << std::flush))
            return refuse("Cannot write the model to a temporary folder");
        char const *precision = config.getFlag(BuilderFlag::kFP16)   ? "fp16"
                                : config.getFlag(BuilderFlag::kBF16) ? "bf16"
                                                                     : "fp32";
        std::vector<std::string> words{"hotroute", "build", model,      "-o",          plan,
                                       "--device", "cuda",  "--strict", "--precision", precision};
        if (config.getFlag(BuilderFlag::kREFIT)) words.push_back("--refittable");
        for (auto profile : config.profiles_) {
            if (!profile || config.profiles_.size() > 1) return refuse("Give one profile here, or build in Python");
            for (auto const &input : profile->shapes_)
                words.push_back("--profile=" + input.first + "=" + input.second[0] + ":" + input.second[1] + ":" +
                                input.second[2]);
        }
        words.insert(words.end(), config.arguments_.begin(), config.arguments_.end());
        if (!detail::run(words, log)) return refuse("Cannot run `hotroute`; install it, and put it on the PATH");
        if (network.has_changed()) return refuse(changed.c_str());
        std::string bytes = detail::read_file(plan), said = detail::read_file(log); // Only a whole plan is ever there.
        if (bytes.empty()) return refuse(said.empty() ? "`hotroute build` was stopped" : said.c_str());
        if (!said.empty()) logger_.log(ILogger::Severity::kWARNING, said.c_str());
        return new (std::nothrow) IHostMemory(std::move(bytes));
    }

  private:
    IHostMemory *refuse(char const *message) { return detail::refuse(logger_, message), nullptr; }

    ILogger &logger_;
    std::list<IOptimizationProfile> profiles_;
};

inline IBuilder *createInferBuilder(ILogger &logger) noexcept { return new (std::nothrow) IBuilder(logger); }

inline IParser *createParser(INetworkDefinition &network, ILogger &logger) noexcept {
    return new (std::nothrow) IParser(network, logger);
}

} // namespace hotroute

#endif
