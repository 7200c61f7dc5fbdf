"""What llama-server's flags and variables mean. No other module spells one out to read it.

Only options that bear on memory, placement, the address or the log are listed; the rest pass
through untouched. An option lists its names in every build that we support, the oldest last,
because that is the one that we write.
"""

import csv
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from discover.records.errors import InputError


class Option(NamedTuple):
    flags: tuple[str, ...]
    variables: tuple[str, ...]
    takes_value: bool
    negations: tuple[str, ...]  # flags that turn a switch off

    @property
    def flag(self) -> str:
        return self.flags[-1]


_BY_FLAG: dict[str, Option] = {}


def _option(flags: str, variables: str = "", *, value: bool = True, off: str = "") -> Option:
    """A variable that starts with an underscore is one of the LLAMA_ARG family."""
    names = tuple(f"LLAMA_ARG{name}" if name[0] == "_" else name for name in variables.split())
    option = Option(tuple(flags.split()), names, value, tuple(off.split()))
    _BY_FLAG.update(dict.fromkeys(option.flags + option.negations, option))
    return option


def _switch(flags: str, variables: str = "", off: str = "") -> Option:
    return _option(flags, variables, value=False, off=off)


# What is loaded.
MODEL = _option("-m --model", "_MODEL")
REMOTE_MODEL = _option(
    "-hf -hfr --hf-repo -hff --hf-file -mu --model-url -dr --docker-repo",
    "_HF_REPO _HF_FILE _MODEL_URL _DOCKER_REPO",
)
REMOTE_COMPANION = _option(
    "--spec-draft-hf -hfd -hfrd --hf-repo-draft -mmu --mmproj-url",
    "_SPEC_DRAFT_HF_REPO _HFD_REPO _MMPROJ_URL",
)
REMOTE_PRESET = _switch(
    "--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default "
    "--fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default "
    "--gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default"
)
ROUTER = _option("--models-dir --models-preset", "_MODELS_DIR _MODELS_PRESET")
LORA = _option("--lora")
SCALED_LORA = _option("--lora-scaled")
CONTROL_VECTOR = _option("--control-vector")
SCALED_CONTROL_VECTOR = _option("--control-vector-scaled")
PROJECTOR = _option("-mm --mmproj", "_MMPROJ")
USE_PROJECTOR = _switch("--mmproj-auto", "_MMPROJ_AUTO", "--no-mmproj-auto --no-mmproj")
DRAFT = _option("--spec-draft-model -md --model-draft", "_SPEC_DRAFT_MODEL _MODEL_DRAFT")
SPECULATION = _option("--spec-type", "_SPEC_TYPE")
OVERRIDE_KV = _option("--override-kv")

# The size of the context, and of the work on it.
CTX_SIZE = _option("-c --ctx-size", "_CTX_SIZE")
CTX_PER_SLOT = _option("--kv-unified-per-slot", "_KV_UNIFIED_PER_SLOT")
PARALLEL = _option("-np --parallel", "_N_PARALLEL")
UNIFIED = _switch("-kvu --kv-unified", "_KV_UNIFIED", "-no-kvu --no-kv-unified")
BATCH = _option("-b --batch-size", "_BATCH")
MICRO_BATCH = _option("-ub --ubatch-size", "_UBATCH")
FLASH_ATTENTION = _option("-fa --flash-attn", "_FLASH_ATTN")
K_TYPE = _option("-ctk --cache-type-k", "_CACHE_TYPE_K")
V_TYPE = _option("-ctv --cache-type-v", "_CACHE_TYPE_V")
FULL_WINDOW = _switch("--swa-full", "_SWA_FULL")
PROMPT_CACHE = _option("-cram --cache-ram", "_CACHE_RAM")

# Where things go.
DEVICE = _option("-dev --device", "_DEVICE")
FIT = _option("-fit --fit", "_FIT")
GPU_LAYERS = _option("-ngl --gpu-layers --n-gpu-layers", "_N_GPU_LAYERS")
TENSOR_SPLIT = _option("-ts --tensor-split", "_TENSOR_SPLIT")
SPLIT_MODE = _option("-sm --split-mode", "_SPLIT_MODE")
MAIN_GPU = _option("-mg --main-gpu", "_MAIN_GPU")
OVERRIDE_TENSOR = _option("-ot --override-tensor", "_OVERRIDE_TENSOR")
CPU_MOE = _switch("-cmoe --cpu-moe", "_CPU_MOE")
N_CPU_MOE = _option("-ncmoe --n-cpu-moe", "_N_CPU_MOE")
N_CPU_FFN = _option("-ncffn --n-cpu-ffn", "_N_CPU_FFN")
KV_OFFLOAD = _switch("-kvo --kv-offload", "_KV_OFFLOAD", "-nkvo --no-kv-offload")
PROJECTOR_OFFLOAD = _switch("--mmproj-offload", "_MMPROJ_OFFLOAD", "--no-mmproj-offload")
PROJECTOR_DEVICE = _option("-mmdev --mmproj-device", "MTMD_BACKEND_DEVICE")

