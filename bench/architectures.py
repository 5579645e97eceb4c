"""Compare every text architecture of transformers, shrunk and patched, with the stock one.

Takes about a minute. An architecture is left out if it does not run once its sizes are replaced.
"""

import copy
import sys
import warnings
from collections import defaultdict

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto as auto

import legendretron_fast as lf
from legendretron_fast._benchmark.markdown import table

KINDS = {
    "Causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "Masked": auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "Sequence to sequence": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "Sequence classifier": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "Token classifier": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
_NAMES = {
    99: "vocab_size decoder_vocab_size",
    32: "hidden_size d_model n_embd dim emb_dim embedding_size intermediate_size d_ff ffn_dim "
    "hidden_dim encoder_ffn_dim decoder_ffn_dim word_embed_proj_dim pooler_hidden_size",
    16: "head_dim d_kv moe_intermediate_size shared_expert_intermediate_size",
    8: "rotary_dim kv_lora_rank q_lora_rank",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers num_attention_heads "
    "n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads eos_token_id",
    1: "encoder_layers decoder_layers bos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
OUTCOMES = "Same", "Same, but unfused", "Refused", "Different", "Left out"


def shrunk(name: str) -> torch.nn.Module:
    kind = getattr(transformers, name)
    if {"vision_config", "audio_config", "encoder", "text_config"} & {
        *kind.config_class.sub_configs
    }:
        raise ValueError("made of several models")
    has = vars(kind.config_class())
    config = kind.config_class(**{k: v for k, v in SIZES.items() if k in has}, num_labels=3)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    with torch.device("meta"):
        if kind(copy.deepcopy(config)).num_parameters() > 8e6:
            raise ValueError("still large")
    return kind(config)


def results(model: torch.nn.Module, tokens: Tensor, labels: Tensor) -> list[Tensor]:
    torch.manual_seed(0)
    loss = model.train()(input_ids=tokens, labels=labels.clone()).loss
    loss.backward()
    grads = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    with torch.no_grad():
        output = model.eval()(input_ids=tokens, labels=labels.clone())
    return [loss, grads, output.loss, output.logits]


def outcome(kind: str, name: str) -> str:
    torch.manual_seed(0)
    tokens = torch.randint(3, 99, (2, 8))
    tokens[:, -1] = SIZES["eos_token_id"]
    labels = tokens % 3 if "classifier" in kind else tokens.clone()
    labels[0, 5:] = -100
    labels = labels[:, 0] if kind == "Sequence classifier" else labels
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            stock = shrunk(name)
            model = copy.deepcopy(stock)
            expected = results(stock, tokens, labels)
        except Exception:
            return "Left out"
        if not expected[0].isfinite():
            return "Left out"
        try:
            found = results(lf.huggingface.patch(model, lf.CrossEntropyLoss()), tokens, labels)
        except RuntimeError as error:
            if "cannot be replaced" in str(error):
                return "Refused"
            raise
    if not all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(found, expected, strict=True)):
        return "Different"
    return OUTCOMES[any("cannot be fused" in str(warning.message) for warning in caught)]


def main() -> None:
    transformers.logging.set_verbosity_error()
    found = defaultdict(list)
    for kind, names in KINDS.items():
        for name in dict.fromkeys(name for name in names.values() if isinstance(name, str)):
            found[kind, outcome(kind, name)].append(name)
    rows = [[kind, *(str(len(found[kind, each])) for each in OUTCOMES)] for kind in KINDS]
    print(table(["Models", *OUTCOMES], rows))
    for each in OUTCOMES[1:4]:
        print(f"{each}:", *(name for kind in KINDS for name in found[kind, each]))
    sys.exit(any(found[kind, "Different"] for kind in KINDS))


if __name__ == "__main__":
    main()
