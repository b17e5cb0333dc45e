"""llama-server's other flags: those that keepwarm ignores with a notice, and those it refuses.

A flag is refused when ignoring it would change the answers, or who can reach them.
"""

from collections.abc import Iterator
from contextlib import suppress

from keepwarm.cli.flag import Flag

IGNORED = "ignored"

# Each line is: names [placeholder] [/ opposite names] [$VARIABLE] [=the one value that is harmless]
_IGNORED = {
    "the cache finds and keeps every reusable prefix by itself": """
        --cache-prompt
        --cache-reuse N $CACHE_REUSE
        -sps --slot-prompt-similarity F
        --cache-idle-slots / --no-cache-idle-slots $CACHE_IDLE_SLOTS
        -ctxcp --ctx-checkpoints --swa-checkpoints N $CTX_CHECKPOINTS
        -cms --checkpoint-min-step -cpent --checkpoint-every-n-tokens N $CHECKPOINT_MIN_SPACING_NT
        --swa-full $SWA_FULL
    """,
    "the cache is saved by itself, under --cache-dir": "--slot-save-path DIR $SLOT_SAVE_PATH",
    "requests are always batched, in one pool of -c tokens": """
        -cb --cont-batching / -nocb --no-cont-batching $CONT_BATCHING
        -kvu --kv-unified / -no-kvu --no-kv-unified $KV_UNIFIED
        --kv-unified-per-slot N $KV_UNIFIED_PER_SLOT
        -dt --defrag-thold F $DEFRAG_THOLD
    """,
    "tokens are never dropped from a context": """
        --context-shift / --no-context-shift $CONTEXT_SHIFT
        --keep N
    """,
    "the Jinja template is always used": "--jinja / --no-jinja $JINJA",
    "that route is always on": """
        --metrics $ENDPOINT_METRICS
        --props $ENDPOINT_PROPS
        --slots / --no-slots $ENDPOINT_SLOTS
    """,
    "there is no chat page": """
        --ui --webui / --no-ui --no-webui $UI
        --ui-config --webui-config JSON $UI_CONFIG
        --ui-config-file --webui-config-file FILE $UI_CONFIG_FILE
        --path DIR $STATIC_PATH
    """,
    "only the context is fitted to memory; place the weights with -ngl or --n-cpu-moe": """
        -fit --fit [STATE] $FIT
        -fitt --fit-target MIB $FIT_TARGET
        -fitc --fit-ctx N $FIT_CTX
    """,
    "set priority and affinity with nice, taskset or numactl": """
        --numa MODE $NUMA
        --prio --prio-batch --poll --poll-batch N
        -C --cpu-mask -Cb --cpu-mask-batch -Cr --cpu-range -Crb --cpu-range-batch CPUS
        --cpu-strict --cpu-strict-batch N
    """,
    "keepwarm has no such setting": """
        --threads-http N $THREADS_HTTP
        -to --timeout N $TIMEOUT
        --sse-ping-interval N $SSE_PING_INTERVAL
        --sleep-idle-seconds N
        --warmup / --no-warmup
        --perf / --no-perf $PERF
        -e --escape / --no-escape
        -bs --backend-sampling $BACKEND_SAMPLING
        --moe-cache-mib MIB $MOE_CACHE_MIB
        --moe-cache-cpu-share F $MOE_CACHE_CPU_SHARE
        --log-prompts-dir DIR
        --tags TAGS $TAGS
        --log-colors [STATE] $LOG_COLORS
        --log-prefix / --no-log-prefix $LOG_PREFIX
        --log-timestamps / --no-log-timestamps $LOG_TIMESTAMPS
        --log-jsonl / --no-log-jsonl $LOG_JSONL
        --reasoning-budget-message TEXT $THINK_BUDGET_MESSAGE
    """,
    "it tunes a sampler that keepwarm lacks": """
        --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker VALUE
        --xtc-threshold --dynatemp-exp --mirostat-lr --mirostat-ent --adaptive-decay F
    """,
    "that is already so": """
        --no-mmproj --no-mmproj-auto --no-mmproj-offload --mmproj-auto --mmproj-offload
        -no-ag --no-agent --no-ui-mcp-proxy --no-webui-mcp-proxy --no-models-autoload
        --no-skip-chat-parsing --prefill-assistant
    """,
}

