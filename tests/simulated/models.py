"""Tiny GGUF models with random weights that a real llama-server can load and run."""

import gguf
import numpy as np

WIDTH, LAYERS, VOCABULARY = 256, 4, 259


def write_llama(path, trained_context=32768, **sharding):
    writer = _start(path, "llama", trained_context, **sharding)
    writer.add_feed_forward_length(2 * WIDTH)
    writer.add_head_count(4)
    writer.add_head_count_kv(4)
    writer.add_rope_dimension_count(WIDTH // 4)
    layer = {f"attn_{part}.weight": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")}
    layer |= {f"ffn_{part}.weight": (2 * WIDTH, WIDTH) for part in ("gate", "up")}
    layer |= {"ffn_down.weight": (WIDTH, 2 * WIDTH), "ffn_norm.weight": (WIDTH,)}
    return _finish(writer, layer)


def write_mamba(path):
    inner, state, rank, kernel = 2 * WIDTH, 16, 16, 4
    writer = _start(path, "mamba", 32768)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    layer = {
        "ssm_in.weight": (2 * inner, WIDTH),
        "ssm_conv1d.weight": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state),
        "ssm_d": (inner,),
        "ssm_out.weight": (WIDTH, inner),
    }
    return _finish(writer, layer)


def _start(path, architecture, trained_context, **sharding):
    writer = gguf.GGUFWriter(path, architecture, **sharding)
    writer.add_context_length(trained_context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_scores([0.0] * VOCABULARY)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256)
    return writer


def _finish(writer, layer):
    shapes = {f"{name}.weight": (VOCABULARY, WIDTH) for name in ("token_embd", "output")}
    shapes["output_norm.weight"] = (WIDTH,)
    for index in range(LAYERS):
        for name, shape in (layer | {"attn_norm.weight": (WIDTH,)}).items():
            shapes[f"blk.{index}.{name}"] = shape
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.02, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]
