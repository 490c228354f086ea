"""Every flag. Parsing and the help text both derive from this table."""

from pathlib import Path

from hotroute.trt.routes import DEFAULT_LEVEL, HIGHEST_LEVEL
from hotroute.trtexec import values
from hotroute.trtexec.arguments import FlagGroup
from hotroute.trtexec.values import choice, listed, named, number, path, whole
from hotroute.tuning.strategies.registry import STRATEGIES

METRIC_TITLES = {"l0": "L0", "l1": "L1", "l2": "L2", "lInf": "LInf", "cos": "Cosine"}

_shapes, _files = named(values.shape), named(path)
_pause = number(0, 86_400_000)

GENERAL = FlagGroup("General")
HELP = GENERAL.switch("--help", "Prints this text")
SHORT_HELP = GENERAL.switch("-h", HELP.help)
HELP_ROUTE = GENERAL.value("--helpBuildRoute[=KNOB]", str, None, "Prints the knob database, or one knob, as JSON")
KIND = GENERAL.value(
    "--hotrouteDevice=KIND", choice("auto", "cuda", "cpu", "sim"), "auto", "cuda, cpu, sim or auto (the default)"
)
DEVICE = GENERAL.value("--device=N", whole(0), 0, "The GPU to use (default 0)")
LOAD_ENGINE = GENERAL.value("--loadEngine=FILE", path, None, "Loads a plan in place of building one")
PLUGINS = [
    GENERAL.value(f"--{name}=FILE,...", listed(str), (), "Python files or modules that register plugins")
    for name in ("plugins", "staticPlugins", "dynamicPlugins")
]
SHAPES = GENERAL.value("--shapes=NAME:SHAPE,...", _shapes, None, "The shapes to run; alone, also those to build for")
SKIP_INFERENCE = GENERAL.switch("--skipInference", "Stops once the engine is built or loaded")
VERBOSE = GENERAL.switch("--verbose", "Logs progress and the timing of tactics")
DUMP_LAYERS = GENERAL.switch("--dumpLayerInfo", "Logs the engine's launches as JSON")
EXPORT_LAYERS = GENERAL.value("--exportLayerInfo=FILE", path, None, "Writes the engine's launches as JSON")
DUMP_RANGES = GENERAL.switch("--dumpOptimizationProfile", "Logs the min, opt and max shapes of each profile")
VERBOSITY = GENERAL.value(
    "--profilingVerbosity=LEVEL",
    values.verbosity,
    "layer_names_only",
    "How much those two say: layer_names_only (the default), detailed or none",
)

