"""The signs by which a log shows what the job was doing as its memory ran out. The table of cures reads them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safelaunch.diagnosis.logs import budget
from safelaunch.diagnosis.logs.budget import IS
from safelaunch.diagnosis.logs.figures import Figures

LATE_STEPS = 30  # by then the optimizer has its state, and the usual batches have fitted
HUGE_SHARE = 0.75  # of the card, in one request
LARGE_SHARE = 0.125  # a few such tensors fill the card, with or without a graph
SMALL_SHARE = 0.02
FREE_SHARE = 0.25  # with so much of the card free, something else refused the request
SPLINTERED_SHARE = 0.15  # reserved and not in use; to win back less seldom saves a run
# Next to a desktop, a small card often has a third of its memory taken, and it is the job that has to give way.
DESKTOP_BYTES, CROWDED_SHARE = 4 * 2**30, 0.75
USUAL_CAPACITY = 40 * 2**30  # where the message gives none
# One feed-forward matrix in fp32, 11008 x 4096 or 18944 x 3584, as the allocator rounds it. No common model has a
# 16-bit matrix of the same size.
FP32_MATRICES = (172 * 2**20, 260 * 2**20)
# Of Llama 3, Qwen, Gemma and gpt-oss. With so many bytes for each word, it is no embedding matrix.
VOCABULARIES, LOGITS_BYTES = (128256, 151936, 152064, 256000, 201088), (2**16, 2**17, 2**18, 2**19)
INNERMOST = 8  # frames and lines of source


class Output(NamedTuple):
    """This is what the job printed around a failure, without the traceback."""

    before: Sequence[str]
    message: str
    after: Sequence[str]  # a progress bar is drawn once more as its process dies


class Sign(NamedTuple):
    """A sign is shown by any one of its patterns. They are matched in lower case, with forward slashes."""

    name: str
    frames: str = ""  # in any "path:function" or line of source of the traceback
    innermost: str = ""  # the same, near the place that failed
    nearby: str = ""  # in the message, or in the last lines before it
    log: str = ""  # anywhere


_IN_BATCH = (
    r"multiple_?negatives|gist_?embed|info_?nce|nt_?xent|sim_?cl?r|simcse|contrastive|supcon|batch_?(?:semi_?)?hard"
    r"|batch_?all_?triplet|clip_?loss|open_clip|cosent|in_?batch_neg"
)
_READY_MADE = (  # trainers whose loops are known to be sound
    r"transformers/trainer|mmengine/|mmcv/|detectron2/|ultralytics/|fairseq/|megatron/|torchtune/|/verl/|llama_recipes/"
    r"|llamafactory/|llmtuner/|swift/|axolotl/|/trl/|unsloth/|openrlhf/|train_network\.py|train_dreambooth|nnunet|models/yolo"
    r"|espnet|speechbrain/|icefall/|/tts/|/nemo/|fastai/|flair/|allennlp/|onmt/|basicsr/"
)
_NO_GRAPH = (
    r"decorate_(?:context|no_grad)|lightning/|generation[/_]utils|sentence_transformers/|gradio/|transformers/pipelines/"
    r"|monai/inferers/|/modeling_\w+\.py:(?:\w+\.)?(?:generate|(?:stream_)?chat)$"
)
_INFERENCE_SCRIPTS = (
    r"demo|infer|inference|predict(?:ion|or)?|test(?:ing)?|app|webui|chat|sample|(?:txt|img)2img|generate|eval(?:uat\w+)?"
    r"|detect|extract\w*|transcribe|translate|render|upscale"
)
_INFERENCE_FUNCTIONS = (
    r"(?:\w+_)?(?:infer|predict)\w*|encode|transcribe|chat|detect|enhance|embed_(?:documents|texts?)"
    r"|(?:extract|get|compute)_(?:\w+_)?(?:feat|embed)\w*s"
)
_ADAPTERS = r"/peft/|train_network\.py"
_WHOLE_MODEL_SCRIPTS = r"\b(?:train_db|(?:sdxl|flux|sd3)_train|train_(?:dreambooth|text_to_image)(?:_sdxl)?)\.py"
_ZERO = rf"(?:zero_stage{IS}|(?:--deepspeed|deepspeed:|--config_file){IS}\S{{0,200}}(?:zero|ds_z|stage)[_-]?)"
_NOT_IN_TORCH = r"\):(?!\n.*param_applied)"  # Module.to() has such a block of its own
_LISTED = r"\d [ │]{0,80}"  # IPython and rich number the lines around each one that failed

# fmt: off
SIGNS = (
    Sign("generation", r"generation[/_]utils\.py|:(?:\w+\.)?(?:generate|beam_search|greedy_search)$|\.generate\("),
    Sign("seq2seq", r"trainer_seq2seq\w*\.py:(?:\w+\.)?prediction_step"),
    Sign("rollouts", r"(?:grpo|rloo)_?trainer|:_generate_and_score_completions"),
    Sign("vllm", r"/vllm/|/sglang/| = llm\(|:\w*vllm\w*$",
         nearby=r"cumem_allocator|kv cache|desired gpu memory utilization"),
    Sign("beside_vllm", log=r"gpu.memory.utilization"),
    Sign("profiling", r"profile_run|_dummy_sampler_run", nearby=r"when warming up sampler"),
    Sign("capturing", r"capture_model"),
    Sign("small_cache", nearby=r"no available memory for the cache blocks|(?:available|stored in) kv cache"),
    Sign("in_batch", _IN_BATCH),
    Sign("cached_loss", r"cached_?(?:multiple|gist)|grad_?cache"),
    Sign("embeddings", r"sentence_transformers/"),
    Sign("images", r"self\.visual\(|vision_(?:tower|model)\(|:(?:\w+\.)?(?:get_(?:image|video)_features|encode_images)$"
                   r"|modeling_(?:intern_vit|siglip)|vision\w*attention"),
    Sign("any_resolution", r"qwen[\d_]{1,4}vl", log=r"qwen[\d._]{1,4}-?vl|max_pixels"),
    Sign("fixed_resolution", r"modeling_clip\.py|clip_encoder\.py"),
    Sign("convolutions", innermost=r"conv(?:_transpose)?[23]d|modules/(?:batchnorm|upsampling)|interpolate\("
                                   r"|(?:batch|instance|group)_norm|max_pool[23]d"),
    Sign("one_image", r"cycle_?gan|pix2pix|neural_style|style_?transfer"),  # their batch is 1 unless it is set
    Sign("whole_images", r"super_?res|esrgan|swinir|basicsr|[-_/]sr[-_/]|\bsr = |deblur|dehaz|derain|upscal|restormer"),
    Sign("graph", r"torch_geometric/|/dgl/"),
    Sign("dense", r"to_?dense\w*\(|\.toarray\("),
    Sign("calibration", r"(?:gptq|awq)\w*/\S*:\w*quant|llmcompressor/|:_?(?:run_)?calibrat\w+$"),
    Sign("resident", r"data_device"),
    Sign("splats", r"gaussian_(?:renderer|model)|rasterize_gaussians|densif|cameralist_from|/gsplat/"),
    Sign("cameras", r"cameralist_from|loadcam\("),
    Sign("rays", r"(?:render|batchify)_rays|run_nerf|rays_o\b"),
    Sign("windows_of_a_volume", r"sliding_window_inference"),
    Sign("attribution", r"captum/attr/\S*(?:integrated_gradients|conductance)"),
    Sign("from_the_top", r":<module>$"),  # a traceback that is cut short may have lost the call of the model
    Sign("inside_model", r"torch/nn/modules/"),
    Sign("pairwise", innermost=r"cdist\(|pairwise_dist|square_distance|chamfer|cos(?:ine)?_sim\w*\("
                               r"|\bdist(?:_?mat\w*|ances?|s)? = |compute_distances"),
    Sign("trials", r"optuna/|hyperparameter_search|sklearn/model_selection/"),
    Sign("whole_set", r"\b(?:model|net)\w*\((?:x_?(?:train|test|val)|(?:train|test|val)_?x)\w*[,.)]"),
    Sign("new_layer", innermost=r"torch/nn/modules/(?:linear|sparse)\.py:(?:\w+\.)?__init__"),
    Sign("whisper", r"whisperx?/(?:__init__|transcribe)\.py|whisperx?\.load_model"),
    Sign("txt2img", r"scripts/\w*(?:txt|img)2img\.py:<module>"),
    Sign("webui", r"modules/(?:call_queue|sd_hijack\w*|sd_samplers\w*|sd_models)\.py"),
    Sign("comfy", r"/comfy(?:ui)?/", log=r"got an oom, unloading"),
    Sign("whole_video", r"load_video_frames|list\(self\.stream_inference\("),
    Sign("replay", r"replay_?(?:buffer|memory)|common/buffers\.py"),
    Sign("imported_again", r":_fixup_main_from_(?:path|name)$"),
    Sign("windows", r"^[a-z]:/"),
    Sign("notebook", r"<ipython-input|ipykernel_\d|^in ?\[\d+\]:|^ -+> ?\d"),
    Sign("kept_loss", log=rf"{_LISTED}(?!tr_)\w*loss\w*(?: \+= |\.append\()\w*loss\w*\)?[ │]*$"),
    Sign("kept_output", log=rf"{_LISTED}\w+\.append\((?:out|pred|feat|emb|logit)\w*\)[ │]*$"),
    Sign("unsloth_saving", r"unsloth(?:_zoo)?/sav\w+\.py|(?:save_pretrained|push_to_hub)_(?:gguf|merged)"),
    Sign("upcast", innermost=r"prepare_model_for_\w{1,8}_training"),
    Sign("retained", r"retain_graph ?= ?true"),
    Sign("audio", r"wav2vec|hubert|wavlm|whisper|conformer|zipformer|speechbrain|espnet|icefall|/asr/|audio_tower"
                  r"|rnnt|torchaudio|librosa/|tacotron|so-?vits|[-_]tts/|cosyvoice|funasr/"),
    Sign("padded_clips", r"modeling_whisper\.py"),  # each is brought to 30 seconds
    Sign("merge", r"merge_and_unload|_unload_and_optionally_merge|get_delta_weight|merge_lora|fuse_lora"
                  r"|/lora/\w+\.py:(?:\w+\.)?merge$"),
    Sign("samples", r"log_validation|:(?:\w+\.)?(?:sample_images?\w*|log_images|log_img|save_sample\w*)$"),
    Sign("pipeline", r"diffusers/pipelines/|\bpipe(?:line)?\.to\(|/pipeline_\w+\.py:(?:\w+\.)?__call__"),
    Sign("vae", r"vae\.(?:de|en)code\(|autoencoder\w*\.py:(?:\w+\.)?_?(?:de|en)code|decode_(?:latents|first_stage)"),
    Sign("map", r"datasets/(?:arrow_dataset|dataset_dict)\.py:(?:\w+\.)?(?:map|_map_single|filter)|arrow_writer\.py",
         nearby=r" \d\d?%.{0,300} examples/s"),
    Sign("map_died", nearby=r"abruptly died during map"),
    Sign("boxes", r"/assigners/|_assigner\.py|utils/tal\.py|bbox_overlaps|pairwise_iou|box(?:list)?_iou"
                  r"|:(?:\w+\.)?get_assignments$|/matcher\.py"),
    Sign("pile", r"nested_concat|(?:torch|numpy)_pad_and_concatenate|preds is none else torch\.cat"),
    Sign("metric", r"torchmetrics/"),
    Sign("logits", innermost=r"logits\.(?:float|to|exp)\(|shift_logits|forcausallmloss|lm_head\(|selective_log_softmax"
                             r"|logits\.log_softmax|log_softmax\(logits|fixed_cross_entropy"
                             r"|_convert_to_fp32|(?:logprobs|log_probs|entropy)_from_logits|get_batch_logps"
                             r"|outputs\.logits\b|empty_strided_cuda\(\([^()]{0,40}\b(?:1[2-9]|2\d)\d{4}\)"),
    Sign("attention", innermost=r"eager_attention_forward|attn_weights = |attention_(?:scores|probs) = "
                                r"|get_attention_scores|\b(?:attn|sim|attn_scores) = .*(?:@|einsum|softmax|bmm)"),
    Sign("encoder", r"modeling_(?:\w*bert\w*|electra|vit|bart|m?t5|whisper)\.py"),
    Sign("fused_attention", innermost=r"scaled_dot_product_attention\("),
    Sign("transformers_model", r"transformers/models/|/modeling_\w+\.py"),
    Sign("pretrained", r"from_pretrained|transformers/|/peft/|diffusers/|set_module_tensor_to_device",
         nearby=r"loading checkpoint shards", log=r"(?<!pretrained_)model_name_or_path"),
    Sign("unpickling", r"torch/serialization\.py|torch\.load\("),
    Sign("foreach", innermost=r"torch\._foreach_(?:sqrt|div|add|mul|neg)_?\("),
    Sign("context", innermost=r"_lazy_init|cuda\.set_device|_cuda_setdevice|mem_get_info|cudamemgetinfo"),
    Sign("no_figures", nearby=r"cuda (?:runtime )?error ?(?:\(2\) ?)?: out of memory"),
    Sign("past_allocator", nearby=r"kernel errors might be async"),  # since this wording, the allocator gives figures
    Sign("old_allocator", nearby=r"reserved in total|b cached\)"),
    Sign("no_expanding", log=r"expandable_segments not supported|export pytorch_\w*alloc_conf=.?expandable_segments"),
    Sign("capped", nearby=r"[gm]ib allowed"),
    Sign("mps", nearby=r"mps backend out of memory"),
    Sign("no_workspace", nearby=r"cu(?:dnn|blas)_status_not_initialized|unable to find an engine"),
    Sign("to_device", innermost=r"\.(?:cuda\(|to\([\w.=\"']{0,20}(?:device|cuda)).*\Z"),
    Sign("ready_made", _READY_MADE, log=r"gpu_mem +box"),  # the heading of YOLO's progress
    Sign("volatile", log=r"volatile was removed"),
    Sign("fixed_cache", innermost=r"cache_[kv] = |[kv]_cache = torch\.zeros"),
    Sign("no_graph", rf"{_NO_GRAPH}|{_READY_MADE}", log=rf"{_LISTED}with torch\.(?:no_grad|inference_mode)\("),
    Sign("inference", rf"(?:^|/)(?:\w*_)?(?:{_INFERENCE_SCRIPTS})(?:_\w*)?\.py:(?:<module>|main)|gradio/"
                      r"|/comfy(?:ui)?/|modules/call_queue\.py"
                      rf"|:(?:\w+\.)?(?:{_INFERENCE_FUNCTIONS})$|\.generate\(|transformers/pipelines/"
                      r"|\b(?:model|net)\w*\(\w{0,12}test|diffusers/pipelines/\S*:(?:\w+\.)?__call__"
                      r"|decorate_context$(?s:.*):(?:\w+\.)?forward$",
         log=rf"{_LISTED}(?:\w+\.eval\(\)|with torch\.no_grad\({_NOT_IN_TORCH})"
             r"|^python3? (?:\S*/)?(?:demo|infer|predict)\w*\.py"),
    Sign("training", r"(?:^|/)\w*(?:train|fine_?tun)\w*\.py|:(?:\w+\.)?_?(?:\w+_)?(?:train|fit)\w*$|backward"
                     r"|torch/optim/",
         log=rf"{_LISTED}(?:\w+\.(?:backward|zero_grad|train|fit)\(|loss = )"),
    Sign("recomputed", r"torch/utils/checkpoint\.py|_checkpointing_func|activation_checkpointing/",
         log=rf"checkpointing(?<!disable_gradient_checkpointing)(?:{IS}(?:true|1\b|--)| enabled|\. setting `use_c)"
             r"|--(?:\w+\.)?gradient.checkpointing(?:_enable)?[\"'\] /]{0,4}$"),
    Sign("resumed", log=r"resum(?:ing|ed) (?:training )?from"),
    Sign("ranks", r"deepspeed/|parallel/distributed\.py|multiprocessing/spawn\.py",
         log=r"\[rank[1-9]|distributed[/.]elastic|sigkill_handler"),
    Sign("sharded", r"zero/(?:stage3|parameter_offload|partition\w+)\.py|distributed/(?:_composable/)?fsdp/",
         log=rf"zero stage 3 optimizer|stage 3 initialize|detected deepspeed zero-3|{_ZERO}3|fsdp{IS}full_shard"),
    Sign("zero_optimizer", r"zero/stage(?:_1_and_2|[12])\.py|bf16_optimizer\.py",
         log=rf"zero stage [12] optimizer|{_ZERO}[12]"),
    Sign("offloaded", log=r"cpu_adam|cpuadam|(?<!no_)offload(?:_config)?\.(?:json|yaml)|zero[23].offload"
                          r"|--\S{0,3}adam_offload"
                          rf"|offload_(?:optimizer|param)_device{IS}cpu|(?:param|optimizer)_offload{IS}true"),
    Sign("unsplit_layers", log=rf"--(?:(?:tensor|row|sequence|context)(?:.model)?.parallel.size|tp(?:.size)?){IS}1\b"),
    Sign("gathering", r"unwrap_model_for_generation$(?s:.*)partition_parameters\.py"),
    Sign("spread", r"accelerate/hooks\.py"),
    Sign("small_state", r"bitsandbytes/optim|adafactor",
         log=r"use (?:8-bit adam|adafactor)|--use_8bit_adam"
             rf"|optim\w{{0,10}}{IS}\w{{0,6}}(?:adamw?_?\w{{0,4}}8bit|adafactor)"),
    Sign("adapters", _ADAPTERS, log=r"lora(?<![a-z]lora)(?![a-z])"),
    Sign("whole_model", _WHOLE_MODEL_SCRIPTS,
         log=rf"{_WHOLE_MODEL_SCRIPTS}|(?:finetuning|train|sft|tuner)_type{IS}full|fine-tuning method: full"),
    Sign("blocks", log=r"(?:flux|sd3|lumina|hunyuan_image)_train\w*\.py"),  # kohya's scripts that can swap them
    Sign("fp32", log=r"current dt?ype in \w+ is torch\.float32"),
    Sign("mixed_precision",
         log=rf"mixed.precision{IS}(?:fp|bf)16|16-mixed|\b(?:fp16|bf16|amp){IS}true|--(?:fp16|bf16|amp)(?: +--| *$)"),
    Sign("quantized", r"bitsandbytes/(?:nn|autograd)|quantizer_bnb|lora/bnb\.py",
         nearby=r"some modules are dispatched on the cpu",
         log=rf"(?:quantization_bit|quant_bits|--bits){IS}[48]\b|load_in_[48]bit{IS}(?:true|--)|quantizing model to"
             r"|(?<!auto)[-_](?:4bit|int4|gptq|awq)\b(?<!_in_4bit)|qlora"),
    Sign("paging_file", nearby=r"paging file is too small|winerror 1455|error code: <1455>|页面文件太小"),
    Sign("forking", innermost=r"os\.fork\(|popen_fork\.py|start_new_thread"),
    Sign("pool", r"multiprocessing/pool\.py|concurrent/futures/process\.py|joblib/"),
    Sign("loader", r"torch/utils/data/|reduction\.(?:pickle|dump)|forkingpickler", nearby=r"dataloader worker"),
    Sign("array", nearby=r"unable to allocate [\d.]+ [gtp]ib for an array"),
    Sign("compiling", r"cpp_extension\.py", nearby=r"killed signal terminated program"),
    Sign("greedy_library", r"/(?:tensorflow|jax)/", log=r"tensorflow/(?:stream_executor|core/common_runtime/gpu)"),
    Sign("between_ranks", log=r"libnccl\.so|(?s:exitcode +: -7 .{0,2000}){2}"),
    Sign("mapped_file", r"m(?:em)?map|safetensors|safe_open|pyarrow|datasets/table|lmdb|indexed_dataset"),
    Sign("bus_error", nearby=r"bus error|sigbus|signal 7\b|code[ :=]{1,4}-7\b"),
    Sign("shared_memory", nearby=r"/dev/shm|shared memory|\(shm\)|</torch_|killed by signal: bus"),
)
# fmt: on

_STEP = re.compile(r"\b(?:global_)?(?:step|iter|iteration)s?[\"' :=\[(]{1,8}(\d{1,9})\b|\| {0,8}(\d{1,9})/\d+ \[")
_EPOCH = re.compile(r"\b(?:epoch|episode)[\"' :=\[(]{1,8}(\d{1,5})\b")
_NO_STEPS = re.compile(
    r"examples/s|b/s|loading|download|\bmap\b|extract|cach|warm|save|every|max_(?!mem)|num_|total(?!_loss)|_steps"
    r"|scanning|^(?!.*(?:loss|epoch)).*100%"  # a bar that has run to its end may have counted anything
)
_PREDICTS = re.compile(r":(?:\w+\.)?(?:infer|inference|predict)$", re.MULTILINE)
_VALIDATES = re.compile(r"^(?:val|eval|test)\w*\b.{0,60} \d\d?%")
# People name an environment after their project, as in envs/vllm/lib/python3.10/site-packages/torch.
_ENVIRONMENT = re.compile(r"^(?! )([A-Za-z]:|).*/(?:(?:site|dist)-packages|lib/python[\d.]+)/")
_IN_MODEL = re.compile(r"forward|_call_impl|__call__|backward|\.generate\(|/modeling_|loss/|\b(?:model|u?net)\w*\(")


def signs_of(frames: Sequence[str], output: Output, log: str, figures: Figures) -> tuple[str, ...]:
    """`log` is in lower case."""
    frames = [_ENVIRONMENT.sub(r"\1/", frame) for frame in frames]
    texts = ("\n".join(frames), "\n".join(frames[-INNERMOST:]), "\n".join((*output.before[-4:], output.message)))
    places = (*(text.lower() for text in texts), log)
    shown = [
        sign.name
        for sign in SIGNS
        if any(pattern and re.search(pattern, text, re.MULTILINE) for pattern, text in zip(sign[1:], places))
    ]
    if "training" in shown:
        shown = [name for name in shown if name != "inference"]
    if "inference" not in shown and _pauses_to_predict(places[0], output.before):
        shown.append("inference")
    if any(not frame.startswith(" ") for frame in frames) and not _IN_MODEL.search(places[0]):
        shown.append("outside_model")
    if _is_late([line.lower() for line in (*output.before, *output.after)]):
        shown.append("late")
    shown = _with_set_up(shown, places[0], log)
    return (*shown, *budget.sample_signs(log), *budget.state_signs(log, shown, figures.capacity), *_measured(figures))


def _with_set_up(shown: Sequence[str], frames: str, log: str) -> list[str]:
    """Counts outweigh hints: LoRA's settings are printed also where it is off, and DeepSpeed runs on one GPU."""
    signs = dict.fromkeys(shown, True)
    if re.search(_ADAPTERS, frames):
        signs["whole_model"] = False
    elif signs.get("whole_model") or budget.trained_parameters(log) > budget.MOST_ADAPTER_PARAMETERS:
        signs.update(whole_model=True, adapters=False)
    elif "adapters" not in signs and re.search(r"compute_loss$(?s:.*)/modeling_", frames, re.MULTILINE):
        signs["whole_model"] = True  # PEFT's wrapper would lie between the two
    if ranks := budget.ranks_in(log):
        signs["ranks"] = ranks > 1 or bool(re.search(r"\[rank[1-9]", log))
        signs["one_gpu"] = not signs["ranks"]
    elif signs.get("sharded") or signs.get("zero_optimizer"):
        signs["ranks"] = True
    return [name for name, holds in signs.items() if holds]