# The draft model's own settings, each with the option that it stands in for.
DRAFT_DEVICE = _option("--spec-draft-device -devd --device-draft")
DRAFT_GPU_LAYERS = _option(
    "--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft", "_N_GPU_LAYERS_DRAFT"
)
DRAFT_CTX_SIZE = _option("-cd --ctx-size-draft", "_CTX_SIZE_DRAFT")
DRAFT_OVERRIDE_TENSOR = _option("--spec-draft-override-tensor -otd --override-tensor-draft")
FOR_THE_DRAFT = {
    DRAFT_GPU_LAYERS: GPU_LAYERS,
    DRAFT_CTX_SIZE: CTX_SIZE,
    _option(
        "--spec-draft-type-k -ctkd --cache-type-k-draft",
        "_SPEC_DRAFT_CACHE_TYPE_K _CACHE_TYPE_K_DRAFT",
    ): K_TYPE,
    _option(
        "--spec-draft-type-v -ctvd --cache-type-v-draft",
        "_SPEC_DRAFT_CACHE_TYPE_V _CACHE_TYPE_V_DRAFT",
    ): V_TYPE,
    DRAFT_OVERRIDE_TENSOR: OVERRIDE_TENSOR,
    _switch(
        "--spec-draft-cpu-moe -cmoed --cpu-moe-draft", "_SPEC_DRAFT_CPU_MOE _CPU_MOE_DRAFT"
    ): CPU_MOE,
    _option(
        "--spec-draft-n-cpu-moe --spec-draft-ncmoe -ncmoed --n-cpu-moe-draft",
        "_SPEC_DRAFT_N_CPU_MOE _N_CPU_MOE_DRAFT",
    ): N_CPU_MOE,
}

# How weights on the host are held.
LOAD_MODE = _option("-lm --load-mode", "_LOAD_MODE")
MMAP = _switch("--mmap", "_MMAP", "--no-mmap")
MLOCK = _switch("--mlock", "_MLOCK")
DIRECT_IO = _switch("-dio --direct-io", "_DIO", "-ndio --no-direct-io")
REPACK = _switch("--repack", "_REPACK", "-nr --no-repack")

# The address, and who may call it.
HOST = _option("--host", "_HOST")
PORT = _option("--port", "_PORT")
REUSE_PORT = _switch("--reuse-port", "_REUSE_PORT")
API_KEY = _option("--api-key", "LLAMA_API_KEY")
API_KEY_FILE = _option("--api-key-file", "_API_KEY_FILE")
API_PREFIX = _option("--api-prefix", "_API_PREFIX")
SSL_KEY_FILE = _option("--ssl-key-file", "_SSL_KEY_FILE")
SSL_CERT_FILE = _option("--ssl-cert-file", "_SSL_CERT_FILE")
CORS_ORIGINS = _option("--cors-origins", "_CORS_ORIGINS")
HF_TOKEN = _option("-hft --hf-token")
ALIAS = _option("-a --alias", "_ALIAS")
TOOLS = _option(
    "--tools --tools-runtime --mcp-servers-config --mcp-servers-json",
    "_TOOLS _TOOLS_RUNTIME _MCP_SERVERS_CONFIG _MCP_SERVERS_JSON",
)
AGENT = _switch("-ag --agent", "_AGENT", "-no-ag --no-agent")
WARMUP = _switch("--warmup", off="--no-warmup")

# The log. Its variables are dropped as a family, below.
LOG_FILE = _option("--log-file")
LOG_PROMPTS = _option("--log-prompts-dir")
LOG_DISABLE = _switch("--log-disable")
LOG_JSONL = _switch("--log-jsonl", off="--no-log-jsonl")
VERBOSE = _switch("-v --log-verbose --verbose")
VERBOSITY = _option("-lv --log-verbosity --verbosity")

# A dry run goes without these: they change no buffer, and would hide its table or act on the world.
NOT_MEASURED = (
    *(HOST, PORT, REUSE_PORT, API_KEY, API_KEY_FILE, API_PREFIX, SSL_KEY_FILE, SSL_CERT_FILE),
    *(CORS_ORIGINS, ALIAS, TOOLS, AGENT, WARMUP, PROMPT_CACHE, LOAD_MODE, MMAP, MLOCK, DIRECT_IO),
    *(LOG_FILE, LOG_PROMPTS, LOG_DISABLE, LOG_JSONL, VERBOSE, VERBOSITY),
)
# A variable left over in a shell must not swap the model, or move it off the chosen devices.
_BY_FLAG_ONLY = (
    *(MODEL, REMOTE_MODEL, ROUTER, CTX_SIZE, PARALLEL, DEVICE, FIT, GPU_LAYERS, TENSOR_SPLIT),
    *(SPLIT_MODE, MAIN_GPU, OVERRIDE_TENSOR, CPU_MOE, N_CPU_MOE, N_CPU_FFN, KV_OFFLOAD),
)
# These would move the port or the log, or make the server a router's child.
_UNWANTED_FAMILIES = (
    "LLAMA_LOG_",
    "LLAMA_ARG_LOG_",
    "AIP_",
    "LLAMA_SERVER_ROUTER_",
    "LLAMA_SERVER_CHILD_",
)
_FAMILIES = ("LLAMA_ARG_", "GGML_", "MTMD_")
_TRUE = ("on", "enabled", "true", "1")