BUILD = FlagGroup("Build")
ONNX = BUILD.value("--onnx=FILE", path, None, "The model")
SAVE_ENGINE = BUILD.value("--saveEngine=FILE", path, None, "Saves the plan; in a sweep, the winner's")
ROUTE = BUILD.value("--setBuildRoute=ROUTE", str, "", 'Values for knobs, as "-knob=value ..."')
MIN_SHAPES = BUILD.value("--minShapes=NAME:SHAPE,...", _shapes, None, "The least shapes, such as x:1x3x224x224")
OPT_SHAPES = BUILD.value("--optShapes=NAME:SHAPE,...", _shapes, None, "The shapes to choose kernels for")
MAX_SHAPES = BUILD.value("--maxShapes=NAME:SHAPE,...", _shapes, None, "The greatest shapes")
PROFILE = BUILD.numbered("--profile=N", [MIN_SHAPES, OPT_SHAPES, MAX_SHAPES], "The shape flags after it make profile N")
NO_TF32 = BUILD.switch("--noTF32", "Keeps matmuls in full float32")
FP16 = BUILD.switch("--fp16", "Computes in float16, if the device can")
BEST = BUILD.switch("--best", "--fp16, or with --calib, --int8")
BF16 = BUILD.switch("--bf16", "Computes in bfloat16, if the device can")
INT8 = BUILD.switch("--int8", "Quantizes to int8, calibrating on --loadInputs or with --calib")
FP8 = BUILD.switch("--fp8", "Quantizes to float8, calibrating on --loadInputs; refused if the device cannot")
LAYER_PRECISIONS = BUILD.value(
    "--layerPrecisions=NODE:PRECISION,...",
    named(str),
    None,
    "Precisions for single nodes; * is a wildcard, and later ones win",
)
LAYER_OUTPUT_TYPES = BUILD.value(
    "--layerOutputTypes=NODE:TYPE,...", named(values.output_types), None, "A node whose output is fp32 runs in fp32"
)
CALIBRATION = BUILD.value("--calib=FILE", path, None, "A calibration cache with the ranges for --int8")
MARK_DEBUG = BUILD.value("--markDebug=TENSOR,...", listed(str), (), "Keeps these tensors for --saveDebugTensors")
COMPATIBILITY = BUILD.value(
    "--hardwareCompatibilityLevel=LEVEL",
    choice("none", "ampere+"),
    "none",
    "With ampere+, another GPU builds the engine again when it loads it",
)
INPUT_TYPES = BUILD.value(
    "--inputIOFormats=TYPE:LAYOUT,...", listed(values.io_format), (), "The inputs' types and layouts"
)
OUTPUT_TYPES = BUILD.value(
    "--outputIOFormats=TYPE:LAYOUT,...", listed(values.io_format), (), "The outputs' types and layouts"
)
LEVEL = BUILD.value(
    "--builderOptimizationLevel=N",
    whole(0, HIGHEST_LEVEL),
    DEFAULT_LEVEL,
    f"0 to {HIGHEST_LEVEL}; higher times more tactics (default {DEFAULT_LEVEL})",
)
POOLS = BUILD.value("--memPoolSize=POOL:SIZE,...", named(values.size), None, "workspace:SIZE limits cuBLASLt's memory")
SOURCES = BUILD.value("--tacticSources=+A,-B", values.tactic_sources, None, "With -CUBLAS_LT, cuBLASLt is not used")
SPARSITY = BUILD.value("--sparsity=MODE", values.sparsity, None, "enable (the default) or disable the 2:4 tactic")
AUX_STREAMS = BUILD.value("--maxAuxStreams=N", whole(0), 0, "Runs independent layers on up to N more streams")
TIMING_CACHE = BUILD.value("--timingCacheFile=FILE", path, None, "Reads and extends this cache of tactic timings")
NO_CACHE = BUILD.switch("--noBuilderCache", "Times every tactic afresh")
CACHE_MISS = BUILD.switch("--errorOnTimingCacheMiss", "Fails if the build adds to --timingCacheFile")
STRIP = BUILD.switch("--stripWeights", "Saves the plan without its weights, to be refitted with the same ones")
WEIGHTLESS = BUILD.switch("--weightless", STRIP.help)
STRIP_ALL = BUILD.switch("--stripAllWeights", "--stripWeights and --refit")

REFITTING = FlagGroup("Refitting")
REFIT = REFITTING.switch("--refit", "Builds an engine whose weights can take any values")
REFIT_FROM = REFITTING.value("--refitFromOnnx=FILE", path, None, "Runs the engine with this model's weights")
DUMP_REFIT = REFITTING.switch("--dumpRefit", "Logs the names of the engine's weights")

INFERENCE = FlagGroup("Inference")
USE_PROFILE = INFERENCE.value("--useProfile=N", whole(0), 0, "Runs this profile's opt shapes (default 0)")
INPUTS = INFERENCE.value("--loadInputs=NAME:FILE,...", _files, None, "Raw input files; other inputs are generated")
WARM_UP = INFERENCE.value("--warmUp=MS", number(0), 200.0, "Runs this long before timing (default 200)")
DURATION = INFERENCE.value("--duration=S", number(-1), 3.0, "Times at least this long (default 3); -1 is until Ctrl-C")
ITERATIONS = INFERENCE.value("--iterations=N", whole(0), 10, "Times at least this many runs (default 10)")
SLEEP = INFERENCE.value("--sleepTime=MS", _pause, 0.0, "Waits before the first run")
IDLE = INFERENCE.value("--idleTime=MS", _pause, 0.0, "Waits between runs")
STREAMS = INFERENCE.value("--infStreams=N", whole(1), None, "Runs N contexts at once (default 1)")
OLD_STREAMS = INFERENCE.value("--streams=N", whole(1), 1, STREAMS.help)
WEIGHT_BUDGET = INFERENCE.value(
    "--weightStreamingBudget=SIZE",
    values.weight_budget,
    None,
    "Bytes of weights to keep on the GPU, or a share such as 50%; -1 chooses, and -2 (the default) keeps all",
)
TRANSFERS = INFERENCE.switch("--includeDataTransfers", "Copies the inputs and outputs on each run")
AVERAGE_RUNS = INFERENCE.value("--avgRuns=N", whole(1), 10, "Runs in each line of the trace (default 10)")
PERCENTILES = INFERENCE.value(
    "--percentile=P,...", listed(number(0, 100)), (90.0, 95.0, 99.0), "Percentiles to report (default 90,95,99)"
)
EXPORT_TIMES = INFERENCE.value("--exportTimes=FILE", path, None, "Writes each run's times as JSON")
DUMP_OUTPUT = INFERENCE.switch("--dumpOutput", "Logs the outputs")
EXPORT_OUTPUT = INFERENCE.value("--exportOutput=FILE", path, None, "Writes the outputs as JSON")
DUMP_RAW = INFERENCE.switch("--dumpRawBindingsToFile", "Writes each input and output to a .raw file")
SAVE_DEBUG = INFERENCE.value("--saveDebugTensors=TENSOR:FILE,...", _files, None, "Writes marked tensors as raw files")
DUMP_PROFILE = INFERENCE.switch("--dumpProfile", "Logs the time of each launch")
EXPORT_PROFILE = INFERENCE.value("--exportProfile=FILE", path, None, "Writes the time of each launch as JSON")

