"""Write a tiny BERT with random weights, which llama-server loads as it does any encoder.

Usage: python make_encoder.py OUT.gguf    (needs: gguf, numpy)
"""

import string
import sys

import gguf
import numpy as np

WIDTH, CONTEXT = 32, 512
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"▁{c}" for c in string.ascii_lowercase)]


def main(path: str) -> None:
    out, random = gguf.GGUFWriter(path, "bert"), np.random.default_rng(0)
    out.add_block_count(1)
    out.add_context_length(CONTEXT)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(WIDTH)
    out.add_head_count(1)
    out.add_layer_norm_eps(1e-12)
    out.add_causal_attention(False)
    out.add_tokenizer_model("bert")
    out.add_token_list(TOKENS)
    out.add_token_type_count(2)
    for number, role in enumerate(("pad", "unk", "bos", "sep", "mask")):
        getattr(out, f"add_{role}_token_id")(number)
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd.weight": (len(TOKENS), WIDTH),
        "token_types.weight": (2, WIDTH),
        "position_embd.weight": (CONTEXT, WIDTH),
    }
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
        shapes |= {f"blk.0.{name}.weight": (WIDTH, WIDTH), f"blk.0.{name}.bias": (WIDTH,)}
    for name, shape in shapes.items():
        out.add_tensor(name, random.standard_normal(shape, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main(sys.argv[1])
