"""Records what the `speculators` package makes of tiny EAGLE-3 checkpoints. It is no dependency, so install it apart:

PYTHONPATH=FOLDER_WITH_IT python -m tests.engine.speculation.eagle3_reference
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.checkpoints import VOCAB, oracle, write_tiny
from tests.drafters import write_eagle3

RECORD = Path(__file__).with_suffix(".json")
PROMPT, REPLY = list(b"A prompt that fills two pages of 16: "), "then its reply"
TEXT, DEPTH, HIDDEN, LAYERS = PROMPT + list(REPLY.encode()), 3, 256, 6
VARIANTS = {
    "usual": {"taps": None, "norm_before_residual": True},
    "gpt_oss": {"taps": (0, 5, 2, 3), "norm_before_fc": True, "norm_before_residual": True},
    "eagle31": {"kind": "qwen3", "fc_norm": True, "norm_output": True, "draft_vocab_size": VOCAB},
    "legacy": {"legacy": True},
}


def write_target(folder):
    return write_tiny(folder, "mixtral", num_hidden_layers=LAYERS)


def summary(logits):
    """Of one row over the target's vocabulary."""
    return [int(logits.argmax()), round(float(logits.max()), 4), round(float(logits.logsumexp(0)), 4)]


@torch.inference_mode()
def summaries(target, folder, options):
    """For each draft of a step, and each position of the reply at which the step may start."""
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

    values = json.loads((write_eagle3(folder, HIDDEN, **options | {"legacy": False}) / "config.json").read_text())
    config = Eagle3SpeculatorConfig(**values)
    config.transformer_layer_config._attn_implementation = "eager"
    tensors = load_file(write_eagle3(folder, HIDDEN, **options) / "model.safetensors")
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    tensors.setdefault("embed_tokens.weight", target.get_input_embeddings().weight)
    model = Eagle3DraftModel(config).float()
    report = model.load_state_dict(tensors, strict=False)
    assert not report.unexpected_keys and all(name.startswith("verifier_") for name in report.missing_keys)

    tokens, passes = torch.tensor([TEXT]), []
    states = target(tokens, output_hidden_states=True).hidden_states
    taps = values["eagle_aux_hidden_state_layer_ids"] or [2, LAYERS // 2, LAYERS - 3]
    model.lm_head.register_forward_hook(lambda _, __, logits: passes.append(logits[0]))
    with torch.compiler.set_stance("force_eager"):
        tapped = torch.cat([states[layer][:, :-1] for layer in taps], 2)
        model(tapped, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=DEPTH)
    columns = torch.arange(config.draft_vocab_size) + tensors.get("d2t", 0)
    whole = [torch.full((len(rows), VOCAB), -torch.inf).index_copy(1, columns, rows) for rows in passes]
    return [[summary(row) for row in rows[len(PROMPT) - 1 :]] for rows in whole]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        target = oracle(write_target(Path(scratch) / "target"))
        found = {name: summaries(target, Path(scratch) / name, options) for name, options in VARIANTS.items()}
    RECORD.write_text(json.dumps({"speculators": version("speculators"), **found}).replace("]]", "]]\n") + "\n")