def _pauses_to_predict(frames: str, before: Sequence[str]) -> bool:
    """A training script also predicts. A function of that name inside the model says nothing, as in YOLO's."""
    if re.search(r"backward|_step$", frames, re.MULTILINE):
        return False
    outside_the_model = re.split(r"forward|_call_impl|__call__", frames)[0]
    last_bar = next((line.lower() for line in reversed(before[-4:]) if "%" in line), "")
    return bool(_PREDICTS.search(outside_the_model) or _VALIDATES.search(last_bar))


def _measured(figures: Figures) -> Iterator[str]:
    requested, crowded = figures.requested or 0, min(DESKTOP_BYTES, CROWDED_SHARE * (figures.capacity or 0))
    if figures.cause == "foreign_process" and (figures.outside or figures.foreign) < crowded:
        yield "desktop"
    if figures.capacity and requested + (figures.allocated or 0) > figures.capacity:
        yield "beyond_card"  # even with the card to itself
    if figures.cause == "fragmentation" and (figures.slack or 0) < SPLINTERED_SHARE * (figures.capacity or 0):
        yield "little_slack"
    if (figures.free or 0) > max(2 * requested, FREE_SHARE * (figures.capacity or 0)) and requested:
        yield "room_left"
    if any(abs(requested - words * size) < 0.006 * 2**30 for words in VOCABULARIES for size in LOGITS_BYTES):
        yield "logits"  # as far as the message's two decimals show
    if requested in FP32_MATRICES:
        yield "fp32_matrix"
    if requested >= HUGE_SHARE * (figures.capacity or USUAL_CAPACITY):
        yield "huge_request"
    if requested >= LARGE_SHARE * (figures.capacity or USUAL_CAPACITY):
        yield "large_request"
    elif 0 < requested <= SMALL_SHARE * (figures.capacity or 0):
        yield "small_request"


def _is_late(before: Sequence[str]) -> bool:
    """A job that resumes at a high step and fails at once has only one such line."""
    lines = [line for line in before if not _NO_STEPS.search(line)]
    steps = [int(found[1] or found[2]) for line in lines for found in _STEP.finditer(line)]
    epochs = {int(found[1]) for line in lines for found in _EPOCH.finditer(line)}
    has_a_pace = any("it/s" in line or "s/it" in line for line in lines)
    return len(epochs) > 2 or (max(steps, default=0) >= LATE_STEPS and (has_a_pace or len(set(steps)) > 1))