def variables_of(*options: Option) -> set[str]:
    """With the LLAMA_ARG_NO_ forms that turn a switch off."""
    names = {name for option in options for name in option.variables}
    return names | {_negated(name) for name in names}


def _negated(variable: str) -> str:
    return variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_")


_UNWANTED = variables_of(*_BY_FLAG_ONLY)
_UNMEASURED = variables_of(*NOT_MEASURED)


def is_unwanted(variable: str) -> bool:
    return variable in _UNWANTED or variable.startswith(_UNWANTED_FAMILIES)


def bears_on_memory(variable: str) -> bool:
    return variable.startswith(_FAMILIES) and variable not in _UNMEASURED


def fields(value: str) -> list[str]:
    """A list as llama-server reads one: commas part it, and double quotes protect them."""
    try:
        return next(csv.reader([value]), [])
    except csv.Error:
        return value.split(",")


class _Argument(NamedTuple):
    option: Option | None  # None for a word that we pass on unread
    words: tuple[str, ...]


@dataclass(frozen=True)
class ServerArgs:
    """The caller's arguments and variables. A flag wins over a variable, as in the server."""

    arguments: tuple[_Argument, ...]
    variables: Mapping[str, str]

    @classmethod
    def parse(cls, words: Sequence[object], environment: Mapping[str, str]) -> "ServerArgs":
        if isinstance(words, str):
            raise InputError("args must be a list of words, not one string")
        texts = [str(word) for word in words]
        if any("\0" in word for word in texts):
            raise InputError("a server argument cannot hold a null character")
        kept = {
            name: value
            for name, value in environment.items()
            if name.startswith(("LLAMA_", *_FAMILIES)) and not is_unwanted(name)
        }
        return cls(tuple(_split(texts)), kept)

    @property
    def words(self) -> list[str]:
        return [word for argument in self.arguments for word in argument.words]

    def each(self, *options: Option) -> list[tuple[Option, tuple[str, ...]]]:
        """Every use of these flags, in order, with its words."""
        return [(option, words) for option, words in self.arguments if option and option in options]

    def given(self, option: Option) -> str | None:
        """The last flag's value. Variables do not count."""
        uses = self.each(option)
        return uses[-1][1][min(1, len(uses[-1][1]) - 1)] if uses else None

    def values(self, option: Option) -> list[str]:
        """Every flag's value, or else the variable's."""
        if uses := self.each(option):
            return [words[1] for _, words in uses if len(words) > 1]
        return [self.variables[name] for name in option.variables if name in self.variables][:1]

    def value(self, option: Option) -> str | None:
        return next(reversed(self.values(option)), None)

    def has(self, option: Option) -> bool:
        return bool(self.each(option)) or not variables_of(option).isdisjoint(self.variables)

    def is_on(self, switch: Option, default: bool = False) -> bool:
        if flag := self.given(switch):
            return flag in switch.flags
        if any(_negated(name) in self.variables for name in switch.variables):
            return False
        value = self.value(switch)
        return default if value is None else value in _TRUE

    def without(self, *options: Option) -> "ServerArgs":
        dropped = variables_of(*options)
        return ServerArgs(
            tuple(argument for argument in self.arguments if argument.option not in options),
            {name: value for name, value in self.variables.items() if name not in dropped},
        )

    def plus(self, option: Option, *values: str) -> "ServerArgs":
        added = _Argument(option, (option.flag, *values))
        return ServerArgs((*self.arguments, added), self.variables)

    def mapped(self, option: Option, change: Callable[[str], str]) -> "ServerArgs":
        """With each of the flag's values changed, and in its place."""
        changed = (
            _Argument(kind, (words[0], change(words[1])) if kind is option else words)
            for kind, words in self.arguments
        )
        return ServerArgs(tuple(changed), self.variables)


def _split(words: Sequence[str]) -> Iterator[_Argument]:
    at = 0
    while at < len(words):
        word = words[at]
        flag = word.replace("_", "-") if word.startswith("--") else word  # as llama.cpp reads it
        option = _BY_FLAG.get(flag)
        count = 0
        if option and option.takes_value:
            count = 1
            if at + 1 == len(words):
                raise InputError(f"the server argument {word} needs a value")
            if option in (SCALED_LORA, SCALED_CONTROL_VECTOR) and _is_number(
                words[at + 2 : at + 3]
            ):
                count = 2  # older builds take the scale as a word of its own
        yield _Argument(option, (flag if option else word, *words[at + 1 : at + 1 + count]))
        at += 1 + count


def _is_number(words: Sequence[str]) -> bool:
    return any(word.lstrip("-").replace(".", "", 1).isdecimal() for word in words)