_REFUSED = {
    "images, audio and video are not supported": """
        -mm --mmproj FILE $MMPROJ
        -mmu --mmproj-url URL $MMPROJ_URL
        --image-min-tokens --image-max-tokens --mtmd-batch-max-tokens --media-path VALUE
    """,
    "draft models and speculative decoding are not supported": """
        -md --model-draft --spec-draft-model FILE $SPEC_DRAFT_MODEL
        -hfd -hfrd --hf-repo-draft --spec-draft-hf REPO $SPEC_DRAFT_HF_REPO
        --spec-type KIND $SPEC_TYPE =none
        --spec-default
        -lcs --lookup-cache-static -lcd --lookup-cache-dynamic FILE
        --draft --draft-n --draft-max --draft-min --draft-n-min --draft-p-min --draft-p-split N
        --spec-draft-n-max --spec-draft-n-min --spec-draft-p-min --spec-draft-p-split N
        -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl -devd --device-draft VALUE
        -ctkd --cache-type-k-draft -ctvd --cache-type-v-draft -td --threads-draft -cd --ctx-size-draft VALUE
    """,
    "LoRA adapters and control vectors are not supported; merge them into the model": """
        --lora --lora-scaled --control-vector --control-vector-scaled --control-vector-layer-range VALUE
        --lora-init-without-apply
    """,
    "embeddings and reranking are not supported": """
        --embedding --embeddings $EMBEDDINGS
        --rerank --reranking $RERANKING
        --pooling KIND $POOLING
    """,
    "this sampler is not supported": """
        --dry-multiplier F =0
        --xtc-probability F =0
        --dynatemp-range F =0
        --mirostat N =0
        --top-nsigma --top-n-sigma F =-1
        --adaptive-target F =-1
    """,
    "the samplers' order is fixed": "--samplers --sampler-seq --sampling-seq ORDER",
    "a server-wide default is not supported; send it with each request": """
        --grammar --grammar-file -j --json-schema -jf --json-schema-file -r --reverse-prompt VALUE
        --no-cache-prompt
    """,
    "this is not supported; put a reverse proxy in front": """
        --ssl-key-file FILE $SSL_KEY_FILE
        --ssl-cert-file FILE $SSL_CERT_FILE
        --api-prefix PATH $API_PREFIX
        --cors-origins ORIGINS $CORS_ORIGINS
        --cors-methods --cors-headers LIST
        --cors-credentials / --no-cors-credentials
    """,
    "one server runs one model, from -m or -hf": """
        --models-dir DIR $MODELS_DIR
        --models-preset FILE $MODELS_PRESET
        --models-max N
        -mu --model-url URL $MODEL_URL
        -dr --docker-repo REPO $DOCKER_REPO
    """,
    "this is not supported": """
        --override-kv VALUES
        --ple --shard FILE $SHARD
        --rpc SERVERS $RPC
        --tools NAMES $TOOLS
        -ag --agent $AGENT
        --mcp-servers-config --mcp-servers-json VALUE
        --ui-mcp-proxy --webui-mcp-proxy --skip-chat-parsing --no-prefill-assistant
        -sp --special --spm-infill --reuse-port
    """,
}


def _flag(line: str, reason: str, refused: bool) -> Flag:
    line, _, harmless = line.partition(" =")
    line, _, variable = line.partition(" $")
    spelling, _, opposite = line.partition(" / ")

    def judge(text: str) -> str:
        if not refused:
            return reason
        with suppress(ValueError):
            if harmless and (text == harmless or float(text) == float(harmless)):
                return "that is already so"
        raise ValueError(reason)

    return Flag(spelling, IGNORED, judge, env=variable, opposite=opposite)


def _flags(table: dict[str, str], refused: bool) -> Iterator[Flag]:
    for reason, lines in table.items():
        yield from (_flag(line.strip(), reason, refused) for line in lines.strip().splitlines())


FOREIGN_FLAGS = [*_flags(_IGNORED, refused=False), *_flags(_REFUSED, refused=True)]