ACCURACY = FlagGroup("Accuracy")
REFERENCES = ACCURACY.value("--loadRefOutputs=NAME:FILE,...", _files, None, "Raw files of the right outputs")
PAIR = ACCURACY.numbered(
    "--refPair=N", [INPUTS, REFERENCES], "The --loadInputs and --loadRefOutputs after it are pair N"
)
IGNORED = ACCURACY.value(
    "--hotrouteIgnoreOutputs=NAME,...", listed(str), (), "Outputs to leave unchecked; * is a wildcard"
)
THRESHOLD = ACCURACY.value("--accuracyThreshold=X", number(), None, "Every loss must be below this")
METRIC = ACCURACY.value(
    "--accuracyAlgorithm=NAME", choice(*METRIC_TITLES), "l0", "l0 (the default), l1, l2, lInf or cos"
)
ATOL = ACCURACY.value("--atol=X", number(0), 1e-5, "The absolute tolerance of l0 (default 1e-5)")
RTOL = ACCURACY.value("--rtol=X", number(0), 1e-5, "The relative tolerance of l0 (default 1e-5)")

TUNING = FlagGroup("Tuning")
EXPRESSION = TUNING.value("--tuneBuildRoutes=EXPRESSION", str, None, 'Searches routes, as "-a=[on|off] -b=2"')
EXPRESSION_FILE = TUNING.value("--tuneBuildRouteFile=FILE", path, None, "Reads that expression from a file")
SEARCH = TUNING.value("--tuningSearch=NAME", choice(*STRATEGIES), "fast", f"{', '.join(STRATEGIES)} (default fast)")
DRY_RUN = TUNING.switch("--dryRun", "Lists the routes of a fast or full search, and builds nothing")
TIME_OUT = TUNING.value("--tuningTimeOut=S", whole(), -1, "Seconds for the sweep; 0 or less is no limit (the default)")
CACHE = TUNING.value(
    "--tuningCacheFile=FILE",
    values.path_or_none,
    Path("best_config.json"),
    "Records the trials (default best_config.json); empty for no record",
)
CONTINUE = TUNING.switch("--continue", "Resumes the sweep in the tuning cache")
SAVE_ALL = TUNING.switch("--saveAllEngines", "Keeps the engine of trial N as <saveEngine>.iter<N>")

OLDER = FlagGroup("Older spellings")
OLDER.alias("--workspace=MIB", "--memPoolSize=workspace:{}")
OLDER.alias("--nvtxMode=LEVEL", "--profilingVerbosity={}")
OLDER.alias("--buildOnly", "--skipInference")

INERT = FlagGroup("Accepted with a warning, and without effect")
INERT.switch("--useCudaGraph", "a GPU engine always replays a CUDA graph")
INERT.switch("--noDataTransfers", "transfers are left out unless --includeDataTransfers is given")
INERT.switch("--separateProfileRun", "profiling is always a run of its own")
INERT.switch("--threads", "each stream always has a thread of its own")
INERT.switch("--stronglyTyped", "the model's types are kept unless a flag or route sets a precision")
INERT.value("--precisionConstraints=MODE", choice("none", "obey", "prefer"), None, "--layerPrecisions is always obeyed")
for _usage in ("--useSpinWait", "--noSpinWait"):
    INERT.switch(_usage, "the driver chooses how to wait for the GPU")
INERT.switch("--allowWeightStreaming", "any engine takes --weightStreamingBudget")
INERT.switch("--explicitBatch", "the batch is always an axis of the model")
for _usage in ("--versionCompatible", "--vc"):
    INERT.switch(_usage, "plans always open in later versions")
INERT.switch("--directIO", "a conversion at an input or output is fused where it can be")
INERT.switch("--noCompilationCache", "a plan and a timing cache never hold the cache of compiled kernels")
INERT.switch("--int4", "a model's int4 weights need no flag")
INERT.switch("--allowGPUFallback", "every layer is on the GPU already")
INERT.switch("--pluginInstanceNorm", "instance norms are always compiled with their neighbours")
INERT.switch("--useManagedMemory", "inputs and outputs are in device memory")
INERT.switch("--exposeDMA", "transfers never overlap a stream's own runs")
INERT.switch("--monitorMemory", "memory is not monitored")
INERT.switch("--ignoreParsedPluginLibs", "a model never causes a library to be loaded")
INERT.switch("--asyncFileReader", "a plan's weights are always read as they are needed")
INERT.switch("--strictTypes", "--layerPrecisions is always obeyed")
INERT.switch("--explicitPrecision", "a model's Q/DQ nodes need no flag")
INERT.value("--preview=FEATURES", str, "", "there are no preview features")
INERT.value("--persistentCacheRatio=X", number(0), 0.0, "no L2 cache is set aside")
INERT.value(
    "--allocationStrategy=NAME",
    choice("static", "profile", "runtime"),
    None,
    "a context holds the memory for its largest profile",
)
for _usage in ("--timeDeserialize", "--timeRefit"):
    INERT.switch(_usage, "loading and refitting are always timed")
for _usage in ("--avgTiming=N", "--minTiming=N"):
    INERT.value(_usage, whole(1), 1, "every tactic is timed equally often")
_EFFORT = "--builderOptimizationLevel sets how many tactics are timed"
INERT.switch("--heuristic", _EFFORT)
for _usage in ("--maxTactics=N", "--tilingOptimizationLevel=N", "--l2LimitForTiling=N"):
    INERT.value(_usage, whole(-1), 0, _EFFORT)
_NO_RUNTIME = "there is one runtime, and a plan holds no host code"
INERT.switch("--excludeLeanRuntime", _NO_RUNTIME)
for _usage in ("--useRuntime=NAME", "--tempdir=FOLDER", "--tempfileControls=LIST"):
    INERT.value(_usage, str, "", _NO_RUNTIME)
for _usage in ("--calibProfile=N", "--minShapesCalib=SHAPES", "--optShapesCalib=SHAPES", "--maxShapesCalib=SHAPES"):
    INERT.value(_usage, str, "", "calibration uses --loadInputs at the shapes that are run")
INERT.switch("--noCudaGraph", "a GPU engine always replays a CUDA graph")

REFUSED = FlagGroup("Refused")
NO_DLA = "there is no DLA backend; build for cuda or cpu"
REFUSED.refuse("--useDLACore", NO_DLA, unless="-1")
REFUSED.refuse("--buildDLAStandalone --layerDeviceTypes", NO_DLA)
REFUSED.refuse("--safe --restricted --consistency", "there is no safety-certified runtime")
REFUSED.refuse("--runtimePlatform", "hotroute runs on Linux", unless="SameAsBuild")
REFUSED.refuse("--batch --maxBatch", "there is no implicit batch; use --shapes")
REFUSED.refuse(
    "--setPluginsToSerialize --leanDLLPath", "compiled libraries cannot be loaded; give --plugins a Python file"
)
REFUSED.refuse("--getPlanVersionOnly", "use `hotroute inspect`")
REFUSED.refuse(
    "--uff --uffInput --uffNHWC --deploy --model --output", "only ONNX is read; export the model, and use --onnx"
)

GROUPS = (GENERAL, BUILD, REFITTING, INFERENCE, ACCURACY, TUNING, OLDER, INERT, REFUSED)
KEEP_RESULTS = (SAVE_ENGINE, DUMP_OUTPUT, EXPORT_OUTPUT, DUMP_RAW, SAVE_DEBUG)
"""With none of these, a run only measures time."""
WRITTEN = (SAVE_ENGINE, TIMING_CACHE, CACHE, EXPORT_LAYERS, EXPORT_TIMES, EXPORT_OUTPUT, EXPORT_PROFILE)
